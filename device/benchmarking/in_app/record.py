"""Reads the record that the app writes, and computes the figures from it as `Measurement` does from a live job."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from mobilize.base.units import format_bytes
from mobilize.chat.chat import CONTEXT_FULL
from mobilize.chat.conversation import RefusedError
from mobilize.chat.reply import chunks_of
from mobilize.device.benchmarking import accuracy, answer_check
from mobilize.device.benchmarking.in_app.plan import SCHEMA, Action, Case, Job, Plan
from mobilize.device.benchmarking.measurement import read_run, sustained, thinking_warnings
from mobilize.device.benchmarking.timekeeper import Timekeeper
from mobilize.device.results.result import Answer, Battery, DeviceInfo, Repeat, Result, Run, Thinking
from mobilize.device.runner.job import BACKGROUND, SIGKILL, Event, clean_reason
from mobilize.device.targets import readings
from mobilize.device.targets.base import Conditions, Sensor
from mobilize.device.targets.readings import find_fallbacks
from mobilize.errors import PlatformError
from mobilize.tasks.answers import Labels
from mobilize.tasks.scoring import Cut, judge


class DamagedRecordError(PlatformError):
    """The file is not as the app wrote it."""


class RecordReader:
    """Takes a record's lines as they come."""

    def __init__(self, serial: str) -> None:
        self.serial, self.device = serial, DeviceInfo(serial=serial)
        self.plan: Plan | None = None
        self.error: str | None = None  # one that belongs to no case
        self.ended = False
        self._cases: dict[int, _CaseReader] = {}
        self._current: _CaseReader | None = None
        self._lines = 0

    @property
    def doing(self) -> str:
        return self._current.job.name if self._current and self._current.job else "start the app"

    @property
    def actions(self) -> list[tuple[Action, list[Event]]]:
        """Those that the running job has begun, each with the worker's events so far."""
        return self._current.actions if self._current else []

    def feed(self, line: bytes) -> None:
        self._lines += 1
        with self._checking():
            self._take(json.loads(line))

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise DamagedRecordError(
                f"The app's record from {self.serial} is damaged at line {self._lines}. Download or measure it again."
            ) from error

    def _take(self, event: Event) -> None:
        kind = event["kind"]
        if self._lines == 1:
            if event["schema"] > SCHEMA:
                raise DamagedRecordError(f"The record from {self.serial} is from a newer mobilize. Upgrade it.")
        elif kind == "plan":
            self.plan = Plan.model_validate(event["plan"])
        elif kind == "case" and self.plan and not self._current:
            self.device = _device(self.serial, event)
            self._current = self._cases[event["index"]] = _CaseReader(self.plan, event, self.device)
        elif self._current:
            self._current.take(event)
            self._current = None if self._current.closed else self._current
        elif kind == "error":
            self.error = event["text"]
        elif kind == "end":
            self.ended = True
        else:
            raise ValueError(kind)

    def results(self, cut_short: str) -> list[Result]:
        """One for each case of the plan. `cut_short` is the error of those that the record doesn't reach the end of."""
        if self._current:
            with self._checking():
                self._current.close(cut_short)
        return [
            self._cases[index].result
            if index in self._cases
            else unmeasured(case, self.device, self.error or cut_short)
            for index, case in enumerate(self.plan.cases if self.plan else ())
        ]


def unmeasured(case: Case, device: DeviceInfo, error: str | None, started: float | None = None) -> Result:
    when = datetime.now(UTC) if started is None else datetime.fromtimestamp(started, UTC)
    return Result(
        started=when.isoformat(timespec="seconds"),
        device=device,
        model=case.model,
        setup=case.setup,
        skipped=case.skipped,
        error=None if case.skipped else error,
    )


def _device(serial: str, event: Event) -> DeviceInfo:
    device = readings.describe(serial, event["properties"], meminfo="", battery="")
    battery = Battery.model_validate(event["battery"]) if "battery" in event else None
    return device.model_copy(update={"ram_bytes": int(event["ram_bytes"]) or None, "battery": battery})


class _CaseReader:
    """A job counts once it has ended, because until then the app may leave it out as disturbed."""

    def __init__(self, plan: Plan, opening: Event, device: DeviceInfo) -> None:
        self.plan, self.case = plan, plan.cases[opening["index"]]
        self.result = unmeasured(self.case, device, None, opening["started"])
        self.result.runtime = plan.runtimes.get(device.abi or "")
        self.result.warnings += self.case.warnings
        if self.case.unchecked:
            self.result.check = answer_check.without_reference(self.case.unchecked)
        names = {path: posixpath.basename(posixpath.dirname(path)) for path in opening["sensors"]}
        sensors = [Sensor(f"frequency.{name}", path, "MHz", 1e-3) for path, name in names.items()]
        self.clock = Timekeeper(self.result, sensors)
        self.closed, self._whole_jobs = False, 0
        self._repeat: Repeat | None = None
        self._begin(None)

    def _begin(self, job: Job | None) -> None:
        self.job: Job | None = job
        self.actions: list[tuple[Action, list[Event]]] = []
        self._since_s, self._pid, self._peak_rss = self.clock.now_s + 1e-6, 0, 0
        self._ending: Event | None = None
        self._on_mali = False
        self._at_limit: list[bool] = []  # for each task, whether its reply took all the tokens that it may

    def take(self, event: Event) -> None:
        match kind := event["kind"]:
            case "job":
                self._settle()
                self._begin(self.case.jobs[event["index"]])
                self.result.repeated += filter(None, [self._repeat])
                self._repeat = None
            case "action" if self.job and event["index"] == len(self.actions):
                self.actions.append((self.job.actions[event["index"]], []))
            case "conditions":
                self.clock.add_conditions(Conditions(**{key: event[key] for key in event.keys() - {"kind"}}))
            case "graphics":
                self.clock.add_conditions(Conditions(gpu_bytes=event["bytes"] or None))
                self._on_mali = event["mali"]
            case "stayed hot":
                self.clock.warn_still_hot(self.plan.cooldown_s)
            case "disturbed" if self.job:
                reason = "app hidden" if event["screen_on"] else "screen off"
                self._repeat = Repeat.model_validate(
                    {"what": self.job.name, "reason": reason, "at_s": self.clock.now_s}
                )
                self._begin(None)
            case "died" | "hung":
                self._ending = self._ending or event
            case "log":
                crash = readings.parse_crash(event["crashes"], self._pid)
                self.result.log += event["stderr"] + readings.parse_log_lines(event["logcat"])
                self.result.log += "".join(f"{line}\n" for line in crash)
                self.result.crash = crash or self.result.crash
            case "error":
                self.close(event["text"])
            case "finished":
                self.close(None)
            case _:
                self._take_from_worker(kind, event)

    def _take_from_worker(self, kind: str, event: Event) -> None:
        self.clock.add_event(event)
        self._peak_rss = max(self._peak_rss, event.get("rss") or 0, event.get("peak_rss") or 0)
        if kind == "start":
            self._pid = event["pid"]
        elif kind == "exit":
            self._ending = event
        elif kind not in BACKGROUND:
            self.actions[-1][1].append(event)

    def close(self, error: str | None) -> None:
        self._settle()
        result, self.closed = self.result, True
        result.error = result.error or error
        if not result.error and self._whole_jobs != len(self.case.jobs):
            raise ValueError("a job is missing")
        if self.case.setup.backend == "gpu":
            result.fallbacks = find_fallbacks(result.log)

    def _settle(self) -> None:
        """Only the first failure counts, and what the app measured after it is left out."""
        if self.job and not self.result.error:
            try:
                self._read_job(self.job)
            except PlatformError as error:
                self.result.error = str(error)
        self.job = None

    def _read_job(self, job: Job) -> None:
        result, clock = self.result, self.clock
        first = next((clock.seconds(events[0]) for _, events in self.actions if events), clock.now_s)
        if clock.resumed_s > first:
            raise PlatformError(f"{result.device.serial} slept during the {job.name}, so the times would be wrong.")
        if job.name == "cold load":
            result.load.cold_peak_bytes = self._peak_rss or None
        elif job.name == "timed runs":
            result.cores, result.memory = clock.cores, clock.peaks(self._since_s, self._peak_rss)
            result.memory.gpu_resident_bytes = result.memory.gpu_bytes if self._on_mali else None
        answers: list[Answer] = []
        if job.name == "questions with thinking":
            result.thinking = Thinking(budget_s=self.plan.think_budget_s, answers=[])
            answers = result.thinking.answers
        done = sum(self._read_action(job, action, events, answers) for action, events in self.actions)
        self._require_clean_ending()
        if done == len(job.actions) and self._ending:
            self._whole_jobs += 1
            if job.name == "check of answers":
                result.check = answer_check.judge(self.case.questions, self.case.answers, answers)
            elif job.name == "questions with thinking":
                result.warnings += thinking_warnings(answers)
            elif job.name == "tasks":
                self._score(answers)

    def _score(self, answers: list[Answer]) -> None:
        replies, labels = [], Labels(self.case.expected.values())
        for (line, expected), answer, at_limit in zip(self.case.expected.items(), answers, self._at_limit, strict=True):
            if answer.ending == "error":
                raise RefusedError(f"LiteRT-LM can't answer the task on line {line}", answer.error or "")
            shown = self.case.shown.get(line, "")
            cut: Cut = "context full" if answer.ending == "context full" else "max_tokens" if at_limit else None
            replies.append((judge(line, answer.thought, answer.text, expected, shown, labels, cut), cut))
        accuracy.record(self.result, replies)

    def _read_action(self, job: Job, action: Action, events: list[Event], answers: list[Answer]) -> bool:
        """Returns whether the record has all of it."""
        result, clock, steps = self.result, self.clock, list(_ended_steps(events))
        failed = next((step for step in steps if step[-1]["kind"] == "failed"), None)
        if failed and not action.may_fail:
            verb, reason = failed[0]["text"], clean_reason(failed[-1]["text"])
            raise RefusedError(f"LiteRT-LM failed to {verb} on {result.device.serial}", reason)
        if not failed and len(steps) < len(action.steps):
            return False
        span = clock.seconds(steps[-1][0]), clock.seconds(steps[-1][-1])
        if action.name == "load" and job.name == "cold load":
            result.load.cold_s = clock.phase("cold load", *span)
        elif action.name == "load":
            result.load.warm_runs_s.append(clock.phase("warm load", *span))
        elif action.name == "warm-up":
            clock.phase("warm-up", *span)
        elif action.name == "run":
            result.runs.append(self._run(action, steps[0]))
        elif action.name == "sustain":
            runs = [self._run(action, step) for step in steps]
            result.sustained = sustained(runs, runs[-1].token_times_s[-1] - runs[0].start_s)
        elif action.name == "ask":
            think = job.name == "questions with thinking"
            clock.phase("think" if think else "tasks" if job.name == "tasks" else "check", *span)
            answers.append(answer := self._answer(action, steps[-1], think))
            if job.name == "tasks" and (manner := self.case.setup.tasks):
                self._at_limit.append(any((event.get("decoded") or 0) >= manner.max_tokens for event in steps[-1]))
            if any(event["kind"] == "text" and event["text"].rstrip().endswith("<think>") for event in events):
                answer.text = f"<think>{answer.text}"  # the rendered prompt has opened a thought
        return True

    def _run(self, action: Action, events: list[Event]) -> Run:
        run = read_run(events, self.clock, action.prompt, self.case.setup.decode_tokens)
        statuses = self.clock.around("thermal.status", run.start_s, self.clock.seconds(events[-1]))
        run.throttled, run.screen_off = any(statuses) if statuses else None, False
        return run

    def _answer(self, action: Action, events: list[Event], think: bool) -> Answer:
        answer, latest = Answer(prompt=action.question), {event["kind"]: event for event in events}
        ending, cap = latest.get("failed") or latest["decoded"], self.case.setup.context
        answer.seconds = (ending["us"] - latest["step"]["us"]) / 1e6
        if "failed" in latest or ending["text"]:
            answer.error = clean_reason(ending["text"])
            answer.ending = "context full" if CONTEXT_FULL.search(answer.error) else "error"
        elif cap and _reach(latest["counts"]) >= cap:
            answer.ending, answer.error = "context full", f"The context of {cap} tokens is full."
        chunks = [chunk for e in events if e["kind"] == "chunk" for chunk in chunks_of(json.loads(e["text"]))]
        return answer_check.completed(answer, chunks, think, self.plan.think_budget_s if think else 0)

    def _require_clean_ending(self) -> None:
        ending, where = self._ending or {}, f"The app's process for the model on {self.result.device.serial}"
        if ending.get("kind") == "hung":
            raise PlatformError(
                f"{where} hung: it made no progress for {self.plan.timeout_s:g} s and was stopped. "
                "If the device is only slow, raise --timeout."
            )
        if ending.get("kind") == "exit" and ending["code"]:
            raise PlatformError(f"{where} ended with code {ending['code']}. Its log may say why.")
        if ending.get("kind") != "died":
            return
        if (signal := ending.get("signal")) != SIGKILL and (signal or self.result.crash):
            raise PlatformError(f"{where} crashed{f' with signal {signal}' if signal else ''}. Its log has more.")
        raise PlatformError(
            f"{where} was killed, most likely for running out of memory; it had reached "
            f"{format_bytes(self._peak_rss)}. Export with a smaller --ctx or a smaller quantization, or use a smaller "
            "model."
        )


def _ended_steps(events: list[Event]) -> Iterator[list[Event]]:
    start = 0
    for index, event in enumerate(events):
        if event["kind"] in ("done", "failed"):
            yield events[start : index + 1]
            start = index + 1


def _reach(counts: Event) -> int:
    """The tokens that the model held at the end of a reply. The context has no thought by the time it is counted."""
    return int(max(counts["context"] or 0, (counts.get("prompt") or 0) + (counts.get("decoded") or 0)))
