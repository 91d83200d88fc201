"""Checking values against a pydantic model, with errors that name the key and the fix."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ByteSize, TypeAdapter, ValidationError

from mobilize.errors import BadInputError

MIN_SIZE = 10_000  # a smaller number of bytes has lost its unit
NEAR_MISS = 0.8  # difflib's likeness of words that differ by about one slip

Schema = TypeVar("Schema", bound=BaseModel)
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def parse_size(value: Any) -> int:
    """Reads a size in bytes. pydantic alone would take `3` as three bytes, and drop the fraction of `3,5 GB`."""
    text = " ".join(str(value).split())
    written_well = re.fullmatch(r"\d{1,15}(\.\d{1,15})? ?([kmgt](i?b)?|b)?", text, re.ASCII | re.IGNORECASE)
    if not written_well or (size := int(TypeAdapter(ByteSize).validate_python(text))) < MIN_SIZE:
        raise ValueError("Write a size with its unit, such as 105MB, 1.5GB or 2GiB")
    return size


def suggestion(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that offers the nearest choice, with a space in front, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=likeness)
    return f" Did you mean `{by_lower_case[near[0]]}`?" if near else ""


def validate(schema: type[Schema], values: Any, source: str) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise BadInputError(explain(error, schema, source)) from error


def explain(error: ValidationError, schema: type[BaseModel], source: str) -> str:
    """One line for each fault that pydantic found in `source`."""
    lines = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            lines.append(f"{source}: unknown key `{key}`.{_hint(fault['loc'], schema)}")
        elif fault["type"] == "missing":
            lines.append(f"{source}: `{key}` is missing. Add it.")
        else:
            message = fault["msg"].removeprefix("Value error, ")
            message += "" if message.endswith((".", "?")) else "."
            lines.append(f"{source}: `{key}` is {fault['input']!r:.80}. {message}" if key else f"{source}: {message}")
    return "\n".join(lines)


def _hint(place: tuple[int | str, ...], schema: type[BaseModel]) -> str:
    """Advises on an unknown key: a similar key in the same table, or the table that the key belongs in."""
    tables = dict(_tables(schema))
    key = str(place[-1])
    own = tables.get(tuple(part for part in place[:-1] if isinstance(part, str)), ())
    home = next((path for path, keys in tables.items() if key.lower() in keys), None)
    if home is None or suggestion(key, own, NEAR_MISS):
        return suggestion(key, own)
    return f" It belongs in the table `{'.'.join(home)}`." if home else " It belongs above the first table."


def _tables(kind: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """The path and the keys of each table in a type."""
    for argument in get_args(kind):
        yield from _tables(argument, path)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        yield path, tuple(kind.model_fields)
        for name, field in kind.model_fields.items():
            yield from _tables(field.annotation, (*path, name))
