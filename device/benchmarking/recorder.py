"""Builds a result's timeline from the jobs that measure it, and monitors the phone's temperature."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from mobilize.device.results.result import Memory, Phase, Result, Series
from mobilize.device.runner.job import Event, Runner, RunnerJob
from mobilize.device.targets.base import Device
from mobilize.device.targets.readings import THERMAL_STATUS
from mobilize.progress import Progress

CONDITIONS_PERIOD_S = 5.0  # dumpsys costs the phone tens of milliseconds
COOLDOWN_POLL_S = 2.0
MEMORY = {"rss": "memory.resident", "anon": "memory.anonymous", "file": "memory.file_backed", "swap": "memory.swap"}


class Recorder:
    def __init__(self, device: Device, runner: Runner, result: Result, progress: Progress) -> None:
        self.device, self.runner, self.result, self.progress = device, runner, result, progress
        self.timeline = result.timeline
        self.sensors = device.sensors()
        self.now_s = 0.0  # the device's time, as of its latest event
        self._last_reading = time.monotonic()
        self._stays_hot = False

    def seconds(self, event: Event) -> float:
        if self.timeline.origin_us is None:
            self.timeline.origin_us = event["us"]
        return float(event["us"] - self.timeline.origin_us) / 1e6

    @contextmanager
    def job(self, command: Sequence[str], timeout_s: float) -> Iterator[RunnerJob]:
        job = RunnerJob(self.runner, command, timeout_s, [sensor.path for sensor in self.sensors], self._record)
        try:
            with job:
                yield job
        finally:
            self.result.log += job.log

    def phase(self, name: str, start_s: float, end_s: float) -> float:
        self.timeline.phases.append(Phase(name=name, start_s=start_s, end_s=end_s))
        return round(end_s - start_s, 6)

    def note_conditions(self, job: RunnerJob | None) -> int | None:
        """Record the thermal status, temperatures and GPU memory. Returns the thermal status."""
        self._last_reading = time.monotonic()
        conditions = self.device.conditions(job.pid if job else None)
        self._add("thermal.status", "level", self.now_s, conditions.thermal_status)
        self._add("memory.gpu", "bytes", self.now_s, conditions.gpu_bytes)
        for kind, degrees in conditions.temperatures.items():
            self._add(f"temperature.{kind}", "°C", self.now_s, degrees)
        return conditions.thermal_status

    def cool_down(self, job: RunnerJob | None, limit_s: float) -> None:
        """Wait for thermal status NONE. A phone that fails to cool once is not waited for again."""
        status = self.note_conditions(job)
        if not status or self._stays_hot:
            return
        deadline = time.monotonic() + limit_s
        with self.progress.task("cool down"):
            while status and (left := deadline - time.monotonic()) > 0:
                self.device.transport.pause(min(COOLDOWN_POLL_S, left))
                if job:
                    job.read_events()
                status = self.note_conditions(job)
        if status:
            self._stays_hot = True
            self.result.warnings.append(
                f"The thermal status was still {THERMAL_STATUS[status]} after {limit_s:g} s, so the runs went ahead."
            )

    @contextmanager
    def watching_heat(self, job: RunnerJob | None) -> Iterator[list[float]]:
        """Yields a list that, after the block, holds every thermal status from just before it to just after."""
        statuses: list[float] = []
        before = max(0, len(self._values("thermal.status")) - 1)
        yield statuses
        self.note_conditions(job)
        statuses += self._values("thermal.status")[before:]

    def peaks(self, since_s: float, peak_rss: int) -> Memory:
        def peak(name: str) -> int | None:
            series = self.timeline.series.get(name, Series(unit="bytes"))
            values = (int(value) for at, value in zip(series.times_s, series.values, strict=True) if at >= since_s)
            return max(values, default=None)

        return Memory(
            peak_bytes=peak_rss or None,
            anonymous_bytes=peak("memory.anonymous"),
            file_backed_bytes=peak("memory.file_backed"),
            swap_bytes=peak("memory.swap"),
            gpu_bytes=peak("memory.gpu"),
        )

    def _record(self, job: RunnerJob, events: list[Event]) -> None:
        for event in events:
            at = self.seconds(event)
            self.now_s = max(self.now_s, at)
            if event["kind"] == "memory":
                for key, name in MEMORY.items():
                    self._add(name, "bytes", at, event[key])
            elif event["kind"] == "sensor":
                sensor = self.sensors[event["index"]]
                with suppress(ValueError):  # a core that is offline reads "<unknown>"
                    self._add(sensor.name, sensor.unit, at, round(int(event["text"]) * sensor.scale, 3))
        if time.monotonic() - self._last_reading > CONDITIONS_PERIOD_S:
            self.note_conditions(job)

    def _values(self, name: str) -> list[float]:
        return self.timeline.series[name].values if name in self.timeline.series else []

    def _add(self, name: str, unit: str, at: float, value: float | None) -> None:
        if value is not None:
            series = self.timeline.series.setdefault(name, Series(unit=unit))
            series.times_s.append(at)
            series.values.append(value)
