"""What an export is asked to do. The same keys serve the flags, a --config file and the Python call."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from mobilize.config import AnyCase, explain, load_toml, parse_size
from mobilize.errors import BadInputError
from mobilize.memory import APP_RAM_SHARE, Precision
from mobilize.units import parse_tokens

MIN_CONTEXT = 32  # the shortest prefill
MAX_CONTEXT = 1 << 20


def _context(value: Any) -> int:
    try:
        tokens = parse_tokens(value)
    except BadInputError:
        tokens = 0
    if not MIN_CONTEXT <= tokens <= MAX_CONTEXT:
        raise ValueError(f"Write a number of tokens from {MIN_CONTEXT} to 1024k, such as 8192 or 8k")
    return tokens


def _share(value: Any) -> Any:
    match = re.fullmatch(r"(\d{1,3}(\.\d{1,9})?) ?%", str(value).strip(), re.ASCII)
    return float(match[1]) / 100 if match else value


def _context_or_auto(value: Any) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else _context(value)


Context = Annotated[int, BeforeValidator(_context)]
Size = Annotated[int, BeforeValidator(parse_size)]


class Target(BaseModel, frozen=True, extra="forbid"):
    """Where a bundle will run: the settings that `export` and `plan` share."""

    backend: Annotated[Literal["cpu", "gpu"], AnyCase] = "cpu"
    activations: Annotated[Literal["fp16", "fp32"] | None, AnyCase] = None
    kv: Annotated[Precision | None, AnyCase] = None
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
    engine: Annotated[Literal["auto", "direct", "litert-torch"], AnyCase] = "auto"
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
    """Values that are given (not None) win over those of the config file. The two are judged together."""
    flags = {key: value for key, value in given.items() if value is not None}
    values = {key: value for key, value in _read_config(config).items() if key not in flags} if config else {}
    if "model" in flags:
        values.pop("revision", None)  # it belongs to the file's model
    if flags.get("calibrate") is False:
        values.pop("calibration", None)
    if "calibration" in flags:
        values.pop("calibrate", None)
    try:
        return Settings.model_validate(values | flags)
    except ValidationError as error:
        in_file = any(key in values for fault in error.errors() for key in fault["loc"][:1])
        raise BadInputError(explain(error, Settings, str(config) if in_file else "export")) from error


def _read_config(config: Path) -> dict[str, Any]:
    """Paths start at the file's own folder. A model or a recipe that isn't there is a name."""
    values = load_toml(config)
    for key in ("model", "quant", "output", "chat_template", "calibration", "kld_text"):
        if isinstance(values.get(key), str):
            beside = config.parent / Path(values[key]).expanduser()
            if {"model": beside.is_dir(), "quant": beside.is_file()}.get(key, True):
                values[key] = beside
    return values
