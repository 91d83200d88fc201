"""Declaring a command's settings once. The flags, the keys of a --config file and the Python keywords follow."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, ValidationError

from mobilize.base.toml_files import load_toml
from mobilize.base.validation import explain
from mobilize.errors import BadInputError


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None  # stands for the value in --help. None is a switch, which takes no value.
    names: tuple[str, ...]  # the flag's names, if not the key with dashes. ARGUMENT makes it positional.


ARGUMENT = "argument"


def setting(default: Any, metavar: str | None, help: str, *names: str) -> Any:
    """A field of `Settings`. Write the default as a user would, since --help shows it."""
    field = Field(default, validate_default=True)
    field.metadata.append(Flag(help, metavar, names))
    return field


class Settings(BaseModel, frozen=True, extra="forbid"):
    VERB: ClassVar[str]
    # Keys that take a name or a path, and the test that a value must pass to be a path.
    NAME_OR_PATH: ClassVar[Mapping[str, Callable[[Path], bool]]] = {}

    @classmethod
    def read(cls, given: Mapping[str, Any], config: str | Path | None = None) -> Self:
        """Validates the config file's values together with the `given` ones, which win unless they are None."""
        flags = {key: value for key, value in given.items() if value is not None}
        values = cls._read_file(Path(config)) if config else {}
        values = {key: value for key, value in values.items() if key not in {*flags, *cls.overridden(flags)}}
        try:
            return cls.model_validate(values | flags)
        except ValidationError as error:
            in_file = not flags or any(key in values for fault in error.errors() for key in fault["loc"][:1])
            raise BadInputError(explain(error, cls, str(config) if config and in_file else cls.VERB)) from error

    @classmethod
    def overridden(cls, flags: Mapping[str, Any]) -> Collection[str]:
        """The keys of a config file that these flags cancel, besides their own."""
        return ()

    @classmethod
    def _read_file(cls, config: Path) -> dict[str, Any]:
        """Reads a config file. Its relative paths start at the file's own folder."""
        values = load_toml(config)
        paths = [key for key, field in cls.model_fields.items() if field.annotation == Path | None]
        for key in (key for key in (*paths, *cls.NAME_OR_PATH) if isinstance(values.get(key), str)):
            beside = config.parent / Path(values[key]).expanduser()
            if key in paths or cls.NAME_OR_PATH[key](beside):
                values[key] = beside
        return values
