"""The times of tasks."""

import math
from collections.abc import Iterable


def percentile(seconds: Iterable[float | None], percent: float) -> float | None:
    """The least time within which this share of the tasks ended. A task with no time never did, which can give None."""
    ordered = sorted(seconds, key=lambda each: math.inf if each is None else each)
    return ordered[max(1, math.ceil(round(len(ordered) * percent / 100, 9))) - 1]
