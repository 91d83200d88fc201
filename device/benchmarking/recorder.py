"""Runs processes on a device through a live link, monitors the phone, and repeats what was disturbed."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from mobilize.device.benchmarking.timekeeper import SleptError, Timekeeper
from mobilize.device.results.result import Repeat, Result
from mobilize.device.runner.job import Event, ModelFailedError, Runner, RunnerJob, RunnerVanishedError
from mobilize.device.targets.base import Device
from mobilize.device.transport.local import LOCAL
from mobilize.errors import PlatformError
from mobilize.progress import Progress

CONDITIONS_PERIOD_S = 5.0  # dumpsys costs the phone tens of milliseconds
COOLDOWN_POLL_S = 2.0
ATTEMPTS = 3  # at one measurement
STAY_AWAKE = "Plug it in or unlock it, or turn on “Stay awake” in its Developer options."


class KeepsSleepingError(PlatformError):
    pass


class Recorder(Timekeeper):
    def __init__(self, device: Device, runner: Runner, result: Result, progress: Progress) -> None:
        super().__init__(result, device.sensors(), accepts_screen_off=False)
        self.device, self.runner, self.progress = device, runner, progress
        self._last_reading = time.monotonic()
        self._stays_hot = False
        self._boot = device.identity()

    @contextmanager
    def job(
        self, command: Sequence[str], timeout_s: float, take: Callable[[Event], None] = lambda event: None
    ) -> Iterator[RunnerJob]:
        """Run a process while the block lasts. Its events go to the timeline and to `take`, its log to the result."""

        def listen(events: list[Event]) -> None:
            for event in events:
                self.add_event(event)
                take(event)
            if time.monotonic() - self._last_reading > CONDITIONS_PERIOD_S:
                self.note_conditions(job)

        job = RunnerJob(self.runner, command, timeout_s, [sensor.path for sensor in self.sensors])
        job.listeners.append(listen)
        began = time.monotonic()
        try:
            with job:
                yield job
        finally:
            self.result.log += job.log
            if job.pid:
                with suppress(PlatformError):
                    self.add_log(self.device.system_log(job.pid, time.monotonic() - began))

    def repeating(self, what: str, measure: Callable[[], None], count_left: Callable[[], int] = lambda: 0) -> None:
        """Call `measure`, and call it again if the device slept or a restart of adbd killed its process.

        `count_left` gives the number of measurements that `measure` has yet to make. Whenever that has fallen, the
        failure is at a new measurement, which gets all its attempts.
        """
        failures = 0
        while True:
            left = count_left()
            try:
                return measure()
            except (SleptError, RunnerVanishedError) as error:
                serial = self.device.serial
                if self.device.identity() != self._boot:
                    raise ModelFailedError(
                        f"{serial} restarted during the {what}. If it does so again, this model or backend is too much "
                        "for it."
                    ) from error
                failures = failures + 1 if count_left() == left else 1
                if failures >= ATTEMPTS and isinstance(error, SleptError):
                    advice = "Keep it awake." if serial == LOCAL else STAY_AWAKE
                    raise KeepsSleepingError(
                        f"{serial} slept in {ATTEMPTS} tries in a row, so the times would be wrong. {advice}"
                    ) from error
                if failures >= ATTEMPTS:
                    raise
                repeat = Repeat(what=what, reason=getattr(error, "reason", "runner vanished"), at_s=self.now_s)
                # The last try is kept even with the screen off: its times are true, though the phone may be slower.
                self.accepts_screen_off |= repeat.reason == "screen off" and failures == ATTEMPTS - 1
                self.result.repeated.append(repeat)
                self.device.keep_awake()

    def note_conditions(self, job: RunnerJob | None) -> int | None:
        """Record the thermal status, temperatures, GPU memory and the state of power. Returns the thermal status."""
        self._last_reading = time.monotonic()
        conditions = self.device.conditions(job.pid if job else None)
        self.add_conditions(conditions)
        return conditions.thermal_status

    def cool_down(self, job: RunnerJob | None, limit_s: float) -> None:
        """Wait for thermal status NONE. A phone that fails to cool once is not waited for again."""
        status = self.note_conditions(job)
        if self.values("power.screen_on")[-1:] == [0]:
            self.device.keep_awake()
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
            self.warn_still_hot(limit_s)
