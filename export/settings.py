"""The settings of `export`, `plan` and `eval`."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.base.settings import ARGUMENT, Settings, setting
from mobilize.base.units import parse_tokens
from mobilize.base.validation import AnyCase, parse_size
from mobilize.bundle.manifest import MAX_REPETITION_PENALTY, Precision
from mobilize.errors import BadInputError

MIN_CONTEXT = 32  # the shortest prefill
MAX_CONTEXT = 1 << 20
DEFAULT_REWIND = 128
DRAFTS = ("none", "lookup", "train")  # any other --draft names a published drafter
TEMPLATE_SECONDS = 120  # for reading the tokenizer and rendering a few chats, which takes two or three
CHUNKS, CHUNK_TOKENS = 4, 512  # of the text that fidelity is measured on


def _context(value: Any) -> int:
    with suppress(BadInputError):
        if MIN_CONTEXT <= (tokens := parse_tokens(value)) <= MAX_CONTEXT:
            return tokens
    raise ValueError(f"Write a number of tokens from {MIN_CONTEXT} to 1024k, such as 8192 or 8k")


def _share(value: Any) -> Any:
    match = re.fullmatch(r"(\d{1,3}(\.\d{1,9})?) ?%", str(value).strip(), re.ASCII)
    return float(match[1]) / 100 if match else value


def _context_or(word: str) -> BeforeValidator:
    return BeforeValidator(lambda value: word if str(value).strip().lower() == word else _context(value))


def _draft(value: Any) -> Any:
    return word if isinstance(value, str) and (word := value.strip().lower()) in DRAFTS else value


Context = Annotated[int, BeforeValidator(_context)]
Size = Annotated[int, BeforeValidator(parse_size)]
Tokens = Annotated[int, BeforeValidator(parse_tokens)]
Kld = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _is_a_drafters_folder(path: Path) -> bool:
    return path.name.lower() not in DRAFTS and path.is_dir()


class _Based(Settings, frozen=True):
    base: str | Path | None = setting(
        None, "MODEL", "The model that a fine-tune was trained from. Default: the one that an adapter names."
    )
    base_revision: str | None = setting(None, "NAME", "The base's branch, tag or commit on the hub.")


class Target(_Based, frozen=True):
    """The settings that `export` and `plan` share: a model, and where it will run."""

    model: str | Path = setting(
        "minicpm5-2b",
        "MODEL",
        "A model or a LoRA adapter: a hub id, a folder, or the preset minicpm5-1b or minicpm5-2b.",
        ARGUMENT,
    )
    revision: str | None = setting(None, "NAME", "A branch, tag or commit on the hub.")
    backend: Annotated[Literal["cpu", "gpu"], AnyCase] = setting("cpu", "cpu|gpu", "A GPU bundle also runs on the CPU.")
    activations: Annotated[Literal["fp16", "fp32"] | None, AnyCase] = setting(
        None, "fp32|fp16", "The GPU's precision. Default: fp16 if export's check finds that safe."
    )
    kv: Annotated[Precision | None, AnyCase] = setting(
        None, "int8|f16|f32", "The CPU cache's precision. Default: int8 for most models."
    )
    rewind: Annotated[int | Literal["all"], _context_or("all")] | None = setting(
        None,
        "TOKENS|all",
        "How far a chat can be rewound if layers keep only recent tokens. Default: 128, or all if it thinks.",
    )
    draft: Annotated[str | Path | None, BeforeValidator(_draft)] = setting(
        None,
        "SOURCE",
        "What guesses tokens ahead on the CPU: none, lookup, train, or a DSpark drafter's hub id or folder. "
        "Default: lookup, where it pays.",
    )
    ram: Size | None = setting(None, "SIZE", "The phone's whole RAM, such as 8GB. The bundle must fit it.")
    ram_share: Annotated[float, BeforeValidator(_share), Field(gt=0, le=1)] = setting(
        f"{APP_RAM_SHARE:.0%}", "SHARE", "The share of it that an app can use."
    )
    app_ram: Size = setting("300MB", "SIZE", "What a recommendation, or --ctx auto, leaves for the app itself.")

    @model_validator(mode="after")
    def _suits_the_backend(self) -> Self:
        if self.activations == "fp16" and self.backend == "cpu":
            raise ValueError("fp16 activations are for the GPU. Add --backend gpu, or leave out --activations")
        if self.guesses and self.backend == "gpu":
            raise ValueError("--draft is for the CPU. The GPU backend can't skip the weights for a guessed token")
        if self.kv and self.backend == "gpu":
            raise ValueError("--kv is for the CPU. A GPU keeps its cache in the precision of --activations")
        return self

    @property
    def guesses(self) -> bool:
        """Whether the user asked for guesses."""
        return self.draft not in (None, "none")

    @property
    def rewind_tokens(self) -> int | None:
        """None stands for any number."""
        return None if self.rewind == "all" else self.rewind or DEFAULT_REWIND

    @property
    def allowed_bytes(self) -> float:
        return math.inf if self.ram is None else self.ram * self.ram_share


class PlanSettings(Target, frozen=True):
    VERB = "plan"

    ctx: Annotated[tuple[Context, ...], Field(max_length=64)] = setting(
        (), "TOKENS", "A cap to show; repeat it. Default: 2k to the limit."
    )
    quant: Annotated[tuple[str | Path, ...], Field(max_length=64)] = setting(
        (), "RECIPE", "A recipe to show; repeat it. Default: all presets."
    )
    bandwidth: Annotated[Size, BeforeValidator(lambda value: str(value).removesuffix("/s"))] = setting(
        "30GB", "SIZE", "The bytes that the memory reads in a second."
    )


class ExportSettings(Target, frozen=True):
    VERB = "export"
    NAME_OR_PATH = MappingProxyType(
        {"model": Path.is_dir, "base": Path.is_dir, "quant": Path.is_file, "draft": _is_a_drafters_folder}
    )

    version: Literal[1] = 1
    output: Path | None = setting(None, "PATH", "The bundle's file, or a folder for it.", "--output", "-o")
    ctx: Annotated[int | Literal["auto"], _context_or("auto")] = setting(
        "8k", "TOKENS", "The cap on a chat's tokens, or auto with --ram. Memory grows with it."
    )
    quant: str | Path = setting("int8", "RECIPE", "int8, int8-xl, int4, int4-mix, int4-row, fp16, fp32, or a .toml.")
    calibrate: bool | None = setting(
        None, None, "Fit the rounding to the model. Default: on for int4.", "--calibrate/--no-calibrate"
    )
    calibration: Path | None = setting(
        None, "FILE", "Text or JSON Lines chats to calibrate on. Default: the model's own replies."
    )
    draft_text: Path | None = setting(
        None, "FILE", "Text or JSON Lines chats for --draft train, which the model's own replies add to."
    )
    draft_tokens: Annotated[Tokens, Field(ge=1024, le=1 << 24)] | None = setting(
        None, "TOKENS", "How much text --draft train learns from. Default: what two cores write in about an hour."
    )
    max_size: Size | None = setting(
        None, "SIZE", "The most that the bundle may take, such as 1.5GB. int4-mix fills it."
    )
    max_kld: Kld | None = setting(
        None, "KLD", "Measure on a longer text too, and write the bundle only if its mean KLD is at most this."
    )
    kld_text: Path | None = setting(None, "FILE", "The text for --max-kld. Default: a built-in sample.")
    engine: Annotated[Literal["auto", "direct", "litert-torch"], AnyCase] = setting(
        "auto", "NAME", "What writes the graph: auto, direct or litert-torch."
    )
    think: bool = setting(False, "on|off", "Think unless a request says not to.")
    chat_template: Path | None = setting(None, "FILE", "A Jinja file to use in place of the checkpoint's.")
    completion: bool = setting(False, None, "Complete plain text, with no chat template.")
    verify: bool = setting(True, None, "Check the bundle's prompts and weights.", "--verify/--no-verify")

    @classmethod
    def overridden(cls, flags: Mapping[str, Any]) -> list[str]:
        cancels = {"revision": "model" in flags, "base_revision": "base" in flags, "calibrate": "calibration" in flags}
        cancels |= {"completion": "chat_template" in flags, "chat_template": bool(flags.get("completion"))}
        cancels |= dict.fromkeys(("draft_text", "draft_tokens"), _draft(flags.get("draft", "train")) != "train")
        return [key for key, gone in (cancels | {"calibration": flags.get("calibrate") is False}).items() if gone]

    @model_validator(mode="after")
    def _auto_has_a_phone(self) -> Self:
        if self.ctx == "auto" and self.ram is None:
            raise ValueError("--ctx auto picks the largest cap that fits a phone. Add its RAM, such as --ram 8GB")
        return self

    @model_validator(mode="after")
    def _files_are_used(self) -> Self:
        if self.calibration and self.calibrate is False:
            raise ValueError("--calibration gives text to calibrate on, and --no-calibrate says not to. Leave one out")
        if self.completion and self.chat_template:
            raise ValueError("--completion leaves the template out, and --chat-template gives one. Choose one")
        if (self.draft_text or self.draft_tokens) and self.draft != "train":
            raise ValueError("--draft-text and --draft-tokens are for --draft train. Add that, or leave them out")
        if self.kld_text and self.max_kld is None:
            raise ValueError("--kld-text is the text for --max-kld. Add that, or leave it out")
        return self

    @property
    def wants_calibration(self) -> bool | None:
        return True if self.calibration else self.calibrate


class EvalSettings(_Based, frozen=True):
    VERB = "eval"

    reference: str | Path | None = setting(
        None, "MODEL", "The original: a hub id, folder or preset. Default: the one the bundles name."
    )
    revision: str | None = setting(None, "NAME", "The original's branch, tag or commit on the hub.")
    text: Path | None = setting(None, "FILE", "A UTF-8 text to score. Default: a built-in sample.")
    chunks: Annotated[int, Field(ge=1, le=100_000)] = setting(CHUNKS, "N", "How many chunks of the text to score.")
    chunk_size: Annotated[Tokens, Field(ge=8, le=32768)] = setting(CHUNK_TOKENS, "TOKENS", "The tokens in a chunk.")
    max_kld: Kld | None = setting(None, "KLD", "Exit with 1 if a bundle's mean KLD is above this.")
    tasks: Path | None = setting(None, "FILE", "JSON Lines with a prompt and an answer on each line.")
    scorer: Path | None = setting(None, "FILE.py:NAME", "A function of your own that judges the replies to tasks.")
    think: bool | None = setting(None, "on|off", "For tasks. Default: the bundle's own.")
    max_tokens: Annotated[Tokens, Field(le=1 << 20)] = setting("2k", "TOKENS", "The cap on a reply, with its thought.")
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = setting(
        None, "T", "For tasks; 0 is greedy. Default: the bundle's."
    )
    repetition_penalty: Annotated[float, Field(ge=1, le=MAX_REPETITION_PENALTY)] | None = setting(
        None, "P", "For tasks; 1 is none. Default: the bundle's."
    )
    backend: Annotated[Literal["cpu", "gpu"], AnyCase] = setting("cpu", "cpu|gpu", "For tasks.")
