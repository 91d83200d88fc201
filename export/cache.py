"""The CPU graph's key-value cache, laid out so that a tile of it is one run of memory that needs no transposing.

Values are [1, kv_heads, slots, D]. Keys are [1, tiles, rows, TILE], with a row for each channel of each head. In an
int8 cache, the rows of the keys' scales and then of the values' follow, so there are two tensors in any precision.
"""

import math
from dataclasses import dataclass

from mobilize.export.graph import Graph, Tensor
from mobilize.export.quantize import hadamard
from mobilize.memory import Precision
from mobilize.shape import Shape

TILE = 256  # slots; no prefill may be longer

# A vector's scale is an int8 too, which counts these steps of its logarithm, and so spans 2^-16 to 2^16.
_LOG_STEP = math.log(2) / 8
_MAX_GROUP = 128


@dataclass(frozen=True)
class Cache:
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Slots:
    """Some of the cache, in float32."""

    keys: Tensor  # [1, kv_heads, D, slots]
    values: Tensor  # [1, kv_heads, slots, D]
    key_scales: Tensor | None = None  # [1, kv_heads, 1, slots]
    value_scales: Tensor | None = None


class Storage:
    """The caches of all the layers of a signature that writes `tokens` of their `slots`, from position `start`."""

    def __init__(self, shape: Shape, precision: Precision, start: Tensor, tokens: int, slots: int) -> None:
        self.heads, self.head_dim, self.scaled = shape.kv_heads, shape.head_dim, precision == "int8"
        self.dtype = {"f32": "float32", "f16": "float16", "int8": "int8"}[precision]
        self.start, self.tokens, self.slots = start, tokens, slots
        self.rows = self.heads * (self.head_dim + 2 * self.scaled)
        # The new tokens lie in `span` tiles from the `first`. A prefill can start anywhere, so it can cross an edge.
        g, self.span = start.graph, min(tokens, 2, slots // TILE)
        self.first = g.binary("MINIMUM", g.binary("FLOOR_DIV", start, TILE), slots // TILE - self.span)
        self.offset = start - self.first * TILE

    def input(self, g: Graph, layer: int) -> Cache:
        return Cache(
            g.input(f"kv_cache_k_{layer}", (1, self.slots // TILE, self.rows, TILE), self.dtype),
            g.input(f"kv_cache_v_{layer}", (1, self.heads, self.slots, self.head_dim), self.dtype),
        )

    def spread(self, x: Tensor) -> Tensor:
        """Rotate vectors so that no few channels set an int8 scale. This keeps dot products, and is its own inverse."""
        return x.rotate(hadamard(self.head_dim, _MAX_GROUP)) if self.scaled else x

    def write(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        """Put [1, T, kv_heads, D] keys and values at their positions."""
        g, scales = k.graph, list[Tensor]()
        if self.scaled:
            both, *scales = _round(self.spread(g.concat([k, v], 2)))
            k, v = both.narrow(2, 0, self.heads), both.narrow(2, self.heads, self.heads)
        columns = g.concat([part.reshape(1, 1, self.tokens, -1) for part in (k, *scales)], 3).transpose(0, 1, 3, 2)
        return Cache(
            self._with_columns(cache.keys, columns.cast(self.dtype)),
            g.update(cache.values, v.transpose(0, 2, 1, 3).cast(self.dtype), {2: self.start}),
        )

    def _with_columns(self, keys: Tensor, columns: Tensor) -> Tensor:
        g = keys.graph
        if self.span == 1:
            return g.update(keys, columns, {1: self.first, 3: self.offset})
        side_by_side = keys.narrow(1, self.first, self.span).transpose(0, 2, 1, 3).reshape(1, 1, self.rows, -1)
        tiles = g.update(side_by_side, columns, {3: self.offset}).reshape(1, self.rows, self.span, TILE)
        return g.update(keys, tiles.transpose(0, 2, 1, 3), {1: self.first})

    def read(self, cache: Cache, start: Tensor, count: int) -> Slots:
        """Slots that lie in one tile."""
        g, channels = start.graph, self.heads * self.head_dim
        tile = g.binary("FLOOR_DIV", start, TILE)
        place = {1: (tile, 1), 3: (start - tile * TILE, count)}
        keys = cache.keys.window({**place, 2: (0, channels)})
        values = cache.values.narrow(2, start, count)
        # All the copies come first, so that XNNPACK gets what follows as one piece.
        steps = cache.keys.window({**place, 2: (channels, 2 * self.heads)}) if self.scaled else None
        keys, values = keys.widen().reshape(1, self.heads, -1, count), values.widen()
        if steps is None:
            return Slots(keys, values)
        scales = g.unary("EXP", steps.widen() * _LOG_STEP).reshape(1, -1, 1, count)
        return Slots(keys, values, scales.narrow(1, 0, self.heads), scales.narrow(1, self.heads, self.heads))


def _round(x: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values of the vectors along the last axis, and the steps of their scales, both still as float32."""
    g = x.graph
    wanted = g.reduce("REDUCE_MAX", g.unary("ABS", x)) * (1 / 127)
    least, most = (math.exp(steps * _LOG_STEP) for steps in (-127, 126))
    wanted = g.binary("MINIMUM", g.binary("MAXIMUM", wanted, least), most)
    steps = g.unary("CEIL", g.unary("LOG", wanted) * (1 / _LOG_STEP))
    return g.unary("ROUND", x * g.unary("EXP", steps * -_LOG_STEP)), steps
