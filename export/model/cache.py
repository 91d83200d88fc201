"""The CPU graph's key-value cache, laid out so that a tile of it is one run of memory that needs no transposing.

Keys are [tiles, kv_heads, D, TILE] and values [tiles, kv_heads, TILE, D]. An int8 cache has a third tensor,
[tiles, 2 * kv_heads, 1, TILE], with the scales of the keys and then those of the values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.shape import Attention
from mobilize.export.litert.graph import Tensor, Types
from mobilize.export.model.positions import TILE, NewTokens
from mobilize.export.weights.basis import hadamard

DTYPES = {"f32": "float32", "f16": "float16", "int8": "int8"}

# A vector's scale is an int8 too, which counts these steps of its logarithm, and so spans 2^-16 to 2^16.
_LOG_STEP = math.log(2) / 8
_MAX_GROUP = 128

Cache = Sequence[Tensor]  # of one layer: its keys, its values, and their scales if it has any


@dataclass(frozen=True)
class Tiles:
    """Some of the cache, in float32."""

    keys: Tensor  # [tiles, kv_heads, D, TILE]
    values: Tensor  # [tiles, kv_heads, TILE, D]
    key_scales: Tensor | None = None  # [tiles, kv_heads, 1, TILE]
    value_scales: Tensor | None = None


class TiledCache:
    """Reads and writes the caches of the layers that have one attention spec, in one signature."""

    def __init__(self, spec: Attention, new: NewTokens, precision: Precision) -> None:
        self.heads, self.head_dim, self.scaled, self.new = spec.kv_heads, spec.head_dim, precision == "int8", new
        self.dtype, self.tiles = DTYPES[precision], new.slots // TILE
        slot = new.slot(new.start)
        first = slot // TILE
        # A prefill can start anywhere, so it can cross the edge between two tiles.
        if new.in_one_tile or self.tiles == 1:
            self.written = [first]
        elif new.wraps:
            self.written = [first, (first + 1) % self.tiles]
        else:
            self.written = [first := first.clip(high=self.tiles - 2), first + 1]
        self.offset = slot - first * TILE

    def types(self) -> Types:
        keys, values = (self.heads, self.head_dim, TILE), (self.heads, TILE, self.head_dim)
        tiles = [keys, values, (2 * self.heads, 1, TILE)] if self.scaled else [keys, values]
        return [((self.tiles, *tile), self.dtype) for tile in tiles]

    def hadamard_rotate(self, x: Tensor) -> Tensor:
        """Keeps a few large channels from setting an int8 scale. It preserves dot products, and is its own inverse."""
        return x.rotate_groups(hadamard(self.head_dim, _MAX_GROUP)) if self.scaled else x

    def write(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        """Put [1, T, kv_heads, D] keys and values at their positions."""
        scales = list[Tensor]()
        if self.scaled:
            both, *scales = _round(self.hadamard_rotate(k.graph.concat([k, v], 2)))
            k, v = both.narrow(2, 0, self.heads), both.narrow(2, self.heads, self.heads)
        parts = [(k.transpose(0, 2, 3, 1), 3), (v.transpose(0, 2, 1, 3), 2)]
        parts += [(steps.transpose(0, 2, 3, 1), 3) for steps in scales]
        return [self._put(state, new.cast(self.dtype), axis) for state, (new, axis) in zip(cache, parts, strict=True)]

    def _put(self, state: Tensor, new: Tensor, axis: int) -> Tensor:
        g = state.graph
        if len(self.written) == 1:
            return g.update(state, new, {0: self.written[0], axis: self.offset})
        both = g.concat([state.narrow(0, tile, 1) for tile in self.written], axis)
        both = g.update(both, new, {axis: self.offset})
        for index, tile in enumerate(self.written):
            state = g.update(state, both.narrow(axis, index * TILE, TILE), {0: tile})
        return state

    def read(self, cache: Cache, tiles: Tensor) -> Tiles:
        """The tiles with these numbers, which count positions from the start of the chat.

        All the copies come first, so that XNNPACK gets what follows as one piece. It multiplies int8 as it is, without
        widening it in memory, only if nothing comes between the widening and the product.
        """
        g, tiles = tiles.graph, tiles % self.tiles if self.new.wraps else tiles
        keys, values, *steps = (part.widen() for part in [g.gather(state, tiles) for state in cache])
        if not steps:
            return Tiles(keys, values)
        scales = g.unary("EXP", steps[0] * _LOG_STEP)
        return Tiles(keys, values, scales.narrow(1, 0, self.heads), scales.narrow(1, self.heads, self.heads))


def _round(x: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values of the vectors along the last axis, and the steps of their scales, both still as float32."""
    g = x.graph
    wanted = g.reduce("REDUCE_MAX", g.unary("ABS", x)) * (1 / 127)
    least, most = (math.exp(steps * _LOG_STEP) for steps in (-127, 126))
    wanted = wanted.clip(least, most)
    steps = g.unary("CEIL", g.unary("LOG", wanted) * (1 / _LOG_STEP))
    return g.unary("ROUND", x * g.unary("EXP", steps * -_LOG_STEP)), steps
