"""A meter for the rig's phone. Its power follows the worker's events, and it writes what Perfetto would."""

import itertools
import json
import threading
import time
from contextlib import contextmanager, suppress

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from tests.device.helpers import in_background

IDLE_W, PREFILL_W, DECODE_W = 0.6, 5.0, 3.0  # the last two are on top of the first
VOLTS = 4.12  # as in dumps.battery
RAILS = {"S2M_VDD_CPUCL2": 0.7, "S2S_VDD_G3D": 0.01, "S1M_VDD_MIF": 0.29}  # each one's share


def joules(work, start_s, end_s):
    """`work` has the start, the end and the watts of each prefill and decode."""
    return IDLE_W * (end_s - start_s) + sum(watts * max(0, min(b, end_s) - max(a, start_s)) for a, b, watts in work)


def trace(work, start_s, end_s, rails=RAILS, microamps=-1.0, period_s=0.2, gauge_s=None, counts=1.0):
    """`microamps` is what the gauge reads for each µA. Every `gauge_s` it takes the mean since its last reading."""
    written, gauge_s = protos.Trace(), gauge_s or period_s
    descriptors = written.packet.add().power_rails.rail_descriptor
    for index, name in enumerate(rails):
        descriptors.add(index=index, rail_name=name)
    for tick in range(int((end_s - start_s) / period_s) + 1):
        now_ms = round(1000 * (start_s + tick * period_s))
        used = joules(work, start_s, now_ms / 1000)
        packet = written.packet.add(timestamp=now_ms * 10**6)
        for index, share in enumerate(rails.values()):
            packet.power_rails.energy_data.add(index=index, timestamp_ms=now_ms, energy=round(1e9 + 1e6 * share * used))
        read_s = now_ms / 1000 // gauge_s * gauge_s
        amps = joules(work, read_s - gauge_s, read_s) / gauge_s / VOLTS * (1 + 0.004 * (read_s / gauge_s % 3))
        battery = written.packet.add(timestamp=now_ms * 10**6).battery
        battery.current_ua = round(amps * 1e6 * microamps)
        battery.charge_counter_uah = round(3_240_000 - counts * used / VOLTS / 3600 * 1e6)
    return written.SerializeToString()


@contextmanager
def meter(phone, events=None, **options):
    """Gives the phone a `perfetto`. `events` returns the worker's events, if they aren't in the phone's jobs."""
    (phone.root / "data/misc/perfetto-traces").mkdir(parents=True)
    (phone.root / "data/misc/perfetto-traces").chmod(0o777)
    ending = "touch /rig/ending; while [ -e /rig/ending ]; do sleep 0.02; done; cp /rig/trace $1; exit"
    phone.program("traced", f"trap '{ending}' TERM; while :; do sleep 0.05; done")
    phone.program("perfetto", "cat >/dev/null; trap '' HUP; traced $6 </dev/null >/dev/null 2>&1 & echo $!; sleep 0.2")
    over, marks, start_s = threading.Event(), {}, time.clock_gettime(time.CLOCK_BOOTTIME)

    def follow():
        while not over.wait(0.02):
            for line in (events or phone.events)().splitlines():
                with suppress(ValueError):
                    if '"us"' in line and ('"prefill"' in line or '"decode' in line):
                        event = json.loads(line)
                        marks[event["us"] / 1e6] = event["kind"]
            if (phone.root / "rig/ending").exists():
                times = sorted(at for at, kind in marks.items() if kind in ("prefill", "decode", "decoded"))
                watts = {"prefill": PREFILL_W, "decode": DECODE_W}
                work = [(a, b, watts.get(marks[a], 0)) for a, b in itertools.pairwise(times)]
                (phone.root / "rig/trace").write_bytes(
                    trace(work, start_s, time.clock_gettime(time.CLOCK_BOOTTIME), **options)
                )
                (phone.root / "rig/ending").unlink()

    following = in_background(follow)
    try:
        yield
    finally:
        over.set()
        following.result()
