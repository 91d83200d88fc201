"""transformers' model for a test checkpoint."""

import torch
from transformers import AutoModelForCausalLM, GraniteConfig, GraniteForCausalLM

from mobilize.export.checkpoint.json_files import read_json


def transformers_model(folder):
    """transformers has no MiniCPM. Its published source computes what Granite does with these multipliers."""
    config = read_json(folder / "config.json")
    if config["architectures"] != ["MiniCPMForCausalLM"]:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    same = GraniteConfig(
        **{key: value for key, value in config.items() if key not in ("architectures", "model_type", "auto_map")},
        embedding_multiplier=float(config["scale_emb"]),
        residual_multiplier=config["scale_depth"] / config["num_hidden_layers"] ** 0.5,
        attention_multiplier=(config["hidden_size"] / config["num_attention_heads"]) ** -0.5,
        logits_scaling=config["hidden_size"] / config["dim_model_base"],
    )
    return GraniteForCausalLM.from_pretrained(folder, config=same, dtype=torch.float32)
