"""What an export is asked to do. The same keys serve the flags, a --config file and the Python call."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, model_validator

from mobilize.config import explain, read_toml
from mobilize.errors import BadInputError
from mobilize.memory import APP_RAM_SHARE, Precision
from mobilize.units import parse_tokens

MIN_CONTEXT = 32  # the shortest prefill
MAX_CONTEXT = 1 << 20
MIN_SIZE = 10_000  # a smaller number of bytes has lost its unit
_SIZE = re.compile(r"\d{1,15}(\.\d{1,15})? *([kmgt]i?b?|b)?", re.ASCII | re.IGNORECASE)


def _context(value: Any) -> int:
    try:
        tokens = parse_tokens(value)
    except BadInputError:
        tokens = 0
    if not MIN_CONTEXT <= tokens <= MAX_CONTEXT:
        raise ValueError(f"Write a number of tokens from {MIN_CONTEXT} to 1024k, such as 8192 or 8k")
    return tokens


def _size(value: Any) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value)) if _SIZE.fullmatch(str(value).strip()) else 0
    except ValidationError:
        size = 0
    if size < MIN_SIZE:
        raise ValueError("Write a size with its unit, such as 105MB, 1.5GB or 2GiB")
    return size


_any_case = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def _share(value: Any) -> Any:
    match = re.fullmatch(r"(\d{1,3}(\.\d{1,9})?) ?%", str(value).strip(), re.ASCII)
    return float(match[1]) / 100 if match else value


def _context_or_auto(value: Any) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else _context(value)


Context = Annotated[int, BeforeValidator(_context)]
Size = Annotated[int, BeforeValidator(_size)]


class Target(BaseModel, frozen=True, extra="forbid"):
    """Where a bundle will run: the settings that `export` and `plan` share."""

    backend: Annotated[Literal["cpu", "gpu"], _any_case] = "cpu"
    activations: Annotated[Literal["fp16", "fp32"] | None, _any_case] = None
    kv: Annotated[Precision | None, _any_case] = None
    ram: Size | None = None
    ram_share: Annotated[float, BeforeValidator(_share), Field(gt=0, le=1)] = APP_RAM_SHARE

    @model_validator(mode="after")
    def _precisions_suit_the_backend(self) -> Self:
        if self.activations == "fp16" and self.backend == "cpu":
            raise ValueError("fp16 activations are for the GPU. Add --backend gpu, or leave out --activations")
        if self.kv and self.backend == "gpu":
            raise ValueError("--kv is for the CPU. A GPU keeps its cache in the precision of --activations")
        return self

    @property
    def allowed_bytes(self) -> float:
        return math.inf if self.ram is None else self.ram * self.ram_share


class Settings(Target, frozen=True):
    version: Literal[1] = 1
    model: str | Path = "minicpm5-2b"
    revision: str | None = None
    output: Path | None = None
    ctx: Annotated[int | Literal["auto"], BeforeValidator(_context_or_auto)] = 8192
    quant: str | Path = "int8"
    calibrate: bool | None = None
    calibration: Path | None = None
    max_size: Size | None = None
    max_kld: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    kld_text: Path | None = None
    engine: Annotated[Literal["auto", "direct", "litert-torch"], _any_case] = "auto"
    think: bool = False
    chat_template: Path | None = None
    verify: bool = True

    @model_validator(mode="after")
    def _auto_has_a_phone(self) -> Self:
        if self.ctx == "auto" and self.ram is None:
            raise ValueError("--ctx auto picks the largest cap that fits a phone. Add its RAM, such as --ram 8GB")
        return self

    @model_validator(mode="after")
    def _files_are_used(self) -> Self:
        if self.calibration and self.calibrate is False:
            raise ValueError("--calibration gives text to calibrate on, and --no-calibrate says not to. Leave one out")
        if self.kld_text and self.max_kld is None:
            raise ValueError("--kld-text is the text for --max-kld. Add that, or leave it out")
        return self

    def read_chat_template(self) -> str | None:
        try:
            return self.chat_template.read_text(encoding="utf-8-sig") if self.chat_template else None
        except (OSError, UnicodeDecodeError) as error:
            raise BadInputError(
                f"Can't read {self.chat_template} as UTF-8 text: {error}. Check --chat-template."
            ) from error


def read_settings(config: Path | None, given: dict[str, Any]) -> Settings:
    """Values that are given (not None) win over those of the config file, whose paths start at its own folder."""
    values: dict[str, Any] = {}
    if config is not None:
        values = read_toml(config, Settings).model_dump(exclude_unset=True)
        for key in ("model", "quant", "output", "chat_template", "calibration", "kld_text"):
            if key in values:
                beside = config.parent / Path(values[key]).expanduser()
                is_path = isinstance(values[key], Path) or (beside.is_dir() if key == "model" else beside.is_file())
                values[key] = beside if is_path else values[key]
        if given.get("model") is not None:
            values.pop("revision", None)  # it belongs to the file's model
        if given.get("calibrate") is False:
            values.pop("calibration", None)
        if given.get("calibration") is not None:
            values.pop("calibrate", None)
    try:
        return Settings.model_validate(values | {key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise BadInputError(explain(error, Settings, "export")) from error
