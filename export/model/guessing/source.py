"""What a source of guesses must supply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from mobilize.export.architecture.shape import Linear
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Format, stored_bytes
from mobilize.export.model.forms import Form
from mobilize.export.model.guessing.tree import Candidates
from mobilize.export.model.positions import NewTokens
from mobilize.export.model.signatures import Model, Signature
from mobilize.export.model.state import Carried


@dataclass(frozen=True)
class Moment:
    """A call of `decode` whose token wasn't guessed, as the branch that makes new guesses sees it."""

    model: Model
    new: NewTokens  # the one token
    carried: Carried  # only to be read
    history: Tensor  # [slots]: the chat's ids as floats, up to and with the new token. What lies past it is stale.
    # [1, NODES]: 1 for the last step's node whose logits the token was drawn from. All 0 after a prefill or a rewind.
    drawn_from: Tensor


class Source(ABC):
    kind: ClassVar[str]  # its name in a manifest

    @abstractmethod
    def propose(self, moment: Moment) -> Candidates:
        """Guess what follows the new token."""

    def observe_prefill(self, step: Signature) -> None:  # noqa: B027
        """Keep what later guesses need of a prefill, which has run every layer but the last."""

    def observe_step(self, step: Signature) -> None:  # noqa: B027
        """Keep what later guesses need of a tree of tokens, which has run every layer."""

    def fetch(self, model: Model, new: NewTokens, carried: Carried, distance: Tensor) -> None:  # noqa: B027
        """Do as `State.fetch` does, for any state that the source keeps by slot."""

    @property
    def formats(self) -> Mapping[Linear, Format]:
        """Its own matrices. `Model.weights` holds them, and its vectors, beside the model's."""
        return {}

    @property
    def weight_bytes(self) -> int:
        return sum(stored_bytes(linear.rows, linear.columns, format) for linear, format in self.formats.items())

    @property
    def round_bytes(self) -> int:
        """The weights that one proposal reads."""
        return self.weight_bytes

    def state_bytes(self, form: Form) -> int:
        """What it keeps between steps, at a full context."""
        return 0
