"""The decoder as LiteRT signatures: `prefill_N` fills the cache, and `decode` also gives logits."""

from mobilize.export import decoder
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph, Tensor
from mobilize.export.model.cache import KeyValues, NewTokens
from mobilize.export.model.forms import Form
from mobilize.export.weights.stream import Weights
from mobilize.shape import Attention, Block, Linear, Norm, Projection, Shape


def build(shape: Shape, weights: Weights, form: Form) -> ModelFile:
    model = ModelFile()
    last = max(index for index, block in enumerate(shape.blocks) if isinstance(block.mixer, Attention))
    for length in form.prefill_lengths:
        # A prefill gives no logits, so it stops once the last layer's state is stored.
        s = Signature(Graph(model, f"prefill_{length}"), length, shape, weights, form)
        decoder.update_state(s, s.run(shape.blocks[:last]), shape.blocks[last])
        s.g.publish(s.state)
    s = Signature(Graph(model, "decode"), 1, shape, weights, form)
    (logits,) = s.project(s.run(shape.blocks), shape.head)
    s.g.publish(s.state | {"logits": logits})
    return model


def state_names(block: Block) -> list[str]:
    """The tensors that the runtime carries from step to step for a block."""
    return [f"kv_cache_{kind}_{block.layer}" for kind in "kv"]


class Signature:
    """The decoder's operations, written into one graph that takes `count` tokens."""

    def __init__(self, g: Graph, count: int, shape: Shape, weights: Weights, form: Form) -> None:
        self.g, self.shape, self.weights, self.form = g, shape, weights, form
        self.tokens, positions = g.input("tokens", (1, count), "int32"), g.input("input_pos", (count,), "int32")
        # The runtime pads a short prefill with position 0, so only the first position says where the tokens go.
        new = NewTokens(g.input("mask", (1, 1, count, form.slots)), positions.narrow(0, 0, 1))
        self.attention = {spec: form.attention(spec, new) for spec in dict.fromkeys(shape.attentions)}
        self.state: dict[str, Tensor] = {}
        for block in shape.blocks:
            if isinstance(block.mixer, Attention):
                names = state_names(block)
                self.state.update(zip(names, self.attention[block.mixer].cache_input(names), strict=True))
        self.cos_sin = {}
        for spec in self.attention:
            cos, sin = form.rope_cos_sin(positions, spec)
            self.cos_sin[spec] = g.concat([cos, cos], 3), g.concat([sin * -1, sin], 3)

    def run(self, blocks: tuple[Block, ...]) -> Tensor:
        x = self._embed(self.shape.embedding)
        for block in blocks:
            x = decoder.run_block(self, x, block)
        return x

    def _embed(self, table: Linear) -> Tensor:
        rows = self.g.lookup(self.tokens.reshape(-1), self.weights.matrix(table))
        x, basis = rows.reshape(1, *rows.shape), self.weights.bases.get(table.weight)
        # A table that is also the head is stored in the head's basis, which is undone here.
        return x if basis is None else x.rotate_groups(basis.rotation) * basis.scale

    def project(self, x: Tensor, projection: Projection) -> list[Tensor]:
        basis, norm = self.weights.bases.get(projection.linears[0].weight), projection.norm
        if norm:
            gain = self.weights.vector(norm.weight)
            x = self.form.rms_norm(x, self.g.constant(gain * basis.scale if basis else gain), norm)
        if basis:
            x = (x if norm else x * basis.scale).rotate_groups(basis.rotation)
        return [self._linear(x, linear) for linear in projection.linears]

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = self.g.fully_connected(x, self.weights.matrix(linear))
        return y + self.weights.vector(linear.bias) if linear.bias else y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.form.rms_norm(x, self.g.constant(self.weights.vector(norm.weight)), norm)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return {"silu": self.g.silu}[activation](x)

    def rope(self, x: Tensor, attention: Attention) -> Tensor:
        (cos, sin), half = self.cos_sin[attention], attention.head_dim // 2
        return x * cos + self.g.concat([x.narrow(3, half, half), x.narrow(3, 0, half)], 3) * sin

    def store(self, k: Tensor, v: Tensor, block: Block) -> KeyValues:
        assert isinstance(block.mixer, Attention)
        names = state_names(block)
        cache = self.attention[block.mixer].store(KeyValues(*(self.state[name] for name in names)), k, v)
        self.state.update(zip(names, cache, strict=True))
        return cache

    def attend(self, q: Tensor, cache: KeyValues, attention: Attention) -> Tensor:
        return self.attention[attention].attend(q * attention.scale, cache)
