"""Choosing the inputs that a GPU rotates. There a rotation takes three launches, and a scale takes none.

A GPU doesn't round its inputs, so a rotation serves only to spread out the large weights that set a row's step. In
int4, a norm's output is always rotated, which removes a tenth of SmolLM2-135M's calibrated loss.
"""

from collections.abc import Mapping

import numpy as np

from mobilize.export.architecture.shape import Linear, Shape
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import Tensors
from mobilize.export.litert.matrix import BLOCK, INT4_FORMATS, INTEGER_FORMATS, Format
from mobilize.export.weights.basis import Basis, Rotation

# An input is rotated if its matrices' squared error would otherwise be this many times as large.
LEAST_INT8_GAIN, LEAST_INT4_GAIN = 1.7, 1.2


def needed_rotation(
    shape: Shape, tensors: Tensors, formats: Mapping[str, Format], bases: Mapping[str, Basis], group: int
) -> Rotation:
    """`bases` has a rotated basis for each matrix of each projection that has integers."""

    def gain(linear: Linear) -> float:
        """Over all rows, since a single one with a huge weight can cause most of a model's loss."""
        basis, width = bases[linear.weight], BLOCK if formats[linear.weight] == "int4" else linear.columns

        def steps(rows: Floats) -> tuple[float, float]:
            return _steps(rows / basis.scale, width), _steps(basis.weights(rows), width)

        plain, rotated = np.sum(list(tensors[linear.weight].map_slices(steps)), axis=0)
        return float(plain / rotated)

    skipped = list[str]()
    for projection in shape.projections:
        rounded = [linear for linear in projection.linears if formats[linear.weight] in INTEGER_FORMATS]
        has_int4 = any(formats[linear.weight] in INT4_FORMATS for linear in rounded)
        least = LEAST_INT4_GAIN if has_int4 else LEAST_INT8_GAIN
        if not (has_int4 and projection.norm) and sum(map(gain, rounded)) <= least * len(rounded):
            skipped += (linear.weight for linear in projection.linears)
    return Rotation(group, tuple(skipped))


def _steps(rows: Floats, width: int) -> float:
    """The sum of the squares of the steps, if each `width` weights share one, apart from a constant factor."""
    return float(np.square(np.abs(rows.reshape(-1, width)).max(axis=1), dtype=np.float64).sum()) + 1e-60
