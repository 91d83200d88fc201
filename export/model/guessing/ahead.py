"""A `decode` that runs guessed tokens along with the given one, and keeps their logits for later calls.

The runtime knows nothing of this. It calls `decode` for every token, and samples from the model's own logits, so any
sampler, penalty or constraint works as usual. A call whose token is a guess of the last step is a *hit*, and reads no
weights. Any other call makes new guesses and runs a step.

A step writes its nodes to the slots from its position on, and never past the end of a tile. A hit on a node that isn't
in the slot of its position moves it there. So the state up to any position is what plain steps would have left.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mobilize.bundle.reader import QUIET_TOKENS
from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.graph import Tensor
from mobilize.export.model.forms import Form
from mobilize.export.model.guessing.guesser import Guesser
from mobilize.export.model.guessing.source import Moment, Source
from mobilize.export.model.guessing.tree import NODES, Tree, TreeOrder, grow
from mobilize.export.model.positions import TILE, NewTokens
from mobilize.export.model.signatures import Model, Signature
from mobilize.export.model.state import Carried, State

HISTORY, MEMO, LOGITS = (f"kv_cache_c_{name}" for name in ("history", "memo", "logits"))
MEMO_DIMS = (1, 1, NODES + 3, NODES)

# The cost of a step over that of one token, as measured on Zen 5: for any guesses at all, and for each one.
FIRST_GUESS_COST, GUESS_COST = 0.13, 0.07
# Attention does this many operations while memory delivers a byte. Its fixed cost is that of this many more tokens.
OPERATIONS_A_BYTE, ATTENTION_OVERHEAD = 8, 2.8
LAYER_COST_BYTES = (
    700_000  # LiteRT plans a branch anew at each step. For each layer, that takes as long as reading this.
)


class _Memo(NamedTuple):
    """What the last step ran, and how far the reply has followed it. All zeros match no token."""

    ages: Tensor  # [NODES, NODES]: the tree's plus one, and zero in the rows of nodes that weren't run
    tokens: Tensor  # [1, NODES]
    at: Tensor  # [1, NODES]: 1 for the node whose logits were returned last
    numbers: Tensor  # [1, NODES]: the position of the next call, and the count of nodes

    @staticmethod
    def read(carried: Carried) -> "_Memo":
        rows = carried.read(MEMO, MEMO_DIMS).reshape(-1, NODES)
        return _Memo(rows.narrow(0, 0, NODES), *(rows.narrow(0, NODES + row, 1) for row in range(3)))

    @staticmethod
    def of(tree: Tree, position: Tensor) -> "_Memo":
        first, second = np.eye(2, NODES)[:, None]
        ages = (tree.ages + 1) * (tree.size - np.arange(NODES)[:, None]).clip(0, 1)
        return _Memo(ages, tree.tokens, ages.graph.constant(first), tree.size * second + (position + 1) * first)

    @property
    def stacked(self) -> Tensor:
        return self.at.graph.concat(self, 0).reshape(*MEMO_DIMS)

    @property
    def depths(self) -> Tensor:
        return self.ages[..., :1].reshape(-1) - 1

    @property
    def next_position(self) -> Tensor:
        return self.numbers[..., :1]

    @property
    def size(self) -> Tensor:
        return self.numbers[..., 1:2].reshape(1)


@dataclass(frozen=True)
class AheadGuesser(Guesser):
    sources: tuple[Source, ...]  # the last names the bundle's kind of guesses
    step_bytes: int  # of weights, that a plain step reads

    def write_decode(self, model: Model, new: NewTokens, carried: Carried) -> None:
        g = carried.g
        token, position = new.ids.cast("float32"), new.start.cast("float32")
        _write_history(new, carried)
        last = _Memo.read(carried)
        drawn_from = last.at * last.next_position.equals(position)
        children = g.reduce("SUM", last.ages.equals(2) * drawn_from).reshape(1, -1)
        node = children * last.tokens.equals(token)  # [1, NODES]: 1 for the node that was guessed right, if any was
        hit = g.reduce("SUM", node).reshape(1)
        index = g.reduce("SUM", node * np.arange(NODES)).reshape(1)
        depth = g.reduce("SUM", node * last.depths.reshape(1, -1)).reshape(1)
        room = _room(new, carried)

        # Without new guesses, the memo either follows the hit, or holds a step of the one token.
        followed = last._replace(at=node, numbers=last.numbers + np.eye(1, NODES)).stacked
        carried[MEMO] = followed * hit + _Memo.of(Tree.alone(token), position).stacked * (1 - hit)

        def guess(side: Carried) -> None:
            inside = new.replaced(side.g.take(new.ids), new.order, in_one_tile=True)
            moment = Moment(model, inside, side, side[HISTORY].reshape(-1), side.g.take(drawn_from))
            proposed = [source.propose(moment) for source in self.sources]
            tree = grow(token, proposed, self.step_costs(model.shape, side.g.take(position)), room)
            side[MEMO] = _Memo.of(tree, position).stacked

        carried.branch("guess", (1 - hit) * (room - 1).clip(high=1), guess)
        carried[MEMO] = g.update(g.inputs[MEMO], carried[MEMO], {})  # only now, since the runtime writes it in place
        memo = _Memo.read(carried)

        def keep(side: Carried) -> None:
            distance = index - depth
            side.branch("displaced", distance.clip(high=1), lambda inner: self._fetch(model, new, inner, distance))

        carried.branch("hit", hit, keep, lambda side: self._run(model, new, side, memo))
        carried.publish(logits=carried[LOGITS].narrow(2, index.cast("int32"), 1).reshape(1, 1, -1))

    def step_costs(self, shape: Shape, position: Any) -> Any:
        """The times of a step with 1, 2 and more tokens, in readings of the weights. `position` may be a tensor."""
        guesses = np.arange(NODES)
        operations = 4 * sum(spec.heads * spec.head_dim for spec in shape.attentions if not spec.window)
        attention = operations / OPERATIONS_A_BYTE / self.step_bytes * (guesses + 1 + ATTENTION_OVERHEAD)
        return position * attention + (1 + FIRST_GUESS_COST * (guesses > 0) + GUESS_COST * guesses)

    def round_cost(self, shape: Shape) -> float:
        """What making the guesses and planning the step add to each step, in the same unit."""
        return (LAYER_COST_BYTES * shape.layers + sum(source.round_bytes for source in self.sources)) / self.step_bytes

    def _run(self, model: Model, new: NewTokens, carried: Carried, memo: _Memo) -> None:
        g = carried.g
        nodes = g.count_to(memo.size.cast("int32"), NODES)
        order = TreeOrder(g.gather(memo.depths.cast("int32"), nodes), g.gather(memo.ages - 1, nodes))
        ids = g.gather(memo.tokens.reshape(-1).cast("int32"), nodes)
        step = Signature(model, new.replaced(ids, order, in_one_tile=True), carried)
        logits = step.logits(step.run())
        kept = carried.read(LOGITS, (1, 1, NODES, model.shape.vocabulary))
        carried[LOGITS] = g.update(kept, logits.reshape(1, *logits.shape), {})
        for source in self.sources:
            source.observe_step(step)

    def _fetch(self, model: Model, new: NewTokens, carried: Carried, distance: Tensor) -> None:
        new = new.replaced(carried.g.take(new.ids), new.order, in_one_tile=True)
        distance = carried.g.take(distance).cast("int32")
        State(model.shape, model.form, new, carried).fetch(distance)
        for source in self.sources:
            source.fetch(model, new, carried, distance)

    def write_prefill(self, step: Signature) -> None:
        super().write_prefill(step)
        carried = step.state.carried
        _write_history(step.new, carried)
        carried[MEMO] = step.g.update(carried[MEMO], step.g.constant(np.zeros(MEMO_DIMS)), {})
        for source in self.sources:
            source.observe_prefill(step)

    def file_bytes(self, shape: Shape) -> int:
        return 4_000 * shape.layers + self.weight_bytes

    @property
    def weight_bytes(self) -> int:
        return sum(source.weight_bytes for source in self.sources)

    def state_bytes(self, shape: Shape, form: Form) -> int:
        """A step's logits are held twice: as it computes them, and for later calls."""
        own = 4 * (2 * NODES * shape.vocabulary + form.slots + math.prod(MEMO_DIMS))
        return own + sum(source.state_bytes(form) for source in self.sources)

    @property
    def for_manifest(self) -> dict[str, Any]:
        return {"draft": self.sources[-1].kind, "step_tokens": NODES}


def _room(new: NewTokens, carried: Carried) -> Tensor:
    """The most tokens that a step may run: those that fit its tile, or one in a text that is to get no guesses."""
    first = carried[HISTORY][..., 2:QUIET_TOKENS].reshape(-1)
    is_lively = carried.g.reduce("SUM", carried.g.unary("ABS", first[..., 2:] - first[..., :-2])).clip(high=1)
    return (TILE - 1 - (new.start % TILE).cast("float32")) * is_lively + 1


def _write_history(new: NewTokens, carried: Carried) -> None:
    history = carried.read(HISTORY, (1, 1, 1, new.slots))
    carried[HISTORY] = new.write(history, new.ids.cast("float32").reshape(1, 1, 1, -1), 3)
