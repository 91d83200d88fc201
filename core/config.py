"""Reading settings: the TOML that users write, the presets in `mobilize.configs`, and a checkpoint's JSON."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ByteSize, TypeAdapter, ValidationError

from mobilize.errors import BadInputError
from mobilize.files import read_text

MAX_TOML_BYTES = 1_000_000
MAX_JSON_BYTES = 200_000_000
MIN_SIZE = 10_000  # a smaller number of bytes has lost its unit
NEAR_MISS = 0.8  # difflib's likeness of words that differ by about one slip

Schema = TypeVar("Schema", bound=BaseModel)
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def parse_size(value: Any) -> int:
    """A validator for bytes. pydantic alone would take `3` as three bytes, and drop the fraction of `3,5 GB`."""
    text = " ".join(str(value).split())
    written_well = re.fullmatch(r"\d{1,15}(\.\d{1,15})? ?([kmgt](i?b)?|b)?", text, re.ASCII | re.IGNORECASE)
    if not written_well or (size := int(TypeAdapter(ByteSize).validate_python(text))) < MIN_SIZE:
        raise ValueError("Write a size with its unit, such as 105MB, 1.5GB or 2GiB")
    return size


def presets(kind: str) -> dict[str, Path]:
    """The presets of one kind, such as `models`, by name."""
    folder = Path(str(resources.files("mobilize.configs").joinpath("__init__.py"))).parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def suggestion(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that offers the nearest choice, with a space in front, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=likeness)
    return f" Did you mean `{by_lower_case[near[0]]}`?" if near else ""


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    """Read a TOML file into a pydantic model, which should forbid extra keys."""
    return validate(schema, load_toml(path), str(path))


def load_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_TOML_BYTES, "a settings file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid TOML: {error}.") from error


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, or an empty dict where there is no such file."""
    if path.is_symlink() and not path.exists():
        raise BadInputError(f"{path} is a link to a file that is gone. Download it again, or copy it with `cp -L`.")
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_JSON_BYTES:
        raise BadInputError(f"{path} is larger than 200 MB, the limit for a checkpoint's JSON. Is it the right file?")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from error
    if not isinstance(document, dict):
        raise BadInputError(f"{path} should hold a JSON object. Fix it, or download it again.")
    return document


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
    """The key of its own table that an unknown one resembles, or the table that it belongs in."""
    tables, key = dict(_tables(schema)), str(place[-1])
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
