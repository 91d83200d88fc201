"""What a bundle's drafter gains on real prompts. The timed runs can't show that, since their text is filler."""

import tomllib
from importlib.resources import files
from typing import get_args

from mobilize.chat.chat import ChatEngine, ContextFullError
from mobilize.device.benchmarking.asking import Reply, Request
from mobilize.device.results.result import Answer, DraftedPrompt, PromptKind, TimedReply

REPLY_TOKENS = 128
PHRASE = 5  # tokens
LOOPING_SHARE = 0.3  # a reply loops if more than this share of its phrases repeat earlier ones


def prompts(count: int | None = None) -> dict[str, PromptKind]:
    """The first `count` prompts of each kind, or all of them, each with its kind."""
    listed = tomllib.loads(files(__package__).joinpath("draft_prompts.toml").read_text("utf-8"))
    return {prompt: kind for kind in get_args(PromptKind) for prompt in listed[kind][:count]}


def measure(engine: ChatEngine, request: Request) -> Reply:
    """Time one reply without the drafter and one with it. There is no figure if one is too short, or doesn't fit."""
    prompt = request.messages[-1]["content"]
    plain, drafted = (_timed(engine, request, draft) for draft in (False, True))
    if not (plain and drafted):
        return Reply(Answer(prompt=prompt))
    given, *written = map(_phrases, engine.tokenize_each([prompt, plain.text, drafted.text]))
    copied = len({*written[0]} & {*given}) / max(1, len({*written[0]}))
    loops = any(len(set(phrases)) < (1 - LOOPING_SHARE) * len(phrases) for phrases in written)
    kind = prompts()[prompt]
    figures = DraftedPrompt(kind=kind, prompt=prompt, plain=plain, drafted=drafted, copied=copied, loops=loops)
    return Reply(Answer(prompt=prompt), drafted=figures)


def _timed(engine: ChatEngine, request: Request, draft: bool) -> TimedReply | None:
    """Time a reply from its first chunk on, which leaves out the prefill and the tokens of that chunk."""
    with engine.chat(think=request.think, temperature=request.temperature, draft=draft) as chat:
        try:
            texts = [chunk.text for chunk in chat.send(request.messages, max_tokens=request.max_tokens)]
        except ContextFullError:
            return None
    if len(texts) < 2 or not (usage := chat.usage) or usage.first_token_s is None:
        return None
    tokens = usage.reply_tokens - usage.early_tokens
    return TimedReply(text="".join(texts), tokens=tokens, seconds=usage.total_s - usage.first_token_s)


def _phrases(tokens: list[int]) -> list[tuple[int, ...]]:
    """Every run of PHRASE tokens in a row."""
    return [tuple(tokens[start : start + PHRASE]) for start in range(len(tokens) - PHRASE + 1)]
