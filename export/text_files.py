"""Reading the text and JSON Lines files that users give for calibration and evaluation."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mobilize.config import explain
from mobilize.errors import BadInputError

MAX_BYTES = 50_000_000
MAX_DEPTH = 32

Row = TypeVar("Row", bound=BaseModel)


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark. Every kind of line ending becomes a newline."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInputError(f"{path} is larger than 50 MB, the limit for a text. Give a part of it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise BadInputError(f"{path} is empty. Check the path.")
    return text


def read_rows(path: Path, schema: type[Row]) -> Iterator[tuple[int, Row]]:
    """Each line that isn't blank, with its number."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        too_deep = BadInputError(f"{where} nests more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")
        try:
            value = json.loads(line.strip())
            json.dumps(value, ensure_ascii=False).encode()  # refuses half of a surrogate pair, as tokenizers do
        except RecursionError as error:
            raise too_deep from error
        except ValueError as error:
            raise BadInputError(f"{where} is not valid JSON ({error}). Write one whole object on each line.") from error
        if not isinstance(value, dict):
            raise BadInputError(f"{where} is not a JSON object. Write one whole object on each line.")
        if _is_deeper(value, MAX_DEPTH):
            raise too_deep
        try:
            yield number, schema.model_validate(lower_keys(value))
        except ValidationError as error:
            raise BadInputError(explain(error, schema, where)) from error


def lower_keys(value: Any) -> Any:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else value


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return levels == 0 or any(_is_deeper(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
