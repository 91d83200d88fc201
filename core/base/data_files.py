"""Reading the text and JSON files that users give for calibration, evaluation and chats."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, model_validator

from mobilize.base import files
from mobilize.base.validation import NEAR_MISS, suggestion, validate
from mobilize.errors import BadInputError

MAX_BYTES = 50_000_000
MAX_DEPTH = 32
_ADVICE = "Write one whole object on each line, with no array around them."

Row = TypeVar("Row", bound=BaseModel)


class Entry(BaseModel):
    """An object in a data set. Keys may be in any case. Unknown keys are allowed, unless they look misspelled."""

    UNGUESSED: ClassVar[tuple[str, ...]] = ()  # fields that are one letter from a common key of data sets

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, value: Any) -> Any:
        if not isinstance(value := lower_keys(value), dict):
            return value
        known, absent = set[str](), list[str]()
        for name, field in cls.model_fields.items():
            alias = field.validation_alias
            names = list(map(str, alias.choices)) if isinstance(alias, AliasChoices) else [name]
            known.update(names)
            absent += names if value.keys().isdisjoint(names) and name not in cls.UNGUESSED else []
        for key in value:
            if key not in known and (near := suggestion(key, absent, NEAR_MISS)):
                raise ValueError(f"unknown key `{key}`.{near}")
        # Tools that write tables give each row every key, with null where it has no value.
        return {key: item for key, item in value.items() if item is not None}


def read_text(path: Path) -> str:
    text = files.read_text(path, MAX_BYTES, "a text")
    if "\0" in text:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise BadInputError(f"{path} is empty. Check the path.")
    return text


def read_rows(path: Path, schema: type[Row]) -> Iterator[tuple[int, Row]]:
    return ((number, validate(schema, row, f"{path}, line {number}")) for number, row in read_objects(path))


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line that isn't blank, with its number."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        value = parse_json(line.strip(), where := f"{path}, line {number}", "JSON Lines", _ADVICE)
        if not isinstance(value, dict):
            raise BadInputError(f"{where} is not a JSON object. {_ADVICE}")
        yield number, value


def parse_json(text: str | bytes, where: str, kind: str = "JSON", advice: str = "Fix it.") -> Any:
    """Parses JSON, and refuses a key with two values or nesting beyond MAX_DEPTH. `where` names the text in errors."""
    too_deep = BadInputError(f"{where} nests more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(value, ensure_ascii=False).encode()  # refuses half of a surrogate pair, as tokenizers do
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        why = str(error)
        if isinstance(error, json.JSONDecodeError):
            why = f"{error.msg}, {f'line {error.lineno}, ' * (error.lineno > 1)}column {error.colno}"
        raise BadInputError(f"{where} is not valid {kind} ({why}). {advice}") from error
    if _is_deeper(value, MAX_DEPTH):
        raise too_deep
    return value


def lower_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _without_repeats([(key.strip().lower(), item) for key, item in value.items()])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a dict, and refuses two different values for one key, of which JSON's parser would keep the last."""
    table: dict[str, Any] = {}
    for key, item in pairs:
        if table.get(key) not in (None, item) and item is not None:
            raise ValueError(f"the key `{key}` is given twice, with different values")
        table[key] = table.get(key) if item is None else item
    return table


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return levels == 0 or any(_is_deeper(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
