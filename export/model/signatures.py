"""The decoder, written into one LiteRT graph. The guesser (`guessing/`) decides which such graphs a bundle has."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from mobilize.export.architecture import decoder
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, GatedMlp, Linear, Norm, Projection, Shape, ShortConv
from mobilize.export.arrays import Floats
from mobilize.export.litert.graph import Tensor
from mobilize.export.model import arithmetic
from mobilize.export.model.arithmetic import Angles
from mobilize.export.model.cache import Cache
from mobilize.export.model.forms import Form
from mobilize.export.model.head import Head
from mobilize.export.model.positions import NewTokens
from mobilize.export.model.state import Carried, State
from mobilize.export.weights.stream import Weights


@dataclass(frozen=True)
class Model:
    shape: Shape
    weights: Weights
    form: Form
    head: Head


def embed(model: Model, ids: Tensor) -> Tensor:
    table, multiplier = model.shape.embedding, model.shape.embedding_multiplier
    rows = ids.graph.lookup(ids, model.weights.matrix(table))
    x = rows.reshape(1, *rows.shape)
    if basis := model.weights.bases.get(table.weight):  # a tied table is stored in the head's basis, so undo that
        return model.form.rotate(x, basis.rotation) * (basis.scale * multiplier)
    return x if multiplier == 1 else x * multiplier


class Signature:
    """The decoder's operations on one step's tokens, added to the graph that those tokens are in."""

    def __init__(self, model: Model, new: NewTokens, carried: Carried) -> None:
        self.model = model
        self.shape, self.weights, self.form, self.head = model.shape, model.weights, model.form, model.head
        self.new = new
        self.g = carried.g
        self.state = State(model.shape, model.form, new, carried)
        self.state.check_rings()
        self.outputs: list[Tensor] = []  # of each block that has run
        self._ropes: dict[Rope, Angles] = {}

    def run(self, end: int | None = None) -> Tensor:
        """Embed the tokens and pass them through the blocks, or through those before `end`."""
        x = self.embedded()
        for block in self.shape.blocks[:end]:
            x = self.run_block(x, block)
            self.outputs.append(x)
        return x

    def embedded(self) -> Tensor:
        return embed(self.model, self.new.ids)

    def update_state(self) -> None:
        """Run only as far as the last layer's state, which is all that a step without logits needs."""
        last = max(index for index, block in enumerate(self.shape.blocks) if not isinstance(block.mixer, GatedMlp))
        self.update_block(self.run(last), self.shape.blocks[last])

    def run_block(self, x: Tensor, block: Block) -> Tensor:
        y: Tensor = decoder.run_block(self, x, block)
        return y

    def update_block(self, x: Tensor, block: Block) -> None:
        decoder.update_state(self, x, block)

    def logits(self, x: Tensor) -> Tensor:
        logits = self.head.logits(self.in_basis(x, self.shape.head), self.weights)
        return logits if self.state.lost is None else self.form.stop_if(self.state.lost, logits)

    def project(self, x: Tensor, projection: Projection) -> list[Tensor]:
        x = self.in_basis(x, projection)
        return [self._linear(x, linear) for linear in projection.linears]

    def in_basis(self, x: Tensor, projection: Projection) -> Tensor:
        """Apply the projection's norm, and then the change of basis that its matrices were stored in."""
        norm = projection.norm
        if (basis := self.weights.bases.get(projection.linears[0].weight)) is None:
            return self.norm(x, norm) if norm else x
        return self.form.rotate(self.norm(x, norm, basis.scale) if norm else x * basis.scale, basis.rotation)

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = self.g.fully_connected(x, self.weights.matrix(linear))
        return y + self.weights.vector(linear.bias) if linear.bias else y

    def norm(self, x: Tensor, norm: Norm, scale: Floats | float = 1) -> Tensor:
        return self.form.rms_norm(x, self.g.constant(self.gain(norm) * scale), norm.eps)

    def gain(self, norm: Norm) -> Floats:
        return norm.gain(self.weights.vector(norm.weight))

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return arithmetic.activate(x, activation)

    def rope(self, x: Tensor, rope: Rope) -> Tensor:
        if rope not in self._ropes:
            self._ropes[rope] = Angles.at(self.new.positions.reshape(1, -1, 1, 1), rope, x.shape[-1])
        return self._ropes[rope].turn(x)

    def convolve(self, x: Tensor, conv: ShortConv) -> Tensor:
        filters = self.weights.vector(conv.weight)[:, 0]
        inputs = self.state.filter_inputs(x.reshape(1, *x.shape), conv)
        y = reduce(add, (each * filters[:, -1 - lag] for lag, each in enumerate(inputs)))
        return (y + self.weights.vector(conv.bias) if conv.bias else y).reshape(*x.shape)

    def store(self, k: Tensor, v: Tensor, block: Block) -> Cache:
        return self.state.store(k, v, block)

    def attend(self, q: Tensor, cache: Cache, attention: Attention) -> Tensor:
        return self.state.attention[attention].attend(q * attention.scale, cache)
