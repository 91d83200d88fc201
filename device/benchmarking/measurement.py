"""Measuring one bundle on one device with LiteRT-LM. Each load is a new process, as it is for an app."""

import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from mobilize.device.benchmarking import accuracy, answer_check, drafting
from mobilize.device.benchmarking.pace import Pace, Timing, announcement, attention_tokens
from mobilize.device.benchmarking.recorder import Recorder
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.benchmarking.system_trace import system_trace
from mobilize.device.benchmarking.timekeeper import Timekeeper
from mobilize.device.results.result import Answer, Drafting, Run, Sustained, Thinking
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import IDLE_S, Event, RunnerJob, clean_reason
from mobilize.device.targets.readings import find_fallbacks
from mobilize.errors import BadInputError, PlatformError
from mobilize.tasks.answers import Labels
from mobilize.tasks.scoring import Cut, Manner, Reply, run_task

WARM_UP_TOKENS = 16

# The runner repeats or cuts this to each prompt's length. A model continues plain prose with ordinary tokens.
PASSAGE = (
    "The river left the hills in early spring and ran through the town where the old mill still turned. People came "
    "down to the bridge in the evening to watch the boats, and the children counted the lamps as they were lit one "
    "after another along the bank. Nobody could say who had built the first house there, but every family had a story "
    "about it and told that story to anyone who would stay for supper\n"
)

THINKING_PROMPTS = (
    "A train leaves at 9:40 and the trip takes 2 hours and 35 minutes. When does it arrive?",
    "I have 3 boxes of 12 eggs and use 7 eggs a week. For how many whole weeks do they last?",
    "Write a Python function that tells whether a string is a palindrome.",
    "Anna is taller than Ben, and Carl is shorter than Ben. Who is the shortest?",
    "Write a two-sentence message that tells my neighbour that her parcel is with me.",
)


def read_run(events: list[Event], recorder: Timekeeper, prompt: int, decode_tokens: int) -> Run:
    """The figures of a `generate` step. A run that decoded too few tokens is an error."""
    by_kind = {event["kind"]: event for event in events}
    start, decode, end = (recorder.seconds(by_kind[kind]) for kind in ("prefill", "decode", "decoded"))
    times = [recorder.seconds(event) for event in events if event["kind"] == "chunk"]
    decoded, reason = by_kind["counts"]["decoded"] or 0, by_kind["decoded"]["text"]
    if decoded < decode_tokens or not times:
        raise PlatformError(
            f"{recorder.result.device.serial} decoded {decoded} of the {decode_tokens} tokens asked for after a "
            f"prompt of {prompt}{'' if times else ', and no text'}{f' ({clean_reason(reason)})' if reason else ''}, "
            "so there is no speed to report. Check the bundle with `mobilize chat`."
        )
    return Run(
        prompt=prompt,
        prompt_tokens=by_kind["counts"]["prompt"],
        decode_tokens=decoded,
        start_s=start,
        prefill_s=recorder.phase(f"prefill {prompt}", start, decode),
        decode_s=recorder.phase(f"decode at {prompt}", decode, end),
        first_token_s=round(times[0] - start, 6),
        throttled=None,
        token_times_s=times,
    )


def sustained(runs: list[Run], seconds: float) -> Sustained:
    """Compares the last quarter of the runs with the first."""
    quarter = max(1, len(runs) // 4)
    first, last = (statistics.median(run.decode_tps for run in part) for part in (runs[:quarter], runs[-quarter:]))
    return Sustained(seconds=seconds, first_decode_tps=first, last_decode_tps=last, runs=runs)


def thinking_warnings(answers: list[Answer]) -> list[str]:
    if error := next((answer.error for answer in answers if answer.ending == "error"), None):
        return [f"A question with thinking on ended in an error: {error}"]
    if not any(answer.thought for answer in answers):
        return ["No reply held a thought, so this model may have no thinking mode."]
    return []


class Measurement:
    """Fills in the recorder's result as it goes, so that a failure doesn't lose earlier measurements."""

    def __init__(
        self, recorder: Recorder, engine: DeviceEngine, cache: str, settings: BenchSettings, tasks: accuracy.Tasks
    ) -> None:
        """`cache` is an empty folder on the device, in which the cold load writes its weight cache."""
        self.recorder, self.engine, self.cache, self.settings = recorder, engine, cache, settings
        self.result, self.progress, self.device = recorder.result, recorder.progress, recorder.device
        self._added_tokens = 0  # what the runtime puts in front of a prompt: a start token, or nothing
        self._timed_since_s = 0.0
        self.tasks, self._replies = tasks, list[tuple[Reply, Cut]]()

    def run(self) -> None:
        settings, repeating = self.settings, self.recorder.repeating
        try:
            repeating("cold load", self._load_cold)
            if settings.check:
                repeating("check of answers", self._check)
            repeating("timed runs", self._time)
            if settings.draft_prompts and self.engine.bundle.guesses:
                repeating("prompts for the drafter", self._draft)
            if settings.think:
                repeating("questions with thinking", self._think)
            if missing := max(0, settings.repeats - len(self.result.load.warm_runs_s)):
                with self.progress.task("warm load", missing) as advance:
                    for _ in range(missing):
                        repeating("warm load", self._load_warm)
                        advance(1)
            if self.tasks:  # last, because they can heat the phone for an hour
                repeating("tasks", self._score)
        finally:
            if self.engine.backend == "gpu":
                self.result.fallbacks = find_fallbacks(self.result.log)

    @contextmanager
    def _loaded(self, cold: bool = False, decode_tokens: int = 0) -> Iterator[RunnerJob]:
        recorder = self.recorder
        with recorder.job(recorder.runner.worker(IDLE_S + self.settings.cooldown), self.settings.timeout) as job:
            first, *_, last = self.engine.load(job, self.cache, decode_tokens)
            took = recorder.phase("cold load" if cold else "warm load", recorder.seconds(first), recorder.seconds(last))
            recorder.note_conditions(job)
            recorder.require_awake(recorder.seconds(first))
            if cold:
                self.result.load.cold_s = took
            else:
                self.result.load.warm_runs_s.append(took)
            yield job
            job.step("quit")
            job.wait()

    def _load_cold(self) -> None:
        if self.result.repeated:  # the try before has written all or a part of it
            self.device.transport.remove(self.cache)
            self.device.transport.make_folder(self.cache)
        self.recorder.cool_down(None, self.settings.cooldown)
        with self.progress.task("cold load"), self._loaded(cold=True) as job:
            pass
        self.result.load.cold_peak_bytes = job.peak_rss or None

    def _load_warm(self) -> None:
        with self._loaded():
            pass

    def _check(self) -> None:
        if self.result.device.kind == "host" and self.engine.backend == "cpu":
            return  # this computer's CPU is what the others are compared with
        try:
            host = answer_check.host_answers(
                self.engine,
                self.result.model.sha256,
                self.settings.timeout,
                self.progress,
                self.device.transport.interrupted,
            )
        except PlatformError as error:
            self.result.check = answer_check.without_reference(str(error))
            return
        asked = answer_check.questions(self.engine.context)
        with self.progress.task("check", len(asked)) as advance, self._loaded():
            start_s = self.recorder.now_s
            answers = answer_check.answer_all(self.engine, advance)
            self.recorder.phase("check", start_s, self.recorder.now_s)
        self.result.check = answer_check.judge(asked, host, answers)

    def _time(self) -> None:
        settings, recorder, result = self.settings, self.recorder, self.result
        self._timed_since_s = since_s = self._timed_since_s or recorder.now_s + 1e-6
        job, gpu_resident = None, None
        try:
            with (
                system_trace(self.device, result) if settings.system_trace else nullcontext(),
                self._loaded(decode_tokens=settings.decode) as job,
            ):
                self._run_prompts(job)
                gpu_resident = recorder.gpu_resident_bytes(job, since_s)
                if settings.sustain:
                    self._sustain(job, result.setup.prompts[0])
        finally:
            result.cores = recorder.cores
            result.memory = recorder.peaks(since_s, max(job.peak_rss if job else 0, result.memory.peak_bytes or 0))
            if job and gpu_resident is None:  # the runs failed, and Mali's share needs no live process
                with suppress(PlatformError):
                    gpu_resident = recorder.gpu_resident_bytes(job, since_s)
            result.memory.gpu_resident_bytes = gpu_resident

    def _run_prompts(self, job: RunnerJob) -> None:
        settings, runs = self.settings, self.result.runs
        prompts = [prompt for prompt in self.result.setup.prompts for _ in range(settings.repeats)]
        tokens = [prompt + settings.decode for prompt in prompts]
        left = prompts[len(runs) :]
        with self.progress.task("speed", sum(tokens), "tokens") as advance:
            advance(sum(tokens[: len(runs)]))
            warm_up = self._warm_up(job, min(WARM_UP_TOKENS, prompts[0]))
            pace = Pace(left, settings.decode, warm_up, attention_tokens(self.engine.bundle))
            announce_at = 0 if pace.can_announce else 1
            with pace.shown(job, self.progress, advance):
                for index, prompt in enumerate(left):
                    if index == announce_at:
                        self._announce(pace.seconds_left)
                    self.recorder.cool_down(job, settings.cooldown)
                    runs.append(self._collect(job, self._submit(job, prompt), prompt))

    def _announce(self, runs_s: float) -> None:
        settings, loads = self.settings, self.result.load.warm_runs_s
        loads_s = max(settings.think, settings.repeats - len(loads)) * loads[-1]
        self.progress.announce(announcement(runs_s, loads_s, len(THINKING_PROMPTS), len(self.tasks), settings))

    def _warm_up(self, job: RunnerJob, tokens: int) -> Timing:
        """The first run pages the weights in, and on a GPU compiles its programs."""
        events = job.step("generate", tokens, PASSAGE)
        at = {event["kind"]: self.recorder.seconds(event) for event in events}
        self.recorder.phase("warm-up", at["step"], at["done"])
        counted = next(event["prompt"] for event in events if event["kind"] == "counts") or 0
        self._added_tokens = int(counted > tokens)
        return Timing.of(tokens, events)

    def _submit(self, job: RunnerJob, prompt: int) -> int:
        return job.submit("generate", max(1, prompt - self._added_tokens), PASSAGE)

    def _collect(self, job: RunnerJob, step: int, prompt: int) -> Run:
        with self.recorder.watching_heat(job) as statuses:
            events = list(job.follow(step))
        run = read_run(events, self.recorder, prompt, self.settings.decode)
        run.throttled = any(statuses) if statuses else None  # as in androidx.benchmark, anything above NONE
        run.screen_off = self.recorder.require_awake(run.start_s)
        return run

    def _sustain(self, job: RunnerJob, prompt: int) -> None:
        """Repeats the run with no pause, to show how the speed changes as the phone heats up."""
        self.recorder.cool_down(job, self.settings.cooldown)
        runs: list[Run] = []
        seconds, total = 0.0, max(1, round(self.settings.sustain))
        with self.progress.task("sustain", total) as advance:
            steps = deque([self._submit(job, prompt)])
            try:
                while steps:
                    if seconds < self.settings.sustain:  # one is always queued, so the phone never waits for the host
                        steps.append(self._submit(job, prompt))
                    runs.append(self._collect(job, steps.popleft(), prompt))
                    self.recorder.require_awake(runs[0].start_s)  # a phone that slept between two runs has cooled
                    before, seconds = seconds, runs[-1].token_times_s[-1] - runs[0].start_s
                    advance(min(total, int(seconds)) - min(total, int(before)))
            finally:
                self.result.sustained = sustained(runs, seconds) if runs else None

    def _draft(self) -> None:
        found, asked = Drafting(), drafting.prompts(self.settings.draft_prompts)
        with self.progress.task("drafter", len(asked)) as advance, self._loaded() as job:
            answer_check.ask(self.engine, PASSAGE, think=False, max_tokens=WARM_UP_TOKENS)
            for kind, prompt in asked:
                self.recorder.cool_down(job, self.settings.cooldown)
                start_s = self.recorder.now_s
                found.prompts += filter(None, [drafting.measure(self.engine, kind, prompt)])
                self.recorder.phase("drafter", start_s, self.recorder.now_s)
                self.recorder.note_conditions(job)
                self.recorder.require_awake(start_s)
                advance(1)
        self.result.drafting = found
        if left_out := len(asked) - sum(speed.prompts for speed in found.speeds):
            self.result.warnings.append(
                f"The drafter's speeds leave out {left_out} of {len(asked)} prompts, whose replies repeated "
                "themselves, were too short to time, or didn't fit."
            )

    def _think(self) -> None:
        thinking = self.result.thinking or Thinking(budget_s=self.settings.think_budget, answers=[])
        self.result.thinking, self.engine.limit_s = thinking, thinking.budget_s
        with self.progress.task("think", len(THINKING_PROMPTS)) as advance, self._loaded() as job:
            advance(len(thinking.answers))
            for prompt in THINKING_PROMPTS[len(thinking.answers) :]:
                self.recorder.cool_down(job, self.settings.cooldown)
                start_s = self.recorder.now_s
                answer = answer_check.ask(self.engine, prompt, think=True)
                self.recorder.phase("think", start_s, self.recorder.now_s)
                self.recorder.note_conditions(job)
                self.recorder.require_awake(start_s)
                thinking.answers.append(answer)
                advance(1)
        self.result.warnings += thinking_warnings(thinking.answers)

    def _score(self) -> None:
        settings, recorder, self.engine.limit_s = self.settings, self.recorder, 0
        manner = Manner(settings.tasks_think, settings.tasks_max_tokens, settings.tasks_temperature)
        labels = Labels(task.answer for task in self.tasks.values())
        with self.progress.task("tasks", len(self.tasks)) as advance, self._loaded():
            advance(len(self._replies))
            start_s = recorder.now_s
            for line, task in list(self.tasks.items())[len(self._replies) :]:
                try:
                    self._replies.append(run_task(self.engine, line, task, labels, manner))
                except BadInputError as error:  # it ends this result, which keeps its speeds
                    raise PlatformError(str(error)) from error
                recorder.tasks_done += 1
                advance(1)
            recorder.phase("tasks", start_s, recorder.now_s)
        accuracy.record(self.result, self._replies)
