"""A conversation with a model that a worker has loaded."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mobilize.bundle import Sampler
from mobilize.device.results.result import Answer
from mobilize.device.runner.job import Event, RunnerJob, StepError, clean_reason
from mobilize.runtime import Chunk, Message

CONTEXT_FULL = re.compile(r"Max number of tokens reached|exceeds available state entries|too long|Not enough space")
GREEDY = Sampler(1, 1.0, 1.0)


@dataclass(frozen=True)
class LoadSpec:
    """A bundle on a device, and how to load it."""

    path: str
    cache: str
    backend: str
    threads: int | None
    context: int | None
    sampler: Sampler

    def load(self, job: RunnerJob, decode_tokens: int = 0) -> list[Event]:
        job.link.make_folder(self.cache)
        job.step("library", job.runner.library)
        return job.step(
            "load", self.path, self.cache, self.backend, self.threads or 0, self.context or 0, decode_tokens
        )


def begin(job: RunnerJob, sampler: Sampler, history: Sequence[Message] = (), seed: int = 0) -> None:
    fractions = (round(sampler.top_p * 1e6), max(1, round(min(sampler.temperature, 1000) * 1e6)))
    job.step("converse", sampler.top_k, *fractions, seed, json.dumps(list(history)) if history else "")


def send(
    job: RunnerJob,
    text: str,
    think: bool | None,
    budget: int | None = None,
    max_tokens: int | None = None,
    limit_s: float = 0,
    poll_s: float = 1.0,
) -> Iterator[Event]:
    message = json.dumps({"role": "user", "content": _parts(text)})
    limits = (budget or 0, max_tokens or 0, math.ceil(limit_s * 1000))
    return job.follow(job.submit("send", message, "" if think is None else int(think), *limits), poll_s)


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def chunks(event: Event) -> Iterator[Chunk]:
    """The thought and the text in one of the runtime's streamed messages."""
    if event["kind"] != "chunk":
        return
    message = json.loads(event["text"])
    yield from (Chunk("thought", text) for text in message.get("channels", {}).values() if text)
    content = message.get("content", [])
    parts = _parts(content) if isinstance(content, str) else content
    yield from (Chunk("text", part["text"]) for part in parts if part.get("text"))


def failure(events: list[Event], context: int | None) -> str | None:
    """Why a reply broke off, in the runtime's words."""
    reason = next(event["text"] for event in events if event["kind"] == "decoded")
    used = next(event["context"] for event in events if event["kind"] == "counts")
    if not reason and context and (used or 0) >= context:
        return "Max number of tokens reached"
    return clean_reason(reason) if reason else None


def ask(job: RunnerJob, model: LoadSpec, prompt: str, think: bool, max_tokens: int = 0, limit_s: float = 0) -> Answer:
    """One question in a conversation of its own. A reply that the runtime refuses is an answer with an error.

    Thinking samples as the bundle says, with a fixed seed, because a greedy thought tends to go round in circles.
    """
    answer = Answer(prompt=prompt)
    try:
        begin(job, sampler=model.sampler if think else GREEDY)
        events = list(send(job, prompt, think, max_tokens=max_tokens, limit_s=limit_s))
    except StepError as error:
        answer.error = error.reason
    else:
        pieces = [chunk for event in events for chunk in chunks(event)]
        answer.text = "".join(piece.text for piece in pieces if piece.kind == "text")
        answer.thought = "".join(piece.text for piece in pieces if piece.kind == "thought")
        answer.seconds = (next(event for event in events if event["kind"] == "decoded")["us"] - events[0]["us"]) / 1e6
        if limit_s and answer.seconds > limit_s:
            answer.ending = "out of time"
        else:
            answer.error = failure(events, model.context)
    if answer.error:
        answer.ending = "context full" if CONTEXT_FULL.search(answer.error) else "error"
    # A bundle that declares no channel for thoughts leaves them in the text.
    if think and not answer.thought and "<think>" in answer.text:
        answer.thought, _, answer.text = answer.text.partition("<think>")[2].partition("</think>")
    return answer
