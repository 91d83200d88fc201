"""What a benchmark measured. docs/results.md lists the fields. None always means "not known"."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from mobilize.base.real_prompts import PROMPT_KINDS, PromptKind
from mobilize.device.results.figure import Figure
from mobilize.tasks.timing import percentile

Status = Literal["passed", "failed", "error", "skipped"]
ProbeVerdict = Literal["passed", "missed", "failed", "undecided"]
LeftOut = Literal["looped", "too short", "didn't fit", "failed"]
MeritName = Literal["accuracy", "speed", "memory", "size", "energy"]
Positive = Annotated[float, Field(gt=0)]

STANDARD_PROMPT, STANDARD_REPLY = 256, 128  # the tokens of the *standard reply*, for figures that need a whole one


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Battery(Record):
    percent: int | None
    charging: bool  # on any charger, which warms a phone
    saver: bool | None = None  # Battery Saver, which slows a phone


class DeviceInfo(Record):
    serial: str
    kind: Literal["android", "host"] = "android"
    model: str | None = None
    manufacturer: str | None = None
    soc: str | None = None
    os: str | None = None
    api_level: int | None = None
    abi: str | None = None
    ram_bytes: int | None = None
    battery: Battery | None = None
    virtual: bool = False  # an emulator, or a cloud's virtual device

    @property
    def name(self) -> str:
        if self.kind == "host":
            return "this computer"
        return f"{self.model} ({self.serial})" if self.model else self.serial


class ModelInfo(Record):
    name: str
    format: Literal["litertlm", "gguf"]
    size_bytes: int
    sha256: str
    predicted_peak_bytes: int | None = None
    cache_bytes: int | None = None  # of its weight cache

    @property
    def is_gguf(self) -> bool:
        return self.format == "gguf"


class RuntimeInfo(Record):
    name: str
    version: str | None
    sha256: str

    def __str__(self) -> str:
        return f"{self.name} {self.version or f'build {self.sha256[:8]}'}"


class TaskSetup(Record):
    sha256: str  # of the questions and their answers
    think: bool | None  # None is the bundle's default, here and for the temperature
    max_tokens: int
    temperature: float | None
    scorer: str | None = None  # the SHA-256 of the user's function that judges them


class Setup(Record):
    """What must be equal for two results to measure the same thing."""

    backend: str
    threads: int | None  # None is the runtime's default
    context: int | None
    prompts: list[int]
    decode_tokens: int
    process: Literal["shell", "app"] = "shell"  # Android gives an app other cores and less memory than a shell
    tasks: TaskSetup | None = None


class Spread(Record):
    median: float
    min: float
    max: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(median=statistics.median(values), min=min(values), max=max(values), count=len(values))


class Load(Record):
    cold_s: float | None = None
    cold_peak_bytes: int | None = None
    warm_runs_s: list[float] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warm_s(self) -> Spread | None:
        return Spread.of(self.warm_runs_s) if self.warm_runs_s else None


class Run(Record):
    """One prefill and the decode after it."""

    prompt: int  # the length asked for
    prompt_tokens: int = Field(gt=0)  # the length that the runtime counted
    decode_tokens: int = Field(gt=0)
    start_s: float
    prefill_s: Positive
    decode_s: Positive
    first_token_s: Positive
    throttled: bool | None
    screen_off: bool | None = None  # such a run is kept only if the screen can't be kept on
    token_times_s: list[float]

    @property
    def prefill_tps(self) -> float:
        return self.prompt_tokens / self.prefill_s

    @property
    def decode_tps(self) -> float:
        return self.decode_tokens / self.decode_s


class Speed(Record):
    """The runs at one prompt length."""

    prompt: int
    prefill_tps: Spread
    decode_tps: Spread
    first_token_s: Spread
    throttled_runs: int | None


class Memory(Record):
    """Peaks during the timed runs. They need not have come at the same moment."""

    peak_bytes: int | None = None
    anonymous_bytes: int | None = None
    file_backed_bytes: int | None = None
    swap_bytes: int | None = None
    gpu_bytes: int | None = None
    gpu_resident_bytes: int | None = None  # the part of gpu_bytes that the driver counts in peak_bytes too

    @property
    def total_bytes(self) -> int | None:
        """The peak with the GPU's memory, counted once. A phone's GPU takes its memory from the same RAM."""
        if self.peak_bytes is None:
            return None
        gpu = self.gpu_bytes or 0
        return max(self.peak_bytes + gpu - (self.gpu_resident_bytes or 0), gpu)


class Sustained(Record):
    seconds: float
    first_decode_tps: Positive
    last_decode_tps: Positive
    runs: list[Run]


class Answer(Record):
    prompt: str
    thought: str = ""
    text: str = ""
    seconds: float = 0
    ending: Literal["finished", "out of time", "context full", "error"] = "finished"
    error: str | None = None

    @property
    def answered(self) -> bool:
        """Whether the reply finished with some text. One that never closes its thought has none."""
        return self.ending == "finished" and bool(self.text.strip())


class Thinking(Record):
    budget_s: float
    answers: list[Answer]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def finished(self) -> int:
        return sum(answer.answered for answer in self.answers)


class TaskReply(Record):
    line: int  # of the task in its file
    outcome: Literal["correct", "wrong", "unclear", "no answer"]
    text: str  # the end of the reply
    difference: str | None = None  # from what was expected
    seconds: float | None = None  # from the question to the reply's end


class Accuracy(Record):
    replies: list[TaskReply] = Field(min_length=1)
    scoring: int = 1  # the version of the rules that judged them

    @computed_field  # type: ignore[prop-decorator]
    @property
    def correct(self) -> int:
        return sum(reply.outcome == "correct" for reply in self.replies)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def unclear(self) -> int:
        return sum(reply.outcome == "unclear" for reply in self.replies)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def percent(self) -> float:
        return 100 * self.correct / len(self.replies)

    def seconds_at(self, percent: float) -> float | None:
        return percentile((reply.seconds for reply in self.replies), percent)


class Energy(Record):
    """What the model takes above the phone's idle draw. If `unknown` is set, nothing else is."""

    unknown: str | None = None  # the reason, and the fix
    source: Literal["rails", "battery"] | None = None
    idle_w: float | None = None
    prompt: int | None = None  # the tokens of the prefill
    prefill_j: Spread | None = None
    token_j: Spread | None = None
    battery_j: float | None = None  # what a full battery holds

    @property
    def reply_j(self) -> Spread | None:
        """For the standard reply."""
        if not (self.prefill_j and self.token_j and self.prompt):
            return None
        prefills = STANDARD_PROMPT / self.prompt
        parts = ((getattr(self.prefill_j, key), getattr(self.token_j, key)) for key in ("min", "median", "max"))
        return Spread.of([prefills * prefill + STANDARD_REPLY * token for prefill, token in parts])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def replies_per_percent(self) -> float | None:
        return self.battery_j / 100 / self.reply_j.median if self.battery_j and self.reply_j else None


class Standing(Record):
    """A candidate's place in the choice for its phone."""

    rank: int  # from 1. The candidates that can be shipped come first.
    verdict: Literal["ship", "runner-up", "within budget", "ruled out", "not measured"]
    reason: str
    goal: list[MeritName]


class RealPrompt(Record):
    """A real prompt, and the reply that was timed."""

    kind: PromptKind
    prompt: str
    text: str
    error: str | None
    decode_tokens: int = Field(ge=0)
    decode_s: float = Field(ge=0)
    copied: float  # the share of the reply's phrases that are in the prompt
    throttled: bool | None
    left_out: LeftOut | None  # why its speed doesn't count. A reply that loops is too easy to guess.

    @model_validator(mode="after")
    def _counts_only_if_timed(self) -> Self:
        if not (self.left_out or (self.decode_tokens and self.decode_s)):
            raise ValueError("a reply that counts must have tokens and a time")
        return self


class RealSpeed(Record):
    """The replies to some real prompts, taken together."""

    prompts: int
    decode_tps: float
    throttled_prompts: int | None

    @classmethod
    def of(cls, prompts: Sequence[RealPrompt]) -> Self:
        heat = [each.throttled for each in prompts if each.throttled is not None]
        speed = sum(each.decode_tokens for each in prompts) / sum(each.decode_s for each in prompts)
        return cls(prompts=len(prompts), decode_tps=speed, throttled_prompts=sum(heat) if heat else None)


class Probe(Record):
    name: str
    expected: str
    host: str
    device: str
    verdict: ProbeVerdict


class AnswerCheck(Record):
    verdict: Literal["passed", "failed", "undecided"]
    reason: str
    probes: list[Probe] = []


class Repeat(Record):
    """A measurement that was disturbed, left out of the figures and made again."""

    what: str
    reason: Literal["suspended", "screen off", "app hidden", "runner vanished"]
    at_s: float


class Phase(Record):
    name: str
    start_s: float
    end_s: float


class Series(Record):
    unit: str
    times_s: list[float] = []
    values: list[float] = []


class Timeline(Record):
    origin_us: int | None = None  # on the device's clock, from which every other time is counted
    phases: list[Phase] = []
    series: dict[str, Series] = {}


class Result(Record):
    """One model on one device, with one backend and thread count."""

    started: str
    device: DeviceInfo
    model: ModelInfo
    setup: Setup
    runtime: RuntimeInfo | None = None
    error: str | None = None  # why it stopped; what was measured until then is kept
    model_failed: bool = False  # the error is the model's own on this device, as a crash is and a lost link isn't
    skipped: str | None = None
    dropped: bool = False  # a choice ruled it out early, so the rest was not measured
    standing: Standing | None = None
    failures: list[str] = []  # missed budgets
    figures: list[Figure] = []  # those that have a budget or a baseline
    warnings: list[str] = []
    fallbacks: list[str] = []  # the runtime's log lines about GPU work that ran on the CPU
    crash: list[str] = []  # Android's report of a crash, with the backtrace
    repeated: list[Repeat] = []
    cores: list[int] | None = None  # those that the timed runs were allowed to use
    load: Load = Load()
    memory: Memory = Memory()
    check: AnswerCheck | None = None
    thinking: Thinking | None = None
    accuracy: Accuracy | None = None  # only once every task has been asked
    energy: Energy | None = None
    drafting: dict[str, Any] | None = None  # what version 0.2.0 measured of the runtime's drafter, kept as it was
    sustained: Sustained | None = None
    runs: list[Run] = []
    real_prompts: list[RealPrompt] = []
    timeline: Timeline = Timeline()
    log: str = Field(default="", exclude=True, repr=False)  # these two are saved as files of their own
    system_trace: bytes = Field(default=b"", exclude=True, repr=False)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        if self.error or self.skipped:
            return "error" if self.error else "skipped"
        return "failed" if self.problems else "passed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speeds(self) -> list[Speed]:
        speeds = []
        for prompt in sorted({run.prompt for run in self.runs}):
            runs = [run for run in self.runs if run.prompt == prompt]
            heat = [run.throttled for run in runs if run.throttled is not None]
            speed = Speed(
                prompt=prompt,
                prefill_tps=Spread.of([run.prefill_tps for run in runs]),
                decode_tps=Spread.of([run.decode_tps for run in runs]),
                first_token_s=Spread.of([run.first_token_s for run in runs]),
                throttled_runs=sum(heat) if heat else None,
            )
            speeds.append(speed)
        return speeds

    @computed_field  # type: ignore[prop-decorator]
    @property
    def real_speeds(self) -> dict[PromptKind, RealSpeed]:
        return {kind: RealSpeed.of(counted) for kind in PROMPT_KINDS if (counted := self.counted_prompts(kind))}

    def counted_prompts(self, kind: PromptKind) -> list[RealPrompt]:
        return [each for each in self.real_prompts if each.kind == kind and not each.left_out]

    def real_tps(self, kind: PromptKind) -> float | None:
        speed = self.real_speeds.get(kind)
        return speed.decode_tps if speed else None

    @property
    def problems(self) -> list[str]:
        """Why the status is "failed"."""
        return self.misses or ["It was dropped early under other budgets. Measure it again."] * self.dropped

    @property
    def misses(self) -> list[str]:
        return [*([self.check.reason] if self.check and self.check.verdict == "failed" else []), *self.failures]

    @property
    def variant(self) -> str:
        threads = self.setup.threads
        parts = self.setup.backend, threads and f"{threads} thread{'s' * (threads > 1)}", self.in_app and "in an app"
        return ", ".join(part for part in parts if part)

    @property
    def in_app(self) -> bool:
        return self.setup.process == "app"

    @property
    def lacks_gpu_memory(self) -> bool:
        """Whether the model ran on a phone's GPU, and the phone didn't say how much of its RAM that took."""
        on_gpu = self.device.kind == "android" and self.setup.backend == "gpu"
        return on_gpu and bool(self.runs) and not self.memory.gpu_bytes

    @property
    def lacks_task_times(self) -> bool:
        """As the results of version 0.2.0 do."""
        return self.accuracy is not None and all(reply.seconds is None for reply in self.accuracy.replies)

    @property
    def name(self) -> str:
        return f"{self.candidate} on {self.device.name}"

    @property
    def candidate(self) -> str:
        return f"{self.model.name} ({self.variant})"


def by_phone(results: Iterable[Result]) -> list[list[Result]]:
    """For each phone, the candidates of a choice in the order of their ranks. Empty if none was made."""
    phones: dict[str, dict[int, Result]] = {}
    for result in results:
        if result.standing:
            phones.setdefault(result.device.serial, {})[result.standing.rank] = result
    return [[ranked[rank] for rank in sorted(ranked)] for ranked in phones.values()]


def exit_code(results: Iterable[Result]) -> int:
    """After a choice, a candidate that failed doesn't count, as long as its phone has one to ship."""
    results = list(results)
    if choices := by_phone(results):
        verdicts = [first.standing.verdict if first.standing and not first.error else "" for first, *_ in choices]
        return max({"ship": 0, "ruled out": 1}.get(verdict, 3) for verdict in verdicts)
    codes = {"error": 3, "failed": 1}
    return max((codes.get(result.status, 0) for result in results), default=0)
