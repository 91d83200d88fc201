"""One question to a model: how it is asked, and what came back."""

from collections.abc import Sequence
from typing import NamedTuple

from mobilize.bundle.reader import Bundle
from mobilize.chat.chat import ContextFullError
from mobilize.chat.conversation import RefusedError
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk, joined
from mobilize.device.results.result import Answer, DraftedPrompt
from mobilize.device.runner.engine import DeviceEngine
from mobilize.errors import BadInputError, CheckFailedError, PlatformError

THOUGHT_START = "<think>"


class Request(NamedTuple):
    """A chat whose last message is the question. None is the bundle's own setting, and a limit of 0 is no limit."""

    messages: Sequence[Message]
    think: bool | None
    temperature: float | None
    max_tokens: int = 0
    limit_s: float = 0
    name: str = "A question"  # for an error's message


class Reply(NamedTuple):
    answer: Answer
    at_max_tokens: bool = False
    drafted: DraftedPrompt | None = None


def ask(engine: DeviceEngine, request: Request) -> Reply:
    """Ask through mobilize's own chat, with an empty cache and a fixed seed, as `mobilize eval` does."""
    *history, question = request.messages
    answer = Answer(prompt="")
    chunks: list[Chunk] = []
    at_max_tokens = False
    engine.limit_s = request.limit_s
    engine.prefix_cache.forget()
    try:
        with engine.chat(history, think=request.think, temperature=request.temperature, seed=0) as chat:
            if has_inline_thoughts(engine.bundle):
                chunks += opened_thought(chat.render(question))
            chunks += chat.send(question, max_tokens=request.max_tokens or None)
        at_max_tokens = chat.usage is not None and chat.usage.ending == "max_tokens"
    except ContextFullError as error:
        answer.ending, answer.error = "context full", str(error)
    except (RefusedError, CheckFailedError) as error:
        answer.ending, answer.error = "error", getattr(error, "reason", str(error))
    except BadInputError as error:  # As a PlatformError, it ends only this result, which keeps its speeds.
        raise PlatformError(f"{request.name} can't be asked. {error}") from error
    answer.thought, answer.text = joined(chunks, "thought"), joined(chunks, "text")
    return Reply(answer, at_max_tokens)


def has_inline_thoughts(bundle: Bundle) -> bool:
    """Whether the model's thoughts arrive in its text, as they do when a bundle declares no channel for them."""
    return not bundle.metadata.channels and THOUGHT_START in str(bundle.metadata)


def opened_thought(prompt: str) -> list[Chunk]:
    """The marker to put in front of a reply if its prompt has opened a thought, since the model won't write it."""
    return [Chunk("text", THOUGHT_START)] if prompt.rstrip().endswith(THOUGHT_START) else []
