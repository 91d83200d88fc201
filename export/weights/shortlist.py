"""A coarse copy of the head, which only has to find the tokens that are worth scoring exactly.

The copy holds each row's difference from the mean row. What all rows share adds the same to every logit, and would
only widen the steps of the rounding.
"""

import numpy as np

from mobilize.export.architecture.shape import Linear
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import WeightTensor
from mobilize.export.litert.matrix import Format

FORMAT: Format = "int4-row"
TABLE_ROWS = 4096  # of the embedding or the head, where a sample will do


def coarse_copy(head: Linear) -> Linear:
    return Linear(f"{head.name}.coarse", head.rows, head.columns)


def sampled_rows(table: WeightTensor) -> range:
    return range(0, table.shape[0], max(1, table.shape[0] // TABLE_ROWS))


def mean_row(table: WeightTensor) -> Floats:
    """[1, columns]"""
    rows = sampled_rows(table)
    return np.asarray(sum(table.rows(row, 1).astype(np.float64) for row in rows) / len(rows), np.float32)
