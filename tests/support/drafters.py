"""DSpark drafters with random weights, in each of the layouts that are published, and counting a bundle's hits."""

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from mobilize.export.model.guessing.ahead import MEMO
from mobilize.export.model.guessing.tree import NODES
from tests.support.checkpoints import write_json

LAYER_KEYS = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 384,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 5000, "rope_type": "default"},
}
# For a tiny model with four layers, in OpenBMB's layout.
TINY_DSPARK = LAYER_KEYS | {
    "architectures": ["Qwen3DSparkModel"],
    "block_size": 7,
    "mask_token_id": 300,
    "target_layer_ids": [0, 2],
    "num_target_layers": 4,
    "markov_rank": 32,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
    "projector_type": "dspark",
}
# The values of openbmb/MiniCPM5-2B-DSpark.
MINICPM5_DSPARK = TINY_DSPARK | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 5,
    "num_attention_heads": 16,
    "head_dim": 128,
    "vocab_size": 130560,
    "draft_vocab_size": 130560,
    "rope_parameters": {"rope_theta": 5000000, "rope_type": "default"},
    "layer_types": ["full_attention"] * 5,
    "mask_token_id": 75982,
    "target_layer_ids": [1, 10, 20, 30, 39],
    "num_target_layers": 42,
    "markov_rank": 256,
}


def as_specforge(config):
    outside = (*LAYER_KEYS, "block_size", "num_target_layers", "layer_types", "sliding_window")
    inside = {key: value for key, value in config.items() if key not in (*outside, "architectures")}
    kept = {key: value for key, value in config.items() if key in outside}
    return kept | {"architectures": ["DSparkDraftModel"], "dflash_config": inside}


def as_liquid(config):
    inside = ("mask_token_id", "target_layer_ids", "num_target_layers")
    dropped = (*inside, "rope_parameters", "projector_type", "confidence_head_with_markov")
    return {key: value for key, value in config.items() if key not in dropped} | {
        "architectures": ["Lfm2DSparkDraftModel"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "dflash_config": {key: config[key] for key in inside},
    }


def as_speculators(config, verifier=None):
    inside = (*LAYER_KEYS, "layer_types", "sliding_window")
    dropped = (*inside, "target_layer_ids", "num_target_layers", "projector_type")
    return {key: value for key, value in config.items() if key not in dropped} | {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {"algorithm": "dspark", "verifier": {"name_or_path": verifier}},
        "transformer_layer_config": {key: value for key, value in config.items() if key in inside},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in config["target_layer_ids"]],
    }


def tensor_sizes(config):
    """What a drafter's file holds, apart from any embedding or head. `config` is in OpenBMB's layout."""
    hidden, wide, rank, head = (config[key] for key in ("hidden_size", "intermediate_size", "markov_rank", "head_dim"))
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    modules = {f"layers.{i}.{name}": size for i in range(config["num_hidden_layers"]) for name, size in layer.items()}
    modules |= {
        "fc": (hidden, hidden * len(config["target_layer_ids"])),
        "hidden_norm": (hidden,),
        "norm": (hidden,),
        "markov_head.markov_w1": (config["vocab_size"], rank),
        "markov_head.markov_w2": (config.get("draft_vocab_size", config["vocab_size"]), rank),
    }
    sizes = {f"{name}.weight": size for name, size in modules.items()}
    if config["enable_confidence_head"]:
        sizes["confidence_head.proj.weight"] = (1, hidden + rank * config["confidence_head_with_markov"])
        sizes["confidence_head.proj.bias"] = (1,)
    return sizes


def random_weights(config, dtype=np.float32):
    rng = np.random.default_rng(1)

    def draw(name, size):
        values = rng.standard_normal(size, np.float32)
        if "norm" in name:
            return 1 + values * 0.2
        return values * 3 if "markov_w1" in name else values / np.float32(np.sqrt(size[-1]))

    return {name: draw(name, size).astype(dtype) for name, size in tensor_sizes(config).items()}


def sure_weights(config):
    """Random weights of a drafter that is sure of every guess, so that each step runs as many as it can."""
    weights = random_weights(config, ml_dtypes.bfloat16)
    weights["markov_head.markov_w1.weight"] *= 100
    weights["confidence_head.proj.weight"] *= 0
    weights["confidence_head.proj.bias"][:] = 10
    return weights


def save_drafter(folder, config=TINY_DSPARK, weights=None):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    save_file(weights or random_weights(TINY_DSPARK), folder / "model.safetensors", {"format": "pt"})
    return folder


def carried(runner, name):
    """The last two axes of a float32 tensor of a `GraphRunner`'s state."""
    shape = runner._cache[name].get_tensor_details()["shape"]
    return runner._cache[name].read(int(np.prod(shape)), np.float32).reshape(shape[-2:])


def was_hit(runner):
    return carried(runner, MEMO)[NODES + 1, 0] == 0


def tokens_a_step(runner, texts):
    """Feed each text's reply a token at a time. A text is its ids, and where its reply starts."""
    hits = []
    for ids, start in texts:
        runner.position = 0
        runner.prefill(ids[:start])
        for token in ids[start:]:
            runner.decode(token)
            hits.append(was_hit(runner))
    return len(hits) / hits.count(False)
