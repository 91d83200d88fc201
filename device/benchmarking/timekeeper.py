"""Builds a result's timeline from events and readings. It needs no device, so it also reads the app's record."""

import bisect
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from mobilize.device.results.result import Memory, Phase, Result, Series
from mobilize.device.runner.job import Event
from mobilize.device.targets.base import Conditions, Sensor, SystemLog
from mobilize.device.targets.readings import THERMAL_STATUS, parse_cores
from mobilize.errors import PlatformError

MEMORY = {"rss": "resident", "anon": "anonymous", "file": "file_backed", "swap": "swap", "available": "available"}
LEAST_SUSPEND_US = 10_000  # the runner reads its two clocks up to a millisecond apart


class Span(NamedTuple):
    start_s: float
    end_s: float


class Trial(NamedTuple):
    """When the phone rested and when the model worked, for energy.py."""

    rest: Span
    drain: Span
    prefills: list[Span]
    decodes: list[Span]
    prompt: int
    decoded_tokens: int
    screen_changed: bool = False


class SleptError(PlatformError):
    def __init__(self, serial: str, reason: Literal["suspended", "screen off"]) -> None:
        super().__init__(f"{serial} slept during a measurement, so the times would be wrong.")
        self.reason = reason


class Timekeeper:
    """Times are seconds on the device's clock, from its first event. A reading gets the time of the latest event."""

    def __init__(self, result: Result, sensors: Sequence[Sensor], accepts_screen_off: bool) -> None:
        self.result, self.sensors, self.accepts_screen_off = result, sensors, accepts_screen_off
        self.timeline = result.timeline
        self.now_s = 0.0  # the time of the latest event
        self.cores: list[int] | None = None  # those of the latest job
        self.trials: list[Trial] = []
        self._resumed_s: list[float] = []  # each time that the device came back from a suspend
        self._slept_us: int | None = None

    def seconds(self, event: Event) -> float:
        if self.timeline.origin_us is None:
            self.timeline.origin_us = event["us"]
        return float(event["us"] - self.timeline.origin_us) / 1e6

    def phase(self, name: str, start_s: float, end_s: float) -> float:
        """Add a phase to the timeline. Returns its length."""
        self.timeline.phases.append(Phase(name=name, start_s=start_s, end_s=end_s))
        return round(end_s - start_s, 6)

    def add_event(self, event: Event) -> None:
        at = self.seconds(event)
        self.now_s = max(self.now_s, at)
        self._note_suspend(at, event["slept_us"])
        self.cores = parse_cores(event.get("cores", "")) or self.cores
        if event["kind"] == "memory":
            for key, name in MEMORY.items():
                self._add(f"memory.{name}", "bytes", at, event[key])
        elif event["kind"] == "sensor":
            sensor = self.sensors[event["index"]]
            with suppress(ValueError):  # a core that is offline reads "<unknown>"
                self._add(sensor.name, sensor.unit, at, round(int(event["text"]) * sensor.scale, 3))

    def add_conditions(self, conditions: Conditions) -> None:
        self._add("thermal.status", "level", self.now_s, conditions.thermal_status)
        self._add("memory.gpu", "bytes", self.now_s, conditions.gpu_bytes)
        self._add("power.screen_on", "boolean", self.now_s, conditions.screen_on)
        self._add("power.battery_saver", "boolean", self.now_s, conditions.battery_saver)
        for kind, degrees in conditions.temperatures.items():
            self._add(f"temperature.{kind}", "°C", self.now_s, degrees)

    def add_log(self, log: SystemLog) -> None:
        self.result.log += log.text + "".join(f"{line}\n" for line in log.crash)
        self.result.crash = log.crash or self.result.crash

    def warn_still_hot(self, waited_s: float) -> None:
        status = THERMAL_STATUS[int(self.values("thermal.status")[-1])]
        self.result.warnings.append(
            f"The thermal status was still {status} after {waited_s:g} s, so the runs went ahead."
        )

    def peaks(self, since_s: float, peak_rss: int) -> Memory:
        def peak(name: str) -> int | None:
            return max(map(int, self.values(name, since_s)), default=None)

        return Memory(
            peak_bytes=peak_rss or None,
            anonymous_bytes=peak("memory.anonymous"),
            file_backed_bytes=peak("memory.file_backed"),
            swap_bytes=peak("memory.swap"),
            gpu_bytes=peak("memory.gpu"),
        )

    def values(self, name: str, since_s: float = 0) -> list[float]:
        series = self.timeline.series.get(name, Series(unit=""))
        return series.values[bisect.bisect_left(series.times_s, since_s) :]

    def was_throttled(self, start_s: float, end_s: float) -> bool | None:
        """Whether the thermal status was above NONE just before, during or just after, as in androidx.benchmark."""
        statuses = self._readings("thermal.status", start_s, end_s, earlier=1)
        return any(statuses) if statuses else None

    def screen_was_off(self, start_s: float, end_s: float) -> bool | None:
        """The reading before `start_s` doesn't count, because a screen that it finds off is turned on again."""
        screen_on = self._readings("power.screen_on", start_s, end_s, earlier=0)
        return not all(screen_on) if screen_on else None

    def screen_changed(self, start_s: float, end_s: float) -> bool:
        return len(set(self._readings("power.screen_on", start_s, end_s, earlier=0))) > 1

    def require_awake(self, start_s: float, end_s: float) -> None:
        if any(start_s < at <= end_s for at in self._resumed_s):
            raise SleptError(self.result.device.serial, "suspended")
        if self.screen_was_off(start_s, end_s) and not self.accepts_screen_off:
            raise SleptError(self.result.device.serial, "screen off")

    def _readings(self, name: str, start_s: float, end_s: float, earlier: int) -> list[float]:
        """The readings between two times, with the first after them and the last `earlier` ones before them."""
        series = self.timeline.series.get(name, Series(unit=""))
        first = bisect.bisect_right(series.times_s, start_s)
        last = bisect.bisect_left(series.times_s, end_s)
        return series.values[max(0, first - earlier) : last + 1]

    def _note_suspend(self, at: float, slept_us: int | None) -> None:
        """Record a suspend if the device's total time asleep, which every event carries, has grown."""
        if slept_us is not None:
            if self._slept_us is not None and slept_us - self._slept_us > LEAST_SUSPEND_US:
                self._resumed_s.append(at)
            self._slept_us = max(slept_us, self._slept_us or 0)

    def _add(self, name: str, unit: str, at: float, value: float | None) -> None:
        if value is not None:
            series = self.timeline.series.setdefault(name, Series(unit=unit))
            series.times_s.append(at)
            series.values.append(float(value) if isinstance(value, bool) else value)
