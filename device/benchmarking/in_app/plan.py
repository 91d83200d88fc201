"""The plan that the app carries out by itself, since Firebase Test Lab gives no link to a phone.

It holds the cases, with the worker's steps written out for each action. Benchmark.java and Job.java read it.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pydantic import ConfigDict, Field

from mobilize.base.native import RUNTIME_VERSION
from mobilize.bundle.reader import Bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.chat.conversation import ChatSetup, Decoding
from mobilize.device.benchmarking.asking import Request
from mobilize.device.benchmarking.case import Action, Case
from mobilize.device.benchmarking.jobs import Planner, add_jobs
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.result import Record, RuntimeInfo
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import Event, encode_step
from mobilize.device.runner.library import SHA256
from mobilize.device.targets.phone_files import HOME
from mobilize.tasks.scoring import THOUGHT_START

SCHEMA = 2
PLAN_PATH = f"{HOME}/jobs/plan.json"  # as in BenchmarkActivity.java. Every run begins by removing that folder.
CACHE = "../cache"  # the weight cache, from a job's folder


class Plan(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    version: int = Field(SCHEMA, alias="schema")
    id: str
    runtimes: dict[str, RuntimeInfo]  # by ABI
    cooldown_s: float
    timeout_s: float
    think_budget_s: float
    settings: dict[str, Any]  # from `unrecorded`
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
    """The settings that change a measurement, and that a case's setup doesn't hold."""
    keys = {"repeats", "sustain", "think", "think_budget", "draft_prompts", "check"}
    return settings.model_dump(mode="json", include=keys)


def plan_for_app(case: Case, planner: Planner) -> Case:
    """Add the case's jobs, and write out their steps."""
    setup = case.setup
    case.cache_bytes = cache_bytes(planner.bundle, setup.backend)
    script = _Script(DeviceEngine(planner.bundle, case.path, setup.backend, setup.threads, setup.context))
    for job in add_jobs(case, planner).jobs:
        for action in job.actions:
            if job.uses_library:
                action.steps = [_library_step(action, case, planner.bundle)]
            else:
                action.steps = script.steps_of(action, case.decode_tokens(job))
    return case


def _library_step(action: Action, case: Case, bundle: Bundle) -> str:
    """An action as LibraryWorker.java reads it."""
    step: dict[str, Any] = {"verb": action.name}
    if request := action.request:
        step = {
            "verb": "send",
            "messages": [json.dumps(message) for message in request.task.chat],
            "tools": [json.dumps(tool) for tool in request.task.tools],
            "json_schema": None if request.task.json_schema is None else json.dumps(request.task.json_schema),
            "think": request.think,
            "temperature": request.temperature,
            "max_tokens": request.max_tokens or 2**31 - 1,
            "shows_prompt": _has_inline_thoughts(bundle),
        }
    elif action.name == "load":
        setup = case.setup
        step |= {
            "path": case.path,
            "backend": setup.backend,
            "threads": setup.threads or None,
            "context": setup.context,
        }
    return json.dumps({key: value for key, value in step.items() if value is not None}) + "\n"


def _has_inline_thoughts(bundle: Bundle) -> bool:
    """If so, only the rendered prompt tells whether a reply begins inside a thought."""
    return not bundle.metadata.channels and THOUGHT_START in str(bundle.metadata)


class _Script:
    """Stands in for the engine's process on a device, and writes down the steps that the engine sends to it."""

    library = "liblitert-lm.so"  # Android finds it in the APK
    serial = "the app"

    def __init__(self, engine: DeviceEngine) -> None:
        self.engine = engine
        self._steps: list[str] = []

    def steps_of(self, action: Action, decode_tokens: int) -> list[str]:
        self._steps = []
        if action.request:
            self._ask(action.request)
        elif action.name == "load":
            self.engine.load(self, CACHE, decode_tokens)
        elif action.name == "quit":
            self.submit("quit")
        else:
            self.submit(*action.step(self.engine.bundle))
        return self._steps

    def _ask(self, request: Request) -> None:
        """Have the runtime render the messages itself. mobilize's own chat needs a live link."""
        engine, bundle = self.engine, self.engine.bundle
        *history, question = request.task.chat
        setup = ChatSetup(bundle.sampler(request.temperature), 0, (), request.think)
        if _has_inline_thoughts(bundle):
            with closing(engine.converse(setup, history)) as conversation:
                conversation.render(question)
        engine.limit_s = request.limit_s
        options = Decoding(
            request.think, 0, request.max_tokens, suppressed=engine.suppressed, penalties=bundle.penalties
        )
        next(engine.converse(setup, history).send(question, options))
        engine.streaming = None  # nothing reads the reply here
        engine.slots.clear()  # the worker frees a conversation when its slot is used again

    def submit(self, verb: str, *arguments: object) -> int:
        self._steps.append(encode_step(verb, *arguments).decode())
        return 0

    def step(self, verb: str, *arguments: object) -> list[Event]:
        return list(self.follow(self.submit(verb, *arguments)))

    def has_passed(self, number: int) -> bool:
        return True

    def follow(self, number: int) -> Iterator[Event]:
        """Make up the first event that a conversation's `render` waits for, and the first that `send` does."""
        yield from ({"kind": kind, "us": 0, "text": "{}"} for kind in ("text", "chunk"))
