"""Telling from its config that a checkpoint does another job than generating text from text."""

import re
from typing import Any

from mobilize.base.hub import EMBEDDING_MODULES
from mobilize.errors import BadInputError
from mobilize.export.architecture.families import architecture_of, families
from mobilize.export.checkpoint.repository import Repository
from mobilize.export.checkpoint.text_half import TEXT_CLASSES, decoder_config

# Keys that only the config of such a model has.
_VISION_KEYS = ("vision_config", "vision_encoder_config", "mm_vision_tower", "image_size", "backbone_config")
_AUDIO_KEYS = ("audio_config", "audio_encoder_config", "num_mel_bins", "feat_extract_norm", "sampling_rate")
_CLASSIFIER = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice)$|RewardModel$")
_ENCODER = re.compile(r"For(MaskedLM|PreTraining)$")
_HEADLESS = re.compile(r"(?<!LMHead)Model$")


def require_text_generator(model: Repository, config: dict[str, Any]) -> None:
    """Refuse any other kind of model by the name of its kind. `config` is the model's, with its class's usual name."""
    if why := _other_kind(config, (model.folder / EMBEDDING_MODULES).exists()):
        raise BadInputError(
            f"{model.name} ({architecture_of(config)}) {why}. Export a decoder that generates text, such as a Llama "
            "or a Qwen."
        )


def _other_kind(config: dict[str, Any], has_pooling: bool) -> str | None:
    architecture = architecture_of(config)
    embeddings = "and embeddings aren't supported"
    if has_pooling:  # its class may be a generator's, whose head was never trained with the rest
        return f"is an embedding or ranking model, as its {EMBEDDING_MODULES} shows, {embeddings}"
    if decoder_config(config).get("use_bidirectional_attention") in (True, "all"):
        return f"attends in both directions, as an embedding model does, {embeddings}"
    if architecture in families() or architecture in TEXT_CLASSES:
        return None
    if any(map(config.get, _VISION_KEYS)) or "vision" in str(config.get("model_type")):
        return "takes images, and vision isn't supported. Only Gemma 3, 3n and 4 and dense Qwen3.5 export as text alone"
    if any(map(config.get, _AUDIO_KEYS)):
        return "works on audio, and audio isn't supported"
    if _CLASSIFIER.search(architecture):
        return "is a classifier, which gives scores and no text, and classifiers aren't supported"
    if _ENCODER.search(architecture):
        return "is an encoder, which can't continue a text, and encoders aren't supported"
    if config.get("is_encoder_decoder"):
        return "has an encoder beside its decoder, and such models aren't supported"
    if _HEADLESS.search(architecture) and "AutoModelForCausalLM" not in str(config.get("auto_map")):
        return f"has no head that predicts tokens, as in an embedding model, {embeddings}"
    return None
