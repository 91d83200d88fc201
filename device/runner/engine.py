"""The engine on a device, whose model runs in the runner's worker. work.c describes each step that is sent."""

import json
import math
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from mobilize.bundle.reader import Bundle
from mobilize.chat.chat import ChatEngine
from mobilize.chat.conversation import (
    CONSTRAINT_TYPES,
    MAX_VOCABULARY,
    ChatSetup,
    Conversation,
    Decoding,
    Piece,
    RefusedError,
)
from mobilize.chat.messages import Message
from mobilize.device.runner.job import Event, clean_reason
from mobilize.errors import PlatformError

SLOTS = 8  # for conversations, in the worker
MAX_POSTED = 8  # steps that nobody has waited for. A RunnerJob can follow only its last 16.
END_OF_TEXT = "\udcff"  # separates texts in one field. It is sent as the byte 0xFF, which UTF-8 doesn't use.


class Steps(Protocol):
    """Where an engine's steps go: to a `RunnerJob`, or into a plan for the app."""

    serial: str
    library: str

    def submit(self, verb: str, *arguments: object) -> int: ...
    def has_passed(self, number: int) -> bool: ...
    def follow(self, number: int) -> Iterator[Event]: ...
    def step(self, verb: str, *arguments: object) -> list[Event]: ...


class DeviceEngine(ChatEngine):
    """A model that runs in the worker. `path` is the bundle's on the device.

    A benchmark loads one engine several times, each time in a new job.
    """

    one_chat_at_a_time = True
    limit_s = 0.0  # if set, the device cancels a reply that takes longer

    def __init__(self, bundle: Bundle, path: str, backend: str, threads: int | None, context: int | None):
        super().__init__(bundle, backend, context)
        self.path, self.threads = path, threads
        self.prefix_cache.rewind = 0  # a benchmark prefills each question whole, as an app does
        self.streaming: _DeviceConversation | None = None
        self.slots: dict[int, _DeviceConversation] = {}
        self._busy_s = 0.0
        self._posted: deque[int] = deque()  # the steps that nobody has waited for yet

    def load(self, job: Steps, cache: str, decode_tokens: int = 0) -> None:
        """Load the model in `job`, and forget the job before. `cache` is a folder on the device for the weight cache.

        work.c's `load` explains `decode_tokens`.
        """
        self.job = job
        self.device = job.serial
        self.streaming = None
        self.slots = {}
        for chat in self.chats:
            chat.release()
        self.prefix_cache.forget()
        self._posted.clear()
        job.step("library", job.library)
        job.step("load", self.path, cache, self.backend, self.threads or 0, self.context or 0, decode_tokens)

    def events(self, verb: str, *arguments: object) -> Iterator[Event]:
        """Run a step and yield its events. Each gets the key `at`, which is its time by `clock`."""
        self.post(verb, *arguments)
        number = self._posted.pop()
        self._await_posted()
        yield from self._timed(number)

    def post(self, verb: str, *arguments: object) -> None:
        """Send a step without waiting, which saves a round trip. If it fails, the next call of `events` raises."""
        if self.streaming:  # the worker would cancel the running reply when this step arrives
            self.streaming.read_ahead()
        if len(self._posted) >= MAX_POSTED:
            self._await_posted()
        self._posted.append(self.job.submit(verb, *arguments))

    def _await_posted(self) -> None:
        while self._posted:
            # A benchmark also runs steps directly on the job, which skips the events of earlier ones.
            if not self.job.has_passed(number := self._posted.popleft()):
                list(self._timed(number))

    def _timed(self, number: int) -> Iterator[Event]:
        """Yield a step's events with `at`. That clock runs only during steps, so the link's delays aren't in it."""
        origin_s = None
        for event in self.job.follow(number):
            origin_s = event["us"] / 1e6 - self._busy_s if origin_s is None else origin_s
            self._busy_s = event["us"] / 1e6 - origin_s
            yield event | {"at": self._busy_s}

    def results(self, kind: str, verb: str, *arguments: object) -> list[Event]:
        return [event for event in self.events(verb, *arguments) if event["kind"] == kind]

    def clock(self) -> float:
        return self._busy_s

    def tokenize_each(self, texts: Sequence[str]) -> list[list[int]]:
        joined = "".join(text.partition("\0")[0] + END_OF_TEXT for text in texts)
        return [event["ids"] for event in self.results("tokens", "tokenize", joined)] if texts else []

    def detokenize_each(self, lists: Sequence[Sequence[int]]) -> list[str]:
        joined = "".join(_listed(tokens) + END_OF_TEXT for tokens in lists)
        return [event["text"] for event in self.results("text", "detokenize", joined)]

    def converse(self, setup: ChatSetup, history: Sequence[Message] = ()) -> Conversation:
        sampler = setup.sampler
        seed = secrets.randbits(31) if setup.seed is None else setup.seed
        fractions = (max(1, _millionths(value)) for value in (sampler.top_p, sampler.temperature))
        lists = (json.dumps(items) if items else "" for items in (history, setup.tools))
        form = _switch(setup.think), setup.template, int(setup.constrained), int(setup.streams_calls)
        return _DeviceConversation(self, "converse", sampler.top_k, *fractions, seed % 2**32, *lists, *form)


class _DeviceConversation(Conversation):
    def __init__(self, engine: DeviceEngine, verb: str, *arguments: object) -> None:
        self._engine = engine
        self._slot = min({*range(SLOTS)} - engine.slots.keys())
        self._tokens = 0
        self._ahead: deque[Event] = deque()
        engine.post(verb, self._slot, *arguments)
        engine.slots[self._slot] = self

    def send(self, message: Message, decoding: Decoding) -> Iterator[Piece]:
        engine = self._engine
        kind, constraint = decoding.constraint or ("", "")
        limits = _switch(decoding.think), decoding.budget, decoding.max_tokens, math.ceil(engine.limit_s * 1000)
        tokens = "-" if decoding.suppressed is None else _listed(decoding.suppressed), 0
        if decoding.forced is not None:
            tokens = _listed([decoding.forced]), MAX_VOCABULARY
        penalties = (_millionths(value) for _, value in decoding.penalties)
        options = *limits, CONSTRAINT_TYPES.get(kind, 0), constraint, *tokens, *penalties
        self._events = engine.events("send", self._slot, json.dumps(message), *options)
        latest: dict[str, Event] = {}
        while event := self._ahead.popleft() if self._ahead else next(self._events, None):
            latest[event["kind"]] = event
            engine.streaming = self if "done" not in latest and not self._ahead else None
            if event["kind"] in ("chunk", "tick", "decoded"):
                yield Piece(event["at"], json.loads(event["text"]) if event["kind"] == "chunk" else {})
        if "counts" not in latest:
            raise PlatformError(f"The reply from {engine.job.serial} was lost. Send the message again.")
        self._tokens = latest["counts"]["context"] or 0
        if reason := latest["decoded"]["text"]:
            raise RefusedError(f"LiteRT-LM can't answer on {engine.job.serial}", clean_reason(reason))

    def read_ahead(self) -> None:
        """Let the running reply go to its end, and keep its events for `send` to yield."""
        self._engine.streaming = None
        self._ahead.extend(self._events)

    def token_count(self) -> int:
        return self._tokens

    def render(self, message: Message) -> str:
        return str(self._engine.results("text", "render", self._slot, json.dumps(message))[0]["text"])

    def clone(self) -> "_DeviceConversation":
        return _DeviceConversation(self._engine, "clone", self._slot)

    def close(self) -> None:
        """Free the conversation without waiting for the worker. That also cancels its reply, if one is running."""
        engine = self._engine
        if engine.slots.get(self._slot) is self:
            del engine.slots[self._slot]
            if engine.streaming is self:
                engine.streaming = None
            elif engine.streaming:
                return  # a step would cancel the other reply. The worker frees this one when its slot is reused.
            with suppress(PlatformError):  # if the device is lost, the next step says so
                engine.post("close", self._slot)


def _switch(think: bool | None) -> int:
    return -1 if think is None else int(think)


def _millionths(value: float) -> int:
    return round(value * 1e6)


def _listed(numbers: Iterable[int]) -> str:
    return "".join(f"{number}," for number in numbers)
