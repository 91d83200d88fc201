"""A phone's power over time, from its power rails or its battery's current.

Perfetto reads both through Android's own services, which a shell can't ask by itself. Rails measure the chips, so they
work on a charger. Android documents the current in µA and positive for a charge, but makers also use mA and the other
sign. So the sign is dropped, and the unit is the one that gives a power that a phone can have.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from mobilize.device.benchmarking.system_trace import tracing
from mobilize.device.results.result import DeviceInfo, Result, Series
from mobilize.device.targets.base import Device
from mobilize.device.targets.phone import Phone
from mobilize.device.targets.readings import Gauge, parse_gauge

Source = Literal["rails", "battery"]
Values = NDArray[np.float64]

CONFIG = """
buffers { size_kb: 4096 }
data_sources { config { name: "android.power" android_power_config {
  battery_poll_ms: 200 collect_power_rails: true
  battery_counters: BATTERY_COUNTER_CURRENT battery_counters: BATTERY_COUNTER_CHARGE } } }
write_into_file: true
max_file_size_bytes: 67108864
duration_ms: 21600000
"""
PROBE_S = 0.7
CURRENT = "battery.current"
RAILS = ("CPU", "GPU|G3D|GFX")  # rails serve only if some have each of these in their names
PLAUSIBLE_W = (0.3, 30)  # of a phone that runs a model. The ends are under 1000 times apart, so only one unit fits.
# Many of their phones have two cells in series, and report one cell's voltage with the current through both.
TWO_CELL_MAKERS = ("oneplus", "oppo", "realme", "vivo", "iqoo")
ONE_CELL_LEAST_AH = 3.2  # one of two cells holds less
COUNTER_STEPS, COUNTER_AGREEMENT = 10, 1.4
UNPLUG = "Unplug it, and use adb over Wi-Fi."


class UnknownEnergyError(Exception):
    """The readings can't be trusted. The message has the reason and the fix."""


@dataclass(frozen=True)
class Curve:
    """A reading that holds from each of its times to the next."""

    times_s: Values
    values: Values

    def mean(self, start_s: float, end_s: float) -> float:
        if not (len(self.times_s) > 1 and self.times_s[0] <= start_s and end_s <= self.times_s[-1] + 1):
            raise UnknownEnergyError("The phone's readings don't cover the whole measurement. Run it again.")
        edges = np.clip(np.append(self.times_s, end_s), start_s, end_s)
        return float(np.diff(edges) @ self.values / (end_s - start_s))

    def within(self, start_s: float, end_s: float) -> Values:
        return self.values[(self.times_s >= start_s) & (self.times_s <= end_s)]

    def changes(self, start_s: float, end_s: float) -> int:
        return int(np.count_nonzero(np.diff(self.within(start_s, end_s))))

    def series(self, unit: str, start_s: float, end_s: float) -> Series:
        times = self.times_s[(self.times_s >= start_s) & (self.times_s <= end_s)]
        return Series(unit=unit, times_s=times.round(3).tolist(), values=self.within(start_s, end_s).round(4).tolist())


def _curve(samples: dict[float, float], origin_s: float) -> Curve:
    times = np.array(sorted(samples), float)
    return Curve(times - origin_s, np.array([samples[time] for time in sorted(samples)], float))


@dataclass
class Readings:
    """What a trace holds. Each table has its samples by their time, in seconds on the boot clock."""

    rails: dict[str, dict[float, float]] = field(default_factory=lambda: defaultdict(dict))  # in joules since boot
    current: dict[float, float] = field(default_factory=dict)
    charge: dict[float, float] = field(default_factory=dict)
    gauges: list[Gauge] = field(default_factory=list)  # before and after

    def add_trace(self, content: bytes) -> None:
        names = {}
        with suppress(DecodeError):
            for packet in protos.Trace.FromString(content).packet:
                for rail in packet.power_rails.rail_descriptor:
                    names[rail.index] = " ".join(filter(None, [rail.rail_name, rail.subsys_name]))
                for data in packet.power_rails.energy_data:
                    seconds = data.timestamp_ms / 1e3 or packet.timestamp / 1e9
                    self.rails[names.get(data.index, str(data.index))][seconds] = data.energy / 1e6
                for name, samples in {"current_ua": self.current, "charge_counter_uah": self.charge}.items():
                    if packet.battery.HasField(name):
                        samples[packet.timestamp / 1e9] = getattr(packet.battery, name)

    @property
    def has_rails(self) -> bool:
        return all(any(re.search(unit, name, re.IGNORECASE) for name in self.rails) for unit in RAILS)

    def rail_watts(self, origin_s: float) -> dict[str, Curve]:
        curves = {}
        for name, samples in self.rails.items():
            joules = _curve(samples, origin_s)
            watts = np.diff(joules.values) / np.diff(joules.times_s)
            if (watts < 0).any():
                raise UnknownEnergyError(f"The counter of the rail {name} went backwards. Run it again.")
            curves[name] = Curve(joules.times_s, np.append(watts, watts[-1] if len(watts) else 0))
        return curves

    def require_discharging(self) -> None:
        if any(gauge.is_overridden for gauge in self.gauges):
            raise UnknownEnergyError(
                "The battery's state has been overridden, which doesn't stop a charger. "
                "Run `adb shell dumpsys battery reset`, unplug the phone, and use adb over Wi-Fi."
            )
        if any(gauge.is_plugged for gauge in self.gauges):
            raise UnknownEnergyError(f"The phone is on a charger, and has no power rails for its CPU and GPU. {UNPLUG}")
        if not all(gauge.volts for gauge in self.gauges):
            raise UnknownEnergyError("The phone doesn't report the voltage of one cell. Use one with power rails.")

    def battery_watts(self, result: Result, start_s: float, end_s: float) -> Curve:
        """The battery's power. The times are those of the measurement, in which a model ran for half of the time."""
        self.require_discharging()
        origin_s = (result.timeline.origin_us or 0) / 1e6
        sampled = result.timeline.series.get(CURRENT, Series(unit=""))  # in the runner, which takes it for µA
        current = (
            _curve(self.current, origin_s)
            if self.current
            else Curve(np.array(sampled.times_s), np.array(sampled.values) * 1e3)
        )
        readings = current.within(start_s, end_s)
        if (readings > 0).any() and (readings < 0).any():
            raise UnknownEnergyError(f"The battery's current changed its direction, as on a charger. {UNPLUG}")
        volts = float(np.mean([gauge.volts or 0 for gauge in self.gauges]))
        raw = abs(current.mean(start_s, end_s))
        scale = next((each for each in (1e-6, 1e-3) if PLAUSIBLE_W[0] < raw * each * volts < PLAUSIBLE_W[1]), None)
        if scale is None:
            raise UnknownEnergyError(
                f"The battery's current reads {raw:,.0f}, which fits neither µA nor mA. Use a phone with power rails."
            )
        self._require_agreement(
            raw * scale * (end_s - start_s) / 3600, _curve(self.charge, origin_s), result.device, start_s, end_s
        )
        return Curve(current.times_s, abs(current.values) * scale * volts)

    def _require_agreement(
        self, drawn_ah: float, charge: Curve, device: DeviceInfo, start_s: float, end_s: float
    ) -> None:
        """Check the charge that the current adds up to against the battery's own counter, if that is fine enough."""
        gauge = self.gauges[0]
        is_checked = charge.changes(start_s, end_s) >= COUNTER_STEPS and bool(gauge.counter_ah)
        if is_checked:
            first, *_, last = charge.within(start_s, end_s)
            ratio = drawn_ah / max((1 - last / first) * (gauge.counter_ah or 0), 1e-9) if first else 0
            if not 1 / COUNTER_AGREEMENT < ratio < COUNTER_AGREEMENT:
                raise UnknownEnergyError(
                    f"The battery's current adds up to {ratio:.2g} times what its charge counter lost. "
                    "Use a phone with power rails."
                )
        may_have_two = (device.manufacturer or "").lower() in TWO_CELL_MAKERS
        if may_have_two and not (is_checked and (gauge.capacity_ah or 0) >= ONE_CELL_LEAST_AH):
            raise UnknownEnergyError(
                f"Phones by {device.manufacturer} may have two cells and report half of their power. Give a longer "
                "--energy, so that the charge counter can confirm it, or use a phone with power rails."
            )


def total(curves: dict[str, Curve]) -> Curve:
    times = np.array(sorted(set(itertools.chain.from_iterable(curve.times_s for curve in curves.values()))))
    held = (c.values[(np.searchsorted(c.times_s, times, "right") - 1).clip(0)] for c in curves.values())
    return Curve(times, np.sum(list(held), axis=0))


@contextmanager
def metering(phone: Phone) -> Iterator[Readings]:
    """Yields readings that are filled in when the block has ended."""
    readings = Readings(gauges=[_gauge(phone)])
    with tracing(phone, CONFIG, "power") as trace:
        yield readings
    readings.add_trace(trace.content)
    readings.gauges.append(_gauge(phone))


def _gauge(phone: Phone) -> Gauge:
    return parse_gauge(phone.transport.shell("dumpsys battery").text)


def find_source(device: Device, info: DeviceInfo, in_app: bool) -> Source:
    """Raises if the device has no source that can be used now."""
    if not isinstance(device, Phone) or info.virtual:
        raise UnknownEnergyError("Only a real phone has a meter. Measure on one.")
    readings = Readings(gauges=[_gauge(device)])
    with tracing(device, CONFIG, "power") as trace:
        device.transport.pause(0 if trace.problem else PROBE_S)
    readings.add_trace(trace.content)
    if readings.has_rails:
        return "rails"
    readings.require_discharging()
    if not (any(readings.current.values()) or (not in_app and CURRENT in (each.name for each in device.sensors()))):
        raise UnknownEnergyError(
            "The phone gives neither power rails nor its current. Use one with Android 11 or later."
        )
    return "battery"
