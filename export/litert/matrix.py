"""The formats that a graph stores weight matrices in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

Format = Literal["int4", "int8", "fp16", "fp32"]

BITS: dict[Format, int] = {"int4": 4, "int8": 8, "fp16": 16, "fp32": 32}
INTEGER_FORMATS = frozenset({"int4", "int8"})
BLOCK = 32  # the int4 weights that share a scale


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


def stored_bytes(rows: int, columns: int, format: Format) -> int:
    """The size of a matrix with its scales."""
    scales = {"int4": 2 * columns // BLOCK, "int8": 4}.get(format, 0)
    return rows * (columns * BITS[format] // 8 + scales)
