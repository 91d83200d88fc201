"""The weights that the graph is written from. Each step handles one slice of rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from mobilize.export.architecture.shape import Linear
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import WeightTensor
from mobilize.export.litert.matrix import Format, Matrix, Packed
from mobilize.export.weights import shortlist
from mobilize.export.weights.basis import Basis
from mobilize.export.weights.rounding import round_rows


@dataclass(frozen=True)
class Weights:
    """All mappings are by the name of a tensor."""

    tensors: Mapping[str, WeightTensor]
    formats: Mapping[str, Format]
    bases: Mapping[str, Basis] = field(default_factory=dict)  # the matrices of a projection share theirs
    calibrated: Mapping[str, Callable[[], Packed]] = field(default_factory=dict)  # these are rounded already

    def matrix(self, linear: Linear) -> Matrix:
        return self._stored(linear, self.formats[linear.weight], linear.weight, None)

    def coarse(self, head: Linear) -> tuple[Matrix, Floats]:
        """The head's coarse copy, and the mean row that was taken out of it."""
        mean, basis = shortlist.mean_row(self.tensors[head.weight]), self.bases.get(head.weight)
        copy = self._stored(shortlist.coarse_copy(head), shortlist.FORMAT, head.weight, mean)
        return copy, basis.weights(mean.copy()) if basis else mean

    def _stored(self, linear: Linear, format: Format, source: str, less: Floats | None) -> Matrix:
        name, basis = linear.weight, self.bases.get(source)

        def stored(rows: Floats) -> Packed:
            rows = rows if less is None else rows - less
            return round_rows(basis.weights(rows) if basis else rows, format, name)

        def slices() -> Iterator[Packed]:
            if name in self.calibrated:
                yield self.calibrated[name]()
            else:
                yield from self.tensors[source].map_slices(stored)

        return Matrix(name, linear.rows, linear.columns, format, slices)

    def vector(self, name: str) -> Floats:
        return self.tensors[name].read()
