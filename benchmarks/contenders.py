"""The models that `benchmarks.speed` races: MiniCPM5's shapes with random weights, each made once in a folder."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from benchmarks.export_cost import LITERT_TORCH
from mobilize.base.files import replacing
from mobilize.export import export
from mobilize.export.architecture.families import read_shape
from mobilize.export.weights.recipe import load_recipe
from tests.support.checkpoints import minicpm5_checkpoint


def _checkpoint(folder: Path, size: str) -> Path:
    return folder / size if (folder / size / "tokenizer.json").exists() else minicpm5_checkpoint(folder / size, size)


@dataclass(frozen=True)
class Ours:
    size: str = "1B"
    quant: str = "int8"
    ctx: str = "8k"
    kv: str = "int8"

    def __str__(self) -> str:
        return f"mobilize {self.size} {self.quant}, {self.ctx} {self.kv} cache"

    def file(self, folder: Path) -> Path:
        path = folder / f"{self.size}-{self.quant}-{self.ctx}-{self.kv}.litertlm"
        if not path.exists():
            model, options = _checkpoint(folder, self.size), {"ctx": self.ctx, "kv": self.kv, "verify": False}
            export(model, output=path, quant=self.recipe(model), calibrate=False, **options)
        return path

    def recipe(self, model: Path) -> Path:
        """With as many bytes moved to int8 as calibration would move."""
        recipe, shape = load_recipe(self.quant), read_shape(json.loads((model / "config.json").read_bytes()), self.size)
        rules = (f'{{ tensors = "{name}", format = "{kind}" }},' for name, kind in recipe.likely_formats(shape).items())
        text = f'format = "{recipe.format}"\nrules = [{"".join(rules)}]\n'
        (path := model.with_name(f"{self.quant}.toml")).write_text(text, "utf-8")
        return path


class LitertTorch:
    def __str__(self) -> str:
        return "litert-torch 1B int8, 8k"

    def file(self, folder: Path) -> Path:
        path = folder / "litert-torch" / "model.litertlm"
        if not path.exists():
            subprocess.run([sys.executable, "-c", LITERT_TORCH, _checkpoint(folder, "1B"), path.parent], check=True)
        return path


@dataclass(frozen=True)
class Gguf:
    format: str
    head: str  # what llama-quantize gives the output head in that format

    def __str__(self) -> str:
        return f"llama.cpp 1B {self.format}, f16 cache"

    def file(self, folder: Path) -> Path:
        path = folder / f"1B-{self.format}.gguf"
        if not path.exists():
            with replacing(path) as partial:
                self._write(partial, json.loads((_checkpoint(folder, "1B") / "config.json").read_text("utf-8")))
        return path

    def _write(self, path: Path, config: dict) -> None:
        shape, writer = read_shape(config, "1B"), gguf.GGUFWriter(path, "llama")
        attention = shape.attentions[0]
        writer.add_context_length(shape.max_context)
        writer.add_embedding_length(shape.hidden)
        writer.add_block_count(shape.layers)
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(attention.heads)
        writer.add_head_count_kv(attention.kv_heads)
        writer.add_key_length(attention.head_dim)
        writer.add_value_length(attention.head_dim)
        writer.add_layer_norm_rms_eps(shape.norm.eps)
        writer.add_vocab_size(shape.vocabulary)
        writer.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
        for tensor, size in shape.tensors.items():
            name = names.get_name(tensor, try_suffixes=[".weight"])
            if len(size) == 1:
                writer.add_tensor(name, np.ones(size, np.float32))
            else:
                kind = gguf.GGMLQuantizationType[self.head if name == "output.weight" else self.format]
                writer.add_tensor(name, _random_blocks(*size, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _random_blocks(rows: int, columns: int, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(rows, columns // weights, size), dtype=np.uint8)
    blocks.view(np.float16)[..., -1 if kind.name == "Q6_K" else 0] = 2e-4  # each block's scale
    return blocks.reshape(rows, -1)
