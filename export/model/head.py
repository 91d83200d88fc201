"""A more exact way to multiply by an int8 head on the CPU."""

from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Matrix


def unrounded_product(x: Tensor, matrix: Matrix) -> Tensor:
    """The CPU rounds each row of `x` to 256 levels. What that drops goes in as a second row, which reads no more."""
    g = x.graph
    span = g.reduce("REDUCE_MAX", x).clip(0) + g.reduce("REDUCE_MAX", x * -1).clip(0)
    step = (span * (1 / 255)).clip(1e-20)
    rounded = g.unary("ROUND", x / step) * step
    return g.reduce("SUM", g.fully_connected(g.concat([rounded, x - rounded], 0), matrix), 0)
