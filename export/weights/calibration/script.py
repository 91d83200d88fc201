"""The prompts that a model answers to make its calibration text, as tokens. Runs in a child process."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from itertools import chain, cycle, zip_longest
from pathlib import Path
from typing import Any

from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.template.reference import ANSWER, QUESTION, Reference, assistant, user

TOPICS = ("chat", "code", "maths", "tools", "chinese")


@dataclass(frozen=True)
class Script:
    openings: list[list[int]]
    follow_ups: list[list[int]]  # each begins with the token that ends the reply before it
    stops: frozenset[int]


def prompts_file() -> str:
    return resources.files(__package__).joinpath("prompts.toml").read_text("utf-8")


def write_script(files: Path | ChatFiles, template: str | None, stops: frozenset[int]) -> Iterator[Script]:
    """Yield prompts with two chats for each plain document. Every other chat thinks, if the model can."""
    reference = Reference.of_checkpoint(files, template)
    prompts = tomllib.loads(prompts_file())
    documents = [list(reference.tokenizer(text)["input_ids"]) for text in prompts["documents"]]
    if not reference.tokenizer.chat_template:
        yield Script(documents, [[min(stops), *document] for document in documents], stops)
        return
    functions = dict(zip(prompts["tools"], cycle(prompts["functions"])))
    questions = [text for text in chain(*zip_longest(*(prompts[topic] for topic in TOPICS))) if text]
    chats, follow_ups = [], []
    for text, think in zip(questions, cycle((False, True))):
        chats.append(reference.encode(_opening(reference, text, functions.get(text), think)))
        later = reference.try_render([user(QUESTION), assistant(ANSWER), user(text)], think=not think)
        if text not in functions:
            follow_ups.append(reference.encode(later.partition(ANSWER)[2]) or [min(stops), *chats[-1]])
    openings = [row for row in chain(*zip_longest(chats[::2], documents, chats[1::2])) if row]
    yield Script(openings, follow_ups[::-1], stops)


def _opening(reference: Reference, text: str, function: dict[str, Any] | None, think: bool) -> str:
    if function:
        prompt = reference.try_render([user(text)], [{"type": "function", "function": function}], think)
        if function["name"] in prompt:
            return prompt
        text = f"You can call this function by replying in JSON:\n{json.dumps(function)}\n\n{text}"
    return reference.render([user(text)], think=think)
