"""What an adapter does to one tensor, as a function from a `WeightTensor` to another. Rows are merged as they are read.

LoRA: Hu et al., arXiv 2106.09685. DoRA: Liu et al., arXiv 2402.09353.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import WeightTensor, same_values


@lru_cache(8)
def _whole(tensor: WeightTensor) -> Floats:
    """Read and cache a factor that every slice of one matrix needs. Don't write to the result."""
    return tensor.read()


@dataclass(frozen=True)
class LowRank:
    """Adds scale * B A to a matrix or, for an embedding, its transpose. DoRA then sets the length of each output."""

    a: WeightTensor  # [rank, inputs]
    b: WeightTensor  # [outputs, rank]
    scale: float
    is_embedding: bool
    magnitude: WeightTensor | None  # [outputs]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.is_embedding else (outputs, inputs)

    def factors(self, start: int, count: int) -> tuple[Floats, Floats]:
        """Two matrices whose product, times the scale, is added to these rows."""
        if self.is_embedding:
            return _whole(self.a)[:, start : start + count].T, _whole(self.b).T
        return self.b.rows(start, count), _whole(self.a)

    def equals(self, other: LowRank) -> bool:
        if (self.shape, self.scale, self.magnitude, other.magnitude) != (other.shape, other.scale, None, None):
            return False
        return all(map(np.array_equal, self.factors(0, self.shape[0]), other.factors(0, self.shape[0])))

    def applied_to(self, tensor: WeightTensor) -> WeightTensor:
        merged = WeightTensor(tensor.shape, "F32", partial(_add_product, tensor, self))
        if self.magnitude is None:
            return merged
        rescale = _rescale_columns if self.is_embedding else _rescale_rows
        return WeightTensor(tensor.shape, "F32", partial(rescale, merged, self.magnitude))


@dataclass(frozen=True)
class TrainedRows:
    ids: tuple[int, ...]
    values: WeightTensor  # a row for each id


@dataclass(frozen=True)
class Edit:
    base: WeightTensor | None = None  # the base's tensor, as it was in training. A tied head shares it.
    own: WeightTensor | None = None  # a copy that was trained whole
    low_rank: LowRank | None = None
    tokens: TrainedRows | None = None
    addend: tuple[WeightTensor, float] | None = None  # LoRA's own bias, and its scale

    def equals(self, other: Edit) -> bool:
        """Whether the two give the same result on the same tensor."""
        mine, theirs = self.own or self.base, other.own or other.base
        if not (mine is theirs or (mine and theirs and same_values(mine, theirs))):
            return False
        if self.low_rank and other.low_rank:
            return self.low_rank.equals(other.low_rank) and self.tokens == other.tokens
        return (self.low_rank, self.tokens) == (other.low_rank, other.tokens)

    def applied_to(self, original: WeightTensor) -> WeightTensor:
        tensor = self.own or self.base or original
        if self.tokens:
            rows = max(tensor.shape[0], max(self.tokens.ids) + 1)
            tensor = WeightTensor((rows, *tensor.shape[1:]), "F32", partial(_replace_rows, tensor, self.tokens))
        if self.addend:
            tensor = WeightTensor(tensor.shape, "F32", partial(_add, tensor, *self.addend))
        return self.low_rank.applied_to(tensor) if self.low_rank else tensor


def _add_product(tensor: WeightTensor, update: LowRank, start: int, count: int) -> Floats:
    left, right = update.factors(start, count)
    rows = tensor.rows(start, count)
    rows += (left * np.float32(update.scale)) @ right
    return rows


def _add(tensor: WeightTensor, addend: WeightTensor, scale: float, start: int, count: int) -> Floats:
    return tensor.rows(start, count) + np.float32(scale) * addend.rows(start, count)


def _rescale_rows(tensor: WeightTensor, magnitude: WeightTensor, start: int, count: int) -> Floats:
    rows = tensor.rows(start, count)
    rows *= _ratios(magnitude.rows(start, count), np.linalg.norm(rows, axis=1))[:, None]
    return rows


def _rescale_columns(tensor: WeightTensor, magnitude: WeightTensor, start: int, count: int) -> Floats:
    return tensor.rows(start, count) * _ratios(_whole(magnitude), _column_lengths(tensor))


@lru_cache(2)
def _column_lengths(tensor: WeightTensor) -> Floats:
    squares = np.zeros(tensor.shape[1])
    for rows in tensor.slices():
        squares += np.square(rows).sum(axis=0, dtype=np.float64)
    return np.sqrt(squares).astype(np.float32)


def _ratios(wanted: Floats, lengths: Floats) -> Floats:
    """wanted / lengths, or 0 where a length is 0, so that a row of zeros stays zero."""
    return np.divide(wanted, lengths, out=np.zeros_like(wanted), where=lengths > 0)


def _replace_rows(tensor: WeightTensor, trained: TrainedRows, start: int, count: int) -> Floats:
    rows = np.zeros((count, *tensor.shape[1:]), np.float32)
    if (old := min(count, tensor.shape[0] - start)) > 0:
        rows[:old] = tensor.rows(start, old)
    places = np.array(trained.ids) - start
    inside = (places >= 0) & (places < count)
    rows[places[inside]] = _whole(trained.values)[inside]
    return rows
