"""Running litert-torch in a child process, and refusing beforehand what it would fail on."""

import re
from collections.abc import Iterator, Mapping
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mobilize.base.files import read_blocks
from mobilize.bundle.reader import DECODER, has_running_state, read_bundle
from mobilize.errors import BadInputError, PlatformError
from mobilize.export.architecture.families import architecture_of
from mobilize.export.bundle.pack import EXECUTOR_METADATA
from mobilize.export.checkpoint.text_half import TEXT_CLASSES, decoder_config
from mobilize.export.child import ChildError, in_child
from mobilize.export.model.forms import Form
from mobilize.export.weights.recipe import Recipe

PACKAGES = ("litert-torch", "ai-edge-quantizer", "torch")
_RECIPES = {"int8": "dynamic_wi8_afp32", "fp32": "none"}
_INSTALL = 'run `pip install ".[litert-torch]"` in mobilize\'s clone'


def require(name: str, config: dict[str, Any], recipe: Recipe, backend: str, why: str) -> None:
    """Refuse now what litert-torch would fail on later. `why` says why the direct writer isn't used."""
    if not next(in_child("Reading the config", _is_causal, config.get("model_type"), architecture_of(config))):
        own_code = ", and mobilize never runs a checkpoint's own code" * bool(config.get("auto_map"))
        raise BadInputError(
            f"{name} is a {architecture_of(config)}, which isn't a text-generating decoder that transformers "
            f"{version('transformers')} implements{own_code}. Export a model such as a Llama or a Qwen."
        )
    decoder = decoder_config(config)
    rope = decoder.get("rope_scaling") or decoder.get("rope_parameters")
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else "default"
    if str(config.get("model_type")).startswith("qwen3_5") and scaling != "default":
        raise BadInputError(
            f"config.json of {name} scales RoPE by `{scaling}`, and litert-torch would ignore that in a Qwen3.5. Set "
            "`rope_type` to `default` there, and keep --ctx within the model's own context."
        )
    if recipe.calibrate or recipe.rules or recipe.untied_embedding or recipe.format not in _RECIPES:
        raise BadInputError(
            f"{why} litert-torch can export it, but only with --quant {' or '.join(_RECIPES)}, uncalibrated."
        )
    if recipe.rotation and "rotation" in recipe.model_fields_set:
        raise BadInputError(f"{why} litert-torch can't rotate weights. Remove `rotation` from {recipe.name}.")
    if backend == "gpu" and recipe.format == "fp32":
        raise BadInputError(
            f"{why} LiteRT-LM's GPU backend aborts on litert-torch's float32 embedding. Use --quant int8, or the CPU."
        )
    if find_spec("litert_torch") is None:
        raise PlatformError(f"{why} It needs litert-torch: {_INSTALL}.")


def _is_causal(model_type: object, architecture: str) -> Iterator[bool]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    yield MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(model_type)) == TEXT_CLASSES.get(architecture, architecture)


def write_graphs(
    name: str, config: dict[str, Any], checkpoint: Path, work: Path, recipe: Recipe, form: Form
) -> dict[str, Path]:
    """Run litert-torch, and keep the graphs of its bundle, by model type."""
    settings = {
        "cache_length": form.slots,
        "prefill_lengths": form.prefill_lengths,
        "quantization_recipe": _RECIPES[recipe.format],
        **_model_settings(config),
    }
    try:
        (path,) = in_child("litert-torch", _export, checkpoint, work, settings, "gpu" in form.runs_on, torch=True)
    except ChildError as error:
        raise ChildError(f"{name} wasn't exported: {error}{_other_versions()}") from error
    parts = {}
    for section in read_bundle(path).sections:
        if section.kind in ("TFLiteModel", "ExecutorMetadataProto"):
            kind = section.items.get("model_type", DECODER) if section.kind == "TFLiteModel" else EXECUTOR_METADATA
            parts[kind] = work / kind
            with parts[kind].open("wb") as part:
                part.writelines(read_blocks(path, section.offset, section.offset + section.size))
    path.unlink()
    return parts


def rewind_limit(parts: Mapping[str, Path]) -> int | None:
    """The manifest's `rewind` for the graphs from `write_graphs`: 0 with a running state, and otherwise no limit."""
    return 0 if EXECUTOR_METADATA in parts and has_running_state(parts[EXECUTOR_METADATA].read_bytes()) else None


def _other_versions() -> str:
    """Advice that names packages whose versions aren't the pinned ones. litert-torch fails obscurely with those."""
    pins = (re.fullmatch(r'([\w-]+)==(\S+); extra == "litert-torch"', line) for line in requires("mobilize") or ())
    others = [f"{pin[1]} {pin[2]} (here: {found})" for pin in pins if pin and (found := _version(pin[1])) != pin[2]]
    return f"\nlitert-torch needs {', '.join(others)}. To get that, {_INSTALL}." if others else ""


def _version(package: str) -> str:
    try:
        return version(package).partition("+")[0]  # as in torch's 2.13.0+cpu
    except PackageNotFoundError:
        return "not installed"


def _model_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of litert-torch without which this model can't be exported."""
    kind = config.get("model_type")
    settings = dict[str, Any]()
    if kind == "gemma4_text":  # its patched class refuses transformers' default, even in a model without experts
        settings["moe_exports_implementation"] = "litert_moe_sequential"
    if kind in ("gemma3n_text", "gemma4_text") and config.get("hidden_size_per_layer_input") != 0:
        settings |= {"externalize_embedder": True, "single_token_embedder": True}
    return settings


def _export(checkpoint: Path, work: Path, settings: dict[str, Any], on_gpu: bool) -> Iterator[Path]:
    from litert_torch.generative.export_hf.export import export

    from mobilize.export.torch_engine import gemma, patches

    patches.apply(on_gpu)
    if settings.get("externalize_embedder"):
        gemma.apply()
    export(model=str(checkpoint), output_dir=str(work / "litert-torch"), trust_remote_code=False, **settings)
    yield work / "litert-torch" / "model.litertlm"
