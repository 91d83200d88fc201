"""The CPU graph's key-value cache, laid out so that a tile of it is one run of memory that needs no transposing.

Keys are [tiles, kv_heads, D, TILE] and values [tiles, kv_heads, TILE, D]. An int8 cache has a third tensor,
[tiles, 2 * kv_heads, 1, TILE], with the scales of the keys and then those of the values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.shape import Attention
from mobilize.export.litert.graph import Tensor, Types
from mobilize.export.model.positions import TILE, NewTokens
from mobilize.export.weights.basis import hadamard

DTYPES = {"f32": "float32", "f16": "float16", "int8": "int8"}

# A vector's scale is stored as an int8 too: its logarithm, in steps of this size. Scales thus span 2^-16 to 2^16.
_LOG_STEP = math.log(2) / 8
_MAX_GROUP = 128
_SLOT_AXES = (3, 2, 3)  # of the keys, the values and the scales

Cache = Sequence[Tensor]  # of one layer: its keys, its values, and their scales if it has any


@dataclass(frozen=True)
class Tiles:
    """Some tiles of the cache, widened to float32."""

    keys: Tensor  # [tiles, kv_heads, D, TILE]
    values: Tensor  # [tiles, kv_heads, TILE, D]
    key_scales: Tensor | None = None  # [tiles, kv_heads, 1, TILE]
    value_scales: Tensor | None = None


class TiledCache:
    """Reads and writes the caches of the layers that have one attention spec, in one signature."""

    def __init__(self, spec: Attention, new: NewTokens, precision: Precision) -> None:
        self.spec, self.new = spec, new
        self.dtype = DTYPES[precision]
        self.scaled = precision == "int8"
        self.tiles = new.slots // TILE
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
        self._sources: dict[Tensor, Tensor] = {}

    def types(self) -> Types:
        heads, width = self.spec.kv_heads, self.spec.head_dim
        tiles = [(heads, width, TILE), (heads, TILE, width), *[(2 * heads, 1, TILE)] * self.scaled]
        return [((self.tiles, *tile), self.dtype) for tile in tiles]

    @property
    def tile_bytes(self) -> int:
        return sum(math.prod(dims[1:]) * np.dtype(dtype).itemsize for dims, dtype in self.types())

    def hadamard_rotate(self, x: Tensor) -> Tensor:
        """Rotate so that a few large channels don't set an int8 scale. Dot products stay, and twice undoes it."""
        return x.rotate_groups(hadamard(self.spec.head_dim, _MAX_GROUP)) if self.scaled else x

    def write(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        """Put [1, T, kv_heads, D] keys and values at their positions."""
        scales = list[Tensor]()
        if self.scaled:
            both, *scales = _round(self.hadamard_rotate(k.graph.concat([k, v], 2)))
            k, v = self._halves(both, 2)
        parts = [k.transpose(0, 2, 3, 1), v.transpose(0, 2, 1, 3), *(steps.transpose(0, 2, 3, 1) for steps in scales)]
        return list(map(self._put, cache, (part.cast(self.dtype) for part in parts), _SLOT_AXES))

    def fetch(self, cache: Cache, distance: Tensor) -> Cache:
        """Fill the step's one slot from the slot `distance` further on in its tile."""
        if distance not in self._sources:
            self._sources[distance] = self.offset + distance
        spans = ({0: (self.written[0], 1), axis: (self._sources[distance], 1)} for axis in _SLOT_AXES)
        return list(map(self._put, cache, map(Tensor.window, cache, spans), _SLOT_AXES))

    def _put(self, state: Tensor, new: Tensor, axis: int) -> Tensor:
        g = state.graph
        if len(self.written) == 1:
            return g.update(state, new, {0: self.written[0], axis: self.offset})
        both = g.concat([state.narrow(0, tile, 1) for tile in self.written], axis)
        both = g.update(both, new, {axis: self.offset})
        first, second = (both.narrow(axis, start, TILE) for start in (0, TILE))
        if self.new.wraps:
            return g.update(g.update(state, first, {0: self.written[0]}), second, {0: self.written[1]})
        return g.update(state, g.concat([first, second], 0), {0: self.written[0]})  # two would copy the whole cache

    def read(self, cache: Cache, tiles: Tensor) -> Tiles:
        """Read the tiles with these numbers, which count from the start of the chat even in a ring.

        All the gathers come first, so that XNNPACK takes the operators after them as one piece. It multiplies int8
        without widening it in memory only if nothing comes between the widening and the product.
        """
        tiles = tiles % self.tiles if self.new.wraps else tiles
        keys, values, *steps = (part.widen() for part in [tiles.graph.gather(state, tiles) for state in cache])
        if not steps:
            return Tiles(keys, values)
        return Tiles(keys, values, *self._halves(tiles.graph.unary("EXP", steps[0] * _LOG_STEP), 1))

    def _halves(self, both: Tensor, axis: int) -> list[Tensor]:
        return [both.narrow(axis, start, self.spec.kv_heads) for start in (0, self.spec.kv_heads)]


def _round(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round each vector along the last axis to int8. Returns the values and their scales' steps, both as float32."""
    g = x.graph
    least, most = (math.exp(steps * _LOG_STEP) for steps in (-127, 126))
    wanted = (g.reduce("REDUCE_MAX", g.unary("ABS", x)) * (1 / 127)).clip(least, most)
    steps = g.unary("CEIL", g.unary("LOG", wanted) * (1 / _LOG_STEP))
    return g.unary("ROUND", x * g.unary("EXP", steps * -_LOG_STEP)), steps
