"""The plan that the app carries out by itself, since Firebase Test Lab gives no link to a phone.

It holds the jobs of `Measurement`, with the worker's steps written out. Benchmark.java and Job.java read it.
"""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Literal

from pydantic import ConfigDict, Field

from mobilize.base.native import RUNTIME_VERSION
from mobilize.bundle.reader import Bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.chat.conversation import ChatSetup, Conversation, Decoding
from mobilize.chat.messages import Message, for_runtime
from mobilize.device.benchmarking import answer_check
from mobilize.device.benchmarking.accuracy import Tasks
from mobilize.device.benchmarking.answer_check import Question
from mobilize.device.benchmarking.measurement import PASSAGE, THINKING_PROMPTS, WARM_UP_TOKENS
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.result import Answer, ModelInfo, Record, RuntimeInfo, Setup
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import Event, encode_step
from mobilize.device.runner.library import SHA256
from mobilize.device.targets.phone import HOME
from mobilize.errors import PlatformError
from mobilize.progress import Progress

SCHEMA = 1
PLAN_PATH = f"{HOME}/jobs/plan.json"  # as in BenchmarkActivity.java. Every run begins by removing that folder.
COUNT_TOKENS = -1  # in place of a number of tokens to decode
CACHE = "../cache"  # from a job's folder

JobName = Literal["cold load", "check of answers", "timed runs", "questions with thinking", "warm load", "tasks"]


class Action(Record):
    name: Literal["load", "warm-up", "run", "sustain", "ask", "quit"]
    steps: list[str]
    prompt: int = 0  # of a run
    question: str = ""
    cool_first: bool = False
    graphics_first: bool = False  # read the GPU's memory
    may_fail: bool = False  # otherwise, a step that fails ends the case
    repeat_s: float = 0


class Job(Record):
    """It gets a new process."""

    name: JobName
    actions: list[Action]


class Case(Record):
    model: ModelInfo
    setup: Setup
    skipped: str | None = None
    warnings: list[str] = Field(default=[])
    path: str = ""  # of the bundle, on the phone
    cache_bytes: int = 0
    jobs: list[Job] = Field(default=[])
    # The questions of the check, and this computer's answers to them or why it has none
    questions: list[Question] = Field(default=[])
    answers: list[Answer] = Field(default=[])
    unchecked: str | None = None
    expected: dict[int, list[str]] = Field(default={})  # each task's answers, by its line
    shown: dict[int, str] = Field(default={})  # the text of each task's messages, which its verdict depends on


class Plan(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    version: int = Field(SCHEMA, alias="schema")
    id: str
    runtimes: dict[str, RuntimeInfo]  # by ABI
    cooldown_s: float
    timeout_s: float
    think_budget_s: float
    settings: dict[str, Any]  # those that the cases' setups don't show
    cases: list[Case]


def make_plan(cases: list[Case], settings: BenchSettings) -> Plan:
    return Plan(
        schema=SCHEMA,
        id=secrets.token_hex(8),
        runtimes={abi: RuntimeInfo(name="LiteRT-LM", version=RUNTIME_VERSION, sha256=SHA256[abi]) for abi in SHA256},
        cooldown_s=settings.cooldown,
        timeout_s=settings.timeout,
        think_budget_s=settings.think_budget,
        settings=unrecorded(settings),
        cases=cases,
    )


def unrecorded(settings: BenchSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", include={"repeats", "sustain", "think", "think_budget", "check"})


def plan_case(
    bundle: Bundle,
    path: str,
    model: ModelInfo,
    setup: Setup,
    tasks: Tasks,
    settings: BenchSettings,
    progress: Progress,
    interrupted: threading.Event,
) -> Case:
    """`path` is the bundle's on the phone."""
    case = Case(model=model, setup=setup, path=path, cache_bytes=cache_bytes(bundle, setup.backend))
    script = _Script(DeviceEngine(bundle, path, setup.backend, setup.threads, setup.context))
    case.jobs.append(script.job("cold load"))
    if settings.check:
        try:
            case.answers = answer_check.host_answers(
                script.engine, model.sha256, settings.timeout, progress, interrupted
            )
        except PlatformError as error:
            case.unchecked = str(error)
        else:
            case.questions = answer_check.questions(setup.context)
            asked = (script.ask(each.prompt, False, answer_check.REPLY_TOKENS) for each in case.questions)
            case.jobs.append(script.job("check of answers", asked))
    case.jobs.append(script.job("timed runs", script.runs(setup, settings), setup.decode_tokens))
    if settings.think:
        script.engine.limit_s = settings.think_budget
        case.jobs.append(script.job("questions with thinking", (script.ask(each, True) for each in THINKING_PROMPTS)))
    case.jobs += [script.job("warm load")] * (settings.repeats - (len(case.jobs) - 1))
    if tasks and (manner := setup.tasks):
        script.engine.limit_s, case.expected = 0, {line: task.answer for line, task in tasks.items()}
        case.shown = {line: task.shown for line, task in tasks.items()}
        sent = (script.task(task.chat, manner.think, manner.temperature, manner.max_tokens) for task in tasks.values())
        case.jobs.append(script.job("tasks", sent))
    return case


class _Script:
    """Takes the place of the engine's job, and writes the steps down in place of sending them."""

    library = "liblitert-lm.so"  # Android finds it in the APK
    serial = "the app"

    def __init__(self, engine: DeviceEngine) -> None:
        self.engine = engine
        self._steps: list[str] = []

    def job(self, name: JobName, actions: Iterator[Action] | None = None, decode_tokens: int = COUNT_TOKENS) -> Job:
        self.engine.load(self, CACHE, decode_tokens)
        load, middle = self._action("load", cool_first=name == "cold load"), list(actions or ())
        self.submit("quit")
        on_gpu = name == "timed runs" and self.engine.backend == "gpu"
        return Job(name=name, actions=[load, *middle, self._action("quit", graphics_first=on_gpu)])

    def runs(self, setup: Setup, settings: BenchSettings) -> Iterator[Action]:
        added = self.engine.bundle.metadata.HasField("start_token")  # which the runtime puts in front of a prompt

        def run(name: str, prompt: int, **options: Any) -> Action:
            self.submit("generate", max(1, prompt - added), PASSAGE)
            return self._action(name, prompt=prompt, **options)

        yield run("warm-up", min(WARM_UP_TOKENS, setup.prompts[0]))
        yield from (run("run", prompt, cool_first=True) for prompt in setup.prompts for _ in range(settings.repeats))
        if settings.sustain:
            yield run("sustain", setup.prompts[0], cool_first=True, repeat_s=settings.sustain)

    def ask(self, question: str, think: bool, max_tokens: int = 0) -> Action:
        switch, temperature = answer_check.manner(self.engine.bundle, think)
        action = self.send([for_runtime(question)], switch, temperature, max_tokens)
        return action.model_copy(update={"question": question, "cool_first": think})

    def task(self, chat: Sequence[Message], think: bool | None, temperature: float | None, max_tokens: int) -> Action:
        """With no channel for thoughts, only the rendered prompt tells whether the reply begins inside a thought."""
        metadata = self.engine.bundle.metadata
        if not metadata.channels and "<think>" in str(metadata):
            with closing(self._converse(chat, think, temperature)) as conversation:
                conversation.render(chat[-1])
        return self.send(chat, think, temperature, max_tokens)

    def send(self, chat: Sequence[Message], think: bool | None, temperature: float | None, max_tokens: int) -> Action:
        conversation = self._converse(chat, think, temperature)
        engine = self.engine
        decoding = Decoding(think, 0, max_tokens, suppressed=engine.suppressed, penalties=engine.bundle.penalties)
        next(conversation.send(chat[-1], decoding))
        self.engine.streaming = None  # nothing reads the reply here
        self.engine.slots.clear()  # the worker frees a conversation when its slot is used again
        return self._action("ask", may_fail=True)

    def _converse(self, chat: Sequence[Message], think: bool | None, temperature: float | None) -> Conversation:
        return self.engine.converse(ChatSetup(self.engine.bundle.sampler(temperature), 0, (), think), chat[:-1])

    def _action(self, name: Any, **options: Any) -> Action:
        steps, self._steps = self._steps, []
        return Action(name=name, steps=steps, **options)

    def submit(self, verb: str, *arguments: object) -> int:
        self._steps.append(encode_step(verb, *arguments).decode())
        return 0

    def step(self, verb: str, *arguments: object) -> list[Event]:
        return list(self.follow(self.submit(verb, *arguments)))

    def has_passed(self, number: int) -> bool:
        return True

    def follow(self, number: int) -> Iterator[Event]:
        """What `render` and `send` wait for."""
        yield from ({"kind": kind, "us": 0, "text": "{}"} for kind in ("text", "chunk"))
