"""The text decoder of a model that also takes images or audio, for the architectures that litert-torch exports."""

import re
from typing import Any

from mobilize.export.architecture.families import architecture_of
from mobilize.export.checkpoint.names import HEAD
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor

# transformers' class for the decoder alone, by the class of the whole model.
TEXT_CLASSES = {
    f"{name}ForConditionalGeneration": f"{name}ForCausalLM"
    for name in ("Gemma3n", "Gemma4", "Gemma4Unified", "Qwen3_5")
}
_KEYS_AND_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_")


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    """The decoder's part of a config. A model that also takes images has it under `text_config`."""
    return text if isinstance(text := config.get("text_config"), dict) else config


def _is_cut(config: dict[str, Any]) -> bool:
    """Whether the decoder must be cut out. transformers builds all of a Gemma, whose vision tower may need timm."""
    return architecture_of(config) in TEXT_CLASSES and architecture_of(config).startswith("Gemma")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config.json that a Gemma's decoder has when it is saved alone. Any other is returned as it is."""
    if not _is_cut(config):
        return config
    own = {"architectures": [TEXT_CLASSES[architecture_of(config)]], "model_type": f"{config.get('model_type')}_text"}
    return decoder_config(config) | own | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}


def text_tensors(config: dict[str, Any], tensors: Tensors) -> dict[str, WeightTensor]:
    """The tensors that go with `text_config(config)`.

    A layer that shares an earlier one's cache computes no keys and values, though a checkpoint may hold matrices for
    them. Those are left out too.
    """
    if _is_cut(config):
        tensors = {
            name.replace("language_model.", ""): tensor
            for name, tensor in tensors.items()
            if "language_model." in name or name == HEAD
        }
    match decoder_config(config):
        case {"num_hidden_layers": int(layers), "num_kv_shared_layers": int(shared)} if shared:
            unread = {name for name in tensors if (m := _KEYS_AND_VALUES.search(name)) and int(m[1]) >= layers - shared}
            return {name: tensor for name, tensor in tensors.items() if name not in unread}
    return dict(tensors)
