"""Reading a value that is written as Java or JavaScript source, as BFCL's tasks in those languages ask for."""

import re
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 8

_INTEGER, _REAL = r"(-?\d{1,100})", r"(-?\d{1,100}(?:\.\d+)?(?:[eE][+-]?\d{1,3})?)"
# For each of BFCL's types of number, how its literal is written.
_NUMBERS = {
    "byte": _INTEGER,
    "short": _INTEGER,
    "integer": _INTEGER,
    "long": f"{_INTEGER}[lL]",
    "Bigint": f"{_INTEGER}n",
}
_NUMBERS |= {"double": _REAL}
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_TOKEN = re.compile(rf"{_STRING}|.", re.DOTALL)
# For each of BFCL's types of list, its literals. The group holds the items.
_LISTS = {
    "Array": [r"new\s+[\w.]+(?:\[\])+\s*\{(.*)\}"],
    "ArrayList": [r"new\s+ArrayList<.*?>\(Arrays\.asList\((.*)\)\)", r"new\s+ArrayList<.*?>\(()\)"],
    "array": [r"\[(.*)\]", r"new\s+Array\((.*)\)"],
}
_FILLED = r"new\s+{}<.*?>\s*\(\)\s*(?:\{{\s*\{{(.*)\}}\s*\}})?"  # Java's way to fill a collection where it is made


def value_of(text: str, kind: str, item_kind: str | None, is_java: bool) -> Any:
    """The value of a literal of this type. Any other text, such as a variable's name, stays as it is."""
    if number := re.fullmatch(_REAL + "[fF]" * is_java if kind == "float" else _NUMBERS.get(kind, "(?!)"), text):
        return float(number[1]) if kind in ("float", "double") else int(number[1])
    if kind.lower() == "boolean":
        return {"true": True, "false": False}.get(text, text)
    if kind == "String" and not is_java and re.fullmatch(_STRING, text):
        return text[1:-1]
    found = _collection(text.strip().rstrip(";"), kind, item_kind, is_java, 0)
    return text if found is None else found


def _collection(text: str, kind: str, item_kind: str | None, is_java: bool, depth: int) -> Any:
    def item(source: str) -> Any:
        typed = item_kind in (*_NUMBERS, "float") and (is_java or not source.startswith("["))
        return value_of(source, str(item_kind), None, is_java) if typed else _untyped(source, is_java, depth + 1)

    for pattern in _LISTS.get(kind, ()):
        if listed := re.fullmatch(pattern, text, re.DOTALL):
            return [item(source) for source in _split(listed[1], ",")]
    if kind in ("ArrayList", "HashMap") and (filled := re.fullmatch(_FILLED.format(kind), text, re.DOTALL)):
        calls = [re.fullmatch(r"(?:add|put)\((.*)\)", each, re.DOTALL) for each in _split(filled[1] or "", ";")]
        arguments = [list(_split(call[1], ",")) if call else [] for call in calls]
        if all(len(each) == (1 if kind == "ArrayList" else 2) for each in arguments):
            values = [item(each[-1]) for each in arguments]
            return (
                values if kind == "ArrayList" else dict(zip((_key(each[0]) for each in arguments), values, strict=True))
            )
    if kind == "dict" and (table := re.fullmatch(r"\{(.*)\}", text, re.DOTALL)):
        pairs = [list(_split(each, ":")) for each in _split(table[1], ",")]
        if all(len(pair) > 1 for pair in pairs):
            return {_key(key): item(":".join(rest)) for key, *rest in pairs}
    return None


def _key(source: str) -> str:
    return source[1:-1] if re.fullmatch(_STRING, source) else source


def _untyped(source: str, is_java: bool, depth: int) -> Any:
    if number := re.fullmatch(f"{_INTEGER}[lLn]?|{_REAL}[fF]?", source):
        return int(number[1]) if number[1] else float(number[2])
    if source in ("true", "false"):
        return source == "true"
    kinds = () if is_java or depth > MAX_DEPTH else ("array", "dict")
    found = (_collection(source, kind, None, is_java, depth) for kind in kinds)
    return next((each for each in found if each is not None), _key(source))


def _split(text: str, separator: str) -> Iterator[str]:
    """The parts between the separators that are outside all quotes and brackets."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == separator and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    if rest := text[start:].strip():
        yield rest
