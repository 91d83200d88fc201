"""One question to a model: how it is asked, and what came back."""

from collections.abc import Sequence
from typing import NamedTuple

from mobilize.chat.chat import ContextFullError
from mobilize.chat.conversation import RefusedError
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk, joined
from mobilize.device.results.result import Answer
from mobilize.device.runner.engine import DeviceEngine
from mobilize.errors import BadInputError, CheckFailedError, PlatformError
from mobilize.tasks.scoring import Manner, ask_afresh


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


def ask(engine: DeviceEngine, request: Request) -> Reply:
    """Ask through mobilize's own chat, as `mobilize eval` does."""
    manner = Manner(request.think, request.max_tokens or None, request.temperature)
    answer = Answer(prompt="")
    chunks: list[Chunk] = []
    at_max_tokens = False
    engine.limit_s = request.limit_s
    try:
        at_max_tokens = ask_afresh(engine, request.messages, manner, chunks) == "max_tokens"
    except ContextFullError as error:
        answer.ending, answer.error = "context full", str(error)
    except (RefusedError, CheckFailedError) as error:
        answer.ending, answer.error = "error", getattr(error, "reason", str(error))
    except BadInputError as error:  # As a PlatformError, it ends only this result, which keeps its speeds.
        raise PlatformError(f"{request.name} can't be asked. {error}") from error
    answer.thought, answer.text = joined(chunks, "thought"), joined(chunks, "text")
    return Reply(answer, at_max_tokens)
