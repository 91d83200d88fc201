"""A basis for a matrix's input in which both the input and the weights round well.

Scaling each channel moves its size from the input to the weights (Xiao et al., SmoothQuant, arXiv 2211.10438). A
Hadamard rotation of each group of channels then spreads the outliers that are left (Ashkboos et al., QuaRot,
arXiv 2404.00456). Neither changes the product.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mobilize.export.arrays import Floats


@dataclass(frozen=True)
class Rotation:
    """Which of a model's inputs are rotated. The others are only scaled."""

    group: int  # the most channels that are rotated together
    skipped: tuple[str, ...] = ()  # the names of matrices

    def group_of(self, matrix: str) -> int:
        return 1 if matrix in self.skipped else self.group


@dataclass(frozen=True)
class Basis:
    """The input is multiplied by `scale` and then rotated. The weights are divided by it, and rotated alike."""

    scale: Floats
    group: int  # the most channels that are rotated together

    @cached_property
    def rotation(self) -> Floats:
        return hadamard(len(self.scale), self.group)

    def weights(self, rows: Floats) -> Floats:
        """Some rows of a matrix, in this basis. Overwrites `rows`."""
        rows /= self.scale
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).reshape(rows.shape)


def hadamard(columns: int, group: int) -> Floats:
    """The rotation for each group of at most `group` columns. It is symmetric, and its own inverse."""
    index = np.arange(math.gcd(columns, group))
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index) / math.sqrt(len(index)), np.float32)
