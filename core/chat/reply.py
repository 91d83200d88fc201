"""A reply as it streams: its chunks, the stop texts that cut it short, and its tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from mobilize.chat.conversation import Model
from mobilize.chat.messages import Message

Ending = Literal["complete", "stop", "max_tokens", "context full", "cancelled"]


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply. For a tool call, `text` is the tool's name."""

    kind: Literal["text", "thought", "tool_call"]
    text: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """How a reply ended, and what it took. The times are those of the machine that ran the model."""

    ending: Ending
    prompt_tokens: int  # all that the model had seen when the reply began
    reused_tokens: int  # how many of `prompt_tokens` were in the cache already
    reply_tokens: int  # with the thought and the stop token
    thought_tokens: int
    dropped_messages: int
    first_token_s: float | None  # None if the reply is empty
    total_s: float
    early_tokens: int  # of `reply_tokens`, those that had been written by `first_token_s`


def chunks_of(message: Message) -> Iterator[Chunk]:
    """The thought, text and tool calls in one of the runtime's streamed messages."""
    yield from (Chunk("thought", text) for text in message.get("channels", {}).values() if text)
    content = message.get("content", "")
    if text := content if isinstance(content, str) else "".join(part.get("text", "") for part in content):
        yield Chunk("text", text)
    for call in message.get("tool_calls", ()):
        yield Chunk("tool_call", call["function"]["name"], call["function"].get("arguments") or {})


def without_leading_space(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for index, chunk in enumerate(chunks):
        if index or chunk.kind != "text":
            yield chunk
        elif text := chunk.text.removeprefix(" "):
            yield Chunk("text", text)


def joined(chunks: Sequence[Chunk], kind: str) -> str:
    return "".join(chunk.text for chunk in chunks if chunk.kind == kind)


def as_message(chunks: Sequence[Chunk], spaced: bool) -> Message:
    """Turns a reply into one message of the history, without the white space that the template will add again."""
    thought, text = joined(chunks, "thought"), joined(chunks, "text")
    functions = [{"name": call.text, "arguments": call.arguments} for call in chunks if call.kind == "tool_call"]
    calls = [{"type": "function", "function": function} for function in functions]
    extras = {"channels": thought and {"thought": thought}, "tool_calls": calls}
    text = text.removeprefix(" " * spaced).strip("\n" * bool(calls))
    return {"role": "assistant", "content": text, **{k: v for k, v in extras.items() if v}}


class StopTexts:
    """Ends the answer before the first stop text. Text that may begin a stop text is held back until that is known."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.found = False
        self._held = ""

    def passed(self, chunk: Chunk) -> list[Chunk]:
        """Takes the next chunk, and returns the chunks that are now safe to pass on."""
        if self.found:
            return []
        if chunk.kind != "text" or not self.texts:
            return [*self.flushed(), chunk]
        text = self._held + chunk.text
        if places := [(place + len(stop), place) for stop in self.texts if (place := text.find(stop)) >= 0]:
            self.found = True
            self._held = ""
            text = text[: min(places)[1]]
        else:
            starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.texts))
            keep = next(starts, len(text))
            self._held, text = text[keep:], text[:keep]
        return [Chunk("text", text)] if text else []

    def flushed(self) -> list[Chunk]:
        text, self._held = self._held, ""
        return [Chunk("text", text)] if text else []


def with_markers(model: Model, chunks: Sequence[Chunk], in_thought: bool) -> list[Chunk]:
    """The chunks as the model wrote them: with the markers around a thought, which the runtime takes out."""
    written = list[Chunk]()
    for thinks, run in groupby(chunks, lambda chunk: chunk.kind == "thought"):
        if thinks != in_thought:
            channel = model.bundle.metadata.channels[0]
            written.append(Chunk("thought", channel.start if thinks else channel.end))
        in_thought = thinks
        written += run
    return written


def chunk_tokens(model: Model, chunks: Sequence[Chunk]) -> list[list[int]]:
    """Recovers each chunk's tokens by tokenizing its text, since the runtime gives no ids."""
    texts = [chunk.text.replace("\0", "\1") for chunk in chunks]
    distinct = list(dict.fromkeys(texts))
    tokens = dict(zip(distinct, model.tokenize_pieces(distinct), strict=True))
    return [tokens[text] for text in texts]
