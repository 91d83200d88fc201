"""The written graph's logits against transformers', on small random models."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from mobilize.bundle import read_bundle
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.cache import TILE
from mobilize.families import families
from tests.support.checkpoints import TINY, tiny_checkpoint

TOLERANCE = 1e-3


def family(name):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}


def scaled(kind, **options):
    return {"rope_theta": 50000.0, "rope_scaling": {"rope_type": kind, "factor": 8.0, **options}}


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
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = model(torch.tensor(tokens)[None]).logits[0].numpy()
    assert expected.std() > 100 * TOLERANCE
    decoder, errors = GraphRunner(read_bundle(bundle)), []
    for prefilled, decoded in steps:
        decoder.prefill(tokens[decoder.position : decoder.position + prefilled])
        for position in range(decoder.position, decoder.position + decoded):
            errors.append(abs(decoder.decode(tokens[position]) - expected[position]).max())
    return np.max(errors)


def test_every_family_has_a_row():
    assert {(TINY | config)["architectures"][0] for config in MODELS.values()} == set(families())


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, config):
    steps = [(5, 3), (170, 3), (600, 3)]
    assert largest_error(tiny_checkpoint(tmp_path, **config), steps, ctx="1k") < TOLERANCE


@pytest.mark.parametrize("name", ["8:1 grouped heads", "Qwen3"])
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
    for name, buffer in poisoned._cache.items():
        values = np.zeros(buffer.get_tensor_details()["shape"], np.float32)
        values[np.s_[:, 1:] if "_k_" in name else np.s_[:, :, TILE:]] = np.nan
        buffer.write(values)
    for decoder in (clean, poisoned):
        decoder.prefill(range(TILE - 32))
    assert np.array_equal(clean.decode(7), poisoned.decode(7))
    poisoned.prefill(range(32))
    assert not np.isfinite(poisoned.decode(7)).any()
