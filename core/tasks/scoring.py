"""Questions with known answers, put to a model on this computer or on a device."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mobilize.base.estimate import Estimate, mean
from mobilize.chat.chat import ChatEngine, ContextFullError
from mobilize.chat.conversation import RefusedError
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk, joined
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import Advance, Progress
from mobilize.tasks.answers import SCORING, Labels, verdict
from mobilize.tasks.task_file import Task

ATTEMPTS = 3  # at one task, on a device that loses its link or the model's process
THOUGHT_START = "<think>"
_SHORT_ANSWER = re.compile(r"^\W*[^\W\d]+\W*$|\D[.!。]$")
Cut = Literal["context full", "max_tokens"] | None  # what ended a reply before the model did


@dataclass(frozen=True)
class Manner:
    """How the tasks are asked. A setting that is None takes the bundle's default."""

    think: bool | None
    max_tokens: int | None
    temperature: float | None
    repetition_penalty: float | None = None


@dataclass(frozen=True)
class Reply:
    line: int  # of the task in its file
    outcome: Literal["correct", "wrong", "unclear", "no answer"]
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
    device: str  # a serial, or `local`
    backend: str
    replies: tuple[Reply, ...]
    unclear: int = 0
    scoring: int = SCORING


def run_tasks(
    engine: ChatEngine,
    tasks: dict[int, Task],
    manner: Manner,
    advance: Advance,
    progress: Progress,
) -> Accuracy:
    """Asks and scores every task. Each gets a new chat, an empty cache and the same seed, so none affects another."""
    bundle = engine.bundle
    replies = []
    labels = Labels(task.answer for task in tasks.values())
    engine.prefix_cache.rewind = 0  # a reused start can change a close choice of token
    for line, task in tasks.items():
        for attempt in range(1, ATTEMPTS + 1):
            try:
                replies.append(run_task(engine, line, task, labels, manner))
                break
            except RefusedError:
                raise
            except PlatformError as error:
                if attempt == ATTEMPTS:
                    raise PlatformError(f"The task on line {line} failed {ATTEMPTS} times. {error}") from error
                progress.note(f"The task on line {line} was cut off on {engine.device}, and is asked again.")
        advance(1)
    for note in cut_off_notes(replies, "--max-tokens"):
        progress.note(f"{bundle.path}: {note}")
    if manner.think is False and any(reply.thought != "none" for reply, _ in replies):
        progress.note(f"{bundle.path} thought in spite of --think off.")
    return _summarize([reply for reply, _ in replies], engine)


def cut_off_notes(replies: Sequence[tuple[Reply, Cut]], flag: str) -> Iterator[str]:
    """What to tell the user about replies that didn't reach their end. `flag` sets the cap on a reply."""
    for cause, what, fix in (
        ("context full", "filled the context", "Export with a larger --ctx"),
        ("max_tokens", f"reached {flag}", "Raise it"),
    ):
        if lines := [reply.line for reply, cut in replies if cut == cause and reply.outcome != "correct"]:
            tasks = f"{len(lines)} of {len(replies)} tasks, the first on line {lines[0]}"
            yield f"{tasks}, {what}, so none of those is correct. {fix}."


def run_task(engine: ChatEngine, line: int, task: Task, labels: Labels, manner: Manner) -> tuple[Reply, Cut]:
    chunks: list[Chunk] = []
    try:
        cut = ask_afresh(engine, task.chat, manner, chunks)
    except ContextFullError:
        cut = "context full"
    except BadInputError as error:
        raise BadInputError(f"The task on line {line} can't be asked. {error}") from error
    except RefusedError as error:
        raise RefusedError(f"LiteRT-LM can't answer the task on line {line}", error.reason) from error
    return judge(line, joined(chunks, "thought"), joined(chunks, "text"), task.answer, task.shown, labels, cut), cut


def ask_afresh(engine: ChatEngine, messages: Sequence[Message], manner: Manner, chunks: list[Chunk]) -> Cut:
    """Asks a question with an empty cache and a fixed seed. `chunks` gets the reply, even one that ends in an error."""
    *history, question = messages
    engine.prefix_cache.forget()
    with engine.chat(history, think=manner.think, temperature=manner.temperature, seed=0) as chat:
        if not engine.bundle.metadata.channels:  # a bundle with no channel for thoughts leaves them in the text
            chunks += opened_thought(chat.render(question))
        chunks += chat.send(question, max_tokens=manner.max_tokens, repetition_penalty=manner.repetition_penalty)
    return "max_tokens" if chat.usage and chat.usage.ending == "max_tokens" else None


def opened_thought(prompt: str) -> list[Chunk]:
    """The marker to put in front of a reply if its prompt has opened a thought, since the model won't write it."""
    return [Chunk("text", THOUGHT_START)] if prompt.rstrip().endswith(THOUGHT_START) else []


def judge(line: int, thought: str, text: str, answers: Sequence[str], question: str, labels: Labels, cut: Cut) -> Reply:
    """Score one reply.

    Only what follows a finished thought is an answer, whatever the thought itself holds. A reply that was cut off
    is unclear, since its last words need not be its answer. The exception is a cap that leaves whole sentences or
    one word, which is how users ask for a short answer.
    """
    inline, _, text = text.rpartition("</think>")
    text, opened, _ = text.partition(THOUGHT_START)
    thinks = bool((thought + inline.replace(THOUGHT_START, "")).strip() or opened)
    text = text.strip()
    if opened or not text:
        return Reply(line, "no answer", "unfinished" if thinks else "none", "")
    is_whole = cut is None or (cut == "max_tokens" and _SHORT_ANSWER.search(text))
    outcome = "unclear" if not is_whole else verdict(text, answers, question, labels)
    return Reply(line, outcome, "finished" if thinks else "none", text)


def _summarize(replies: list[Reply], engine: ChatEngine) -> Accuracy:
    correct = np.array([reply.outcome == "correct" for reply in replies], float)
    finished = np.array([reply.thought == "finished" for reply in replies if reply.thought != "none"], float)
    return Accuracy(
        tasks=len(replies),
        correct=int(correct.sum()),
        no_answer=sum(reply.outcome == "no answer" for reply in replies),
        accuracy=mean(correct),
        thoughts=len(finished),
        thoughts_finished=mean(finished) if len(finished) else None,
        device=engine.device or "local",
        backend=engine.backend,
        replies=tuple(replies),
        unclear=sum(reply.outcome == "unclear" for reply in replies),
    )
