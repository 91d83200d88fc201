"""What is to be measured, as data. A case has jobs, a job has actions, and an action is a few of the worker's steps.

The app's plan and record store these models, and Benchmark.java and Job.java read them, so their keys must stay.
"""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, SkipValidation

from mobilize.base.real_prompts import PromptKind
from mobilize.bundle.reader import Bundle
from mobilize.device.benchmarking.answer_check import Question
from mobilize.device.benchmarking.asking import Request
from mobilize.device.results.result import Answer, DeviceInfo, ModelInfo, Record, Result, Setup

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


class Action(Record):
    name: Literal["load", "warm-up", "run", "sustain", "ask", "quit"]
    steps: list[str] = Field(default=[])  # written out only for the app
    prompt: int = 0  # the length of a run's prompt, in tokens
    question: str = ""  # what the result shows as the prompt of an answer
    cool_first: bool = False  # wait for the phone to cool before this action
    graphics_first: bool = False  # read the GPU's memory before this action
    may_fail: bool = False  # otherwise, a step that fails ends the case
    repeat_s: float = 0  # repeat the run without a pause for this long
    request: SkipValidation[Request | None] = Field(default=None, exclude=True)

    @property
    def is_timed(self) -> bool:
        """Whether the result reports this action's time, which is wrong if the device slept meanwhile."""
        return self.cool_first or self.name == "load"

    def generate_step(self, bundle: Bundle) -> tuple[str, int, str]:
        """The worker's step for a run. The runtime puts the bundle's start token in front, so that one is left out."""
        start = bundle.metadata.start_token
        has_start = bool(start.token_str) or any(token >= 0 for token in start.token_ids.ids)
        return "generate", max(1, self.prompt - has_start), PASSAGE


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
    expected: dict[int, list[str]] = Field(default={})  # each task's right answers, by its line
    shown: dict[int, str] = Field(default={})  # the text of each task's messages, which its verdict depends on
    think_budget_s: float = Field(default=0, exclude=True)  # the app's plan stores it once, for all cases

    @property
    def in_app(self) -> bool:
        return self.setup.process == "app"

    def decode_tokens(self, job: Job) -> int:
        """What the worker's `load` is told of the length of replies in this job."""
        return self.setup.decode_tokens if job.runs else COUNT_TOKENS

    def blank_result(self, device: DeviceInfo, error: str | None = None, started: datetime | None = None) -> Result:
        """A result with no measurements yet."""
        return Result(
            started=(started or datetime.now(UTC)).isoformat(timespec="seconds"),
            device=device,
            model=self.model,
            setup=self.setup,
            skipped=self.skipped,
            error=None if self.skipped else error,
        )
