"""Checkpoints with random weights, written without torch and a tensor at a time.

    python -m tests.support.checkpoints 1B FOLDER

makes one of MiniCPM5-1B's exact shape, with its real configs and template and a stand-in tokenizer.
"""

import json
import math
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from mobilize.export.architecture.families import read_shape
from tests.support import tokenizers
from tests.support.needs import shared_file

DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
MINICPM5_TEMPLATES = ("1B/chat_template.jinja", "2B/chat_template.jinja", "2B/chat_template.launch.jinja")
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
POOL = 1 << 22  # tensors are cut from this many random numbers, which is far quicker than drawing billions


def write_json(path, document):
    path.write_text(json.dumps(document, indent=2), "utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text("utf-8")) | changes)


def by_depth(name):
    """Orders tensors from the embedding to the head, with each layer's norms first."""
    layer = re.search(r"\.(\d+)\.", name)
    return int(layer[1]) if layer else -1 if "embed" in name else math.inf, "norm" not in name


def write_weights(folder, config, dtype="BF16", shards=1, spread=0.1, seed=0):
    shapes, rng = read_shape(config, "the test's config").tensors, np.random.default_rng(seed)
    pool = rng.standard_normal(POOL, np.float32)
    # Rounded through both 16-bit types, so that every dtype holds the same numbers.
    weights, gains = (
        values.astype(ml_dtypes.bfloat16).astype(np.float16).astype(DTYPES[dtype])
        for values in (np.where(abs(pool) < 0.01, 0, pool * spread), 1 + pool * 0.1)
    )
    groups = [list(names) for names in np.array_split(sorted(shapes, key=by_depth), shards)]
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    for file_name, names in zip(files, groups, strict=True):
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name in names:
            start, end = end, end + math.prod(shapes[name]) * weights.itemsize
            header[name] = {"dtype": dtype, "shape": shapes[name], "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file_name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                values, size = (
                    gains if "norm" in name or "conv.conv.weight" in name else weights,
                    math.prod(shapes[name]),
                )
                for done in range(0, size, POOL // 2):
                    file.write(values[rng.integers(POOL // 2) :][: min(POOL // 2, size - done)].tobytes())
    if shards > 1:
        places = {name: file_name for file_name, names in zip(files, groups, strict=True) for name in names}
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})


def tiny_checkpoint(folder, template=tokenizers.CHATML, tokenizer=None, dtype="BF16", shards=1, seed=0, **config):
    """A two-layer Llama, unless `config` says otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer or tokenizers.chatml()
    config = TINY | {"vocab_size": tokenizer.get_vocab_size()} | config
    write_json(folder / "config.json", config)
    write_weights(folder, config, dtype, shards, seed=seed)
    tokenizers.save_tokenizer(folder, tokenizer, template)
    return folder


def tiny_minicpm5(folder, template=MINICPM5_TEMPLATES[0], **config):
    """A tiny Llama with one of MiniCPM5's real templates, its control tokens and its sampler."""
    tokenizer = tokenizers.minicpm5(base_size=1014)
    tiny_checkpoint(folder, shared_file(f"minicpm5/{template}").read_text("utf-8"), tokenizer, **config)
    generation = json.loads(shared_file("minicpm5/1B/generation_config.json").read_text("utf-8"))
    write_json(
        folder / "generation_config.json", generation | {"eos_token_id": [1, tokenizer.token_to_id("<|im_end|>")]}
    )
    return folder


def minicpm5_checkpoint(folder, size, **changes):
    """`size` is "1B" or "2B"."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "generation_config.json", "special_tokens_map.json", "chat_template.jinja"):
        (folder / name).write_bytes(shared_file(f"minicpm5/{size}/{name}").read_bytes())
    config = json.loads((folder / "config.json").read_text("utf-8")) | changes
    if changes:
        write_json(folder / "config.json", config)
    write_weights(folder, config, shards={"1B": 1, "2B": 2}[size], spread=config["initializer_range"])
    tokenizers.save_tokenizer(folder, tokenizers.minicpm5(), None, pad_token="</s>", unk_token="<unk>")
    return folder


if __name__ == "__main__":
    minicpm5_checkpoint(Path(sys.argv[2]), sys.argv[1])
