"""Reads the record that the app writes, and passes each job's events on to the reader of that job."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from mobilize.chat.chat import CONTEXT_FULL
from mobilize.chat.conversation import RefusedError
from mobilize.chat.reply import Chunk, chunks_of
from mobilize.device.benchmarking import answer_check
from mobilize.device.benchmarking.asking import Reply
from mobilize.device.benchmarking.in_app.plan import SCHEMA, Plan
from mobilize.device.benchmarking.jobs import reader_of
from mobilize.device.benchmarking.reader import JobReader, Step, ended_steps
from mobilize.device.benchmarking.timekeeper import Timekeeper
from mobilize.device.results.result import Battery, DeviceInfo, Repeat, Result
from mobilize.device.runner.job import SIGKILL, Event, clean_reason, exit_error, is_the_models_fault
from mobilize.device.targets import readings
from mobilize.device.targets.base import Conditions, Sensor, SystemLog
from mobilize.errors import PlatformError
from mobilize.tasks.scorer import Scorer
from mobilize.tasks.scoring import Heard, opened_thought


class DamagedRecordError(PlatformError):
    """The file is not as the app wrote it."""


class RecordReader:
    """Reads a record line by line, so that a run can be followed while the app is still writing it."""

    def __init__(self, serial: str, scorer: Scorer | None) -> None:
        self.serial, self._scorer = serial, scorer
        self.device = DeviceInfo(serial=serial)
        self.plan: Plan | None = None
        self.error: str | None = None  # one that belongs to no case
        self.ended = False
        self._cases: dict[int, _CaseReader] = {}
        self._current: _CaseReader | None = None
        self._lines = 0

    @property
    def running(self) -> JobReader | None:
        """The reader of the job that the app is at."""
        return self._current.reader if self._current else None

    @property
    def clock(self) -> Timekeeper | None:
        """That of the latest case."""
        return next((case.clock for case in reversed(self._cases.values())), None)

    @property
    def doing(self) -> str:
        return self.running.job.name if self.running else "start the app"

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
            for case in self.plan.cases:
                case.scorer = self._scorer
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
        """A result for each case of the plan. A case that the record doesn't finish gets the error `cut_short`."""
        if self._current:
            with self._checking():
                self._current.close(cut_short)
        return [
            self._cases[index].result
            if index in self._cases
            else case.blank_result(self.device, self.error or cut_short)
            for index, case in enumerate(self.plan.cases if self.plan else ())
        ]


def _device(serial: str, event: Event) -> DeviceInfo:
    device = readings.describe(serial, event["properties"], meminfo="", battery="")
    battery = Battery.model_validate(event["battery"]) if "battery" in event else None
    return device.model_copy(update={"ram_bytes": int(event["ram_bytes"]) or None, "battery": battery})


class _CaseReader:
    """Reads one case. A job's figures wait until it has ended, because the app may still leave it out as disturbed."""

    def __init__(self, plan: Plan, opening: Event, device: DeviceInfo) -> None:
        self.plan = plan
        self.case = plan.cases[opening["index"]]
        self.case.think_budget_s = plan.think_budget_s
        self.result = self.case.blank_result(device, started=datetime.fromtimestamp(opening["started"], UTC))
        self.result.runtime = plan.runtimes.get(device.abi or "")
        self.result.warnings += self.case.warnings
        self.result.check = answer_check.without_reference(self.case.unchecked)
        names = {path: posixpath.basename(posixpath.dirname(path)) for path in opening["sensors"]}
        sensors = [Sensor(f"frequency.{name}", path, "MHz", 1e-3) for path, name in names.items()]
        self.clock = Timekeeper(self.result, sensors, accepts_screen_off=True)  # the app repeats such a job itself
        self.reader: JobReader | None = None
        self.closed = False
        self._whole_jobs = 0
        self._repeat: Repeat | None = None
        self._pid = 0
        self._ending: Event | None = None  # of the running job's process

    def take(self, event: Event) -> None:
        reader = self.reader
        match event["kind"]:
            case "job":
                self._settle()
                self.reader = reader_of(self.case.jobs[event["index"]], self.case, self.clock)
                self.result.repeated += filter(None, [self._repeat])
                self._repeat = None
                self._pid = 0
                self._ending = None
            case "action" if reader and event["index"] == len(reader.actions):
                reader.begin(reader.job.actions[event["index"]])
            case "conditions":
                self.clock.add_conditions(Conditions(**{key: event[key] for key in event.keys() - {"kind"}}))
            case "graphics" if reader:
                gpu_bytes = event["bytes"] or None
                self.clock.add_conditions(Conditions(gpu_bytes=gpu_bytes))
                reader.gpu_resident_bytes = gpu_bytes if event["mali"] else None  # see Phone.gpu_resident_bytes
            case "stayed hot":
                self.clock.warn_still_hot(self.plan.cooldown_s)
            case "disturbed" if reader:
                self._repeat = Repeat(
                    what=reader.job.name,
                    reason="app hidden" if event["screen_on"] else "screen off",
                    at_s=self.clock.now_s,
                )
                self.reader = None
            case "died" | "hung":
                self._ending = self._ending or event
            case "log":
                self.result.log += event["stderr"]
                crash = readings.parse_crash(event["crashes"], self._pid)
                self.clock.add_log(SystemLog(readings.parse_log_lines(event["logcat"]), crash))
            case "error":
                self.close(event["text"])
            case "finished":
                self.close(None)
            case kind if reader:
                self.clock.add_event(event)
                reader.take(event)
                if kind == "start":
                    self._pid = event["pid"]
                elif kind == "exit":
                    self._ending = event
            case kind:
                raise ValueError(kind)

    def close(self, error: str | None) -> None:
        self._settle()
        self.closed = True
        self.result.error = self.result.error or error
        if not self.result.error and self._whole_jobs != len(self.case.jobs):
            raise ValueError("a job is missing")

    def _settle(self) -> None:
        """Add the running job's figures to the result. What the app measured after a first failure is left out."""
        reader, self.reader = self.reader, None
        if reader and not self.result.error:
            try:
                self._read_job(reader)
            except PlatformError as error:
                self.result.error = str(error)
                self.result.model_failed = is_the_models_fault(error)

    def _read_job(self, reader: JobReader) -> None:
        whole_actions = 0
        try:
            for action, events in reader.actions:
                steps = ended_steps(events)
                failed = next((step for step in steps if step[-1]["kind"] == "failed"), None)
                if failed and not action.may_fail:
                    reader.read_unfinished()
                    message = f"LiteRT-LM failed to {failed[0]['text']} on {self.result.device.serial}"
                    raise RefusedError(message, clean_reason(failed[-1]["text"]))
                if failed or len(steps) >= len(action.steps):
                    reader.read(action, events, self._reply(steps) if action.name == "ask" else None)
                    whole_actions += 1
        finally:
            reader.end()
        self._require_clean_ending(reader.peak_rss)
        if whole_actions == len(reader.job.actions) and self._ending:
            self._whole_jobs += 1

    def _reply(self, steps: list[Step]) -> Reply:
        """Find in a question's steps what `asking.ask` would have returned."""
        cap, tasks = self.case.setup.context, self.case.setup.tasks
        heard = Heard()
        for event in (event for step in steps for event in step):
            if event["kind"] == "text":
                heard.chunks += opened_thought(event["text"])
            elif event["kind"] == "chunk":
                heard.chunks += chunks_of(json.loads(event["text"]))
            elif event["kind"] == "call":
                name, arguments = json.loads(event["text"])
                heard.chunks.append(Chunk("tool_call", name, json.loads(arguments)))
        latest = {event["kind"]: event for event in steps[-1]}
        ending = latest.get("failed") or latest["decoded"]
        error = clean_reason(ending["text"]) if "failed" in latest or ending["text"] else None
        counts = {key: latest.get("counts", {}).get(key) or 0 for key in ("context", "prompt", "decoded")}
        stated = latest.get("ending", {}).get("text")  # by the library. The worker only counts.
        # The runtime has dropped the reply's thought from the context by the time that the worker counts it.
        fills_cap = cap and max(counts["context"], counts["prompt"] + counts["decoded"]) >= cap
        if stated == "BAD_REPLY":
            heard.fault = error
        elif CONTEXT_FULL.search(error) if error else stated == "CONTEXT_FULL" or fills_cap:
            heard.cut, heard.fault = "context full", error or f"The context of {cap} tokens is full."
        elif stated == "MAX_TOKENS" or (tasks is not None and counts["decoded"] >= tasks.max_tokens):
            heard.cut = "max_tokens"
        return Reply.of(heard, error)

    def _require_clean_ending(self, peak_rss: int) -> None:
        ending = self._ending or {}
        if ending.get("kind") == "hung":
            ending = {"reason": "silent"}
        elif ending.get("kind") == "died":
            # Android may not name the signal. A process that dies with no report of a crash has been killed.
            ending = {"signal": ending.get("signal") or (None if self.result.crash else SIGKILL)}
        elif not ending.get("code"):
            return
        process = f"The app's process for the model on {self.result.device.serial}"
        raise exit_error(process, ending, peak_rss, self.plan.timeout_s, "Its log may say why.")
