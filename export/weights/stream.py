"""The weights that the graph is written from. Each step handles one slice of rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from mobilize.export.architecture.shape import Linear
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import Tensors
from mobilize.export.litert.matrix import Format, Matrix, Packed
from mobilize.export.weights.basis import Basis
from mobilize.export.weights.rounding import round_rows


@dataclass(frozen=True)
class Weights:
    """Each mapping is keyed by a tensor's name."""

    tensors: Tensors
    formats: Mapping[str, Format]
    bases: Mapping[str, Basis] = field(default_factory=dict)  # the matrices of a projection share theirs
    calibrated: Mapping[str, Callable[[], Packed]] = field(default_factory=dict)  # these are rounded already

    def matrix(self, linear: Linear) -> Matrix:
        """The matrix as the file will store it: in its basis, and rounded to its format."""
        name = linear.weight

        def stored(rows: Floats) -> Packed:
            basis = self.bases.get(name)
            return round_rows(basis.weights(rows) if basis else rows, self.formats[name], name)

        def slices() -> Iterator[Packed]:
            return iter([self.calibrated[name]()]) if name in self.calibrated else self.tensors[name].map_slices(stored)

        return Matrix(name, linear.rows, linear.columns, self.formats[name], slices)

    def __or__(self, other: "Weights") -> "Weights":
        """Add a drafter's weights, whose names differ from the model's."""
        return Weights(
            *({**ours, **theirs} for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def vector(self, name: str) -> Floats:
        return self.tensors[name].read()
