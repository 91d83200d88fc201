"""The formats that a graph stores weight matrices in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

Format = Literal["int4-row", "int4", "int8", "fp16", "fp32"]

BITS: dict[Format, int] = {"int4-row": 4, "int4": 4, "int8": 8, "fp16": 16, "fp32": 32}
INT4_FORMATS = frozenset({"int4-row", "int4"})
INTEGER_FORMATS = INT4_FORMATS | {"int8"}
ROW_FORMATS = frozenset({"int4-row", "int8"})  # these have one scale for each row
BLOCK = 32  # the weights that share a scale in "int4"


@dataclass(frozen=True)
class Packed:
    """Some rows of a matrix, in their stored form."""

    data: NDArray[Any]  # int4 has two to a byte, low nibble first
    scales: NDArray[Any] | None = None  # float32 [rows], or for "int4" float16 [rows, columns / BLOCK]


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix whose values are made, a slice of rows at a time, only while the file is written."""

    name: str
    rows: int
    columns: int
    format: Format
    slices: Callable[[], Iterator[Packed]]

    @staticmethod
    def stacked(matrices: Sequence["Matrix"]) -> "Matrix":
        """One matrix with the rows of several, which have the same columns and format."""

        def slices() -> Iterator[Packed]:
            return (piece for matrix in matrices for piece in matrix.slices())

        name, rows = "+".join(matrix.name for matrix in matrices), sum(matrix.rows for matrix in matrices)
        return Matrix(name, rows, matrices[0].columns, matrices[0].format, slices)

    @property
    def data_bytes(self) -> int:
        return self.rows * self.columns * BITS[self.format] // 8


def stored_bytes(rows: int, columns: int, format: Format) -> int:
    """The size of a matrix with its scales."""
    scales = 2 * columns // BLOCK if format == "int4" else 4 * (format in ROW_FORMATS)
    return rows * (columns * BITS[format] // 8 + scales)
