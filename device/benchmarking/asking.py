"""One question to a model: how it is asked, and what came back."""

from typing import NamedTuple

from mobilize.chat.conversation import RefusedError
from mobilize.chat.reply import joined
from mobilize.device.results.result import Answer
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import ModelFailedError
from mobilize.errors import BadInputError
from mobilize.tasks.scoring import Heard, Manner, ask_afresh
from mobilize.tasks.task_file import Task


class Request(NamedTuple):
    """A question, and how to ask it. None is the bundle's own setting, and a limit of 0 is no limit."""

    task: Task
    think: bool | None
    temperature: float | None
    max_tokens: int = 0
    limit_s: float = 0
    name: str = "A question"  # for an error's message


class Reply(NamedTuple):
    answer: Answer
    heard: Heard

    @classmethod
    def of(cls, heard: Heard, refusal: str | None = None) -> "Reply":
        """`refusal` is an error of the runtime, as against a fault of the model's reply."""
        error = refusal or heard.fault
        answer = Answer(
            prompt="", thought=joined(heard.chunks, "thought"), text=joined(heard.chunks, "text"), error=error
        )
        answer.ending = "context full" if heard.cut == "context full" else "error" if error else "finished"
        return cls(answer, heard)


def ask(engine: DeviceEngine, request: Request) -> Reply:
    """Ask through mobilize's own chat, as `mobilize eval` does."""
    manner = Manner(request.think, request.max_tokens or None, request.temperature)
    heard = Heard()
    engine.limit_s = request.limit_s
    try:
        return Reply.of(ask_afresh(engine, request.task, manner, heard))
    except RefusedError as error:
        return Reply.of(heard, error.reason)
    except BadInputError as error:  # As a PlatformError, it ends only this result, which keeps its speeds.
        raise ModelFailedError(f"{request.name} can't be asked. {error}") from error
