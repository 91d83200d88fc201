"""Attention over the key-value cache, in one form for each backend.

The query heads that share a key head are folded into the token axis, so that the cache is never repeated.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.shape import Attention
from mobilize.export.litert.graph import Graph, Tensor, Types
from mobilize.export.model.cache import Cache, TiledCache
from mobilize.export.model.positions import TILE, NewTokens

MANY_TILES = 4  # the most tiles that one turn of a loop reads. Each turn has a fixed cost, so fewer are faster.
MAX_STEP_VALUES = 1 << 19  # the most scores or keys in one turn, so that they stay in the processor's cache
_HIDDEN = -1e30  # added to the score of a position that a token doesn't see


class AttentionWriter(ABC):
    """Writes attention for all the layers of a signature that have the same spec."""

    def __init__(self, spec: Attention, new: NewTokens) -> None:
        self.spec, self.new = spec, new
        self.g = new.start.graph

    @abstractmethod
    def cache_types(self) -> Types: ...

    @abstractmethod
    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        """Write [1, T, kv_heads, D] keys and values at their positions."""

    def attend(self, q: Tensor, cache: Cache) -> Tensor:
        """Attend with scaled queries [1, T, heads, D]. Returns [1, T, heads * D]."""
        y = self._attend(q.transpose(0, 2, 1, 3).reshape(1, self.spec.kv_heads, -1, self.spec.head_dim), cache)
        return y.reshape(1, self.spec.heads, self.new.count, -1).transpose(0, 2, 1, 3).reshape(1, self.new.count, -1)

    @abstractmethod
    def _attend(self, q: Tensor, cache: Cache) -> Tensor: ...


class WholeAttention(AttentionWriter):
    """Reads every slot at every step, because the GPU backend has no loops. That backend sets the cache's precision."""

    def cache_types(self) -> Types:
        heads, width, slots = self.spec.kv_heads, self.spec.head_dim, self.new.slots
        return [((1, heads, slots, width), "float32"), ((1, heads, width, slots), "float32")]

    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        keys, values = cache
        return self.new.write(keys, k.transpose(0, 2, 1, 3), 2), self.new.write(values, v.transpose(0, 2, 3, 1), 3)

    @cached_property
    def _folded_mask(self) -> Tensor:
        return self.g.concat([self.new.mask] * (self.spec.heads // self.spec.kv_heads), 2)

    def _attend(self, q: Tensor, cache: Cache) -> Tensor:
        keys, values = cache
        scores = self.g.matmul(q, keys, transposed=True) + self._folded_mask
        return self.g.matmul(self.g.softmax(scores), values, transposed=True)


class TiledAttention(AttentionWriter):
    """Loops over the tiles in use, so that the cost follows the chat's length and not the cap.

    The softmax is a running one (Milakov and Gimelshein, arXiv 1805.02867). A first loop takes several tiles at a time,
    and a second takes the rest. All layers share the loops' subgraphs. Masks are computed from the tokens' positions.
    """

    def __init__(self, spec: Attention, new: NewTokens, kv: Precision) -> None:
        super().__init__(spec, new)
        self.layout = TiledCache(spec, new, kv)
        self.first = (new.start - (spec.window - 1)).clip(0) // TILE if spec.window else self.g.constant([0], "int32")
        self.positions = (new.start + new.offsets).cast("float32").reshape(1, 1, -1, 1)
        per_tile = TILE * max(spec.heads * abs(new.count), spec.kv_heads * spec.head_dim)
        many = min(MANY_TILES, MAX_STEP_VALUES // per_tile, (spec.window or new.slots) // TILE)
        # For each loop: the tiles that one turn takes, and the tile's number at which the loop ends.
        self.stages = {many: new.start // TILE - (many - 1)} if many > 1 else {}
        self.stages[1] = (new.start + (0 if new.in_one_tile else new.count - 1)) // TILE + 1
        self._empty: list[Tensor] = []  # the running maximum, sum and result before any tile
        self._loops: dict[int, tuple[Graph, Graph]] = {}

    def cache_types(self) -> Types:
        return self.layout.types()

    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        return self.layout.write(cache, k, v)

    def _attend(self, q: Tensor, cache: Cache) -> Tensor:
        q = self.layout.hadamard_rotate(q)
        if not self._empty:
            total = self.g.reduce("SUM", result := q * 0)
            self._empty = [total + 2 * _HIDDEN, total, result]
        running = [self.first, *self._empty]
        for tiles, end in self.stages.items():
            state = [*running, end, self.positions, q, *cache]
            if tiles not in self._loops:
                self._loops[tiles] = self._condition(state, tiles), self._body(state, tiles)
            running = self.g.loop(*self._loops[tiles], state)
        *_, total, result = running
        return self.layout.hadamard_rotate(result / total)

    def _condition(self, state: list[Tensor], tiles: int) -> Graph:
        g, (at, _, _, _, end, *_) = self.g.subgraph(f"more_{tiles}", state)
        return g.returns(at < end)

    def _body(self, state: list[Tensor], tiles: int) -> Graph:
        g, (at, top, total, result, *fixed) = self.g.subgraph(f"attend_{tiles}", state)
        _, positions, q, *cache = fixed
        next_at = at + tiles
        at_as_float = at.cast("float32")
        read = self.layout.read(cache, at + np.arange(tiles) if tiles > 1 else at)
        scores = _scaled(g.matmul(q, read.keys), read.key_scales)
        if tiles == 1 or self.spec.window:  # the first loop ends before the new tokens, so only a window masks it
            mask = self._mask(positions - at_as_float * TILE, tiles)
            scores = (scores.reshape(tiles, -1, self.new.count, TILE) + mask).reshape(*scores.shape)
        new_top = top.maximum(g.reduce("REDUCE_MAX", g.reduce("REDUCE_MAX", scores), 0))
        weights = g.unary("EXP", scores - new_top)
        fade = g.unary("EXP", top - new_top)
        total = total * fade + g.reduce("SUM", g.reduce("SUM", weights), 0)
        result = result * fade + g.reduce("SUM", g.matmul(_scaled(weights, read.value_scales), read.values), 0)
        return g.returns(next_at, new_top, total, result, *fixed)

    def _mask(self, places: Tensor, tiles: int) -> Tensor:
        """[tiles, 1, T, TILE]. `places` are the tokens' positions, counted from the start of the first tile."""
        ahead = np.arange(tiles * TILE).reshape(tiles, 1, 1, TILE) - places
        outside = ahead.maximum((1 - self.spec.window) - ahead) if self.spec.window else ahead
        return outside.clip(0, 1) * _HIDDEN


def _scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    return x if scales is None else x * scales
