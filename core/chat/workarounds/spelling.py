"""Constraints in the spelling of a model's vocabulary.

This works around LiteRT-LM, which gives LLGuidance each token of a byte-level vocabulary as the tokenizer's file spells
it: `Ġ` for a space, `Ċ` for a newline, `ä½ł` for 你. A pattern with a space matches nothing, unless it is written in
that spelling too. A vocabulary in SentencePiece's spelling needs none of this.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from mobilize.base.patterns import Piece, Ranges
from mobilize.bundle.reader import Bundle
from mobilize.bundle.vocabulary import BYTE_LETTERS, is_byte_level

# Where a grammar allows only one text next, LLGuidance tokenizes that text, which would respell it a second time. So
# each respelled character gets this one as an alternative. No token has it, so the model can never write it.
DECOY = "\U0010fffd"


class InexpressibleError(Exception):
    """LLGuidance has nothing for a part of a pattern."""


class Spelling:
    """Rewrites texts and patterns in the spelling in which LLGuidance sees one bundle's tokens."""

    def __init__(self, bundle: Bundle) -> None:
        document = json.loads(bundle.tokenizer() or "{}")  # without that file, it is a SentencePiece model
        self.byte_level = is_byte_level(document)
        stops = [ids[0] for stop in bundle.metadata.stop_tokens if len(ids := stop.token_ids.ids) == 1]
        markers = "".join(channel.start + channel.end for channel in bundle.metadata.channels)
        added = document.get("added_tokens", ())
        special = {token["id"] for token in added if token["special"] and token["content"] not in markers}
        # LLGuidance takes control tokens for text, so a constrained reply suppresses them. The first stop token is
        # spared, because LLGuidance ends a reply with it.
        self.not_text = (special | {*stops}) - {*stops[:1]}

    def text(self, text: str) -> str:
        """Respells the content of a JSON string. Control characters stay, for LLGuidance to escape."""
        if not self.byte_level:
            return text
        return "".join(chr(byte) if _is_control(byte) else BYTE_LETTERS[byte] for byte in text.encode())

    def pattern(self, pieces: Iterable[Piece], in_json: bool) -> str:
        """Respells a pattern, in LLGuidance's syntax. With `in_json`, control characters stay, as in `text`."""
        return "".join(self._piece(piece, in_json) for piece in pieces)

    def _piece(self, piece: Piece, in_json: bool) -> str:
        match piece.kind:
            case "set":
                return self._set(piece.members, in_json)
            case "flags":
                return ""
            case "open" if piece.text != "(?>":
                return "(?:"
            case "close" | "either":
                return piece.text
            case "repeat" if not piece.text[1:].endswith("+"):
                return re.sub(r"(?<=.)\?$", "", piece.text).replace("{,", "{0,")
            case "start" | "end" if "m" not in piece.flags:
                return "^" if piece.kind == "start" else "$"
        raise InexpressibleError("a constraint can't have look-arounds, back-references, \\b or possessive quantifiers")

    def _set(self, ranges: Ranges, in_json: bool) -> str:
        """Returns a pattern that matches one character of a set."""
        if not ranges:
            raise InexpressibleError("one of its sets is empty")
        if not self.byte_level:
            return _class(ranges)

        def one_of(spans: Iterable[tuple[int, int]]) -> str:
            every = (byte for low, high in spans for byte in range(low, high + 1))
            codes = {byte if in_json and _is_control(byte) else ord(BYTE_LETTERS[byte]) for byte in every}
            codes |= {ord(DECOY)} if max(codes) >= 0x80 else set()
            lows = sorted(code for code in codes if code - 1 not in codes)
            return _class(zip(lows, sorted(code for code in codes if code + 1 not in codes), strict=True))

        short = [(low, min(high, 0x7F)) for low, high in ranges if low < 0x80]
        longer = (spans for low, high in ranges if high >= 0x80 for spans in _utf8(max(low, 0x80), high))
        choices = [one_of(short)] if short else []
        choices += ("".join(one_of([span]) for span in spans) for spans in longer)
        return choices[0] if len(choices) == 1 and short else f"(?:{'|'.join(choices)})"


def _is_control(code: int) -> bool:
    return code < 0x20 or code == 0x7F


def _class(ranges: Iterable[tuple[int, int]]) -> str:
    return "[" + "".join(f"\\x{{{low:X}}}" + f"-\\x{{{high:X}}}" * (high > low) for low, high in ranges) + "]"


def _utf8(low: int, high: int) -> Iterator[Sequence[tuple[int, int]]]:
    """Yields a range of characters as sequences of UTF-8 byte ranges, cutting it until each byte can vary freely."""
    cuts = [last for last in (0x7FF, 0xFFFF) if low <= last < high]
    for bits in (0x3F, 0xFFF, 0x3FFFF):
        if low & ~bits != high & ~bits:
            cuts += [low | bits] * bool(low & bits) + [(high & ~bits) - 1] * (high & bits != bits)
    if cuts:
        yield from _utf8(low, cuts[0])
        yield from _utf8(cuts[0] + 1, high)
    else:
        yield list(zip(chr(low).encode(), chr(high).encode(), strict=True))
