"""Built-in prompts for measuring what guesses gain, which `export` and `bench` share."""

import tomllib
from collections.abc import Hashable, Sequence
from importlib.resources import files
from typing import Literal, get_args

PromptKind = Literal["chat", "copy"]
PROMPT_KINDS: tuple[PromptKind, ...] = get_args(PromptKind)
PHRASE = 5  # tokens
LOOPING_SHARE = 0.3  # a reply loops if more than this share of its phrases repeat earlier ones


def built_in_prompts(count: int | None = None) -> dict[str, PromptKind]:
    """The first `count` prompts of each kind, or all of them, each with its kind."""
    listed = tomllib.loads(files("mobilize.configs").joinpath("real_prompts.toml").read_text("utf-8"))
    return {prompt: kind for kind in PROMPT_KINDS for prompt in listed[kind][:count]}


def loops(tokens: Sequence[Hashable]) -> bool:
    """Whether a reply repeats itself, which makes it easy to guess."""
    phrases = [tuple(tokens[start : start + PHRASE]) for start in range(len(tokens) - PHRASE + 1)]
    return len(set(phrases)) < (1 - LOOPING_SHARE) * len(phrases)
