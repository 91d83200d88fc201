"""The checkpoint's own logits, computed in float32 with numpy. No weights are kept, so memory stays small."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mobilize.export.architecture import decoder
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, Linear, Norm, Projection, Shape, ShortConv
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor

SLICE_VALUES = 1 << 20  # enough rows for an efficient product
FLOAT16_ERROR = 2.1e-4  # the root mean square of one rounding, as a share of the value


class Largest(NamedTuple):
    """The largest activation of a passage's first token, which in many models is huge, and of all the others."""

    first: float
    later: float


class CheckpointPass:
    """Runs several passages at once, laid end to end, so that each weight is read one time.

    `scales` has what the graph multiplies a matrix's input by, which changes how large that gets.
    """

    def __init__(
        self,
        shape: Shape,
        tensors: Tensors,
        passages: Sequence[Sequence[int]],
        scales: Mapping[str, Floats] | None = None,
    ) -> None:
        self.shape, self.tensors, self.scales = shape, tensors, scales or {}
        self.tokens = np.concatenate(passages)
        self.positions = np.concatenate([np.arange(len(passage)) for passage in passages])
        self.starts = np.flatnonzero(self.positions == 0)[1:]
        self.largest = Largest(0, 0)

    def final_states(self) -> list[Floats]:
        """The input of the head for each passage, [tokens, hidden]."""
        table = self.tensors[self.shape.embedding.weight]
        x = np.concatenate([table.rows(int(token), 1) for token in self.tokens])[None]
        x = self._watched(x * self.shape.embedding_multiplier)
        for block in self.shape.blocks:
            x = self._watched(decoder.run_block(self, x, block))
        return np.split(x[0], self.starts)

    def logits(self, states: Floats) -> Floats:
        return self.project(states[None], self.shape.head)[0].squeeze(0)

    def _watched(self, x: Floats) -> Floats:
        """Pass on an array that a GPU would store. Its tokens are the last axis but one."""
        is_first = (self.positions if x.shape[-2] == len(self.tokens) else np.arange(x.shape[-2])) == 0
        sizes = np.abs(x).max(-1)
        found = (float(sizes[..., rows].max(initial=0)) for rows in (is_first, ~is_first))
        self.largest = Largest(*map(max, self.largest, found))
        return x

    def project(self, x: Floats, projection: Projection) -> list[Floats]:
        x = self._watched(self.norm(x, projection.norm) if projection.norm else x)
        if (scale := self.scales.get(projection.linears[0].weight)) is not None:
            x = self._watched(x * scale) / scale
        return [self._linear(x[0], linear)[None] for linear in projection.linears]

    def _linear(self, x: Floats, linear: Linear) -> Floats:
        y = self._product(x, self.tensors[linear.weight])
        return self._watched(y + self.tensors[linear.bias].read() if linear.bias else y)

    def _product(self, x: Floats, matrix: WeightTensor) -> Floats:
        return np.hstack(list(matrix.map_slices(lambda rows: x @ rows.T, SLICE_VALUES)))

    def norm(self, x: Floats, norm: Norm) -> Floats:
        gain = norm.gain(self.tensors[norm.weight].read())
        return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * gain)

    def activate(self, x: Floats, activation: str) -> Floats:
        inner = x / 2 if activation == "silu" else math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return np.asarray(x * (1 + np.tanh(inner)) / 2)

    def rope(self, x: Floats, rope: Rope) -> Floats:
        angles = self.positions.astype(np.float32)[:, None, None] * rope.frequencies(x.shape[-1])
        cos, sin = (function(angles) * rope.magnitude for function in (np.cos, np.sin))
        a, b, rest = np.split(x, [angles.shape[-1], 2 * angles.shape[-1]], -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def convolve(self, x: Floats, conv: ShortConv) -> Floats:
        filters = self.tensors[conv.weight].read()[:, 0]
        y = np.zeros_like(x)
        for back in range(conv.window):
            y += np.roll(x, back, 1) * (self.positions >= back)[:, None] * filters[:, -1 - back]
        return y + self.tensors[conv.bias].read() if conv.bias else y

    def store(self, k: Floats, v: Floats, block: Block) -> tuple[Floats, Floats]:
        return k, v

    def attend(self, q: Floats, cache: tuple[Floats, Floats], attention: Attention) -> Floats:
        k, v = (part.repeat(attention.heads // attention.kv_heads, 2) for part in cache)
        by_passage = (np.split(part[0].swapaxes(0, 1), self.starts, 1) for part in (q * attention.scale, k, v))
        results = [self._attend(q, k, v, attention.window) for q, k, v in zip(*by_passage, strict=True)]
        return np.concatenate(results, 1).swapaxes(0, 1).reshape(1, len(self.tokens), -1)

    def _attend(self, q: Floats, k: Floats, v: Floats, window: int | None) -> Floats:
        """Causal attention within one passage. `q`, `k` and `v` are [heads, tokens, head_dim]."""
        q, k, v = map(self._watched, (q, k, v))
        tokens = q.shape[1]
        scores = np.where(np.tri(tokens) > np.tri(tokens, k=-(window or tokens)), self._watched(q @ k.mT), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True) @ v)


class Float16Pass(CheckpointPass):
    """Rounds what a GPU would store to float16. No activation may be too large for that."""

    def _watched(self, x: Floats) -> Floats:
        return x.astype(np.float16).astype(np.float32)

    def _product(self, x: Floats, matrix: WeightTensor) -> Floats:
        """A GPU also sums in float16, which loses far more. Noise stands for the rounding after each term."""
        squares = x * x
        parts = matrix.map_slices(lambda rows: np.stack([x @ rows.T, squares @ (rows * rows).T]), SLICE_VALUES)
        y, terms = np.concatenate(list(parts), -1)
        spread = FLOAT16_ERROR * np.sqrt((y * y / 3 + terms / 6) * x.shape[-1])
        return np.asarray(y + spread * self._random.standard_normal(y.shape, np.float32))

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)
