"""Comparing a JSON value with the expected one, and naming the first field that differs. docs/eval.md has the rules.

An expected value may hold a *marker*, which is an object of one key, such as `{"$one_of": [1, 2]}`.
"""

import json
import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import regex

from mobilize.base.json_schema import target_of
from mobilize.base.patterns import MAX_SECONDS, pieces_of, unusable
from mobilize.errors import BadInputError

MARKERS = {"$one_of": list, "$any_order": list, "$regex": str}
SHOWN_CHARACTERS = 120
MAX_REFERENCES = 8  # in a row, before a schema describes a value

Item = TypeVar("Item")
Differ = Callable[[Item, Item], str | None]


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


def either(options: Sequence[Any]) -> str:
    return " or ".join(map(shown, options[:4])) + " or others" * (len(options) > 4)


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def require_pattern(pattern: str) -> None:
    pieces_of(pattern)  # refuses one that is too large to compile
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise unusable(pattern, error.msg) from error


def has_match(pattern: str, text: str) -> bool:
    """Searches as Python does. A timeout counts as no match, since backtracking is slow only on a near miss."""
    try:
        return regex.search(pattern, text, timeout=MAX_SECONDS) is not None
    except TimeoutError:
        return False


def markers_in(value: Any) -> Iterator[str]:
    """Yields the name of each marker in an expected value, and refuses one that can't be used."""
    if isinstance(value, dict) and (name := next((key for key in value if key in MARKERS), None)):
        if len(value) > 1 or not isinstance(value[name], MARKERS[name]) or value == {"$one_of": []}:
            kind = "a pattern" if name == "$regex" else "a list of values"
            raise BadInputError(f"`{name}` must be the only key of its object, and hold {kind}: {shown(value)}")
        if name == "$regex":
            require_pattern(value[name])
        yield name
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from markers_in(item)


def unpaired(
    expected: Sequence[Item], given: Sequence[Item], fits: Callable[[Item, Item], bool]
) -> tuple[list[Item], list[Item]]:
    """Makes as many pairs as can be made, by Kuhn's method. Returns what is left of each side."""
    partners = [[index for index, item in enumerate(given) if fits(wanted, item)] for wanted in expected]
    holders: dict[int, int] = {}  # for a given item, the expected one that it is paired with

    def pair(wanted: int, tried: set[int]) -> bool:
        for index in sorted(partners[wanted], key=holders.__contains__):
            if index not in tried:
                tried.add(index)
                if index not in holders or pair(holders[index], tried):
                    holders[index] = wanted
                    return True
        return False

    missing = [item for index, item in enumerate(expected) if not pair(index, set())]
    return missing, [item for index, item in enumerate(given) if index not in holders]


class Comparer:
    """Compares values that `root`, a JSON Schema, describes. With `exact`, a text's case and spaces count too."""

    def __init__(self, root: Mapping[str, Any], exact: bool) -> None:
        self._root, self._exact = root, exact

    def difference(self, expected: Any, given: Any, place: str = "") -> str | None:
        return self._difference(expected, given, self._root, place)

    def _difference(self, expected: Any, given: Any, schema: Any, place: str) -> str | None:
        node = self._flattened(schema)
        # A field that is left out, one that is null and one that holds its default all mean the same.
        wanted, value = (node.get("default") if each is None else each for each in (expected, given))

        def mismatch(what: str) -> str:
            return f"{place or 'The answer'}: expected {what}, and got {'nothing' if given is None else shown(given)}."

        match wanted, value:
            case {"$one_of": options}, _:
                fits = any(not self._difference(option, given, node, place) for option in options)
                return None if fits else mismatch(either(options))
            case {"$regex": pattern}, _:
                fits = isinstance(value, str) and has_match(pattern, value)
                return None if fits else mismatch(f"a match for {shown(pattern)}")
            case {"$any_order": items}, list():
                return self._in_any_order(items, value, node, place)
            case {"$any_order": items}, _:
                return mismatch(shown(items))
            case list(), list() if node.get("uniqueItems"):
                return self._in_any_order(wanted, value, node, place)
            case list(), list() if len(wanted) == len(value):
                parts = [
                    (a, b, node.get("items"), f"{place}[{i}]")
                    for i, (a, b) in enumerate(zip(wanted, value, strict=True))
                ]
            case dict(), dict():
                fields = node.get("properties", {})
                keys = wanted | value
                parts = [(wanted.get(k), value.get(k), fields.get(k), f"{place}.{k}" if place else k) for k in keys]
            case _:
                same = self._is_same(wanted, value)
                return None if same else mismatch("nothing" if wanted is None else shown(wanted))
        return next(filter(None, (self._difference(*part) for part in parts)), None)

    def _in_any_order(self, wanted: list[Any], given: list[Any], node: Mapping[str, Any], place: str) -> str | None:
        missing, spare = unpaired(wanted, given, lambda a, b: not self._difference(a, b, node.get("items"), ""))
        if missing and spare:
            return self._difference(missing[0], spare[0], node.get("items"), f"{place}[{given.index(spare[0])}]")
        if missing or spare:
            what = f"{shown(missing[0])} is missing" if missing else f"{shown(spare[0])} is unexpected"
            return f"{place or 'The answer'}: {what}."
        return None

    def _is_same(self, wanted: Any, value: Any) -> bool:
        kinds = {type(wanted), type(value)}
        if kinds == {str} and not self._exact:
            return folded(wanted) == folded(value)
        if kinds == {float}:
            return math.isclose(wanted, value, rel_tol=1e-12)
        return (len(kinds) == 1 or kinds == {int, float}) and bool(wanted == value)

    def _flattened(self, schema: Any, depth: int = 0) -> dict[str, Any]:
        """A schema with what its `$ref` adds, or its one choice that isn't null, as in an optional field."""
        if not isinstance(schema, Mapping) or depth > MAX_REFERENCES:
            return {}
        choices = [
            each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ()) if each != {"type": "null"}
        ]
        inner = target_of(schema["$ref"], self._root) if "$ref" in schema else choices[0] if len(choices) == 1 else None
        return self._flattened(inner, depth + 1) | dict(schema)
