"""Where a signature's tokens go in a layer's state, and which slots each of them sees.

A layer that looks back over a window keeps its state in a ring, where position p has slot p % size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from mobilize.export.litert.graph import Dims, Graph, Tensor

LONGEST_STEP = 128  # tokens, with a prefill's padding
TILE = LONGEST_STEP  # slots, so that a step writes to two tiles at most
_DIGIT = 1024  # float16 holds every integer below this, so a position is stored as two digits in this base
_FURTHEST = "kv_cache_c_furthest"

Read = Callable[[str, Dims], Tensor]  # gives a float32 tensor of the state, by its name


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
    given_mask: Tensor  # the runtime's, [1, 1, tokens, slots]: true where a token sees a slot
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
        return NewTokens(ids, positions, g.input("mask", (1, 1, count, slots), "bool"), start, order, count == 1)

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

    def ages(self, positions: Tensor) -> Tensor:
        """How far each slot lies before some [1, 1, n, 1] positions, which are no less than -size."""
        return (positions + (2 * self.size - np.arange(self.size).reshape(1, 1, 1, -1))) % self.size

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


def rewound_too_far(rings: list[Ring], read: Read) -> tuple[Tensor, dict[str, Tensor]]:
    """Return 1 if a ring has overwritten a position that the new tokens need, or else 0, and the updated record.

    To rewind a chat, the runtime only sets an earlier position, and trusts that the state still holds what came before
    it. So the graph keeps a record: the furthest position that it has written since the chat began, as two digits.
    """
    start, record = rings[0].start, read(_FURTHEST, (1, 1, 1, 2))
    high, low = (record[..., index : index + 1].reshape(1).cast("int32") for index in (0, 1))
    end = (high * _DIGIT + low) * start.clip(high=1)
    overwritten = [end - ring.size - (start - (ring.window - 1)).clip(0) for ring in rings]
    lost = reduce(Tensor.maximum, overwritten).clip(0, 1)
    # Once a position is lost, the record is set so high that every step fails until a new chat begins.
    end = end.maximum(start + abs(rings[0].count)).maximum(lost * 2 * (rings[0].context + LONGEST_STEP))
    digits = [digit.cast("float32").reshape(1, 1, 1, 1) for digit in (end // _DIGIT, end % _DIGIT)]
    return lost, {_FURTHEST: end.graph.concat(digits, 3)}
