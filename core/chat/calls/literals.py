"""Reading JSON's and Python's values from a text that may still be arriving.

Models mix the two, and write line breaks inside strings, so this takes more than either language does.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

MAX_DEPTH = 32

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+$-]*")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf/\\'\"\n", [*"\n\r\t\b\f/\\'\"", ""], strict=True))


class MismatchError(Exception):
    """The text is something else, whatever follows it."""


class UnfinishedError(Exception):
    """The text has ended too early to tell."""


class Number(str):
    """A number as it was written, so that no digit is lost before its type is known."""


class Cursor:
    """A place in a text. `whole` says that no more will arrive, and `quote` is a model's own mark for strings."""

    def __init__(self, text: str, whole: bool, quote: str = "") -> None:
        self.text, self.whole, self.quote = text, whole, quote
        self.place = 0

    def ran_out(self) -> Exception:
        """Moves to the end of the text, and returns the error to raise for a string that is never closed."""
        self.place = len(self.text)
        return MismatchError() if self.whole else UnfinishedError()

    def at_end(self) -> bool:
        """Whether only white space is left of the whole text."""
        if self._after_space(self.place) < len(self.text):
            return False
        if not self.whole:
            raise UnfinishedError
        return True

    def sees(self, expected: str) -> int | None:
        """Where `expected` ends, if it comes next. White space may precede it, and stand for each of its spaces."""
        place = self.place
        for word in expected.split():
            place = self._after_space(place)
            found = self.text[place : place + len(word)].replace("'", '"')
            if found != word:
                if not self.whole and word.startswith(found):
                    raise UnfinishedError
                return None
            place += len(word)
        return place

    def take(self, expected: str) -> bool:
        end = self.sees(expected)
        self.place = self.place if end is None else end
        return end is not None

    def expect(self, expected: str) -> None:
        if not self.take(expected):
            raise MismatchError

    def until(self, end: str) -> str:
        """Returns the text up to the next `end`, and moves past that `end`."""
        if (stop := self.text.find(end, self.place)) < 0:
            raise self.ran_out()
        text, self.place = self.text[self.place : stop], stop + len(end)
        return text

    def word(self) -> str:
        start = self._after_space(self.place)
        self.place = _end(_WORD, self.text, start)
        if self.place == len(self.text) and not self.whole:
            raise UnfinishedError
        if self.place == start:
            raise MismatchError
        return self.text[start : self.place]

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise MismatchError
        if (text := self._string()) is not None:
            return text
        if self.take("{"):
            return table(self.pairs(":", "}", depth + 1))
        for opening, closing in ("[]", "()"):
            if self.take(opening):
                return [self.value(depth + 1) for _ in self._items(closing)]
        if _NUMBER.fullmatch(word := self.word()):
            return Number(word)
        if word.lower() not in _CONSTANTS:
            raise MismatchError
        return _CONSTANTS[word.lower()]

    def pairs(self, after_key: str, closing: str, depth: int = 1) -> Iterator[tuple[str, Any]]:
        """Keys and their values, up to and past `closing`. A key needs no quotes."""
        for _ in self._items(closing):
            key = self._string()
            key = self.word() if key is None else key
            self.expect(after_key)
            yield key, self.value(depth)

    def _items(self, closing: str) -> Iterator[None]:
        """Yields before each item of a list, which the caller reads."""
        while not self.take(closing):
            yield
            if not self.take(",") and self.sees(closing) is None:
                raise MismatchError

    def _string(self) -> str | None:
        if self.quote and self.take(self.quote):
            return self.until(self.quote)
        if not self.take('"'):
            return None
        quote = self.text[self.place - 1]
        following = self.text[self.place : self.place + 2]
        if following == quote * 2:
            quote *= 3
            self.place += 2
        elif following == quote and not self.whole:
            raise UnfinishedError
        if not (match := _string_body(quote).match(self.text, self.place)):
            raise self.ran_out()
        self.place = match.end()
        try:  # joins the two escapes of an emoji, and refuses one of them alone
            text = _ESCAPE.sub(partial(_unescaped, in_json=quote == '"'), match[1])
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError as error:
            raise MismatchError from error

    def _after_space(self, place: int) -> int:
        return _end(_SPACE, self.text, place)


def read_value(text: str) -> Any:
    """The one value that a text holds. Raises `MismatchError` for any other text."""
    cursor = Cursor(text, whole=True)
    value = cursor.value()
    if not cursor.at_end():
        raise MismatchError
    return value


def table(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a dict of pairs. Refuses a key with two values, since taking either would be a guess."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise MismatchError
    return found


def _end(pattern: re.Pattern[str], text: str, place: int) -> int:
    match = pattern.match(text, place)
    return match.end() if match else place


@cache
def _string_body(quote: str) -> re.Pattern[str]:
    return re.compile(rf"((?:[^\\{quote[0]}]++|\\.|(?!{quote}){quote[0]})*+){quote}", re.DOTALL)


def _unescaped(match: re.Match[str], in_json: bool) -> str:
    """Decodes one escape. An unknown one keeps its backslash, as the `\\d` of a regular expression needs."""
    if match[1] == "/" and not in_json:
        return match[0]
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED.get(match[1], match[0])
