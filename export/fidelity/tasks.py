"""Questions with known answers, put to a bundle in the real runtime."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field, StringConstraints

from mobilize.bundle import Bundle
from mobilize.export.fidelity.answers import is_correct
from mobilize.export.fidelity.scores import Estimate, mean
from mobilize.progress import Advance
from mobilize.runtime import ContextFullError, Engine
from mobilize.text_files import Entry, read_rows

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _answers(value: Any) -> list[Any]:
    """One answer or several, as text. GSM8K writes its own after a worked solution and `####`."""

    def text(answer: Any) -> Any:
        if isinstance(answer, int | float):
            return str(answer).lower() if isinstance(answer, bool) else f"{Decimal(str(answer)):f}"
        return answer.rpartition("####")[2] if isinstance(answer, str) else answer

    return [text(answer) for answer in (value if isinstance(value, list) else [value])]


class Task(Entry):
    version: Literal[1] = 1
    prompt: Text = Field(validation_alias=AliasChoices("prompt", "question"))
    answer: Annotated[list[Text], BeforeValidator(_answers)] = Field(
        min_length=1, validation_alias=AliasChoices("answer", "expected")
    )


@dataclass(frozen=True)
class Reply:
    line: int  # of the task in its file
    outcome: Literal["correct", "wrong", "no answer"]
    thought: Literal["none", "finished", "unfinished"]
    text: str  # what follows the thought


@dataclass(frozen=True)
class Accuracy:
    tasks: int
    correct: int
    no_answer: int
    accuracy: Estimate
    thoughts: int
    thoughts_finished: Estimate | None  # a share of `thoughts`
    replies: tuple[Reply, ...]


def read_tasks(path: Path) -> dict[int, Task]:
    return dict(read_rows(path, Task))


def run_tasks(
    bundle: Bundle,
    tasks: dict[int, Task],
    think: bool | None,
    max_tokens: int,
    temperature: float | None,
    advance: Advance,
) -> Accuracy:
    """Each task gets a chat of its own and the same seed, so its result doesn't depend on the others."""
    replies = []
    with tempfile.TemporaryDirectory() as cache, Engine(bundle, cache=Path(cache)) as engine:
        for line, task in tasks.items():
            parts = {"thought": "", "text": "", "tool_call": ""}
            with engine.chat(think=think, temperature=temperature, seed=0) as chat, suppress(ContextFullError):
                # A bundle that declares no channel for thoughts leaves them in the text.
                if not bundle.metadata.channels and chat.render(task.prompt).rstrip().endswith("<think>"):
                    parts["text"] = "<think>"
                for chunk in chat.send(task.prompt, max_tokens=max_tokens):
                    parts[chunk.kind] += chunk.text
            replies.append(judge(line, parts["thought"], parts["text"], task.answer))
            advance(1)
    return _summarize(replies)


def judge(line: int, thought: str, text: str, answers: Sequence[str]) -> Reply:
    """Only what follows a finished thought is an answer, whatever the thought itself holds."""
    inline, _, text = text.rpartition("</think>")
    text, opened, _ = text.partition("<think>")
    thinks, text = bool((thought + inline.replace("<think>", "")).strip() or opened), text.strip()
    if opened or not text:
        return Reply(line, "no answer", "unfinished" if thinks else "none", "")
    correct = any(is_correct(text, answer) for answer in answers)
    return Reply(line, "correct" if correct else "wrong", "finished" if thinks else "none", text)


def _summarize(replies: list[Reply]) -> Accuracy:
    correct = np.array([reply.outcome == "correct" for reply in replies], float)
    finished = np.array([reply.thought == "finished" for reply in replies if reply.thought != "none"], float)
    return Accuracy(
        tasks=len(replies),
        correct=int(correct.sum()),
        no_answer=sum(reply.outcome == "no answer" for reply in replies),
        accuracy=mean(correct),
        thoughts=len(finished),
        thoughts_finished=mean(finished) if len(finished) else None,
        replies=tuple(replies),
    )
