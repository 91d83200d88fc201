"""Attention over the key-value cache, and its form for the CPU.

The query heads that share a key head are folded into the token axis, so that the cache is never repeated.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.shape import Attention
from mobilize.export.litert.graph import Graph, Tensor, Types
from mobilize.export.model.cache import Cache, TiledCache, Tiles
from mobilize.export.model.positions import TILE, NewTokens

# Limits on what attention reads at a time. Each turn has a fixed cost, but must fit the processor's caches.
MAX_TURN_BYTES = 6_000_000  # of keys and values
MAX_TURN_SCORES = 1 << 20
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
        """Write the new tokens' keys and values at their positions."""

    def fetch(self, cache: Cache, distance: Tensor) -> Cache:
        """Fill the step's one slot from the slot `distance` further on. Only a graph that guesses needs this."""
        raise NotImplementedError

    @abstractmethod
    def attend(self, q: Tensor, cache: Cache) -> Tensor:
        """Attend with scaled queries. Returns [1, T, heads * D]."""

    def _by_token(self, y: Tensor) -> Tensor:
        return y.reshape(1, self.spec.heads, self.new.count, -1).transpose(0, 2, 1, 3).reshape(1, self.new.count, -1)


class _Softmax(NamedTuple):
    """Attention over some tiles, before the division by `total`."""

    top: Tensor  # the highest score
    total: Tensor
    result: Tensor


class TiledAttention(AttentionWriter):
    """Reads only the tiles in use, so that the cost follows the chat's length and not the cap.

    It takes queries, keys and values as [1, T, heads, D].

    The newest tiles are read in one piece of a dynamic size. If more are in view, a loop then reads the older ones in
    turns, with a running softmax (Milakov and Gimelshein, arXiv 1805.02867). Masks are computed from the positions.
    All layers share these subgraphs, since XNNPACK keeps four bytes for each value in a product's int8 operand.

    A guessed token must get the very logits of a plain step. So how the tiles are divided depends only on the tile
    that a step starts in, and no sum depends on the slot that a token has in that tile.
    """

    def __init__(self, spec: Attention, new: NewTokens, kv: Precision) -> None:
        super().__init__(spec, new)
        self.layout = TiledCache(spec, new, kv)
        self._graphs: tuple[Graph, Graph] | None = None
        by_scores = MAX_TURN_SCORES // (TILE * spec.heads * (1 if new.in_one_tile else new.count))
        # XNNPACK sizes an int8 operand's scales once. They last until it has grown by the factor of its inner size.
        by_scales = min(spec.head_dim, TILE) - (not new.in_one_tile)
        self.turn = max(1, min(by_scores, by_scales, MAX_TURN_BYTES // self.layout.tile_bytes))  # tiles
        # The most tiles that can be in view before the one that the step starts in.
        self.behind = -(-(spec.window - 1) // TILE) if spec.window else self.layout.tiles - 1

    def cache_types(self) -> Types:
        return self.layout.types()

    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        return self.layout.write(cache, k, v)

    def fetch(self, cache: Cache, distance: Tensor) -> Cache:
        return self.layout.fetch(cache, distance)

    def attend_beside(self, q: Tensor, cache: Cache, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        """Attend to the cache and also to the tokens' own [1, T, kv_heads, D] keys and values, which it doesn't hold.

        Unless `causal`, each token sees all of those. The tokens' order must hide the slots from the first one's on.
        """
        rotate = self.layout.hadamard_rotate
        q = rotate(self._by_key_head(q))
        own = Tiles(rotate(k).transpose(0, 2, 3, 1), rotate(v).transpose(0, 2, 1, 3))
        mask = self._folded(self.g.constant((1 - np.tri(self.new.count))[None, None] * _HIDDEN)) if causal else None
        _, total, result = self._add_tiles(self._over_cache(q, cache), q, own, mask, any_slot=False)
        return self._by_token(rotate(result / total))

    def attend(self, q: Tensor, cache: Cache) -> Tensor:
        _, total, result = self._over_cache(self.layout.hadamard_rotate(self._by_key_head(q)), cache)
        return self._by_token(self.layout.hadamard_rotate(result / total))

    def _by_key_head(self, q: Tensor) -> Tensor:
        return q.transpose(0, 2, 1, 3).reshape(1, self.spec.kv_heads, -1, self.spec.head_dim)

    def _folded(self, x: Tensor) -> Tensor:
        """Repeat the token axis for each of the query heads that share a key head."""
        return self.g.concat([x] * (self.spec.heads // self.spec.kv_heads), 2)

    def _over_cache(self, q: Tensor, cache: Cache) -> _Softmax:
        first, end, newest = self._tiles
        inputs = [newest, self._newest_mask, first, end, self._positions, q, *cache]
        if not self._graphs:
            alone = self._newest(inputs)
            self._graphs = alone, self._with_older(inputs, alone) if self.behind >= self.turn else alone
        return _Softmax(*self.g.choose(self._has_no_older, *self._graphs, inputs))

    @cached_property
    def _has_no_older(self) -> Tensor:
        first, end, _ = self._tiles
        return end < first + 1

    @cached_property
    def _tiles(self) -> tuple[Tensor, Tensor, Tensor]:
        """The first tile in view, the tile at which the loop ends, and the tiles from that one on."""
        new = self.new
        start = new.start.outermost
        current = start // TILE
        first = (current - self.behind).clip(0)
        end = current - (current - first) % self.turn
        last = current if new.in_one_tile else (start + (new.count - 1)) // TILE
        most = min(self.behind + 1, self.turn) + (not new.in_one_tile)
        return self.g.take(first), self.g.take(end), self.g.count_to(last - end + 1, most) + end

    @cached_property
    def _positions(self) -> Tensor:
        return self._folded((self.new.start + self.new.order.depths).cast("float32").reshape(1, 1, -1, 1))

    @cached_property
    def _newest_mask(self) -> Tensor:
        order = self.new.order
        places = _slots(self._tiles[2]) - self.new.start.cast("float32")
        return self._folded(self._mask(order.ages(order.depths.cast("float32").reshape(1, 1, -1, 1), places)))

    def _mask(self, ages: Tensor) -> Tensor:
        outside = (ages * -1).maximum(ages - (self.spec.window - 1)) if self.spec.window else ages * -1
        return outside.clip(0, 1) * _HIDDEN

    def _newest(self, inputs: list[Tensor]) -> Graph:
        g, (tiles, mask, _, _, _, q, *cache) = self.g.subgraph("newest", inputs)
        return g.returns(*self._add_tiles(None, q, self.layout.read(cache, tiles), mask))

    def _with_older(self, inputs: list[Tensor], newest: Graph) -> Graph:
        g, own = self.g.subgraph("all", inputs)
        _, _, first, end, *rest = own
        state = [first, *g.choose(first < end, newest, newest, own), end, *rest]
        more, (at, _, _, _, last, *_) = g.subgraph("more", state)
        return g.returns(*g.loop(more.returns(at < last), self._turn(g, state), state)[1:])

    def _turn(self, outer: Graph, state: list[Tensor]) -> Graph:
        g, (at, top, total, result, *fixed) = outer.subgraph("turn", state)
        _, positions, q, *cache = fixed
        next_at = at + self.turn
        tiles = at + np.arange(self.turn)
        # These tiles end before the new tokens, so only a window hides any of them.
        slots = _slots(tiles) if self.spec.window else None
        read = self.layout.read(cache, tiles)
        mask = slots and self._mask(positions - slots)
        return g.returns(next_at, *self._add_tiles(_Softmax(top, total, result), q, read, mask, any_slot=False), *fixed)

    def _add_tiles(
        self, older: _Softmax | None, q: Tensor, read: Tiles, mask: Tensor | None, any_slot: bool = True
    ) -> _Softmax:
        g = q.graph
        scores = _scaled(g.matmul(q, read.keys), read.key_scales)
        scores = scores + mask if mask else scores
        top = g.reduce("REDUCE_MAX", g.reduce("REDUCE_MAX", scores), 0)
        top = top.maximum(older.top) if older else top
        weights = g.unary("EXP", scores - top)
        # A product adds in the order of the slots, so hidden ones between them change nothing. SUM adds in lanes.
        sums = g.matmul(weights, g.constant(np.ones((1, 1, TILE, 1)))) if any_slot else g.reduce("SUM", weights)
        total = g.reduce("SUM", sums, 0)
        result = g.reduce("SUM", g.matmul(_scaled(weights, read.value_scales), read.values), 0)
        if older:
            fade = g.unary("EXP", older.top - top)
            return _Softmax(top, older.total * fade + total, older.result * fade + result)
        return _Softmax(top, total, result)


def _slots(tiles: Tensor) -> Tensor:
    """The positions that these tiles hold, as floats of shape [tiles, 1, 1, TILE]."""
    return tiles.cast("float32").reshape(-1, 1, 1, 1) * TILE + np.arange(TILE)


def _scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    return x if scales is None else x * scales
