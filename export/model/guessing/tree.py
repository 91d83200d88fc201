"""The tokens that one step runs: the given one, and the likeliest guesses at what follows it.

They form a tree. Node 0 is the given token, and the others are in order of their chance, so a parent comes before its
children. A node's *path* is the guessed tokens that lead to it, itself included.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mobilize.export.litert.graph import Tensor
from mobilize.export.model.positions import Line

NODES = 8  # the most tokens in a step
DEPTH = NODES - 1
NONE = -1  # fills a path past its end
_SURE = 0.999


class Candidates(NamedTuple):
    """Paths that a source proposes. With each, it also proposes the path's beginnings, with no lower a chance."""

    paths: Tensor  # [n, DEPTH]: ids, as floats
    chances: Tensor  # [n, 1]: that the reply goes on with the whole path

    @staticmethod
    def along(chains: Tensor, chances: Tensor) -> "Candidates":
        """Every beginning of some [n, length] chains. `chances` has each token's, given the tokens before it."""
        g = chains.graph
        count, length = chains.shape
        paths = (padded(chains).reshape(count, 1, DEPTH) - NONE) * np.tri(length, DEPTH) + NONE
        logs = g.unary("LOG", chances.clip(1e-9)).reshape(count, 1, length) * np.tri(length)
        return Candidates(paths.reshape(-1, DEPTH), g.unary("EXP", g.reduce("SUM", logs)).reshape(-1, 1))


def padded(paths: Tensor) -> Tensor:
    """Fill [n, length] paths up to DEPTH."""
    count, length = paths.shape
    filling = [paths.graph.constant(np.full((count, DEPTH - length), NONE))] if length < DEPTH else []
    return paths.graph.concat([paths, *filling], 1)


class Tree(NamedTuple):
    """All three hold whole numbers as floats."""

    tokens: Tensor  # [1, NODES]
    ages: Tensor  # [NODES, NODES]: how many positions the column's node is before the row's; -1 unless it leads to it
    size: Tensor  # [1, 1]: how many of the nodes the step runs

    @staticmethod
    def alone(token: Tensor) -> "Tree":
        g = token.graph
        return Tree(token * np.eye(1, NODES), g.constant(np.eye(NODES) - 1), g.constant([[1]]))


def grow(token: Tensor, proposed: Sequence[Candidates], costs: Tensor, room: Tensor) -> Tree:
    """Choose the tree that yields the most tokens for its cost, with at most `room` nodes.

    `costs` is [NODES]: that of a step with one token, with two, and so on.
    """
    g = costs.graph
    paths, chances = _merged(Candidates(*(g.concat(parts, 0) for parts in zip(*proposed, strict=True))))
    chances, best = g.top(chances.reshape(-1), DEPTH)
    paths = g.concat([g.constant(np.full((1, DEPTH), NONE)), g.gather(paths, best)], 0)

    used = (paths - NONE).clip(high=1)
    depths = g.reduce("SUM", used)
    differences = g.unary("ABS", paths.reshape(NODES, 1, DEPTH) - paths) * used
    leads_to = g.reduce("REDUCE_MAX", differences).reshape(NODES, NODES).equals(0) * np.tri(NODES)
    ages = (depths - depths.reshape(1, -1) + 1) * leads_to - 1
    ends = g.reduce("SUM", paths * depths.equals(np.arange(1, NODES))).reshape(1, -1)
    tokens = ends + g.take(token).reshape(1, 1) * np.eye(1, NODES)

    yields = g.reduce("SUM", chances.reshape(1, -1) * np.tri(NODES, DEPTH, -1)).reshape(-1) + 1
    _, extra = g.top(yields / costs * (g.take(room) - np.arange(NODES)).clip(0, 1), 1)
    return Tree(tokens, ages, (extra.cast("float32") + 1).clip(high=room).reshape(1, 1))


def _merged(candidates: Candidates) -> Candidates:
    """Give the first of equal paths the chance that any of their sources is right, and the others none."""
    paths, chances = candidates
    g = paths.graph
    count = paths.shape[0]
    same = g.reduce("REDUCE_MAX", g.unary("ABS", paths.reshape(count, 1, DEPTH) - paths)).reshape(count, -1).equals(0)
    all_wrong = g.unary("EXP", g.reduce("SUM", same * g.unary("LOG", 1 - chances.clip(0, _SURE)).reshape(1, -1)))
    is_first = g.reduce("SUM", same * np.tri(count, k=-1)).equals(0)
    fading = g.unary(
        "EXP", g.reduce("SUM", (paths - NONE).clip(high=1)) * np.log(_SURE)
    )  # puts a parent first in a tie
    return Candidates(paths, (1 - all_wrong) * is_first * fading)


@dataclass(frozen=True)
class TreeOrder(Line):
    """The order of a tree's nodes. Node i has the slot start + i, whatever its position."""

    table: Tensor  # [count, NODES]: the rows of `Tree.ages` that the step runs

    def ages(self, rows: Tensor, places: Tensor) -> Tensor:
        corrections = self.table.reshape(1, 1, -1, NODES) - (rows - np.arange(NODES))
        return super().ages(rows, places) + rows.graph.matmul(corrections, places.equals(np.arange(NODES)[:, None]))

    def place_before(self, lag: int) -> Tensor:
        node = self.table.graph.reduce("SUM", self.table.equals(lag) * np.arange(NODES)).reshape(-1)
        return super().place_before(lag).clip(high=0) + node.cast("int32")
