"""A layer's state on the GPU: one kernel writes the new tokens in place, and others read no further than the fill.

Those kernels keep a cache in a layout of their own, so no other operator may touch it.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mobilize.export.architecture.shape import Attention
from mobilize.export.litert.graph import Tensor, Types
from mobilize.export.model.attention import AttentionWriter
from mobilize.export.model.cache import Cache
from mobilize.export.model.filters import FilterInputs
from mobilize.export.model.gpu.composites import LANES
from mobilize.export.model.positions import NewTokens, Read, Ring

# The runtime fills this input with the first new position, and twice with the position after the last.
# A graph that has it gets one buffer for a cache's input and output.
SPAN, SPAN_DIMS = "param_tensor", (1, 1, 1, 7)
MASKED = -30_000  # far below any score, and within float16's range


class InPlaceCache:
    """Keys [1, heads, slots, D] and values [1, heads, D, slots]. The GPU backend sets their precision."""

    def __init__(self, new: NewTokens, heads: int, width: int) -> None:
        self.new, self.heads, self.width = new, heads, width
        self.g = new.start.graph

    def types(self) -> Types:
        slots = self.new.slots
        return [((1, self.heads, slots, self.width), "float32"), ((1, self.heads, self.width, slots), "float32")]

    @cached_property
    def span(self) -> Tensor:
        """The slots to write and to read. In a ring, the fourth number is the count of the new tokens."""
        given = self.g.inputs.get(SPAN) or self.g.input(SPAN, SPAN_DIMS, "int32")
        start = self.new.start.reshape(1, 1, 1, 1)
        if self.new.count == 1:  # around a step at position 0, the runtime gives the numbers of another step or chat
            end = start + 1
        elif self.new.wraps:
            end = given[..., 1:2]
        else:
            return given
        if not self.new.wraps:
            return self.g.concat([start, end, end, given[..., 3:]], 3)
        filled = end.clip(high=self.new.slots)
        return self.g.concat([self.new.slot(start), filled, filled, end - start, given[..., 4:]], 3)

    def write(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        """Both are [1, heads, T, D]."""

        def spelled_out(k: Tensor, v: Tensor, _: Tensor, keys: Tensor, values: Tensor, *starts: Tensor) -> list[Tensor]:
            new = replace(self.new, start=starts[0])
            return [new.write(keys, k, 2), new.write(values, v.transpose(0, 1, 3, 2), 3)]

        attributes = {"kv_cache_batch_size": self.heads, "cache_size": self.new.slots, "head_size": self.width}
        attributes |= {"is_ring_buffer": self.new.wraps}
        inputs = [k, v, self.span, *cache, self.new.start, self.new.start]
        return self.g.composite("odml.cache_update", attributes, inputs, spelled_out)

    def keep(self, cache: Cache, values: Tensor) -> Cache:
        """Write values that only `weigh` will read. The kernel needs keys too, and refuses one tensor as both."""
        return self.write(cache, values * 0, values)

    def weigh(self, cache: Cache, weights: Tensor) -> Tensor:
        """Sum the values with each row of [1, 1, rows, slots] weights."""

        def spelled_out(weights: Tensor, values: Tensor, _: Tensor) -> list[Tensor]:
            return [weights.graph.matmul(weights, values, transposed=True)]

        attributes = {"is_global": True, "is_src": True, "rhs_cache_update": True}
        return self.g.composite("odml.runtime_bmm", attributes, [weights, cache[1], self.span], spelled_out)[0]


class InPlaceAttention(AttentionWriter):
    """Takes queries, keys and values as [1, heads, T, D]."""

    def __init__(self, spec: Attention, new: NewTokens) -> None:
        super().__init__(spec, new)
        self.layout = InPlaceCache(new, spec.kv_heads, spec.head_dim)

    def cache_types(self) -> Types:
        return self.layout.types()

    def store(self, cache: Cache, k: Tensor, v: Tensor) -> Cache:
        return self.layout.write(cache, k, v)

    def attend(self, q: Tensor, cache: Cache) -> Tensor:
        def spelled_out(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, _: Tensor) -> list[Tensor]:
            g, by_key_head = q.graph, (1, self.spec.kv_heads, -1)
            scores = g.matmul(q.reshape(*by_key_head, q.shape[3]), keys, transposed=True)
            mask = mask if mask.dtype == "float32" else (1 - mask.cast("float32")) * MASKED
            weights = g.softmax(scores.reshape(*q.shape[:3], -1) + mask).reshape(*scores.shape)
            return [g.matmul(weights, values, transposed=True).reshape(*q.shape)]

        attributes = {"k_ts_idx": 2, "v_ts_idx": 3, "from_cache_update": True, "is_causal": self._mask.dtype == "bool"}
        inputs = [q, *cache, self._mask, self.layout.span]
        return self._by_token(*self.g.composite("odml.sdpa_transposed", attributes, inputs, spelled_out))

    @cached_property
    def _mask(self) -> Tensor:
        """The runtime's, or in a ring the numbers to add to the scores."""
        if not isinstance(ring := self.new, Ring):
            return self.new.given_mask
        positions = (ring.start + ring.order.depths).reshape(1, 1, -1, 1)
        return (ring.ages(positions) - positions.clip(high=ring.window - 1)).clip(0, 1).cast("float32") * MASKED


class InPlaceFilterInputs(FilterInputs):
    """Keeps them as the values of one wide head, and reads them as attention would, with weights of 0 and 1."""

    kinds = "kv"

    def __init__(self, ring: Ring, channels: int) -> None:
        self.ring = ring
        self.layout = InPlaceCache(ring, 1, channels)

    def types(self) -> Types:
        return self.layout.types()

    def store(self, state: Cache, x: Tensor) -> Cache:
        return self.layout.keep(state, x)

    def earlier(self, state: Cache) -> list[Tensor]:
        rows = self.layout.weigh(state, self._weights)
        return [rows.narrow(2, start, self.ring.count) for start in range(0, rows.shape[2], self.ring.count)]

    @cached_property
    def _weights(self) -> Tensor:
        """[1, 1, lags * T, slots]. A position below 0 has no slot."""
        ring = self.ring
        back = np.arange(ring.count) - np.arange(1, ring.window)[:, None]
        positions = ring.start.reshape(1, 1, 1, 1) + back.reshape(1, 1, -1, 1)
        return ((positions + 1).clip(0, 1) - ring.ages(positions)).clip(0).cast("float32")


def rewound_too_far(rings: list[Ring], new: NewTokens, read: Read) -> tuple[Tensor | None, dict[str, Tensor]]:
    """As in `positions`, but with records that are written in place. Only a step of one token gets the answer.

    One record says in which lap each slot of a ring was written. Another marks each position that found a wrong lap.
    """
    written = dict[str, Tensor]()

    def record(name: str, layout: InPlaceCache, values: Tensor) -> Cache:
        names = [f"kv_cache_{kind}_{name}" for kind in "kv"]
        cache = layout.keep([read(each, dims) for each, (dims, _) in zip(names, layout.types(), strict=True)], values)
        written.update(zip(names, cache, strict=True))
        return cache

    # WebGPU can't compile a padding of integers, so this sum makes the lanes.
    positions = (new.start + new.order.depths).reshape(1, 1, -1, 1) + np.zeros(LANES, np.int32)
    wrong = positions.cast("float32").clip(high=0)
    for ring in rings:
        layout, oldest = InPlaceCache(ring, 1, LANES), (new.start - (ring.window - 1)).clip(0).reshape(1, 1, 1, 1)
        laps = record(f"laps_{ring.window}", layout, (positions // ring.size).cast("float32"))
        found = layout.weigh(laps, (1 - ring.ages(oldest)).clip(0).cast("float32"))
        wrong = wrong.maximum(1 - found[..., :1].equals((oldest // ring.size).cast("float32")))
    marks = record("lost", layout := InPlaceCache(new, 1, LANES), wrong)
    if new.count > 1:
        return None, written
    return layout.weigh(marks, new.given_mask.cast("float32"))[..., :1].clip(high=1).reshape(1, 1, 1), written
