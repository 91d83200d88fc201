"""Weights as the graph stores them, and plain rounding to each format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mobilize.errors import BadInputError

Format = Literal["int4", "int8", "fp16", "fp32"]
Floats = NDArray[np.float32]

BITS: dict[Format, int] = {"int4": 4, "int8": 8, "fp16": 16, "fp32": 32}
BLOCK = 32  # the int4 weights that share a scale

# XNNPACK refuses a scale that is zero or subnormal. A row that needs a smaller one holds nothing that matters.
MIN_ROW_SCALE = np.float32(1e-20)
MIN_BLOCK_SCALE = np.float32(2.0**-24)  # the least float16; it is normal once widened to bfloat16


@dataclass(frozen=True)
class Packed:
    """Some rows of a matrix, in their stored form."""

    data: NDArray[Any]  # int4 has two to a byte, low nibble first
    scales: NDArray[Any] | None = None  # int8: float32 [rows]. int4: float16 [rows, columns / BLOCK].


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix whose values are made, a slice of rows at a time, only while the file is written."""

    name: str
    rows: int
    columns: int
    format: Format
    slices: Callable[[], Iterator[Packed]]

    @property
    def data_bytes(self) -> int:
        return self.rows * self.columns * BITS[self.format] // 8


class Weights(Protocol):
    """Where the graph gets its weights. Names are the checkpoint's."""

    def matrix(self, name: str) -> Matrix: ...

    def vector(self, name: str) -> Floats | None: ...


def stored_bytes(rows: int, columns: int, format: Format) -> int:
    """The size of a matrix with its scales."""
    scales = {"int4": 2 * columns // BLOCK, "int8": 4}.get(format, 0)
    return rows * (columns * BITS[format] // 8 + scales)


def round_rows(rows: Floats, format: Format, name: str) -> Packed:
    """Round each weight to the nearest value that the format holds. May overwrite `rows`."""
    if format == "int8":
        scales = np.maximum(np.maximum(rows.max(axis=1), -rows.min(axis=1)) / np.float32(127), MIN_ROW_SCALE)
        rows /= scales[:, None]
        return Packed(np.rint(rows, out=rows).astype(np.int8), scales)
    if format == "fp32":
        return Packed(rows)
    if (largest := max(rows.max(), -rows.min())) > np.finfo(np.float16).max:
        raise BadInputError(f"{name} holds {largest:g}, which is too large for {format}. Export with --quant int8.")
    if format == "fp16":
        return Packed(rows.astype(np.float16))
    blocks = rows.reshape(len(rows), -1, BLOCK)
    scales = block_scales(np.maximum(blocks.max(axis=2) / 7.5, blocks.min(axis=2) / -8))
    blocks /= scales[..., None]
    return Packed(pack_nibbles(np.rint(rows, out=rows).clip(-8, 7).astype(np.int8)), scales)


def block_scales(wanted: Floats) -> NDArray[np.float16]:
    """The nearest scales that survive both the file's float16 and the CPU kernel's bfloat16."""
    return np.maximum(wanted, MIN_BLOCK_SCALE).astype(ml_dtypes.bfloat16).astype(np.float16)


def pack_nibbles(values: NDArray[np.int8]) -> NDArray[np.uint8]:
    nibbles = values.view(np.uint8) & 0xF
    return np.asarray(nibbles[:, 0::2] | (nibbles[:, 1::2] << 4), np.uint8)


def hadamard(columns: int, group: int = BLOCK) -> Floats:
    """The rotation for each group of at most `group` columns. It is symmetric, and its own inverse."""
    index = np.arange(math.gcd(columns, group))
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index) / math.sqrt(len(index)), np.float32)
