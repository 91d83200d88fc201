"""Computes a job's figures from the worker's events, whether they come live from a shell or from the app's record."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress

from mobilize.device.benchmarking.asking import Reply
from mobilize.device.benchmarking.case import Action, Case, Job
from mobilize.device.benchmarking.timekeeper import Span, Timekeeper, Trial
from mobilize.device.results.result import Answer, Run, Sustained
from mobilize.device.runner.job import BACKGROUND, Event, ModelFailedError, clean_reason
from mobilize.errors import PlatformError
from mobilize.tasks import scoring

Step = list[Event]  # from its `step` event to its `done` or `failed`

MEASURED_VERBS = ("load", "generate", "send")  # an action's other steps only prepare for these


def ended_steps(events: Sequence[Event]) -> list[Step]:
    """Split events into steps. A step whose start or end is missing is left out."""
    steps = []
    start = None
    for index, event in enumerate(events):
        if event["kind"] == "step":
            start = index
        elif event["kind"] in ("done", "failed") and start is not None:
            steps.append(list(events[start : index + 1]))
    return steps


class JobReader:
    """Fills in the result as a job goes, so that a failure doesn't lose earlier measurements.

    Whoever runs the job calls `begin` for each action, `take` for each event, `read` for each action that has ended,
    and `end` after each process. `on_reply` adds a job's own figures, and `label` names its questions on the timeline.
    """

    def __init__(
        self, job: Job, case: Case, clock: Timekeeper, label: str, on_reply: Callable[["JobReader"], None]
    ) -> None:
        self.job, self.case, self.clock, self.label, self._on_reply = job, case, clock, label, on_reply
        self.result = clock.result
        self.is_cold = job is case.jobs[0]  # the first load finds no weight cache
        self.actions: list[tuple[Action, list[Event]]] = []  # those that the latest process has begun, with events
        self.replies: list[Reply] = []
        self.judged: list[tuple[scoring.Reply, scoring.Cut]] = []  # the replies to tasks
        self.reply_step: Step = []  # the one that gave the latest reply
        self.began_s = clock.now_s + 1e-6  # just after the last event of the job before
        self.peak_rss = 0
        self.gpu_resident_bytes: int | None = None  # set by whoever runs the job, since no event has it

    @property
    def answers(self) -> list[Answer]:
        return [reply.answer for reply in self.replies]

    @property
    def has_all_replies(self) -> bool:
        return len(self.replies) == len(self.job.questions)

    def begin(self, action: Action) -> None:
        if action.name == "load":
            self.actions = []
        self.actions.append((action, []))

    def take(self, event: Event) -> None:
        self.peak_rss = max(self.peak_rss, event.get("rss") or 0, event.get("peak_rss") or 0)
        if event["kind"] not in (*BACKGROUND, "exit"):
            self.actions[-1][1].append(event)

    def read(self, action: Action, events: Sequence[Event], reply: Reply | None = None) -> None:
        """Add an action's figures to the result. Raises, and adds nothing, if a timed action was disturbed."""
        steps = ended_steps(events)
        steps = [step for step in steps if step[0]["text"] in MEASURED_VERBS] or steps[-1:]
        span = self.clock.seconds(steps[0][0]), self.clock.seconds(steps[-1][-1])
        if action.is_timed:
            self.clock.require_awake(*span)
        if action.name == "load" and self.is_cold:
            self.result.load.cold_s = self.clock.phase("cold load", *span)
        elif action.name == "load" and self.job.uses_library:  # which builds a weight cache of its own
            self.clock.phase("library's load", *span)
        elif action.name == "load":
            self.result.load.warm_runs_s.append(self.clock.phase("warm load", *span))
        elif action.name == "warm-up":
            self.clock.phase("warm-up", *span)
        elif action.name == "run":
            self.result.runs.append(self._run(action, steps[0]))
        elif action.name == "sustain":
            self.result.sustained = _sustained([self._run(action, step) for step in steps])
        elif action.name == "drain":
            self.clock.trials.append(self._trial(action, steps[0]))
        elif reply:
            self.clock.phase(self.label, *span)
            end = next((event for event in steps[-1] if event["kind"] == "decoded"), steps[-1][-1])
            reply.answer.prompt = action.question
            reply.answer.seconds = (end["us"] - steps[-1][0]["us"]) / 1e6
            self.replies.append(reply)
            self.reply_step = steps[-1]
            self._on_reply(self)

    def read_unfinished(self) -> None:
        """After a failure, keep the sustained runs that ended before it."""
        action, events = self.actions[-1]
        whole = [event for step in ended_steps(events) if step[-1]["kind"] == "done" for event in step]
        if action.name == "sustain" and whole:
            with suppress(PlatformError):  # the failure itself is the one to report
                self.read(action, whole)

    def end(self) -> None:
        """Add the figures of the process as a whole. They hold even if it failed."""
        if self.is_cold:
            self.result.load.cold_peak_bytes = self.peak_rss or None
        if self.job.runs:
            self.result.cores = self.clock.cores
            self.result.memory = self.clock.peaks(self.began_s, self.peak_rss)
            self.result.memory.gpu_resident_bytes = self.gpu_resident_bytes

    def _trial(self, action: Action, drain: Step) -> Trial:
        clock = self.clock
        rest = next(events for begun, events in self.actions if begun.name == "rest")
        resting, draining = (Span(clock.seconds(step[0]), clock.seconds(step[-1])) for step in (rest, drain))
        clock.require_awake(resting.start_s, draining.end_s)
        clock.phase("rest", *resting)
        clock.phase("prefills for energy" if action.decode_tokens == 1 else "decodes for energy", *draining)
        starts, turns, ends = (
            [clock.seconds(e) for e in drain if e["kind"] == k] for k in ("prefill", "decode", "decoded")
        )
        decoded = [event["decoded"] for event in drain if event["kind"] == "counts"]
        if not (decoded and all(decoded)):
            raise PlatformError(
                f"{self.result.device.serial} decoded nothing while its energy was measured. Run it again."
            )
        prefills, decodes = [*map(Span, starts, turns)], [*map(Span, turns, ends)]
        screen_changed = clock.screen_changed(resting.start_s, draining.end_s)
        return Trial(resting, draining, prefills, decodes, action.prompt, sum(decoded), screen_changed)

    def _run(self, action: Action, step: Step) -> Run:
        """The figures of a `generate` step. A run that decoded too few tokens is an error."""
        clock, wanted = self.clock, self.case.setup.decode_tokens
        by_kind = {event["kind"]: event for event in step}
        start, decode, end = (clock.seconds(by_kind[kind]) for kind in ("prefill", "decode", "decoded"))
        times = [clock.seconds(event) for event in step if event["kind"] == "chunk"]
        decoded = by_kind["counts"]["decoded"] or 0
        if decoded < wanted or not times:
            reason = by_kind["decoded"]["text"]
            details = ("" if times else ", and no text") + (f" ({clean_reason(reason)})" if reason else "")
            raise ModelFailedError(
                f"{self.result.device.serial} decoded {decoded} of the {wanted} tokens asked for after a prompt of "
                f"{action.prompt}{details}, so there is no speed to report. Check the bundle with `mobilize chat`."
            )
        return Run(
            prompt=action.prompt,
            prompt_tokens=by_kind["counts"]["prompt"],
            decode_tokens=decoded,
            start_s=start,
            prefill_s=clock.phase(f"prefill {action.prompt}", start, decode),
            decode_s=clock.phase(f"decode at {action.prompt}", decode, end),
            first_token_s=round(times[0] - start, 6),
            throttled=clock.was_throttled(start, clock.seconds(step[-1])),
            screen_off=clock.screen_was_off(start, clock.seconds(step[-1])),
            token_times_s=times,
        )


def _sustained(runs: list[Run]) -> Sustained:
    """Compare the last quarter of the runs with the first, to show how the speed changes as the phone heats up."""
    quarter = max(1, len(runs) // 4)
    first, last = (statistics.median(run.decode_tps for run in part) for part in (runs[:quarter], runs[-quarter:]))
    seconds = runs[-1].token_times_s[-1] - runs[0].start_s
    return Sustained(seconds=seconds, first_decode_tps=first, last_decode_tps=last, runs=runs)
