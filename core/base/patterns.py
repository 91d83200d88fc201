"""Regular expressions in Python's or JavaScript's syntax, taken apart so that they can be written in another form.

Only the structure is read here. The `regex` package says which characters each set has.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import regex

from mobilize.errors import BadInputError

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends

MAX_CHARACTERS = 20_000
MAX_WRITTEN_OUT = 200_000  # `regex` writes out each repeat that must match, as in a{1000}
MAX_SECONDS = 1

# The name of the group that matches is the kind of the piece.
_PIECE = regex.compile(
    r"""
      (?P<comment> \(\?\#[^)]*\) )
    | (?P<flags> \(\?[a-zA-Z]+\) )
    | (?P<look> \(\?<?[=!] )
    | (?P<reference> \\[1-9]\d? | \\k<\w+> | \(\?P=\w+\) )
    | (?P<open> \( (?: \?(?: P?<\w+> | > | [a-zA-Z]*(?:-[a-z]+)?: ) | (?!\?) ) )
    | (?P<close> \) )
    | (?P<either> \| )
    | (?P<repeat> (?: [*+?] | \{(?:\d+,?\d*|,\d*)\} ) [?+]? )
    | (?P<start> \^ | \\A )
    | (?P<end> \$ | \\[Zz] )
    | (?P<boundary> \\[bB] )
    | (?P<set> \[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\] | \\[pPN]\{[^}]*\} | \\[pP]. | \\x.. | \\u.{4} | \\U.{8}
             | \\0[0-7]{0,2} | \\. | [^(] )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_BRACED_CODE = regex.compile(r"\\\\(*SKIP)(*FAIL)|\\[ux]\{([0-9a-fA-F]{1,6})\}")  # JavaScript's and Rust's

Kind = Literal["flags", "look", "reference", "open", "close", "either", "repeat", "start", "end", "boundary", "set"]


class Piece(NamedTuple):
    kind: Kind
    text: str
    flags: str  # the letters of the flags that apply to this piece
    members: Ranges = ()  # of a set, which may be one character


def pieces_of(pattern: str) -> list[Piece]:
    """Splits a pattern into pieces, and refuses one that is invalid or too large.

    As in JSON Schema, `\\d`, `\\w`, `\\s` and ignoring case cover only ASCII, unless the pattern has a `\\p`.
    """
    if len(pattern) > MAX_CHARACTERS:
        raise BadInputError(f"A regular expression may have at most {MAX_CHARACTERS:,} characters.")
    try:
        plain = _BRACED_CODE.sub(lambda code: f"\\U{int(code[1], 16):08x}", pattern)
        pieces = list(_pieces(plain))
        if _written_out(pieces) > MAX_WRITTEN_OUT:
            raise ValueError(f"its repeats count more than {MAX_WRITTEN_OUT:,} characters, which is the limit")
        regex.compile("".join("." if piece.kind == "set" else _in_python(piece) for piece in pieces))
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise unusable(pattern, str(getattr(error, "msg", error))) from error
    return pieces


def unusable(pattern: str, why: str) -> BadInputError:
    return BadInputError(f"The regular expression {pattern!r:.200} can't be used: {why}.")


def matches(pattern: str, text: str, whole: bool = False) -> bool:
    """Whether a text matches. A timeout counts as no match, since backtracking is slow only on a near miss."""
    search = _compiled(pattern).fullmatch if whole else _compiled(pattern).search
    try:
        return search(text, timeout=MAX_SECONDS, concurrent=True) is not None
    except TimeoutError:
        return False


@functools.lru_cache(64)
def _compiled(pattern: str) -> Any:
    """Compiles a pattern with each set written out, so that it allows exactly the characters that a grammar does."""
    return regex.compile("(?a)" + "".join(map(_in_python, pieces_of(pattern))), cache_pattern=False)


def _written_out(pieces: Iterable[Piece]) -> int:
    """Counts the pieces that a pattern has once each repeat is written out to its minimum, as `regex` does."""
    groups = [[0]]  # for each open group, the length of each of its parts
    for piece in pieces:
        if piece.kind in ("open", "look"):
            groups.append([0])
        elif piece.kind == "close" and len(groups) > 1:
            length = sum(groups.pop())
            groups[-1].append(length)
        elif piece.kind == "repeat":
            groups[-1][-1] *= max(1, int(regex.match(r"\{?(\d*)", piece.text)[1] or 0))
        else:
            groups[-1].append(1)
    return sum(map(sum, groups))


def _in_python(piece: Piece) -> str:
    match piece.kind:
        case "set":
            spans = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in piece.members)
            return f"[{spans}]" if spans else "(?!)"
        case "flags":
            return ""
        case "open":
            return str(regex.sub(r"^\(\?[a-zA-Z-]*:", "(?:", piece.text).replace("(?<", "(?P<"))
        case "reference":
            return str(regex.sub(r"\\k<(\w+)>", r"(?P=\1)", piece.text))
        case "start" | "end" if "m" in piece.flags and piece.text in "^$":
            return f"(?m:{piece.text})"
        case "end":
            return r"\Z"
    return piece.text


def _pieces(pattern: str) -> Iterator[Piece]:
    flags = ["u" if regex.search(r"\\[pP]", pattern) else "a"]  # the flags in force in each open group
    place = 0
    while place < len(pattern):
        if not (match := _PIECE.match(pattern, place)):
            raise ValueError(f"it has a kind of group that isn't supported, at position {place}")
        kind, text = match.lastgroup, match[0]
        place = match.end()
        if "x" in flags[-1] and (text.isspace() or text == "#"):
            place += len(pattern[place:].partition("\n")[0]) * (text == "#")
            continue
        if kind in ("flags", "open", "look"):
            added, _, removed = (text[2:-1] if text[-1] in ":)" else "").partition("-")
            changed = "".join(flag for flag in flags[-1] + added if flag not in removed)
            flags[-1:] = [changed] if kind == "flags" else [flags[-1], changed]
        elif kind == "close" and len(flags) > 1:
            flags.pop()
        if kind != "comment":
            yield Piece(kind, text, flags[-1], _members(text, flags[-1]) if kind == "set" else ())


@functools.lru_cache(1024)
def _members(text: str, flags: str) -> Ranges:
    if len(text) == 1 and text not in ".[\\" and ("i" not in flags or text.lower() == text.upper()):
        return ((ord(text), ord(text)),)
    options = ("u" if "u" in flags else "a") + "".join(flag for flag in "is" if flag in flags)
    runs = regex.compile(f"(?{options})(?:{text})+")
    # Surrogates are no characters, so the two halves of Unicode are searched apart.
    halves = (runs.finditer(_every_character(), *half) for half in ((0, 0xD800), (0xE000, sys.maxunicode + 1)))
    return tuple((run.start(), run.end() - 1) for half in halves for run in half)


@functools.cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))
