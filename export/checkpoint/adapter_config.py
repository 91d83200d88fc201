"""A PEFT adapter's adapter_config.json. An option that changes what the adapter computes is followed or refused."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, NonNegativeInt, PositiveInt

from mobilize.base.patterns import matches
from mobilize.base.validation import validate
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.json_files import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_PATTERNS = 10_000
MERGE_IT = "Merge it with peft's merge_and_unload, call save_pretrained, and export the result."

# Labels, settings for training, and options whose whole effect can be read from the saved tensors.
_INERT_KEYS = frozenset(
    """auto_mapping bias corda_config astra_config ensure_weight_tying eva_config inference_mode layers_pattern
    loftq_config lora_bias lora_dropout lora_ga_config megatron_core peft_version qalora_group_size
    runtime_config""".split()  # noqa: SIM905
)
# The ways to start training that leave the base's weights as they are.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_QUANTIZED_SUFFIX = re.compile(r"([-_.](unsloth|bnb|gptq|awq|nf4|fp8|int[48]|[48]-?bit))+$", re.IGNORECASE)
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")

_Patterns = BeforeValidator(lambda value: value or {})


class AdapterConfig(BaseModel):
    """The fields are peft's, with its defaults."""

    peft_type: str = "LORA"
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: Annotated[dict[str, PositiveInt], _Patterns, Field(max_length=MAX_PATTERNS)] = {}
    alpha_pattern: Annotated[dict[str, FiniteFloat], _Patterns, Field(max_length=MAX_PATTERNS)] = {}
    use_rslora: bool | None = False
    use_dora: bool | None = False
    init_lora_weights: bool | str | None = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(self._first_match(self.rank_pattern, module), self.r)

    def scale(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        alpha = self.alpha_pattern.get(self._first_match(self.alpha_pattern, module), self.lora_alpha)
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def token_ids(self, module: str) -> list[int]:
        """The rows of the embedding or the head that were trained."""
        if not isinstance(ids := self.trainable_token_indices or [], dict):
            return ids
        return next((ids[key] for key in ids if module.endswith(key)), next(iter(ids.values())))

    def has_own_copy(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save or ()))

    def targets(self, module: str) -> bool:
        """Whether the adapter covers a module, by peft's rules."""
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if _names(self.exclude_modules, module) or (layers and not any(f".{layer}." in module for layer in layers)):
            return False
        return module.endswith("_proj") if self.target_modules == "all-linear" else _names(self.target_modules, module)

    @cached_property
    def expressions(self) -> dict[str, re.Pattern[str]]:
        return {key: re.compile(rf"(.*\.)?({key})$") for key in (*self.rank_pattern, *self.alpha_pattern)}

    def _first_match(self, patterns: dict[str, Any], module: str) -> str:
        return next((key for key in patterns if self.expressions[key].match(module)), module)


def _names(modules: list[str] | str | None, module: str) -> bool:
    """Whether `modules` includes a module. A string is a pattern for the whole name, and a list has ends of names."""
    if isinstance(modules, str):
        return matches(modules, module, whole=True)
    return f".{module}".endswith(tuple(f".{name}" for name in modules or ()))


def read_adapter_config(folder: Path, name: str) -> AdapterConfig:
    document = read_json(folder / ADAPTER_CONFIG)
    where = f"{ADAPTER_CONFIG} of {name}"
    if "lora_parameters" in document:
        raise BadInputError(f"{name} is an MLX adapter. Fuse it with `mlx_lm.fuse`, or train it with peft.")
    if (kind := str(document.get("peft_type", "LORA")).upper()) != "LORA":
        no_place = "A bundle has no place for learned prompts. Train a LoRA."
        fix = no_place if "num_virtual_tokens" in document else MERGE_IT
        raise BadInputError(f"{name} is a {kind} adapter, and mobilize merges only LoRA. {fix}")
    config = validate(AdapterConfig, document, where)
    if (config.task_type or "CAUSAL_LM").upper() != "CAUSAL_LM":
        raise BadInputError(f"{name} was trained for the task {config.task_type}. A bundle needs a CAUSAL_LM adapter.")
    if (start := str(config.init_lora_weights or False).lower()) not in _PLAIN_STARTS:
        raise BadInputError(
            f"{where} sets init_lora_weights = {start!r}, which changes the base's weights before training, so the "
            f"adapter doesn't fit the published base. {MERGE_IT}"
        )
    for key, value in document.items():
        if value and key not in {*_INERT_KEYS, *AdapterConfig.model_fields} and not key.startswith("unsloth"):
            raise BadInputError(f"{where} sets {key} = {value!r:.80}, which mobilize doesn't implement. {MERGE_IT}")
    try:
        config.expressions  # noqa: B018
    except re.error as error:
        raise BadInputError(f"{where} has a rank or alpha pattern that can't be read: {error}. Fix it.") from error
    return config


def named_base(config: AdapterConfig, adapter: str) -> tuple[str, str | None]:
    """The model that an adapter says it was trained on, and its revision."""
    if not (base := (config.base_model_name_or_path or "").strip()):
        raise BadInputError(f"{adapter} doesn't name the model that it was trained on. Give that as --base.")
    revision = None if config.revision == "unsloth" else config.revision  # old versions of Unsloth write that there
    if cached := _IN_HUB_CACHE.search(base):
        base, revision = f"{cached[1]}/{cached[2]}", cached[3]
    if _QUANTIZED_SUFFIX.search(base) and not Path(base).is_dir():
        raise quantized_base(adapter, base, {})
    return base, None if Path(base).is_dir() else revision


def quantized_base(adapter: str, base: str, config: dict[str, Any]) -> BadInputError:
    """The error for an adapter trained on a quantized copy, as in QLoRA. It must be merged into the original."""
    names = (_QUANTIZED_SUFFIX.sub("", str(name)) for name in (base, config.get("_name_or_path") or base))
    original = next((name for name in names if name != base), None)
    return BadInputError(
        f"{adapter} was trained on {base}, which is a quantized copy of a model. Give the full-precision model "
        + (f"as its base: --base {original}" if original else "that it was made from as --base.")
    )
