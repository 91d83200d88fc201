"""The output head, which turns the last block's output into logits."""

from collections.abc import Mapping
from dataclasses import dataclass

from mobilize.export.architecture.shape import Linear
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Format, Matrix
from mobilize.export.model.forms import Form
from mobilize.export.weights.stream import Weights


@dataclass(frozen=True)
class Head:
    linear: Linear

    def logits(self, x: Tensor, weights: Weights) -> Tensor:
        """Score every token of the vocabulary. `x` is already normalized and in the head's basis."""
        return x.graph.fully_connected(x, weights.matrix(self.linear))

    def read_bytes(self, formats: Mapping[str, Format], form: Form) -> int:
        return form.read_bytes(self.linear, formats[self.linear.weight])


class UnroundedHead(Head):
    """A more exact int8 head for the CPU. It reads the same bytes as the plain one."""

    def logits(self, x: Tensor, weights: Weights) -> Tensor:
        return unrounded_product(x, weights.matrix(self.linear))


def unrounded_product(x: Tensor, matrix: Matrix) -> Tensor:
    """x @ matrix.T, where the error of the CPU's rounding of `x` to 256 levels is multiplied too, as a second row."""
    g = x.graph
    span = g.reduce("REDUCE_MAX", x).clip(0) + g.reduce("REDUCE_MAX", x * -1).clip(0)
    step = (span * (1 / 255)).clip(1e-20)
    rounded = g.unary("ROUND", x / step) * step
    return g.reduce("SUM", g.fully_connected(g.concat([rounded, x - rounded], 0), matrix), 0)
