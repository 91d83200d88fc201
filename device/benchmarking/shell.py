"""Carries out a case's jobs in a shell process on a device, through a live link."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby

from mobilize.device.benchmarking import answer_check, energy
from mobilize.device.benchmarking.asking import ask
from mobilize.device.benchmarking.case import Action, Case, Job
from mobilize.device.benchmarking.jobs import JOBS, Planner, reader_of
from mobilize.device.benchmarking.pace import Pace, announcement
from mobilize.device.benchmarking.reader import JobReader
from mobilize.device.benchmarking.recorder import KeepsSleepingError, Recorder
from mobilize.device.benchmarking.system_trace import system_trace
from mobilize.device.results.result import Energy
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import IDLE_S, RunnerJob
from mobilize.errors import PlatformError
from mobilize.progress import SILENT, Advance


class Shell:
    """Fills in the recorder's result. `cache` is a folder on the device for the weight cache."""

    reader: JobReader  # of the job that is running
    _left: list[Action]  # of that job: what a new try has to carry out
    _advance: Advance  # moves that job's bar

    def __init__(self, recorder: Recorder, engine: DeviceEngine, cache: str, planner: Planner) -> None:
        self.recorder, self.engine, self.cache, self.planner = recorder, engine, cache, planner
        self.settings = planner.settings

    def measure(self, case: Case) -> None:
        recorder = self.recorder
        recorder.result.check = answer_check.without_reference(case.unchecked)
        for name, group in groupby(case.jobs, lambda job: job.name):
            with self._metered() if name == "energy" else nullcontext():
                self._run_jobs(case, name, list(group))

    @contextmanager
    def _metered(self) -> Iterator[None]:
        """An unplugged phone may not stay awake through a rest, and yet do so in all other jobs."""
        recorder = self.recorder
        try:
            with energy.measuring(self.planner.meter, recorder.device, lambda: recorder):
                yield
        except KeepsSleepingError:
            recorder.result.energy = Energy(unknown=f"The phone kept sleeping while it was measured. {energy.UNLOCK}")

    def _run_jobs(self, case: Case, name: str, jobs: Sequence[Job]) -> None:
        # A bar counts questions, or else processes. The timed runs draw bars of their own.
        progress = SILENT if jobs[0].runs else self.recorder.progress
        with progress.task(JOBS[name].label, len(jobs[0].questions or jobs)) as advance:
            for job in jobs:
                self.reader = reader_of(job, case, self.recorder)
                self._left = list(job.actions)
                self._advance = advance
                self.recorder.repeating(name, self._attempt, lambda: len(self._left))
                advance(0 if job.questions else 1)

    def _attempt(self) -> None:
        """Start a new process for the job, and carry out the actions that earlier tries have left."""
        reader, recorder, settings = self.reader, self.recorder, self.settings
        if reader.is_cold and recorder.result.repeated:  # the try before may have written a part of the cache
            recorder.device.transport.remove(self.cache)
            recorder.device.transport.make_folder(self.cache)
        is_traced = settings.system_trace and reader.job.runs
        try:
            with (
                system_trace(recorder.device, recorder.result) if is_traced else nullcontext(),
                recorder.job(recorder.runner.worker(IDLE_S + settings.cooldown), settings.timeout, reader.take) as job,
            ):
                self._perform_left(job)
        finally:
            reader.end()

    def _perform_left(self, job: RunnerJob) -> None:
        try:
            for name, actions in groupby(self._left.copy(), lambda action: action.name):
                if name == "run":
                    self._perform_runs(job, list(actions))
                else:
                    for action in actions:
                        self._perform(job, action)
        except PlatformError:
            self.reader.read_unfinished()
            if self.reader.job.runs and self.reader.gpu_resident_bytes is None:
                with suppress(PlatformError):  # on a Mali GPU, the reading needs no live process
                    self._read_graphics(job)
            raise

    def _perform_runs(self, job: RunnerJob, runs: Sequence[Action]) -> None:
        """Carry out the timed runs under a bar of tokens, and say how long the rest of the case will take."""
        reader, progress = self.reader, self.recorder.progress
        total = sum(run.prompt + self.settings.decode for run in reader.job.runs)
        pace = Pace.after_warm_up(reader, runs, self.engine.bundle)
        announce_before = runs[0] if pace.can_announce else runs[1]
        with progress.task(reader.label, total, "tokens") as advance, pace.shown(job, progress, advance):
            advance(total - sum(run.prompt + self.settings.decode for run in runs))
            for run in runs:
                if run is announce_before:
                    progress.announce(announcement(pace, reader, self.settings))
                self._perform(job, run)

    def _perform(self, job: RunnerJob, action: Action) -> None:
        reader, engine = self.reader, self.engine
        reply = None
        reader.begin(action)
        if action.cool_first:
            self.recorder.cool_down(job, self.settings.cooldown)
        if action.graphics_first:
            self._read_graphics(job)
        if action.request and action.name == "warm-up":
            ask(engine, action.request)
        elif action.request:
            reply = ask(engine, action.request)
        elif action.name == "load":
            engine.load(job, self.cache, reader.case.decode_tokens(reader.job))
        elif action.name == "quit":
            job.step("quit")
            job.wait()
        elif action.repeat_s:
            self._sustain(job, action)
        else:
            job.step(*action.step(engine.bundle))
        if action.is_timed:
            self.recorder.note_conditions(job)
        reader.read(*reader.actions[-1], reply)
        if action.name in ("load", "run"):
            self.planner.screen(reader.result)
        self._advance(1 if reply else 0)
        if action.name not in ("load", "warm-up", "rest", "quit"):  # a new try repeats these
            self._left.remove(action)

    def _sustain(self, job: RunnerJob, action: Action) -> None:
        """Repeat a run for `repeat_s`. One more is always queued, so the phone never waits for this computer."""
        recorder = self.recorder
        step = action.step(self.engine.bundle)
        total = max(1, round(action.repeat_s))
        queued = deque([job.submit(*step)])
        starts_s: list[float] = []
        seconds = 0.0
        with recorder.progress.task("sustain", total) as advance:
            while queued:
                if seconds < action.repeat_s:
                    queued.append(job.submit(*step))
                at = {event["kind"]: recorder.seconds(event) for event in job.follow(queued.popleft())}
                starts_s.append(at["prefill"])
                recorder.note_conditions(job)
                recorder.require_awake(starts_s[0], at["done"])  # a phone that slept between two runs has cooled
                before, seconds = seconds, at["done"] - starts_s[0]
                advance(min(total, int(seconds)) - min(total, int(before)))

    def _read_graphics(self, job: RunnerJob) -> None:
        """Find how much of the GPU's memory also counts as resident. This holds the process up, so no run may be on."""
        gpu_bytes = int(max(self.recorder.values("memory.gpu", self.reader.began_s), default=0))
        if job.pid and gpu_bytes:
            self.reader.gpu_resident_bytes = self.recorder.device.gpu_resident_bytes(job.pid, gpu_bytes)
