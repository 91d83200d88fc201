"""Questions with known answers, put to a model on this computer or on a device."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mobilize.base.estimate import Estimate, mean
from mobilize.bundle.reader import Bundle
from mobilize.chat.chat import ChatEngine, ContextFullError
from mobilize.chat.conversation import RefusedError
from mobilize.chat.reply import Chunk, joined
from mobilize.errors import BadInputError, CheckFailedError, PlatformError
from mobilize.progress import Advance, Progress
from mobilize.tasks.answers import SCORING, Labels
from mobilize.tasks.checks import Call, Check, Context, Finding, Said, Words
from mobilize.tasks.scorer import Scorer
from mobilize.tasks.task_file import Task
from mobilize.tasks.timing import percentile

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
    text: str  # what follows the thought, with its calls
    difference: str | None = None  # from what was expected
    seconds: float | None = None  # from the question to the reply's end. None if the question didn't fit.


@dataclass
class Heard:
    """A reply as it came."""

    chunks: list[Chunk] = field(default_factory=list)
    cut: Cut = None
    fault: str | None = None  # such as a broken constraint
    seconds: float | None = None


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
    median_s: float | None = None
    p95_s: float | None = None


def run_tasks(
    engine: ChatEngine,
    tasks: dict[int, Task],
    manner: Manner,
    scorer: Scorer | None,
    advance: Advance,
    progress: Progress,
) -> Accuracy:
    """Asks and scores every task. Each gets a new chat, an empty cache and the same seed, so none affects another."""
    bundle = engine.bundle
    replies = []
    context = context_of((task.checks for task in tasks.values()), scorer)
    engine.prefix_cache.rewind = 0  # a reused start can change a close choice of token
    for line, task in tasks.items():
        for attempt in range(1, ATTEMPTS + 1):
            try:
                replies.append(run_task(engine, line, task, context, manner))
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


def context_of(checks: Iterable[Sequence[Check]], scorer: Scorer | None) -> Context:
    """`checks` are those of each task in a file."""
    return Context(Labels(each.answers for own in checks for each in own if isinstance(each, Words)), scorer)


def run_task(engine: ChatEngine, line: int, task: Task, context: Context, manner: Manner) -> tuple[Reply, Cut]:
    try:
        heard = ask_afresh(engine, task, manner, Heard())
    except BadInputError as error:
        raise BadInputError(f"The task on line {line} can't be asked. {error}") from error
    except RefusedError as error:
        raise RefusedError(f"LiteRT-LM can't answer the task on line {line}", error.reason) from error
    return judge(line, heard, task.checks, context, call_opening(engine.bundle)), heard.cut


def require_readable_calls(bundle: Bundle, task: Task) -> None:
    if task.tools and not bundle.call_format:
        raise BadInputError(f"It has tools, and {bundle.path} doesn't say how its model calls one. Use another model.")


def call_opening(bundle: Bundle) -> str:
    return bundle.call_format.opening.strip() if bundle.call_format else ""


def ask_afresh(engine: ChatEngine, task: Task, manner: Manner, heard: Heard) -> Heard:
    """Asks a question with an empty cache and a fixed seed. `heard` gets the reply, even one that ends in an error."""
    *history, question = task.chat
    engine.prefix_cache.forget()
    with engine.chat(history, tools=task.tools, think=manner.think, temperature=manner.temperature, seed=0) as chat:
        require_readable_calls(engine.bundle, task)
        if not engine.bundle.metadata.channels:  # a bundle with no channel for thoughts leaves them in the text
            heard.chunks += opened_thought(chat.render(question))
        try:
            heard.chunks += chat.send(
                question,
                max_tokens=manner.max_tokens,
                json_schema=task.json_schema,
                repetition_penalty=manner.repetition_penalty,
            )
        except CheckFailedError as error:
            heard.cut = "context full" if isinstance(error, ContextFullError) else None
            heard.fault = str(error)
    if chat.usage:
        heard.cut = "max_tokens" if chat.usage.ending == "max_tokens" else heard.cut
        heard.seconds = chat.usage.total_s
    return heard


def opened_thought(prompt: str) -> list[Chunk]:
    """The marker to put in front of a reply if its prompt has opened a thought, since the model won't write it."""
    return [Chunk("text", THOUGHT_START)] if prompt.rstrip().endswith(THOUGHT_START) else []


def judge(line: int, heard: Heard, checks: Sequence[Check], context: Context, opening: str = "") -> Reply:
    """Score one reply. `opening` is the text with which its model begins a call.

    Only what follows a finished thought is an answer, whatever the thought itself holds. A reply that was cut off
    is unclear, since its last words need not be its answer. The exception is a cap that leaves whole sentences or
    one word, which is how users ask for a short answer.
    """
    inline, _, text = joined(heard.chunks, "text").rpartition("</think>")
    text, opened, _ = text.partition(THOUGHT_START)
    thinks = bool((joined(heard.chunks, "thought") + inline.replace(THOUGHT_START, "")).strip() or opened)
    calls = [Call(chunk.text, dict(chunk.arguments)) for chunk in heard.chunks if chunk.kind == "tool_call"]
    said = Said(text.strip(), calls, has_broken_call=bool(opening) and opening in text)
    if opened or not (said.text or calls):
        return Reply(line, "no answer", "unfinished" if thinks else "none", "", seconds=heard.seconds)
    is_whole = heard.cut is None or (heard.cut == "max_tokens" and _SHORT_ANSWER.search(said.text))
    if heard.fault and not heard.cut:
        found = Finding("wrong", heard.fault)
    elif not is_whole and any(check.NEEDS_WHOLE_REPLY for check in checks):
        found = Finding("unclear")
    else:
        findings = (check.judge(said, context) for check in checks)
        found = next((each for each in findings if each.verdict != "correct"), Finding("correct"))
    shown = "\n".join(filter(None, [said.text, *map(str, calls)]))
    return Reply(line, found.verdict, "finished" if thinks else "none", shown, found.difference, heard.seconds)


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
        median_s=percentile((reply.seconds for reply in replies), 50),
        p95_s=percentile((reply.seconds for reply in replies), 95),
    )
