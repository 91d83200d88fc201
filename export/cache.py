"""How keys and values are stored in the cache: as float32, as float16, or as int8 with a scale for each vector."""

import math
from dataclasses import dataclass

from mobilize.export.graph import Tensor
from mobilize.export.quantize import hadamard
from mobilize.memory import Precision

# An int8 vector's scale is one more int8 at its end, which counts these steps of its logarithm. That keeps one tensor
# for the keys and one for the values, as the runtime and other tools expect, and spans 2^-16 to 2^16.
_LOG_STEP = math.log(2) / 8
_MAX_GROUP = 128


@dataclass(frozen=True)
class Storage:
    precision: Precision
    head_dim: int

    @property
    def dtype(self) -> str:
        return {"f32": "float32", "f16": "float16", "int8": "int8"}[self.precision]

    @property
    def width(self) -> int:
        return self.head_dim + (self.precision == "int8")

    def spread(self, x: Tensor) -> Tensor:
        """Rotate vectors so that no few channels set an int8 scale. This keeps dot products, and is its own inverse."""
        return x.rotate(hadamard(self.head_dim, _MAX_GROUP)) if self.precision == "int8" else x

    def pack(self, x: Tensor) -> Tensor:
        """Vectors along the last axis, as the float32 values that cast to their stored form."""
        if self.precision != "int8":
            return x
        g = x.graph
        wanted = g.reduce("REDUCE_MAX", g.unary("ABS", x)) * (1 / 127)
        least, most = (math.exp(steps * _LOG_STEP) for steps in (-127, 126))
        wanted = g.binary("MINIMUM", g.binary("MAXIMUM", wanted, least), most)
        steps = g.unary("CEIL", g.unary("LOG", wanted) * (1 / _LOG_STEP))
        return g.concat([g.unary("ROUND", x * g.unary("EXP", steps * -_LOG_STEP)), steps], -1)

    def read(self, cache: Tensor, axis: int, slots: tuple[Tensor, int]) -> tuple[Tensor, Tensor | None]:
        """Some slots of a cache whose vectors lie along `axis`, as float32, and any scales, as [1, heads, 1, slots]."""
        across = 5 - axis
        values = cache.window({across: slots, axis: (0, self.head_dim)}).widen()
        if self.precision != "int8":
            return values, None
        steps = cache.window({across: slots, axis: (self.head_dim, 1)}).widen().reshape(*cache.shape[:2], 1, -1)
        return values, cache.graph.unary("EXP", steps * _LOG_STEP)
