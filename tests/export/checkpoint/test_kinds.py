"""Checkpoints that do another job than generating text."""

import pytest
from transformers import AutoConfig

from mobilize.errors import BadInputError
from mobilize.export import export, plan
from mobilize.export.checkpoint.source import read_config
from tests.support.checkpoints import write_json

KINDS = [
    ("idefics3", "Idefics3ForConditionalGeneration", "vision isn't supported"),  # SmolVLM
    ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "vision isn't supported"),
    ("got_ocr2", "GotOcr2ForConditionalGeneration", "vision isn't supported"),
    ("vit", "ViTForImageClassification", "vision isn't supported"),
    ("whisper", "WhisperForConditionalGeneration", "audio isn't supported"),
    ("wav2vec2", "Wav2Vec2ForCTC", "audio isn't supported"),
    ("qwen2_audio", "Qwen2AudioForConditionalGeneration", "audio isn't supported"),
    ("bert", "BertModel", "embeddings aren't supported"),
    ("mistral", "MistralModel", "embeddings aren't supported"),
    ("bert", "BertForMaskedLM", "encoders aren't supported"),
    ("llama", "LlamaForSequenceClassification", "classifiers aren't supported"),
    ("t5", "T5ForConditionalGeneration", "an encoder beside its decoder"),
]


def saved(folder, model_type, architecture, **changes):
    """With transformers' own config, and weights that nothing may read."""
    AutoConfig.for_model(model_type, architectures=[architecture], **changes).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return folder


@pytest.mark.parametrize("call", [export, plan])
@pytest.mark.parametrize(("model_type", "architecture", "cause"), KINDS)
def test_the_refusal_names_the_kind(tmp_path, call, model_type, architecture, cause):
    with pytest.raises(BadInputError, match=f"{architecture}.*{cause}"):
        call(saved(tmp_path, model_type, architecture))


def test_a_decoder_that_attends_both_ways_is_an_embedding_model(tmp_path):
    with pytest.raises(BadInputError, match="both directions.*embeddings aren't supported"):
        export(saved(tmp_path, "gemma3_text", "Gemma3ForCausalLM", use_bidirectional_attention=True))


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["GPT2LMHeadModel"]},
        {"architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForCausalLM": "own.ChatGLM"}},
    ],
)
def test_a_generator_with_an_unusual_name_is_not_taken_for_an_embedding_model(tmp_path, config):
    write_json(tmp_path / "config.json", config)
    assert read_config(tmp_path, None)[1] == config
