"""The energy of a prefill and of a decoded token, above the phone's idle draw.

A battery's gauge is far too slow to follow one prefill. So there are two *trials*, each a rest and then a *drain* of
the same length: one drain repeats a prefill, and the other a decode. Each holds a little of the other's work, so the
two give two equations for the two powers.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mobilize.device.benchmarking.meter import Curve, Readings, Source, UnknownEnergyError, metering, total
from mobilize.device.benchmarking.timekeeper import Span, Timekeeper, Trial
from mobilize.device.results.result import Energy, Result, Spread
from mobilize.device.targets.base import Device
from mobilize.device.targets.phone import Phone

SECONDS: dict[Source, float] = {"rails": 6, "battery": 24}  # of each rest and each drain
SETTLING = 1 / 3  # of each is left out, since a gauge averages over its last seconds
PARTS = 3  # the rest is cut into so many, each of which gives an estimate
LEAST_W = 0.1
MOST_SCATTER = 0.3  # of the median, between the estimates and between the two rests
LEAST_CONTRAST = 0.2  # the determinant of the shares of time that the two drains give to prefills and to decoding
NOMINAL_VOLTS = 3.85
UNLOCK = "Unlock the phone, and give its screen a timeout of several minutes."
LONGER = "Close other apps, and give a longer --energy, such as 2m."


@contextmanager
def measuring(source: Source | None, device: Device, clock: Callable[[], Timekeeper | None]) -> Iterator[None]:
    """Meter the block. `clock` then gives what has kept its trials, whose result gets the energy."""
    if not (source and isinstance(device, Phone)):
        yield
        return
    with metering(device) as readings:
        yield
        device.transport.pause(1)  # for a last reading
    if kept := clock():
        kept.result.energy = measure(source, readings, kept.trials, kept.result)


def measure(source: Source, readings: Readings, trials: Sequence[Trial], result: Result) -> Energy:
    """Works out the energy, and adds the power to the result's timeline."""
    try:
        if len(trials) < 2:
            raise UnknownEnergyError("The run ended before it was measured. Run it again.")
        if any(trial.screen_changed for trial in trials):
            raise UnknownEnergyError(f"The screen went off while it was measured. {UNLOCK}")
        span = trials[0].rest.start_s, trials[-1].drain.end_s
        rails = readings.rail_watts((result.timeline.origin_us or 0) / 1e6) if source == "rails" else {}
        if source == "rails" and not readings.has_rails:
            raise UnknownEnergyError("The phone's trace of its power rails was lost. Run it again.")
        watts = total(rails) if rails else readings.battery_watts(result, *span)
        named = {"energy.power": watts} | {f"rail.{name}": curve for name, curve in rails.items()}
        result.timeline.series |= {name: curve.series("W", *span) for name, curve in named.items()}
        energy = _solve(watts, trials, source)
    except UnknownEnergyError as error:
        return Energy(unknown=str(error))
    capacity_ah = readings.gauges[0].capacity_ah
    energy.battery_j = capacity_ah and capacity_ah * 3600 * NOMINAL_VOLTS
    return energy


def _settled(span: Span) -> Span:
    return Span(span.start_s + SETTLING * (span.end_s - span.start_s), span.end_s)


def _share(spans: Sequence[Span], of: Span) -> float:
    overlaps = (min(span.end_s, of.end_s) - max(span.start_s, of.start_s) for span in spans)
    return sum(max(0, overlap) for overlap in overlaps) / (of.end_s - of.start_s)


def _solve(watts: Curve, trials: Sequence[Trial], source: Source) -> Energy:
    idles = [watts.mean(*_settled(trial.rest)) for trial in trials]
    if any(watts.changes(*_settled(trial.drain)) < PARTS for trial in trials) and source == "battery":
        raise UnknownEnergyError("The battery's gauge changes too seldom. Give a longer --energy, such as 3m.")
    edges = [np.linspace(*_settled(trial.drain), PARTS + 1) for trial in trials]
    estimates = []
    for parts in zip(*(itertools.starmap(Span, itertools.pairwise(each)) for each in edges), strict=True):
        pairs = list(zip(trials, parts, strict=True))
        shares = np.array([[_share(trial.prefills, part), _share(trial.decodes, part)] for trial, part in pairs])
        if np.linalg.det(shares) < LEAST_CONTRAST:
            raise UnknownEnergyError("The runs are too short to tell prefill from decoding. Give a higher --decode.")
        extra = [watts.mean(*part) - idle for part, idle in zip(parts, idles, strict=True)]
        estimates.append(np.linalg.solve(shares, extra))
    least = float(np.median(estimates, axis=0).min())
    if least < LEAST_W:
        raise UnknownEnergyError(f"The readings hardly rose while the model ran. {LONGER}")
    if abs(idles[0] - idles[1]) > MOST_SCATTER * least:
        raise UnknownEnergyError(f"The idle draw went from {idles[0]:.2g} W to {idles[1]:.2g} W. {LONGER}")
    if (scatter := (np.ptp(estimates, axis=0) / np.median(estimates, axis=0)).max()) > MOST_SCATTER:
        raise UnknownEnergyError(f"The power varied by {scatter:.0%} while the model ran. {LONGER}")
    prefilling, decoding = trials
    prefill_s = statistics.mean(span.end_s - span.start_s for span in prefilling.prefills)
    token_s = sum(span.end_s - span.start_s for span in decoding.decodes) / decoding.decoded_tokens
    return Energy(
        source=source,
        idle_w=statistics.mean(idles),
        prompt=prefilling.prompt,
        prefill_j=Spread.of([float(prefill_w) * prefill_s for prefill_w, _ in estimates]),
        token_j=Spread.of([float(decode_w) * token_s for _, decode_w in estimates]),
    )
