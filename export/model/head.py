"""The output head, which turns the last block's output into logits."""

from collections.abc import Mapping
from dataclasses import dataclass

from mobilize.export.architecture.shape import Linear
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Format
from mobilize.export.litert.unrounded import unrounded_product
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
