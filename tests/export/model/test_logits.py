"""The written graph's logits against transformers', on small random models."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from mobilize.export.architecture.families import families
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.positions import TILE
from tests.support.checkpoints import TINY, tiny_checkpoint
from tests.support.originals import transformers_model

TOLERANCE = 1e-3


def family(name):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}


def scaled(kind, **options):
    return {"rope_theta": 50000.0, "rope_scaling": {"rope_type": kind, "factor": 8.0, **options}}


def long_rope(pairs, trained):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1, 30, pairs).tolist()}
    return {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": trained}


MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 2}
GRANITE_4 = family("GraniteMoeHybrid") | {"num_local_experts": 0, "layer_types": ["attention"] * 2}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 6, "sliding_window_pattern": 2}
PHI = family("Phi3") | {"pad_token_id": 0}
LFM2 = family("Lfm2") | {"num_hidden_layers": 3, "block_multiple_of": 32, "block_ff_dim": 130}
MINICPM = family("MiniCPM") | {
    "auto_map": {"AutoConfig": "configuration_minicpm.MiniCPMConfig", "AutoModel": "modeling_minicpm.MiniCPMModel"},
    **{"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 32, "tie_word_embeddings": True},
    "rope_scaling": long_rope(8, 8192)["rope_scaling"] | {"original_max_position_embeddings": 8192},
}
MODELS = {
    "untied, f32": {"dtype": "F32"},
    "tied, f16": {"tie_word_embeddings": True, "dtype": "F16"},
    "head_dim that isn't hidden / heads, shards": {"head_dim": 22, "shards": 3, "rms_norm_eps": 0.01},
    "8:1 grouped heads": {"num_attention_heads": 16, "head_dim": 8, "rope_theta": 5e6},
    "no grouping, biases": {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    "one key head, one layer": {"num_key_value_heads": 1, "num_hidden_layers": 1},
    "Qwen2": family("Qwen2") | {"sliding_window": 16, "use_sliding_window": False},
    "Qwen3": family("Qwen3") | {"head_dim": 32, "attention_bias": True},
    "Mistral": family("Mistral"),
    "Mistral with a window": family("Mistral") | {"sliding_window": 300},
    "Mistral with a window in one layer": family("Mistral")
    | {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 16},
    "Qwen3 with a window in one layer": family("Qwen3")
    | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "head_dim": 16},
    "Granite 3": family("Granite") | MULTIPLIERS | {"attention_bias": True},
    "Granite 4": GRANITE_4 | MULTIPLIERS | {"shared_intermediate_size": 128, "position_embedding_type": "rope"},
    "Granite 4 without RoPE": GRANITE_4 | {"shared_intermediate_size": 32, "tie_word_embeddings": True},
    "SmolLM3": family("SmolLM3") | {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "Gemma 3": family("Gemma3")
    | GEMMA
    | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "Phi-3": PHI | {"sliding_window": 200},
    "Phi-4-mini": PHI | long_rope(6, 1024) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "MiniCPM4": MINICPM,
    "LFM2": LFM2 | {"full_attn_idxs": [1]},
    "LFM2 with biases and longer filters": LFM2
    | {"layer_types": ["full_attention", "conv", "conv"], "conv_bias": True, "conv_L_cache": 5},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=256),
    "yarn": scaled("yarn", original_max_position_embeddings=1024),
    "yarn with every option": scaled(
        "yarn",
        original_max_position_embeddings=1024,
        beta_fast=8,
        beta_slow=2,
        mscale=2.0,
        mscale_all_dim=0.5,
        truncate=False,
    ),
    "yarn with its own factor": scaled("yarn", attention_factor=1.5) | family("Qwen2"),
}


def largest_error(folder, steps, **options):
    """Feed random tokens in `steps` of (tokens to prefill, tokens to decode), and compare every decoded position."""
    bundle = export(folder, output=folder / "model.litertlm", quant="fp32", verify=False, **options).path
    tokens = np.random.default_rng(0).integers(384, size=np.sum(steps))
    with torch.no_grad():
        expected = transformers_model(folder)(torch.tensor(tokens)[None]).logits[0].numpy()
    assert expected.std() > 100 * TOLERANCE
    decoder, errors = GraphRunner(read_bundle(bundle)), []
    for prefilled, decoded in steps:
        decoder.prefill(tokens[decoder.position : decoder.position + prefilled])
        for position in range(decoder.position, decoder.position + decoded):
            errors.append(abs(decoder.decode(tokens[position]) - expected[position]).max())
    return np.max(errors)


def test_every_family_has_a_row():
    rows = {(TINY | config)["architectures"][0] for config in MODELS.values()}
    assert set(families()) - rows == {"Gemma3ForConditionalGeneration"}  # which test_families.py has


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, config):
    steps = [(5, 3), (170, 3), (600, 3)]
    assert largest_error(tiny_checkpoint(tmp_path, **config), steps, ctx="1k") < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_the_gpu_graph_matches_too(tmp_path, name):
    steps = [(0, 2), (5, 3), (170, 3), (600, 3)]
    assert largest_error(tiny_checkpoint(tmp_path, **MODELS[name]), steps, ctx="1k", backend="gpu") < TOLERANCE


@pytest.mark.parametrize(("kv", "tolerance"), [("f32", TOLERANCE), ("f16", 0.005), ("int8", 0.1)])
def test_every_tile_edge_and_the_last_slot_of_an_8k_cache(tmp_path, kv, tolerance):
    # Decodes run across the even edges and prefills across the odd ones; the last prefill is padded past the cap.
    steps = [(0, 2), *[(2 * TILE - 4, 4)] * (4096 // TILE - 1), (2 * TILE - 8, 1), (4, 1)]
    assert np.sum(steps) == 8192
    assert largest_error(tiny_checkpoint(tmp_path, rope_theta=5e6), steps, ctx="8k", kv=kv) < tolerance


@pytest.mark.parametrize(
    "steps",
    [[(40, 2), (21, 1)], [(3, 1), (TILE, 2), (70, 3), (16, 1)], [(TILE, 1), (TILE - 1, 1), (TILE - 2, 1)]],
    ids=["one tile", "a prefill inside the last tile", "prefills from an edge and from just past one"],
)
def test_short_caches_are_written_in_the_right_slots(tmp_path, steps):
    assert largest_error(tiny_checkpoint(tmp_path), steps, ctx=int(np.sum(steps))) < TOLERANCE


def test_a_few_large_channels_in_the_keys_do_not_spoil_an_int8_cache(tmp_path):
    folder = tiny_checkpoint(tmp_path, dtype="F32", head_dim=128)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if "k_proj" in name or "q_proj" in name:  # the same scores, from keys with one large pair of channels
            weight[::64] *= 32 if "k_proj" in name else 1 / 32
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert largest_error(folder, [(300, 32)], ctx=512, kv="int8") < 0.05  # unrotated, it is about 0.1


def test_the_cpu_graph_never_reads_tiles_that_are_not_in_use(tiny_model, tmp_path):
    bundle = read_bundle(export(tiny_model, output=tmp_path, ctx="1k", quant="fp32", verify=False).path)
    clean, poisoned = GraphRunner(bundle), GraphRunner(bundle)
    for buffer in poisoned._cache.values():
        values = np.zeros(buffer.get_tensor_details()["shape"], np.float32)
        values[1:] = np.nan
        buffer.write(values)
    for decoder in (clean, poisoned):
        decoder.prefill(range(TILE - 32))
    assert np.array_equal(clean.decode(7), poisoned.decode(7))
    poisoned.prefill(range(32))
    assert not np.isfinite(poisoned.decode(7)).any()
