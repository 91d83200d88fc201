"""Two other ways to multiply by an int8 head on the CPU: a cheaper one and a more exact one."""

from mobilize.export.architecture.shape import Linear
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Matrix
from mobilize.export.weights.stream import Weights


def shortlisted(x: Tensor, offsets: Tensor, head: Linear, weights: Weights, length: int) -> tuple[Tensor, ...]:
    """Reads half the bytes: a coarse copy ranks the vocabulary, and only the best tokens get exact scores.

    Gives the coarse logits, what makes the best of them exact, and the [n, 3] places to add that at.
    `x` is [1, T, hidden] in the head's basis, and `offsets` counts its tokens.
    """
    g, count, (copy, mean_row) = x.graph, x.shape[1], weights.coarse(head)
    coarse = g.fully_connected(x, copy) + g.fully_connected(x, mean_row)
    scores, tokens = g.top(coarse, min(length, head.rows))
    rows = g.lookup(tokens.reshape(-1), weights.matrix(head)).reshape(count, -1, head.columns)
    exact = g.matmul(rows, x.reshape(count, -1, 1)).reshape(-1)
    places = tokens.reshape(count, -1, 1) * [0, 0, 1] + offsets.reshape(-1, 1, 1) * [0, 1, 0]
    return coarse, exact - scores.reshape(-1), places.reshape(-1, 3)


def unrounded_product(x: Tensor, matrix: Matrix) -> Tensor:
    """The CPU rounds each row of `x` to 256 levels. What that drops goes in as a second row, which reads no more."""
    g = x.graph
    span = g.reduce("REDUCE_MAX", x).clip(0) + g.reduce("REDUCE_MAX", x * -1).clip(0)
    step = (span * (1 / 255)).clip(1e-20)
    rounded = g.unary("ROUND", x / step) * step
    return g.reduce("SUM", g.fully_connected(g.concat([rounded, x - rounded], 0), matrix), 0)
