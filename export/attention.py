"""Attention over the key-value cache, in one form for each backend.

The query heads that share a key head are folded into the token axis, so that the cache is never repeated.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mobilize.export.cache import TILE, Cache, Storage
from mobilize.export.graph import Graph, Tensor
from mobilize.memory import Precision
from mobilize.shape import Shape


class Attention(ABC):
    """Attention for all the layers of one signature."""

    def __init__(self, shape: Shape, positions: Tensor, mask: Tensor) -> None:
        self.g, self.shape, self.mask = mask.graph, shape, mask
        self.tokens, self.slots = mask.shape[2:]
        # The runtime pads a short prefill with position 0, so only the first position says where the tokens go.
        self.start = positions.narrow(0, 0, 1)

    @abstractmethod
    def cache_input(self, layer: int) -> Cache: ...

    @abstractmethod
    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        """Write [1, T, kv_heads, D] keys and values at their positions."""

    def attend(self, q: Tensor, cache: Cache) -> Tensor:
        """Scaled queries [1, T, heads, D] to their results [1, T, heads * D]."""
        y = self._attend(q.transpose(0, 2, 1, 3).reshape(1, self.shape.kv_heads, -1, self.shape.head_dim), cache)
        return y.reshape(1, self.shape.heads, self.tokens, -1).transpose(0, 2, 1, 3).reshape(1, self.tokens, -1)

    @abstractmethod
    def _attend(self, q: Tensor, cache: Cache) -> Tensor: ...


class WholeAttention(Attention):
    """Reads every slot at every step. The GPU backend takes no control flow, and picks the cache's precision."""

    def cache_input(self, layer: int) -> Cache:
        heads, width = self.shape.kv_heads, self.shape.head_dim
        return Cache(
            self.g.input(f"kv_cache_k_{layer}", (1, heads, self.slots, width)),
            self.g.input(f"kv_cache_v_{layer}", (1, heads, width, self.slots)),
        )

    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        k, v = k.transpose(0, 2, 1, 3), v.transpose(0, 2, 3, 1)
        return Cache(self.g.update(cache.keys, k, {2: self.start}), self.g.update(cache.values, v, {3: self.start}))

    @cached_property
    def _folded_mask(self) -> Tensor:
        return self.g.concat([self.mask] * (self.shape.heads // self.shape.kv_heads), 2)

    def _attend(self, q: Tensor, cache: Cache) -> Tensor:
        scores = self.g.matmul(q, cache.keys, transposed=True) + self._folded_mask
        return self.g.matmul(self.g.softmax(scores), cache.values, transposed=True)


class TiledAttention(Attention):
    """Loops over the tiles in use with a running softmax, so that cost follows the fill and memory stays flat.

    The running softmax: Milakov and Gimelshein, arXiv 1805.02867. All layers share the loop's two subgraphs.
    """

    def __init__(self, shape: Shape, positions: Tensor, mask: Tensor, kv: Precision) -> None:
        super().__init__(shape, positions, mask)
        self.storage = Storage(shape, kv, self.start, self.tokens, self.slots)
        self._loop: tuple[Graph, Graph] | None = None

    def cache_input(self, layer: int) -> Cache:
        return self.storage.input(self.g, layer)

    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        return self.storage.write(cache, k, v)

    @cached_property
    def _used(self) -> Tensor:
        return self.start + self.tokens

    def _attend(self, q: Tensor, cache: Cache) -> Tensor:
        g, rows, q = self.g, (*q.shape[:3], 1), self.storage.spread(q)
        # The running maximum starts below the mask's own value. A padding row, which is masked everywhere, then
        # gets a finite result; a NaN would reach the next layer's cache and spoil every later token.
        lowest = g.constant(np.full(rows, np.finfo(np.float32).min))
        start = [g.constant([0], "int32"), lowest, g.constant(np.zeros(rows)), q * 0]
        state = [*start, self._used, q, cache.keys, cache.values, self.mask]
        self._loop = self._loop or (self._condition(state), self._body(state))
        _, _, total, result, *_ = g.loop(*self._loop, state)
        return self.storage.spread(result / total)

    def _subgraph(self, name: str, state: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
        g = Graph(self.g.model, f"{self.g.name}_{name}")
        return g, [g.input(str(index), tensor.shape, tensor.dtype) for index, tensor in enumerate(state)]

    def _condition(self, state: Sequence[Tensor]) -> Graph:
        g, (at, _, _, _, used, *_) = self._subgraph("more_tiles", state)
        return g.returns(at < used)

    def _body(self, state: Sequence[Tensor]) -> Graph:
        g, (at, top, total, result, used, q, keys, values, mask) = self._subgraph("attend_tile", state)
        # Decoding pays for each turn of the loop, and a prefill for the size of its scores.
        step = TILE if self.tokens == 1 else TILE // 2
        m, tile = mask.narrow(3, at, step), self.storage.read(Cache(keys, values), at, step)
        scores = _scaled(g.matmul(q, tile.keys), tile.key_scales)
        scores = (scores.reshape(self.shape.kv_heads, -1, self.tokens, step) + m).reshape(*scores.shape)
        new_top = g.binary("MAXIMUM", top, g.reduce("REDUCE_MAX", scores))
        weights, fade = g.unary("EXP", scores - new_top), g.unary("EXP", top - new_top)
        total = total * fade + g.reduce("SUM", weights)
        result = result * fade + g.matmul(_scaled(weights, tile.value_scales), tile.values)
        return g.returns(at + step, new_top, total, result, used, q, keys, values, mask)


def _scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    return x if scales is None else x * scales
