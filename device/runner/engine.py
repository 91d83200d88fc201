"""The engine on a device, whose model runs in the runner's worker. work.c describes each step that is sent."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mobilize.bundle import Bundle
from mobilize.chat import ChatEngine, ChatSetup, Conversation, RefusedError
from mobilize.device.runner.job import Event, RunnerJob, clean_reason
from mobilize.errors import BadInputError, PlatformError
from mobilize.messages import Message


class DeviceEngine(ChatEngine):
    """`path` is on the device. A benchmark loads one engine several times, each time in a new job."""

    one_chat_at_a_time = True
    poll_s = 1.0  # the longest wait between two reads of a reply
    limit_s = 0.0  # if set, the device cancels a reply that takes longer
    reply_s = 0.0  # what the last reply took, by the device's clock

    def __init__(self, bundle: Bundle, path: str, backend: str, threads: int | None, context: int | None):
        super().__init__(bundle, context)
        self.path, self.backend, self.threads = path, backend, threads

    def load(self, job: RunnerJob, cache: str, decode_tokens: int = 0) -> list[Event]:
        """`cache` is a folder on the device for the weight cache."""
        self.job = job
        job.step("library", job.runner.library)
        limits = self.threads or 0, self.context or 0, decode_tokens
        return job.step("load", self.path, cache, self.backend, *limits)

    def converse(self, setup: ChatSetup, history: Sequence[Message]) -> Conversation:
        if setup.tools:
            raise BadInputError("A chat on a device takes no tools. Leave them out, or run it on this computer.")
        sampler, messages = setup.sampler, json.dumps(history) if history else ""
        millionths = round(sampler.top_p * 1e6), max(1, round(sampler.temperature * 1e6))
        self.reply_s = 0
        self.job.step("converse", sampler.top_k, *millionths, setup.seed % 2**32, messages)
        return _DeviceConversation(self)


class _DeviceConversation(Conversation):
    def __init__(self, engine: DeviceEngine) -> None:
        self._engine, self._job, self._tokens = engine, engine.job, 0

    def send(self, message: Message, think: bool | None, budget: int, max_tokens: int) -> Iterator[Message]:
        switch, limit_ms = "" if think is None else int(think), math.ceil(self._engine.limit_s * 1000)
        step = self._job.submit("send", json.dumps(message), switch, budget, max_tokens, limit_ms)
        latest: dict[str, Event] = {}
        for event in self._job.follow(step, self._engine.poll_s):
            latest[event["kind"]] = event
            if event["kind"] == "chunk":
                yield json.loads(event["text"])
        self._tokens = latest["counts"]["context"] or 0
        self._engine.reply_s = (latest["decoded"]["us"] - latest["step"]["us"]) / 1e6
        if reason := latest["decoded"]["text"]:
            raise RefusedError(f"LiteRT-LM can't answer on {self._job.link.serial}", clean_reason(reason))

    def token_count(self) -> int:
        return self._tokens

    def render(self, message: Message) -> str:
        events = self._job.step("render", json.dumps(message))
        return str(next(event["text"] for event in events if event["kind"] == "prompt"))

    def close(self, cancel: bool) -> None:
        """The worker frees a conversation when the next one starts, or when it ends."""
        if cancel and self._job.exit is None:
            with suppress(PlatformError):  # if the device is lost, the next step says so
                self._job.cancel_step()
