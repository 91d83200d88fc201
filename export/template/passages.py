"""The short texts that a bundle's weights are checked on and its guesses are tried on, as a model's tokens."""

import tomllib
from importlib import resources

from mobilize.base.real_prompts import PromptKind, built_in_prompts
from mobilize.export.template.reference import Reference, user

TEXT_TOKENS, PROMPT_TOKENS = 48, 72
SCORED_TOKENS = 24  # at the end of each passage


def sample_passages(reference: Reference, context: int) -> list[list[int]]:
    """Four texts and a chat, none longer than `context`."""
    sample = tomllib.loads(resources.files(__package__).joinpath("passages.toml").read_text("utf-8"))
    passages = [reference.tokenizer(text)["input_ids"][: min(TEXT_TOKENS, context)] for text in sample["texts"]]
    prompt = _asked(reference, sample["question"])
    if len(prompt) > (room := min(PROMPT_TOKENS, context - SCORED_TOKENS)):  # a template's long system message is cut
        prompt = prompt[: room // 2] + prompt[-room // 2 :]
    return [*passages, prompt + reference.encode(sample["answer"])[:SCORED_TOKENS]]


def sample_prompts(reference: Reference) -> list[tuple[PromptKind, list[int]]]:
    return [(kind, _asked(reference, text)) for text, kind in built_in_prompts().items()]


def _asked(reference: Reference, text: str) -> list[int]:
    rendered = reference.encode(reference.try_render([user(text)], think=False))
    return rendered or list(reference.tokenizer(f"{text}\n")["input_ids"])
