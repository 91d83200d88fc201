"""The config.json of the model that is exported, where it differs from the one that was saved."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mobilize.errors import BadInputError
from mobilize.export.architecture.families import families, read_shape
from mobilize.export.architecture.shape import Shape
from mobilize.export.checkpoint.adapter import Adapter
from mobilize.export.checkpoint.names import EMBEDDING, HEAD, place, unwrapped
from mobilize.export.checkpoint.tensors import read_tensors, same_values
from mobilize.export.checkpoint.text_half import decoder_config

# Keys that a trainer may change and then save beside an adapter.
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_TRAINING_KEYS = ("max_position_embeddings", "sliding_window", *_ROPE_KEYS)


def with_usual_class(config: dict[str, Any]) -> dict[str, Any]:
    """Correct the class's name: drop FSDP's prefix, and read a headless class with a tied head as the whole model."""
    match config.get("architectures"):
        case [str(saved), *_]:
            name = saved.removeprefix("FSDP")
            if name.endswith("Model") and config.get("tie_word_embeddings"):
                name = f"{name.removesuffix('Model')}ForCausalLM"
            if name != saved and name in families():
                return config | {"architectures": [name]}
    return config


def is_tied(config: dict[str, Any]) -> bool:
    if shape := _shape(config):
        return shape.tied
    return bool(config.get("tie_word_embeddings", True))  # transformers 4 leaves out a key that has this default


def has_own_head(folder: Path, config: dict[str, Any]) -> bool:
    """Whether the config ties the head to the embedding, and the weights hold one with other values.

    transformers then loads both. The answer is False for weights that aren't here yet, or can't be read.
    """
    if is_tied(config):
        with suppress(BadInputError):
            tensors = {place(unwrapped(name)): tensor for name, tensor in read_tensors(folder).items()}
            return HEAD in tensors and EMBEDDING in tensors and not same_values(tensors[HEAD], tensors[EMBEDDING])
    return False


def untied(config: dict[str, Any]) -> dict[str, Any]:
    ties = dict.fromkeys(("tie_word_embeddings", *config.keys() & {"tie_embedding"}), False)  # LFM2 has an older name
    return _with_decoder(config | ties, decoder_config(config) | ties)


def adapted(config: dict[str, Any], adapter: Adapter, saved: dict[str, Any]) -> dict[str, Any]:
    """The base's config with the merged model's vocabulary and head. `saved` is any config.json beside the adapter."""
    decoder = _as_trained(decoder_config(config), decoder_config(saved))
    shape = _shape(config)
    if size := adapter.vocabulary(shape.vocabulary if shape else decoder.get("vocab_size", 0)):
        decoder = decoder | {"vocab_size": size}
    config = _with_decoder(config, decoder)
    return untied(config) if adapter.unties() else config


def changed_in_training(config: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """The keys in which the config.json beside an adapter replaces the base's."""
    base, trained = decoder_config(config), decoder_config(saved)
    if (shape := _shape(config)) and shape == _shape(_with_decoder(config, _as_trained(base, trained))):
        return []  # two versions of transformers wrote the same settings
    return [key for key in _TRAINING_KEYS if key in trained and trained[key] != base.get(key)]


def _as_trained(base: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Apply the keys saved in training. Saved RoPE keys replace all the base's, as transformers 4 and 5 differ."""
    displaced = _ROPE_KEYS if saved.keys() & {"rope_parameters", "rope_theta"} else ()
    kept = {key: value for key, value in base.items() if key not in displaced}
    return kept | {key: saved[key] for key in _TRAINING_KEYS if key in saved}


def _with_decoder(config: dict[str, Any], decoder: dict[str, Any]) -> dict[str, Any]:
    return decoder if decoder_config(config) is config else config | {"text_config": decoder}


def _shape(config: dict[str, Any]) -> Shape | None:
    """The config's shape, which fills in its family's defaults. None if it has no family."""
    with suppress(BadInputError):
        return read_shape(with_usual_class(config), "")
    return None
