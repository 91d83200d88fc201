"""The small network of `--draft learned` (Ankner et al., Hydra, arXiv 2402.05109). None of this needs torch.

From the model's last hidden state and the token that the model chose there, it predicts the next hidden state, and
scores the most frequent tokens with that:

    x = ([hidden, embedding] - mean) * scale
    scores = words @ down @ [x, silu(gate @ x) * (up @ x)] + bias
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mobilize.export.litert.matrix import Matrix, stored_bytes
from mobilize.export.weights.rounding import round_rows
from mobilize.shape import Shape

WORDS = 4096


def matrix_sizes(shape: Shape) -> dict[str, tuple[int, int]]:
    hidden = width = shape.hidden
    return {
        "gate": (width, 2 * hidden),
        "up": (width, 2 * hidden),
        "down": (hidden, 2 * hidden + width),
        "words": (min(WORDS, shape.vocabulary), hidden),
    }


def guesser_bytes(shape: Shape) -> int:
    sizes = matrix_sizes(shape)
    vectors = 8 * (2 * shape.hidden + sizes["words"][0])
    return vectors + sum(stored_bytes(*size, "int8") + 8 * size[0] for size in sizes.values())


@dataclass(frozen=True)
class Guesser:
    """`arrays` has the matrices and vectors above, and `tokens`, the id of each row of `words`."""

    arrays: Mapping[str, NDArray[Any]]

    def matrix(self, name: str) -> Matrix:
        (rows, columns), packed = self.arrays[name].shape, round_rows(self.arrays[name].copy(), "int8", name)
        return Matrix(f"guesser.{name}", rows, columns, "int8", lambda: iter([packed]))
