"""A chat with a loaded model, the same on this computer and on a device.

`Chat` keeps the history and decides what happens at a stop, an error and the cap. Each place where a model can
run has a `ChatEngine` and a `Conversation`, which only pass calls on to LiteRT-LM.
"""

from __future__ import annotations

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from mobilize.bundle import Bundle, Sampler
from mobilize.errors import BadInputError, CheckFailedError, PlatformError

Message = Mapping[str, Any]

# The ways in which LiteRT-LM says that the context is full.
_CONTEXT_FULL = re.compile(r"Max number of tokens reached|exceeds available state entries|too long|Not enough space")


class ContextFullError(CheckFailedError):
    """The chat has reached the cap on its tokens."""


class RefusedError(PlatformError):
    """LiteRT-LM returned an error, which is `reason`. The model is still loaded."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(f"{message}: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply. For a tool call, `text` is the tool's name."""

    kind: Literal["text", "thought", "tool_call"]
    text: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatSetup:
    """The settings of a whole chat."""

    sampler: Sampler
    seed: int
    tools: Sequence[Message]
    think: bool | None


class Conversation(ABC):
    """One of LiteRT-LM's conversations. Its failures are `RefusedError`s."""

    @abstractmethod
    def send(self, message: Message, think: bool | None, budget: int, max_tokens: int) -> Iterator[Message]:
        """Stream the reply as the runtime's messages. A limit of 0 means no limit."""

    @abstractmethod
    def token_count(self) -> int: ...

    def render(self, message: Message) -> str:
        raise BadInputError("A prompt can be rendered only on this computer. Use mobilize.runtime.Engine.")

    @abstractmethod
    def close(self, cancel: bool) -> None:
        """`cancel` says that a reply is still running, and has to be stopped first."""


class ChatEngine(ABC):
    """A loaded bundle. Close it, or use it in a `with` block."""

    one_chat_at_a_time = False  # if True, starting a chat closes the one before

    def __init__(self, bundle: Bundle, context: int | None) -> None:
        self.bundle, self.context = bundle, context
        self.chats: list[Chat] = []  # those that are open

    @abstractmethod
    def converse(self, setup: ChatSetup, history: Sequence[Message]) -> Conversation: ...

    def chat(
        self,
        history: Sequence[Message] = (),
        *,
        tools: Sequence[Message] = (),
        think: bool | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> Chat:
        """Start a chat. Messages and tools are in OpenAI's form. The defaults are the bundle's, and a random seed."""
        if temperature is not None and not temperature >= 0:
            raise BadInputError(f"The temperature is {temperature}. Give 0 or more; 0 is greedy.")
        if self.one_chat_at_a_time and self.chats:
            self.chats[0].close()
        seed = secrets.randbits(31) if seed is None else seed
        self.chats.append(chat := Chat(self, ChatSetup(self.bundle.sampler(temperature), seed, tools, think), history))
        return chat

    def close(self) -> None:
        for chat in self.chats.copy():
            chat.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Chat(AbstractContextManager["Chat"]):
    """One conversation, from an engine's `chat`."""

    def __init__(self, engine: ChatEngine, setup: ChatSetup, history: Sequence[Message]) -> None:
        self._engine, self._setup, self._history = engine, setup, list(map(_for_runtime, history))
        self._conversation: Conversation | None = engine.converse(setup, self._history)
        self._reply: list[Chunk] | None = None  # what has arrived of the reply that is running

    def close(self) -> None:
        if self in self._engine.chats:
            self._engine.chats.remove(self)
            self._end_conversation()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def token_count(self) -> int:
        """The tokens that the model has seen or written."""
        return self._open().token_count()

    def render(self, message: str | Message) -> str:
        """The text that sending this message would add to what the model has seen."""
        return self._open().render(_for_runtime(message))

    def send(
        self,
        message: str | Message,
        *,
        think: bool | None = None,
        budget: int | None = None,
        max_tokens: int | None = None,
    ) -> Generator[Chunk, None, None]:
        """Stream the reply. `budget` caps the tokens of thought.

        Leaving the loop early, or sending another message, stops the model. The chat keeps the reply so far.
        """
        if max_tokens is not None and not 0 < max_tokens < 2**31:
            raise BadInputError(f"`max_tokens` is {max_tokens}. Give 1 to {2**31 - 1}, or None for no limit.")
        if self._reply is not None:
            self._end_conversation()
        conversation, message, cap = self._open(), _for_runtime(message), self._engine.context
        self._history.append(message)
        reply = self._reply = []
        try:
            for piece in conversation.send(message, *self._thinking(think, budget), max_tokens or 0):
                for chunk in _chunks(piece):
                    reply.append(chunk)
                    yield chunk
                    if self._reply is not reply:
                        raise BadInputError("This reply was stopped, because its chat was closed or sent a message.")
        except (GeneratorExit, KeyboardInterrupt):
            if self._reply is reply:
                self._end_conversation()
            raise
        except RefusedError as error:
            if _CONTEXT_FULL.search(error.reason):
                raise self._full() from error
            raise
        finally:
            if self._reply is reply:
                self._record_reply()
        if cap and conversation.token_count() >= cap:
            raise self._full()

    def _thinking(self, think: bool | None, budget: int | None) -> tuple[bool | None, int]:
        """The runtime applies a budget only if the request also sets the switch, and reads a budget of 0 as none."""
        bundle, think = self._engine.bundle, self._setup.think if think is None else think
        if budget is None:
            return think, 0
        if budget == 0:
            return (False, 0) if bundle.metadata.supports_thinking else (True, 1)
        by_default = not bundle.manifest or bundle.manifest.think is not False
        return by_default if think is None else think, max(budget, 0)

    def _open(self) -> Conversation:
        if self not in self._engine.chats:
            raise BadInputError("This chat has ended: it was closed, or its device started another. Start a new one.")
        self._conversation = self._conversation or self._engine.converse(self._setup, self._history)
        return self._conversation

    def _end_conversation(self) -> None:
        """A cancelled conversation never answers again, so the next message opens another from the history."""
        conversation, self._conversation, running = self._conversation, None, self._reply is not None
        if running:
            self._record_reply()
        if conversation:
            conversation.close(cancel=running)

    def _record_reply(self) -> None:
        """Add the streamed reply to the history as one message, in the form that the runtime records."""
        chunks, self._reply = self._reply or [], None
        thought, text = joined(chunks, "thought"), joined(chunks, "text")
        functions = [{"name": call.text, "arguments": call.arguments} for call in chunks if call.kind == "tool_call"]
        calls = [{"type": "function", "function": function} for function in functions]
        extras = {"channels": thought and {"thought": thought}, "tool_calls": calls}
        self._history.append({"role": "assistant", "content": text, **{k: v for k, v in extras.items() if v}})

    def _full(self) -> ContextFullError:
        context = self._engine.context
        cap = f" of {context} tokens" if context else ""
        verb = "export" if context == self._engine.bundle.context else "load the bundle"
        return ContextFullError(f"The context{cap} is full. Start a new chat, or {verb} with a larger --ctx.")


def _chunks(piece: Message) -> Iterator[Chunk]:
    """The thought, text and tool calls in one of the runtime's streamed messages."""
    yield from (Chunk("thought", text) for text in piece.get("channels", {}).values() if text)
    content = piece.get("content", "")
    if text := content if isinstance(content, str) else "".join(part.get("text", "") for part in content):
        yield Chunk("text", text)
    for call in piece.get("tool_calls", ()):
        yield Chunk("tool_call", call["function"]["name"], call["function"].get("arguments") or {})


def joined(chunks: Sequence[Chunk], kind: str) -> str:
    return "".join(chunk.text for chunk in chunks if chunk.kind == kind)


def _for_runtime(message: str | Message) -> Message:
    """Parse a tool call's arguments, which OpenAI's form has as JSON text.

    A tool's result becomes JSON text, because the runtime would sort the keys of an object.
    """
    if isinstance(message, str):
        return {"role": "user", "content": message}
    fields, content = dict(message), message.get("content")
    parts = content if isinstance(content, list) else []
    typed = parts and all(isinstance(part, Mapping) and part.get("type") in ("text", "tool_response") for part in parts)
    if message.get("role") == "tool" and not isinstance(content, str) and not typed:
        fields["content"] = json.dumps(content, ensure_ascii=False)
    if calls := message.get("tool_calls"):
        try:
            fields["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": json.loads(arguments)}}
                if isinstance(arguments := call["function"].get("arguments"), str)
                else call
                for call in calls
            ]
        except (KeyError, ValueError) as error:
            raise BadInputError(f"A tool call needs a `function` whose `arguments` are JSON: {calls!r:.200}") from error
    return fields
