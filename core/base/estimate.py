"""A measured figure with its standard error."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # the standard error, with tokens or tasks taken as independent


def mean(values: NDArray[np.float64]) -> Estimate:
    return Estimate(float(values.mean()), math.sqrt(values.var() / max(len(values) - 1, 1)))
