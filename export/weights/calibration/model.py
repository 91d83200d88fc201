"""The decoder's operations in torch, on a checkpoint that is read one block at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export.architecture import decoder
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, Linear, Norm, Projection, Shape, ShortConv
from mobilize.export.checkpoint.tensors import Tensors

Multiply = Callable[[Tensor], Tensor]  # by all the matrices of a projection, stacked
HEAD_SLICE_VALUES = 1 << 23


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


@dataclass(frozen=True)
class Stacked:
    """The matrices of a projection as one."""

    projection: Projection
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def split(self, stacked: Tensor) -> dict[str, Tensor]:
        linears = self.projection.linears
        return dict(zip((m.weight for m in linears), torch.split(stacked, [m.rows for m in linears]), strict=True))


@dataclass(frozen=True)
class TorchBlock:
    """Runs whole rows or, given `state`, the one token at `position`."""

    spec: Block
    vectors: Mapping[str, Tensor]  # the norms' gains and the filters, by name
    first: Multiply
    second: Multiply
    state: Tensor | None = None  # keys and values, [2, rows, kv_heads, slots, D], or a filter's last inputs
    position: int = 0

    def __call__(self, x: Tensor) -> Tensor:
        return torch.as_tensor(decoder.run_block(self, x, self.spec))

    def normed(self, x: Tensor) -> Tensor:
        return self.norm(x, self.spec.inputs.norm) if self.spec.inputs.norm else x

    def mixed(self, y: Tensor) -> Tensor:
        """Apply the mixer to the first projection's output, which gives the input of the second."""
        return torch.as_tensor(decoder.mix(self, self._split(y), self.spec))

    def _split(self, y: Tensor) -> Sequence[Tensor]:
        return torch.split(y, [linear.rows for linear in self.spec.inputs.linears], -1)

    def project(self, x: Tensor, projection: Projection) -> Sequence[Tensor]:
        return [self.second(x)] if projection is self.spec.output else self._split(self.first(self.normed(x)))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, self.vectors[norm.weight], norm)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")

    def rope(self, x: Tensor, rope: Rope) -> Tensor:
        positions = torch.arange(self.position, self.position + x.shape[1], dtype=torch.float32)
        angles = (positions[:, None, None] * torch.from_numpy(rope.frequencies(x.shape[-1]))).to(x.device)
        cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        a, b, rest = x.tensor_split([angles.shape[-1], 2 * angles.shape[-1]], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def convolve(self, x: Tensor, conv: ShortConv) -> Tensor:
        before = x.new_zeros(len(x), conv.window - 1, conv.channels) if self.state is None else self.state
        x = torch.cat([before, x], 1)
        before.copy_(x[:, 1 : conv.window].detach())
        y = (x.unfold(1, conv.window, 1) * self.vectors[conv.weight][:, 0]).sum(-1)
        return y + self.vectors[conv.bias] if conv.bias else y

    def store(self, k: Tensor, v: Tensor, block: Block) -> Sequence[Tensor]:
        if self.state is None:
            return k.transpose(1, 2), v.transpose(1, 2)
        self.state[:, :, :, self.position] = torch.stack([k, v])[:, :, 0]
        assert isinstance(block.mixer, Attention)
        end = self.position + 1
        return self.state[:, :, :, max(0, end - (block.mixer.window or end)) : end].unbind()

    def attend(self, q: Tensor, cache: Sequence[Tensor], attention: Attention) -> Tensor:
        k, v = cache
        attend = partial(functional.scaled_dot_product_attention, scale=attention.scale)
        if self.state is not None:  # for one token, the heads that share a key head take the place of tokens
            return attend(q.reshape(*k.shape[:2], -1, attention.head_dim), k, v).reshape(len(q), 1, -1)
        mask = None
        if attention.window and attention.window < (tokens := q.shape[1]):
            mask = q.new_ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - attention.window)
        return attend(q.transpose(1, 2), k, v, mask, is_causal=mask is None, enable_gqa=True).transpose(1, 2).flatten(2)


def rms_norm(x: Tensor, gain: Tensor, norm: Norm) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * gain


@dataclass(frozen=True)
class Original:
    """Reads the checkpoint's tensors into torch when they are asked for, and keeps none."""

    shape: Shape
    tensors: Tensors
    device: torch.device

    def read(self, name: str) -> Tensor:
        return torch.from_numpy(self.tensors[name].read()).to(self.device)

    def gain(self, norm: Norm) -> Tensor:
        return torch.from_numpy(norm.gain(self.tensors[norm.weight].read())).to(self.device)

    def slices(self, linear: Linear) -> Iterator[Tensor]:
        for rows in self.tensors[linear.weight].slices(HEAD_SLICE_VALUES):
            yield torch.from_numpy(rows).to(self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.tensors[self.shape.embedding.weight]
        rows = np.concatenate([table.rows(token, 1) for token in tokens.flatten().tolist()])
        return torch.from_numpy(rows).reshape(*tokens.shape, -1).to(self.device) * self.shape.embedding_multiplier

    def final_norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gain(self.shape.norm), self.shape.norm)

    def stacked(self, block: Block) -> tuple[Stacked, Stacked]:
        return self._stack(block.inputs), self._stack(block.output)

    def block(self, block: Block, first: Multiply, second: Multiply) -> TorchBlock:
        vectors = {norm.weight: self.gain(norm) for norm in block.norms}
        if isinstance(conv := block.mixer, ShortConv):
            vectors |= {name: self.read(name) for name in (conv.weight, conv.bias) if name}
        return TorchBlock(block, vectors, first, second)

    def _stack(self, projection: Projection) -> Stacked:
        linears = projection.linears
        bias = torch.cat([self.read(linear.bias) for linear in linears if linear.bias]) if linears[0].bias else None
        return Stacked(projection, torch.cat([self.read(linear.weight) for linear in linears]), bias)
