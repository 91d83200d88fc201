"""Keeping control tokens in a message ordinary text, so that a user or a tool can't forge a turn.

A tokenizer finds control tokens anywhere in a prompt. So each control token in a message is *broken*: a mark goes after
its first character. In a bundle that mobilize exported, the template adds the marks, and the tokenizer deletes them
after it has looked for control tokens. The model then sees the very characters that were typed, in any app.

For any other bundle, mobilize's chat breaks the tokens itself, with a zero-width space that the model does see.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mobilize.bundle.reader import Bundle

MARK = "\ufdd0\ufdd1"  # Unicode keeps these for a program's own use
NO_WIDTH = "\u200b"

Breaks = Sequence[tuple[str, str]]  # (old, new) replacements, applied in order

_TAG = re.compile(r"<\S.*>|\[/?[A-Z_]+\]")
_USER_DEFINED = 4  # SentencePiece's type for a piece that is matched anywhere in a text, like an added token


@dataclass(frozen=True)
class ControlTokens:
    every: list[str]  # all control tokens, which are broken in what users and tools wrote, and in calls
    # The tokens that frame a turn. Only these are broken in system messages and replies, where thoughts and calls go.
    framing: list[str]

    @classmethod
    def find(cls, added: Mapping[str, bool], template: str, frame: str, markers: Collection[str]) -> Self:
        """Picks the control tokens out of `added`, which says of each added token whether it is special.

        `frame` is the prompt of a chat without tools, followed by the stop tokens. `markers` open and close a thought.
        A token that isn't special may be a word or an HTML tag, so it counts only if it has the form <|name|>, or is a
        tag that the template has.
        """
        tags = (
            text
            for text, special in added.items()
            if special or text.startswith("<|") or (_TAG.fullmatch(text) and text in template)
        )
        every = sorted({text for text in (*tags, *map(str.strip, markers)) if re.search(r"[^\w\s]", text) and text[1:]})
        return cls(every, [text for text in every if text in frame and not any(text in each for each in markers)])


def added_tokens(bundle: Bundle) -> dict[str, bool]:
    """The texts that a bundle's tokenizer takes for one token wherever they stand, and whether each is special."""
    if section := bundle.find("SP_Tokenizer"):
        from sentencepiece import sentencepiece_model_pb2

        pieces = sentencepiece_model_pb2.ModelProto.FromString(bundle.read(section)).pieces
        return {each.piece: False for each in pieces if each.type == _USER_DEFINED}
    return {each["content"]: each["special"] for each in json.loads(bundle.tokenizer() or "{}").get("added_tokens", ())}


def breaks(texts: Iterable[str], mark: str) -> Breaks:
    """Returns the replacements that break each text. A text that could overlap itself gets a second pass."""
    return [(text, text[0] + mark + text[1:]) for text in texts for _ in range(1 + (text[0] in text[1:]))]


def broken(text: str, pairs: Breaks) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text
