"""Where a signature's tokens go in a layer's state, and which slots each of them sees.

A layer that looks back over a window keeps its state in a ring, where position p has slot p % size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from mobilize.export.litert.graph import Graph, Tensor

MASKED = -30_000  # far below any score, and within float16's range
LONGEST_STEP = 128  # tokens, with a prefill's padding
TILE = LONGEST_STEP  # slots, so that a step writes to two tiles at most
_DIGIT = 1024  # float16 holds every integer below this, so a position is stored as two digits in this base


@dataclass(frozen=True)
class Line:
    """The order of a step's tokens: each follows the one before it. The token of index i has the slot start + i."""

    depths: Tensor  # [count]: how many positions each token is past the first

    def ages(self, rows: Tensor, places: Tensor) -> Tensor:
        """How many positions before each token each slot lies, or a negative number if the token doesn't see it.

        `rows` has the depths as floats, [1, 1, count, 1]. `places` has slots counted from `start`, [n, 1, 1, TILE].
        """
        return rows - places

    def place_before(self, lag: int) -> Tensor:
        """[count]: the slot, counted from `start`, of the token `lag` positions before each."""
        return self.depths - lag


@dataclass(frozen=True)
class NewTokens:
    """The tokens of one step, as a layer sees them that keeps every position in the slot of the same number."""

    ids: Tensor  # [count]
    positions: Tensor  # [count]
    given_mask: Tensor  # the runtime's, [1, 1, tokens, slots]
    start: Tensor  # [1]: the first token's position
    order: Line
    in_one_tile: bool  # whether the tokens are known not to cross the edge of a tile

    @staticmethod
    def declare(g: Graph, count: int, slots: int) -> "NewTokens":
        """Add the inputs that the runtime gives a signature."""
        ids = g.input("tokens", (1, count), "int32").reshape(-1)
        positions = g.input("input_pos", (count,), "int32")
        start = positions.narrow(0, 0, 1)  # only the first can be trusted: the runtime gives padding the position 0
        order = Line(g.constant(range(count), "int32"))
        return NewTokens(ids, positions, g.input("mask", (1, 1, count, slots)), start, order, count == 1)

    def replaced(self, ids: Tensor, order: Line, in_one_tile: bool) -> "NewTokens":
        """Other tokens that begin at the same position, for the branch that `ids` are in."""
        start = ids.graph.take(self.start)
        return NewTokens(ids, start + order.depths, self.given_mask, start, order, in_one_tile)

    @property
    def count(self) -> int:
        return self.ids.shape[0]

    @property
    def slots(self) -> int:
        return self.given_mask.shape[3]

    @property
    def wraps(self) -> bool:
        """Whether later positions reuse the slots of earlier ones."""
        return False

    @property
    def mask(self) -> Tensor:
        """[1, 1, count, slots], to add to the scores."""
        return self.given_mask

    def slot(self, position: Tensor) -> Tensor:
        return position

    def write(self, state: Tensor, values: Tensor, axis: int) -> Tensor:
        """Put the tokens' values in their slots, which lie along `axis`."""
        return self.start.graph.update(state, values, {axis: self.slot(self.start)})


@dataclass(frozen=True)
class Ring(NewTokens):
    window: int
    size: int
    context: int

    @property
    def slots(self) -> int:
        return self.size

    @property
    def wraps(self) -> bool:
        return self.size < self.context + LONGEST_STEP

    @cached_property
    def mask(self) -> Tensor:
        positions = (self.start + self.order.depths).reshape(1, 1, -1, 1)
        ages = (positions + (self.size - np.arange(self.size).reshape(1, 1, 1, -1))) % self.size
        hidden = (ages - positions.clip(high=self.window - 1)).clip(0, 1).cast("float32")
        # This adds zero. The GPU backend can't fill an input that nothing reads, as happens if every layer is a ring.
        return hidden * MASKED + self.given_mask.narrow(3, 0, 1).clip(0, 1)

    def slot(self, position: Tensor) -> Tensor:
        return position % self.size if self.wraps else position

    def write(self, state: Tensor, values: Tensor, axis: int) -> Tensor:
        if self.in_one_tile or not self.wraps:
            return super().write(state, values, axis)
        return state.graph.gather(state.graph.concat([state, values], axis), self._sources, axis)

    @cached_property
    def _sources(self) -> Tensor:
        """For each slot, an index into the old slots followed by the new tokens."""
        slots = np.arange(self.size)
        token = ((self.size + slots) - self.slot(self.start)) % self.size
        is_new = (self.count - token).clip(0, 1)
        return is_new * (token + (self.size - slots)) + slots

    def earlier(self, state: Tensor, lag: int) -> Tensor:
        """Read a [1, 1, size, channels] state `lag` positions before each new token. Positions below 0 give zeros."""
        slots, exists = self._earlier[lag]
        return state.graph.gather(state, slots, 2).widen() * exists

    @cached_property
    def _earlier(self) -> dict[int, tuple[Tensor, Tensor]]:
        positions = {lag: self.start + self.order.place_before(lag) for lag in range(1, self.window)}
        return {
            lag: (self.slot(at.clip(0)), (at + 1).clip(0, 1).cast("float32").reshape(1, 1, -1, 1))
            for lag, at in positions.items()
        }


def rewound_too_far(rings: list[Ring], record: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return 1 if a ring has overwritten a position that the new tokens need, or else 0, and the updated record.

    To rewind a chat, the runtime only sets an earlier position, and trusts that the state still holds what came before
    it. So the graph keeps a record: the furthest position that it has written since the chat began, as two digits.
    """
    start = rings[0].start
    high, low = (digit.reshape(1).cast("int32") for digit in record)
    end = (high * _DIGIT + low) * start.clip(high=1)
    overwritten = [end - ring.size - (start - (ring.window - 1)).clip(0) for ring in rings]
    lost = reduce(Tensor.maximum, overwritten).clip(0, 1)
    # Once a position is lost, the record is set so high that every step fails until a new chat begins.
    end = end.maximum(start + abs(rings[0].count)).maximum(lost * 2 * (rings[0].context + LONGEST_STEP))
    return lost, [digit.cast("float32").reshape(1, 1, 1, 1) for digit in (end // _DIGIT, end % _DIGIT)]
