"""The transformer in torch, read from the checkpoint half a layer at a time.

Each half is x + second(mix(first(norm(x)))), where `mix` is attention or the gated activation. The matrices that
read one input form a site, and are stacked.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export import rope
from mobilize.export.checkpoint import StoredTensor
from mobilize.export.linear import EMBEDDING, HEAD
from mobilize.shape import Shape

Linear = Callable[[Tensor], Tensor]
HEAD_SLICE_VALUES = 1 << 23


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


@dataclass(frozen=True)
class Site:
    rows: dict[str, int]  # of each module, in order
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def split(self, stacked: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.rows, torch.split(stacked, list(self.rows.values())), strict=True))


@dataclass
class Cache:
    """Keys and values, [rows, kv_heads, slots, D], for sampling a token at a time."""

    keys: Tensor
    values: Tensor
    position: int = 0


@dataclass(frozen=True)
class Half:
    shape: Shape
    gain: Tensor
    first: Linear
    second: Linear
    attends: bool
    head_gains: tuple[Tensor, Tensor] | None  # of the norms on queries and keys

    def __call__(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        return x + self.second(self.mix(self.first(self.norm(x)), cache))

    def using(self, first: Linear, second: Linear) -> Self:
        return replace(self, first=first, second=second)

    def norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gain, self.shape)

    def mix(self, y: Tensor, cache: Cache | None = None) -> Tensor:
        if not self.attends:
            gate, up = y.chunk(2, -1)
            return functional.silu(gate) * up
        s = self.shape
        heads = y.reshape(*y.shape[:2], -1, s.head_dim).transpose(1, 2)
        q, k, v = torch.split(heads, [s.heads, s.kv_heads, s.kv_heads], 1)
        if self.head_gains:
            q, k = rms_norm(q, self.head_gains[0], s), rms_norm(k, self.head_gains[1], s)
        q, k = (_turn(part, cache.position if cache else 0, s) for part in (q, k))
        if cache is None:
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return attended.transpose(1, 2).flatten(2)
        end = cache.position = cache.position + 1
        cache.keys[:, :, end - 1 : end], cache.values[:, :, end - 1 : end] = k, v
        grouped = q.reshape(len(q), s.kv_heads, -1, s.head_dim)
        attended = functional.scaled_dot_product_attention(grouped, cache.keys[:, :, :end], cache.values[:, :, :end])
        return attended.reshape(len(q), 1, -1)


def rms_norm(x: Tensor, gain: Tensor, shape: Shape) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + shape.norm_eps).rsqrt() * gain


def _turn(x: Tensor, start: int, shape: Shape) -> Tensor:
    """Rotary position embedding of [rows, heads, T, D]."""
    positions = torch.arange(start, start + x.shape[2], dtype=torch.float32)
    angles = (positions[:, None] * torch.from_numpy(rope.frequencies(shape.rope, shape.head_dim))).to(x.device)
    cos, sin = angles.cos() * rope.magnitude(shape.rope), angles.sin() * rope.magnitude(shape.rope)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@dataclass(frozen=True)
class Original:
    """The checkpoint. Nothing that is read is kept."""

    shape: Shape
    tensors: Mapping[str, StoredTensor]
    device: torch.device

    @property
    def halves(self) -> range:
        return range(2 * self.shape.layers)

    @property
    def head_name(self) -> str:
        return EMBEDDING if self.shape.tied else HEAD

    def read(self, name: str) -> Tensor:
        return torch.from_numpy(self.tensors[name].read()).to(self.device)

    def slices(self, module: str) -> Iterator[Tensor]:
        for rows in self.tensors[f"{module}.weight"].slices(HEAD_SLICE_VALUES):
            yield torch.from_numpy(rows).to(self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        ids, start = tokens.cpu().numpy(), 0
        x = np.empty((*ids.shape, self.shape.hidden), np.float32)
        for rows in self.tensors[f"{EMBEDDING}.weight"].slices(HEAD_SLICE_VALUES):
            inside = (ids >= start) & (ids < start + len(rows))
            x[inside] = rows[ids[inside] - start]
            start += len(rows)
        return torch.from_numpy(x).to(self.device)

    def final_norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.read("model.norm.weight"), self.shape)

    def modules(self, index: int) -> tuple[list[str], list[str]]:
        """The modules of a half's two sites."""
        layer = f"model.layers.{index // 2}"
        if index % 2:
            return [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"], [f"{layer}.mlp.down_proj"]
        return [f"{layer}.self_attn.{name}_proj" for name in "qkv"], [f"{layer}.self_attn.o_proj"]

    def norm_name(self, index: int) -> str:
        return f"model.layers.{index // 2}.{'post_attention' if index % 2 else 'input'}_layernorm.weight"

    def sites(self, index: int) -> tuple[Site, Site]:
        first, second = map(self._site, self.modules(index))
        return first, second

    def half(self, index: int, first: Linear, second: Linear) -> Half:
        """Even halves attend, and odd ones are the MLPs."""
        layer, attends = f"model.layers.{index // 2}", index % 2 == 0
        gains = None
        if attends and self.shape.qk_norm:
            gains = self.read(f"{layer}.self_attn.q_norm.weight"), self.read(f"{layer}.self_attn.k_norm.weight")
        return Half(self.shape, self.read(self.norm_name(index)), first, second, attends, gains)

    def bias(self, modules: list[str]) -> Tensor | None:
        if f"{modules[0]}.bias" not in self.tensors:
            return None
        return torch.cat([self.read(f"{module}.bias") for module in modules])

    def _site(self, modules: list[str]) -> Site:
        weights = {module: self.read(f"{module}.weight") for module in modules}
        rows = {module: len(weight) for module, weight in weights.items()}
        return Site(rows, torch.cat(list(weights.values())), self.bias(modules))
