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
_MEMO_DIMS = (1, 1, NODES + 3, NODES)
QUIET_TOKENS = 8  # a text that begins with so many gets no guesses, if from the third on they only alternate

# The cost of a step over that of one token, as measured on Zen 5: for any guesses at all, and for each one.
FIRST_GUESS_COST, GUESS_COST = 0.13, 0.07
# Attention does this many operations while memory delivers a byte. Its fixed cost is that of this many more tokens.
OPERATIONS_A_BYTE, ATTENTION_OVERHEAD = 8, 2.8


class _Memo(NamedTuple):
    """What the last step ran, and how far the reply has followed it. All zeros match no token."""

    ages: Tensor  # [NODES, NODES]: the tree's plus one, and zero in the rows of nodes that weren't run
    tokens: Tensor  # [1, NODES]
    at: Tensor  # [1, NODES]: 1 for the node whose logits were returned last
    numbers: Tensor  # [1, NODES]: the position of the next call, and the count of nodes

    @staticmethod
    def read(carried: Carried) -> "_Memo":
        rows = carried.read(MEMO, _MEMO_DIMS).reshape(-1, NODES)
        return _Memo(rows.narrow(0, 0, NODES), *(rows.narrow(0, NODES + row, 1) for row in range(3)))

    def write(self, carried: Carried) -> None:
        carried[MEMO] = carried.g.concat(self, 0).reshape(*_MEMO_DIMS)

    @staticmethod
    def of(tree: Tree, position: Tensor) -> "_Memo":
        root, second = np.eye(2, NODES)[:, None]
        ages = (tree.ages + 1) * (tree.size - np.arange(NODES)[:, None]).clip(0, 1)
        return _Memo(ages, tree.tokens, ages.graph.constant(root), tree.size * second + (position + 1) * root)


@dataclass(frozen=True)
class AheadGuesser(Guesser):
    sources: tuple[Source, ...]  # the last names the bundle's kind of guesses
    step_bytes: int  # of weights, that a plain step reads

    def write_decode(self, model: Model, new: NewTokens, carried: Carried) -> None:
        g = carried.g
        token, position = new.ids.cast("float32"), new.start.cast("float32")
        _write_history(new, carried)
        memo = _Memo.read(carried)
        drawn_from = memo.at * memo.numbers[..., :1].equals(position)
        children = g.reduce("SUM", memo.ages.equals(2) * drawn_from).reshape(1, -1)
        node = children * memo.tokens.equals(token)
        hit = g.reduce("SUM", node).reshape(1)
        index = g.reduce("SUM", node * np.arange(NODES)).reshape(1)

        def follow(side: Carried) -> None:
            memo._replace(at=node, numbers=memo.numbers + np.eye(1, NODES)).write(side)

        def guess(side: Carried) -> None:
            tree = self._tree(model, new, side, drawn_from)
            _Memo.of(tree, position).write(side)

        carried.branch("hit", hit, follow, guess)
        carried[MEMO] = g.update(g.inputs[MEMO], carried[MEMO], {})  # only now, since the runtime writes it in place
        latest = _Memo.read(carried)
        depth = g.reduce("REDUCE_MAX", g.reduce("REDUCE_MAX", memo.ages * node.reshape(-1, 1)), 0).reshape(1) - 1
        displaced = (index - depth) * hit

        def keep(side: Carried) -> None:
            side.branch("displaced", displaced.clip(high=1), lambda inner: self._fetch(model, new, inner, displaced))

        carried.branch("kept", hit, keep, lambda side: self._run(model, new, side, latest))
        carried.publish(logits=carried[LOGITS].narrow(2, index.cast("int32"), 1).reshape(1, 1, -1))

    def _tree(self, model: Model, new: NewTokens, carried: Carried, drawn_from: Tensor) -> Tree:
        g = carried.g
        new = new.replaced(g.take(new.ids), new.order, in_one_tile=True)
        history = carried[HISTORY].reshape(-1)
        moment = Moment(model, new, carried, history, g.take(drawn_from))
        position = new.start.cast("float32")
        changes = g.unary("ABS", history[..., 4:QUIET_TOKENS] - history[..., 2 : QUIET_TOKENS - 2])
        is_quiet = g.reduce("SUM", changes).equals(0)
        room = (TILE - 1 - (new.start % TILE).cast("float32")) * (1 - is_quiet) + 1
        proposed = [source.propose(moment) for source in self.sources]
        return grow(new.ids.cast("float32"), proposed, self._costs(model.shape, position), room)

    def _costs(self, shape: Shape, position: Tensor) -> Tensor:
        """The time of a step with 1, 2 and more tokens. Attention's share of it grows with the chat."""
        guesses = np.arange(NODES)
        operations = 4 * sum(spec.heads * spec.head_dim for spec in shape.attentions if not spec.window)
        attention = operations / OPERATIONS_A_BYTE / self.step_bytes * (guesses + 1 + ATTENTION_OVERHEAD)
        weights = 1 + FIRST_GUESS_COST * (guesses > 0) + GUESS_COST * guesses
        return position * position.graph.constant(attention) + position.graph.constant(weights)

    def _run(self, model: Model, new: NewTokens, carried: Carried, memo: _Memo) -> None:
        g = carried.g
        nodes = g.count_to(memo.numbers[..., 1:2].reshape(1).cast("int32"), NODES)
        ages = g.gather(g.take(memo.ages) - 1, nodes)
        order = TreeOrder(g.gather(g.take(memo.ages)[..., :1].reshape(-1).cast("int32") - 1, nodes), ages)
        ids = g.gather(g.take(memo.tokens).reshape(-1).cast("int32"), nodes)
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
        carried[MEMO] = step.g.update(carried[MEMO], step.g.constant(np.zeros(_MEMO_DIMS)), {})
        for source in self.sources:
            source.observe_prefill(step)

    def file_bytes(self, shape: Shape) -> int:
        return 4_000 * shape.layers + self.weight_bytes

    @property
    def weight_bytes(self) -> int:
        return sum(source.weight_bytes for source in self.sources)

    def state_bytes(self, shape: Shape, form: Form) -> int:
        """A step's logits are held twice: as it computes them, and for later calls."""
        own = 4 * (2 * NODES * shape.vocabulary + form.slots + math.prod(_MEMO_DIMS))
        return own + sum(source.state_bytes(form) for source in self.sources)

    @property
    def for_manifest(self) -> dict[str, Any]:
        return {"draft": self.sources[-1].kind, "step_tokens": NODES}


def _write_history(new: NewTokens, carried: Carried) -> None:
    history = carried.read(HISTORY, (1, 1, 1, new.slots))
    carried[HISTORY] = new.write(history, new.ids.cast("float32").reshape(1, 1, 1, -1), 3)
