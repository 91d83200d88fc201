"""The speed of replies to real prompts. A bundle that guesses is faster on these than on the timed runs' filler."""

import json
from collections.abc import Sequence

from mobilize.base.real_prompts import PHRASE, PROMPT_KINDS, PromptKind, loops
from mobilize.bundle.reader import Bundle
from mobilize.chat.reply import chunks_of
from mobilize.device.benchmarking.answer_check import own_request
from mobilize.device.benchmarking.asking import Request
from mobilize.device.results.result import Answer, LeftOut, RealPrompt
from mobilize.device.runner.job import Event

REPLY_TOKENS = 128
TYPICAL_PROMPT_TOKENS = {"chat": 32, "copy": 128}  # with the template
FEWEST_TOKENS = 8  # of a reply that is timed
WARM_UP = "Go on: one two three, one two three, one two three,"  # which a bundle that guesses will guess from


def request(bundle: Bundle, prompt: str, max_tokens: int = REPLY_TOKENS) -> Request:
    """Asks with the bundle's own sampler, since a sampled reply is harder to guess than a greedy one."""
    return own_request(bundle, prompt, max_tokens)._replace(temperature=None)


def read(kind: PromptKind, answer: Answer, events: Sequence[Event], throttled: bool | None) -> RealPrompt:
    """The figures of one reply. `events` are those of its `send` step."""
    counts = next((event for event in events if event["kind"] == "counts"), {})
    tokens = counts.get("decoded") or 0
    seconds = (counts.get("decode_us") or 0) / 1e6
    # The runtime streams a chunk for nearly every token, so chunks stand in for the ids, which it doesn't give.
    messages = (json.loads(event["text"]) for event in events if event["kind"] == "chunk")
    pieces = [chunk.text for message in messages for chunk in chunks_of(message)]
    phrases = {"".join(pieces[start : start + PHRASE]) for start in range(len(pieces) - PHRASE + 1)}
    left_out: LeftOut | None = None
    if answer.ending != "finished":
        left_out = "didn't fit" if answer.ending == "context full" else "failed"
    elif tokens < FEWEST_TOKENS or not (seconds and phrases):
        left_out = "too short"
    elif loops(pieces):
        left_out = "looped"
    return RealPrompt(
        kind=kind,
        prompt=answer.prompt,
        text=answer.thought + answer.text,
        error=answer.error,
        decode_tokens=tokens,
        decode_s=seconds,
        copied=sum(phrase in answer.prompt for phrase in phrases) / max(1, len(phrases)),
        throttled=throttled,
        left_out=left_out,
    )


def warnings(asked: Sequence[RealPrompt]) -> list[str]:
    """Says for each kind of prompt which replies its speed leaves out."""
    found = []
    for kind in PROMPT_KINDS:
        own = [each for each in asked if each.kind == kind]
        if reasons := [each.error if each.left_out == "failed" else each.left_out for each in own if each.left_out]:
            why = ", ".join(map(str, dict.fromkeys(reasons)))
            found.append(f"The {kind} speed leaves out {len(reasons)} of {len(own)} replies ({why}).")
    return found
