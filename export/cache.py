"""How keys and values are stored in the cache: as float32, as float16, or as int8 with a scale for each vector."""

import math
from dataclasses import dataclass

from mobilize.export.graph import Tensor
from mobilize.memory import Precision

# An int8 vector's scale is one more int8 at its end, which counts these steps of its logarithm. That keeps one tensor
# for the keys and one for the values, as the runtime and other tools expect, and spans 2^-16 to 2^16.
_LOG_STEP = math.log(2) / 8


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

    def unpack(self, stored: Tensor, axis: int) -> tuple[Tensor, Tensor | None]:
        """Float32 vectors along `axis`, and the scale of each, if it has one, as [1, heads, 1, slots]."""
        values = stored.narrow(axis, 0, self.head_dim).cast("float32")
        if self.precision != "int8":
            return values, None
        steps = stored.narrow(axis, self.head_dim, 1).cast("float32").reshape(*stored.shape[:2], 1, -1)
        return values, stored.graph.unary("EXP", steps * _LOG_STEP)
