"""Keeping control tokens in a message ordinary text, so that a user or a tool can't forge a turn.

A tokenizer finds control tokens anywhere in a prompt. So each one in a message is *broken*: a mark goes after its first
character. Export has the bundle's template do that, and has its tokenizer delete the mark once it has looked for
control tokens. The model then sees the very characters that were typed, in any app.

For any other bundle, mobilize's chat breaks them itself, with a space of no width that the model does see.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mobilize.bundle.reader import Bundle

MARK = "\ufdd0\ufdd1"  # Unicode keeps these for a program's own use
NO_WIDTH = "\u200b"

Breaks = Sequence[tuple[str, str]]  # each text is replaced by the other, in this order

_TAG = re.compile(r"<\S.*>|\[/?[A-Z_]+\]")
_USER_DEFINED = 4  # the type of a SentencePiece piece that is found in a text as an added token is


@dataclass(frozen=True)
class ControlTokens:
    every: list[str]  # are broken in what users and tools wrote, and in calls
    # Are broken in system messages and replies too. The markers of thoughts and calls belong there, and aren't these.
    framing: list[str]

    @classmethod
    def find(cls, added: Mapping[str, bool], template: str, frame: str, markers: Collection[str]) -> Self:
        """`added` says of each added token whether it is special. `markers` are those of a thought.

        `frame` is the prompt of a chat without tools, followed by the stop tokens. A token that isn't special may be a
        word, or a tag of HTML, so it counts only if it has the form <|name|>, or is a tag that the template has.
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
    """A text whose first character comes again can overlap itself, which takes a second pass."""
    return [(text, text[0] + mark + text[1:]) for text in texts for _ in range(1 + (text[0] in text[1:]))]


def broken(text: str, pairs: Breaks) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text
