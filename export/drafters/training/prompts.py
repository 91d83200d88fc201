"""The prompts that a model answers to make a head's training text, as tokens. Runs in a child process."""

import random
import tomllib
from collections.abc import Iterator
from importlib import resources

from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.template.reference import ANSWER, QUESTION, Reference, assistant, user
from mobilize.export.weights.calibration.script import Script

FOLLOW_UPS = 512
THINKING_SHARE = 0.3  # of the chats, for a model that can think


def prompts_file() -> str:
    return resources.files(__package__).joinpath("prompts.toml").read_text("utf-8")


def write_script(files: ChatFiles, template: str | None, stops: frozenset[int], rows: int) -> Iterator[Script]:
    """Yield an opening for each row. More rows only add to those of fewer, so that their text stays valid."""
    reference = Reference.of_checkpoint(files, template)
    kinds = tomllib.loads(prompts_file())["kinds"]
    chinese = "".join(topic for kind in kinds if "chinese" in kind for topic in kind["topics"])
    if len(reference.encode(chinese)) > len(chinese):  # a model whose vocabulary lacks the words won't be used for it
        kinds = [kind for kind in kinds if "chinese" not in kind]
    draw = random.Random(0)

    def question() -> tuple[str, bool]:
        (kind,) = draw.choices(kinds, [kind["share"] for kind in kinds])
        text = draw.choice(kind["forms"]).format(*draw.sample(kind["topics"], 2), *draw.sample(range(2, 60), 2))
        return text, draw.random() < THINKING_SHARE

    def opening(text: str, think: bool) -> list[int]:
        if not reference.tokenizer.chat_template:
            return list(reference.tokenizer(f"{text}\n")["input_ids"])
        return reference.encode(reference.render([user(text)], think=think))

    def follow_up(text: str, think: bool) -> list[int]:
        later = reference.try_render([user(QUESTION), assistant(ANSWER), user(text)], think=think)
        return reference.encode(later.partition(ANSWER)[2]) or [min(stops), *opening(text, think)]

    follow_ups = [follow_up(*question()) for _ in range(FOLLOW_UPS)]
    yield Script([opening(*question()) for _ in range(rows)], follow_ups, stops)
