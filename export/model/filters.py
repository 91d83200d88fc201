"""The earlier inputs that a convolution's filter reads. They are kept in a ring, so that a chat can be rewound."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

from mobilize.export.litert.graph import Tensor, Types
from mobilize.export.model.cache import Cache
from mobilize.export.model.positions import Ring


class FilterInputs(ABC):
    """Serves all the layers of a signature that have the same window and channels."""

    kinds: ClassVar[str]  # a letter for the name of each tensor of a layer's state

    @abstractmethod
    def types(self) -> Types: ...

    @abstractmethod
    def store(self, state: Cache, x: Tensor) -> Cache:
        """Write [1, 1, T, channels] at the new tokens' positions."""

    @abstractmethod
    def earlier(self, state: Cache) -> list[Tensor]:
        """The inputs one position before each new token, two before, and so on. Positions below 0 give zeros."""

    def fetch(self, state: Cache, distance: Tensor) -> Cache:
        """Fill the step's one slot from the slot `distance` further on. Only a graph that guesses needs this."""
        raise NotImplementedError


class GatheredFilterInputs(FilterInputs):
    kinds = "c"

    def __init__(self, ring: Ring, channels: int, dtype: str) -> None:
        self.ring, self.channels, self.dtype = ring, channels, dtype

    def types(self) -> Types:
        return [((1, 1, self.ring.size, self.channels), self.dtype)]

    def store(self, state: Cache, x: Tensor) -> Cache:
        return [self.ring.write(state[0], x.cast(self.dtype), 2)]

    def earlier(self, state: Cache) -> list[Tensor]:
        (inputs,) = state
        return [inputs.graph.gather(inputs, slots, 2).widen() * exists for slots, exists in self._places]

    def fetch(self, state: Cache, distance: Tensor) -> Cache:
        return self.store(state, state[0].narrow(2, self.ring.slot(self.ring.start) + distance, 1))

    @cached_property
    def _places(self) -> list[tuple[Tensor, Tensor]]:
        ring = self.ring
        positions = [ring.start + ring.order.place_before(lag) for lag in range(1, ring.window)]
        return [(ring.slot(at.clip(0)), (at + 1).clip(0, 1).cast("float32").reshape(1, 1, -1, 1)) for at in positions]
