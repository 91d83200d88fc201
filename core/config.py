"""Reading settings: the TOML that users write, the presets in `mobilize.configs`, and a checkpoint's JSON."""

import difflib
import json
import tomllib
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mobilize.errors import BadInputError

MAX_TOML_BYTES = 1_000_000
MAX_JSON_BYTES = 200_000_000

Schema = TypeVar("Schema", bound=BaseModel)


def presets(kind: str) -> dict[str, Path]:
    """The presets of one kind, such as `models`, by name."""
    folder = Path(str(resources.files("mobilize.configs").joinpath("__init__.py"))).parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a space in front, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean `{by_lower_case[near[0]]}`?" if near else ""


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    """Read a TOML file into a pydantic model, which should forbid extra keys."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise BadInputError(f"{path} is larger than 1 MB, the limit for a settings file. Is it the right file?")
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        raise BadInputError(explain(error, schema, str(path))) from error


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, or an empty dict where there is no such file."""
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


def explain(error: ValidationError, schema: type[BaseModel], source: str) -> str:
    """One line for each fault that pydantic found in `source`."""
    lines = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            lines.append(f"{source}: unknown key `{key}`.{suggestion(str(fault['loc'][-1]), _keys(schema))}")
        elif fault["type"] == "missing":
            lines.append(f"{source}: `{key}` is missing. Add it.")
        else:
            message = fault["msg"].removeprefix("Value error, ").rstrip(".")
            lines.append(f"{source}: `{key}` is {fault['input']!r:.80}. {message}." if key else f"{source}: {message}.")
    return "\n".join(lines)


def _keys(schema: type[BaseModel]) -> set[str]:
    document: dict[str, Any] = schema.model_json_schema()
    return {key for table in (document, *document.get("$defs", {}).values()) for key in table.get("properties", ())}
