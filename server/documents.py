"""A reply in OpenAI's forms, as the events of a stream and as one document."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mobilize.chat.chat import ChatEngine
from mobilize.chat.reply import Chunk, Usage, joined
from mobilize.server.answers import Update
from mobilize.server.bodies import ChatBody, Choices
from mobilize.server.errors import ApiError
from mobilize.server.worker import Ticket

Document = dict[str, Any]

_KEYS = {"text": "content", "thought": "reasoning_content"}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_of(call: Chunk) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


@dataclass
class _Choice:
    chunks: list[Chunk] = field(default_factory=list)
    calls: list[Document] = field(default_factory=list)
    usage: Usage | None = None

    @property
    def finish_reason(self) -> str | None:
        if self.usage is None:
            return None
        if self.usage.ending in ("max_tokens", "context full"):
            return "length"
        return "tool_calls" if self.calls else "stop"


class Reply(ABC):
    """Turns a request's updates into its response. `per_prompt` choices in a row share a prompt, counted once."""

    def __init__(self, engine: ChatEngine, model: str, ticket: Ticket, per_prompt: int) -> None:
        self._engine, self._ticket, self._per_prompt = engine, ticket, per_prompt
        self._model = model
        self._created = int(time.time())
        self._choices = [_Choice() for _ in ticket.questions]

    @abstractmethod
    def add(self, update: Update) -> Iterator[Document]:
        """Records an update, and yields the events that stream it."""

    @abstractmethod
    def event(self, document: Document) -> str:
        """Formats a document as a server-sent event."""

    @abstractmethod
    def ending(self, error: ApiError | None) -> str:
        """Returns the stream's last events, which report `error` if there is one."""

    @abstractmethod
    def whole(self) -> Document: ...

    def usage(self) -> Document:
        usages = self._usages()
        prompts = usages[:: self._per_prompt]
        written = sum(each.reply_tokens for each in usages)
        return {
            "prompt_tokens": (read := sum(each.prompt_tokens for each in prompts)),
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused_tokens for each in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.thought_tokens for each in usages)},
        }

    def extras(self) -> Document:
        """What a reply has beyond OpenAI's fields."""
        warning = self._ticket.questions[0].warning
        return {"timings": self.timings()} | ({"warnings": [warning]} if warning else {})

    def timings(self) -> Document:
        """Returns times and speeds, by the device's clock except for `queued_s`. A figure that is unknown is None."""
        usages = self._usages()
        timed = [(each, each.first_token_s) for each in usages if each.first_token_s]
        prefilled = sum(each.prompt_tokens - each.reused_tokens for each, _ in timed)
        decoded = sum(each.reply_tokens - each.early_tokens for each, _ in timed)
        prefill_s, decode_s = sum(first for _, first in timed), sum(each.total_s - first for each, first in timed)
        figures = {
            "queued_s": self._ticket.queued_s,
            "first_token_s": usages[0].first_token_s,
            "total_s": sum(each.total_s for each in usages),
            "prefill_tps": prefilled / prefill_s if prefill_s else None,
            "decode_tps": decoded / decode_s if decoded > 0 and decode_s else None,
        }
        where = {"device": self._engine.device or "local", "backend": self._engine.backend}
        dropped = {"dropped_messages": usages[0].dropped_messages}
        return where | {key: value and round(value, 4) for key, value in figures.items()} | dropped

    def summary(self) -> str:
        usage, timings = self.usage(), self.timings()
        return (
            f"{usage['prompt_tokens']} tokens in ({usage['prompt_tokens_details']['cached_tokens']} cached), "
            f"{usage['completion_tokens']} out, {timings['total_s']:.2f} s, {self._choices[0].finish_reason}"
        ) + "".join(f". {warning}" for warning in self.extras().get("warnings", ()))

    def _usages(self) -> list[Usage]:
        return [choice.usage for choice in self._choices if choice.usage]


class Completion(Reply):
    """A reply to /v1/chat/completions or /v1/completions."""

    def __init__(self, engine: ChatEngine, model: str, ticket: Ticket, body: Choices) -> None:
        super().__init__(engine, model, ticket, per_prompt=body.n)
        self._is_chat = isinstance(body, ChatBody)
        self._counted = body.stream_options.include_usage  # a stream then ends with the usage
        self._id = new_id("chatcmpl-" if self._is_chat else "cmpl-")

    def add(self, update: Update) -> Iterator[Document]:
        index, content = update
        choice = self._choices[index]
        if self._is_chat and not choice.chunks:
            yield self._chunk(index, {"role": "assistant", "content": ""})
        if isinstance(content, Usage):
            choice.usage = content
            yield self._chunk(index, {}) | (self.extras() if choice is self._choices[-1] else {})
            return
        choice.chunks.append(content)
        if content.kind == "tool_call":
            function = {"name": content.text, "arguments": arguments_of(content)}
            choice.calls.append({"id": new_id("call_"), "type": "function", "function": function})
            yield self._chunk(index, {"tool_calls": [{"index": len(choice.calls) - 1, **choice.calls[-1]}]})
        else:
            yield self._chunk(index, {_KEYS[content.kind]: content.text})

    def event(self, document: Document) -> str:
        return f"data: {json.dumps({'usage': None} | document if self._counted else document)}\n\n"

    def ending(self, error: ApiError | None) -> str:
        if error:
            return self.event(error.document())
        counts = self._document([], streamed=True) | {"usage": self.usage()} | self.extras()
        return self.event(counts) * self._counted + "data: [DONE]\n\n"

    def whole(self) -> Document:
        choices = [self._choice(index, self._message(choice), "message") for index, choice in enumerate(self._choices)]
        return self._document(choices, streamed=False) | {"usage": self.usage()} | self.extras()

    def _message(self, choice: _Choice) -> Document:
        text, thought = joined(choice.chunks, "text"), joined(choice.chunks, "thought")
        message = {"role": "assistant", "content": text or (None if choice.calls else ""), "refusal": None}
        return message | {k: v for k, v in (("reasoning_content", thought), ("tool_calls", choice.calls)) if v}

    def _chunk(self, index: int, delta: Document) -> Document:
        return self._document([self._choice(index, delta, "delta")], streamed=True)

    def _choice(self, index: int, message: Document, key: str) -> Document:
        content = {key: message} if self._is_chat else {"text": message.get("content", "")}
        return {"index": index, **content, "logprobs": None, "finish_reason": self._choices[index].finish_reason}

    def _document(self, choices: list[Document], streamed: bool) -> Document:
        kind = f"chat.completion{'.chunk' * streamed}" if self._is_chat else "text_completion"
        return {"id": self._id, "created": self._created, "model": self._model, "object": kind, "choices": choices}
