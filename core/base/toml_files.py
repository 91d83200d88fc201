"""Reading TOML: the settings files that users write, and the presets in `mobilize.configs`."""

import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from mobilize.base.files import read_text
from mobilize.base.validation import Schema, validate
from mobilize.errors import BadInputError

MAX_TOML_BYTES = 1_000_000


def presets(kind: str) -> dict[str, Path]:
    """The presets of one kind, such as `models`, by name."""
    folder = Path(str(resources.files("mobilize.configs").joinpath("__init__.py"))).parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    """Read a TOML file into a pydantic model, which should forbid extra keys."""
    return validate(schema, load_toml(path), str(path))


def load_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_TOML_BYTES, "a settings file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid TOML: {error}.") from error
