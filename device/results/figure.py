"""A figure with the verdict that a farm's budgets and baseline gave it."""

import math
from typing import Literal

from pydantic import BaseModel, computed_field

Verdict = Literal["regression", "improvement", "noise", "unchanged", "throttled"]
Unit = Literal["tok/s", "s", "bytes", "%", "J", "replies"]


class Figure(BaseModel, frozen=True, allow_inf_nan=False):
    """One of a result's figures, with its budget and its value in the baseline."""

    name: str
    unit: Unit
    value: float | None
    budget: float | None = None
    baseline: float | None = None
    change: Verdict | None = None  # None if `compare` doesn't judge this figure

    @property
    def more_is_better(self) -> bool:
        return self.unit in ("tok/s", "%", "replies")

    @property
    def spare(self) -> float | None:
        """The share of the budget that is left over. It is negative for a miss, and an unknown value is a miss."""
        return self._lead_over(self.budget)

    @property
    def gain(self) -> float | None:
        """The share by which it is better than the baseline."""
        return self._lead_over(self.baseline)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def missed(self) -> bool:
        return (self.spare or 0) < 0

    @property
    def failed(self) -> bool:
        return self.missed or self.change == "regression"

    def _lead_over(self, other: float | None) -> float | None:
        if other is None or self.value is None:
            return None if other is None else -math.inf
        return (self.value - other) / (other or 1) * (1 if self.more_is_better else -1)
