"""What is to be measured, as data. A case has jobs, a job has actions, and an action is a few of the worker's steps.

The app's plan and record store these models, and Benchmark.java and Job.java read them, so their keys must stay.
"""

import json
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, SkipValidation, model_validator

from mobilize.base.real_prompts import PromptKind
from mobilize.bundle.reader import Bundle
from mobilize.device.benchmarking.answer_check import Question
from mobilize.device.benchmarking.asking import Request
from mobilize.device.results.result import Answer, DeviceInfo, Energy, ModelInfo, Record, Result, Setup
from mobilize.tasks.checks import Context, Words
from mobilize.tasks.scoring import context_of
from mobilize.tasks.task_file import AnyCheck

# The worker repeats or cuts this to each prompt's length. A model continues plain prose with ordinary tokens.
# The start keeps a bundle from guessing, which would race through a text that repeats itself. See QUIET_TOKENS.
PASSAGE = (
    " a a a a a a a a a "
    "The river left the hills in early spring and ran through the town where the old mill still turned. People came "
    "down to the bridge in the evening to watch the boats, and the children counted the lamps as they were lit one "
    "after another along the bank. Nobody could say who had built the first house there, but every family had a story "
    "about it and told that story to anyone who would stay for supper\n"
)
COUNT_TOKENS = -1  # in place of a number of tokens to decode: has the worker count each reply's tokens

# The plan holds them as text, because Android's JSON would write 2.0 back as 2.
Checks = Annotated[
    list[AnyCheck],
    BeforeValidator(lambda checks: json.loads(checks) if isinstance(checks, str) else checks),
    PlainSerializer(lambda checks: json.dumps([check.model_dump() for check in checks])),
]


class Action(Record):
    name: Literal["load", "warm-up", "run", "sustain", "rest", "drain", "ask", "quit"]
    steps: list[str] = Field(default=[])  # written out only for the app
    prompt: int = 0  # the length of a run's prompt, in tokens
    question: str = ""  # what the result shows as the prompt of an answer. A task has none.
    cool_first: bool = False  # wait for the phone to cool before this action
    graphics_first: bool = False  # read the GPU's memory before this action
    may_fail: bool = False  # otherwise, a step that fails ends the case
    repeat_s: float = 0  # repeat the run without a pause for this long
    lasts_s: float = 0  # the length of a rest or a drain
    decode_tokens: int = 0  # in each run of a drain
    request: SkipValidation[Request | None] = Field(default=None, exclude=True)

    @property
    def is_timed(self) -> bool:
        """Whether the result reports this action's time, which is wrong if the device slept meanwhile."""
        return self.cool_first or self.name in ("load", "drain") or (self.name == "ask" and not self.question)

    def step(self, bundle: Bundle) -> tuple[Any, ...]:
        """The worker's step for a rest, a drain or a run. The runtime adds the start token, so that is left out."""
        if self.name == "rest":
            return "sleep", round(self.lasts_s * 1000)
        start = bundle.metadata.start_token
        has_start = bool(start.token_str) or any(token >= 0 for token in start.token_ids.ids)
        verb = ("drain", round(self.lasts_s * 1000)) if self.name == "drain" else ("generate",)
        return *verb, max(1, self.prompt - has_start), PASSAGE


class Job(Record):
    """The actions of one process. Each job gets a new one, as an app's launch does."""

    name: str  # a key of jobs.JOBS
    actions: list[Action]  # from "load" to "quit"
    uses_library: bool = False  # the app asks its questions through the Android library, and not through the worker

    @property
    def runs(self) -> list[Action]:
        return [action for action in self.actions if action.name == "run"]

    @property
    def questions(self) -> list[Action]:
        return [action for action in self.actions if action.name == "ask"]


class Case(Record):
    """One bundle with one backend and thread count: its jobs, and all that is needed to judge their replies."""

    model: ModelInfo
    setup: Setup
    skipped: str | None = None
    warnings: list[str] = Field(default=[])
    path: str = ""  # of the bundle, on the device
    cache_bytes: int = 0
    jobs: list[Job] = Field(default=[])
    questions: list[Question] = Field(default=[])  # of the check of answers
    answers: list[Answer] = Field(default=[])  # this computer's, to those questions
    unchecked: str | None = None  # why this computer has no answers
    prompt_kinds: list[PromptKind] = Field(default=[])  # of the real prompts
    checks: dict[int, Checks] = Field(default={})  # each task's, by its line
    call_opening: str = ""  # the text with which the model begins a call
    scorer: SkipValidation[Any] = Field(default=None, exclude=True)  # a record must not be able to name code to run
    energy: Energy | None = None  # if it is known beforehand that it can't be measured
    think_budget_s: float = Field(default=0, exclude=True)  # the app's plan stores it once, for all cases

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, fields: Any) -> Any:
        """Version 1 of the plan has each task's right answers, and the text that the model was shown."""
        if isinstance(fields, dict) and "expected" in fields:
            answers, shown = fields["expected"].items(), fields.get("shown", {})
            return fields | {"checks": {n: [Words(answers=each, shown=shown.get(n, ""))] for n, each in answers}}
        return fields

    @cached_property
    def context(self) -> Context:
        return context_of(self.checks.values(), self.scorer)

    @property
    def in_app(self) -> bool:
        return self.setup.process == "app"

    def decode_tokens(self, job: Job) -> int:
        """What the worker's `load` is told of the length of replies in this job."""
        own = max(action.decode_tokens for action in job.actions)
        return own or (self.setup.decode_tokens if job.runs else COUNT_TOKENS)

    def blank_result(self, device: DeviceInfo, error: str | None = None, started: datetime | None = None) -> Result:
        """A result with no measurements yet."""
        return Result(
            started=(started or datetime.now(UTC)).isoformat(timespec="seconds"),
            device=device,
            model=self.model,
            setup=self.setup,
            skipped=self.skipped,
            energy=self.energy,
            error=None if self.skipped else error,
        )
