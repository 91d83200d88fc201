import dataclasses
import json
import math

import pytest
import torch
import transformers

from mobilize.errors import BadInputError
from mobilize.export.architecture.families import families, read_shape, unread_keys
from mobilize.export.architecture.families.base import UnsupportedModelError
from tests.support.checkpoints import TINY
from tests.support.needs import shared_file

FAMILIES = [name for name, family in families().items() if family.IN_TRANSFORMERS and name.endswith("ForCausalLM")]
# What makes a family's defaults a model that the direct writer covers.
DENSE = {"GraniteMoeHybridForCausalLM": {"layer_types": ["attention"] * 6, "num_local_experts": 0}}
SIZES = {
    "vocab_size": 99,
    "hidden_size": 256,
    "intermediate_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "pad_token_id": 0,
}


@pytest.mark.parametrize(("size", "parameters"), [("1B", 1_080_632_832), ("2B", 2_516_756_480)])
def test_minicpm5(size, parameters):
    shape = read_shape(json.loads(shared_file(f"minicpm5/{size}/config.json").read_text()), size)
    assert sum(map(math.prod, shape.tensors.values())) == parameters
    attention = shape.attentions[0]
    assert (attention.head_dim, attention.rope.rope_theta, shape.max_context) == (128, 5e6, 131072)


@pytest.mark.parametrize("options", [{}, {"attention_bias": True, "mlp_bias": True}, {"tie_word_embeddings": True}])
@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_and_tensors_are_transformers_own(family, options):
    options = SIZES | options | DENSE.get(family, {}) | {"architectures": [family]}
    config = getattr(transformers, family).config_class(**options)
    with torch.device("meta"):
        model = getattr(transformers, family)(config)
    shape = read_shape(options, "test")
    assert shape.tensors == {name: tuple(value.shape) for name, value in model.named_parameters()}
    assert shape.max_context == config.max_position_embeddings
    assert shape.norm.eps == getattr(config, "rms_norm_eps", None) or shape.norm.eps == config.norm_eps
    assert shape.attentions[0].window == getattr(config, "sliding_window", None)
    if rope := shape.attentions[0].rope:
        assert rope.rope_theta == config.rope_parameters.get("sliding_attention", config.rope_parameters)["rope_theta"]
    assert read_shape(config.to_dict(), "test") == shape


@pytest.mark.parametrize("family", FAMILIES)
def test_every_option_that_transformers_has_is_known(family):
    options = {field.name: True for field in dataclasses.fields(getattr(transformers, family).config_class)}
    assert len(options) > 15
    options["architectures"] = [family]
    assert unread_keys(options | {"scale_depth": 1.4, "rope_interleaved": False}) == ["scale_depth"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mrope_section": [2, 2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["Gemma3ForCausalLM"], "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"architectures": ["GraniteMoeHybridForCausalLM"], "layer_types": ["attention", "mamba"]}, "experts|mamba"),
        ({"architectures": ["MiniCPMForCausalLM"], "sparse_config": {"topk": 64}}, "sparse_config"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(change, named):
    with pytest.raises(UnsupportedModelError, match=named):
        read_shape(TINY | change, "test")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_key_value_heads": 3}, "evenly"),
        ({"head_dim": 15}, "must be even"),
        ({"num_hidden_layers": 10**9}, "less than or equal to 512"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "without its `low_freq_factor`"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "one LongRoPE factor",
        ),
        ({"architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": [1]}, "1 entries in `no_rope_layers` for 2"),
    ],
)
def test_a_config_that_cannot_be_right(change, cause):
    with pytest.raises(BadInputError, match=cause):
        read_shape(TINY | change, "test")


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({"use_sliding_window": True, "max_window_layers": 1}, 64),
        ({"use_sliding_window": True, "max_window_layers": 2}, None),
        ({"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}, 64),
        ({"max_window_layers": 1}, None),
    ],
)
def test_qwens_window_counts_only_where_a_layer_uses_it(options, window):
    shape = read_shape(TINY | {"architectures": ["Qwen2ForCausalLM"], "sliding_window": 64, **options}, "test")
    assert [attention.window for attention in shape.attentions] == [None, window]


def test_yarn_stretches_the_limit_on_the_cap():
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}}
    assert read_shape(TINY | yarn, "test").max_context == 32768
