"""The decoder as LiteRT signatures: `prefill_N` fills the cache, and `decode` also gives logits.

With a drafter there is `verify` too, which gives the logits after a token and after each guess that follows it.
"""

from functools import reduce
from operator import add

from mobilize.export.architecture import decoder
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, GatedMlp, Linear, Norm, Projection, Shape, ShortConv
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph, Tensor
from mobilize.export.model import drafter
from mobilize.export.model.cache import DTYPES, Cache
from mobilize.export.model.forms import Form
from mobilize.export.model.head import unrounded_product
from mobilize.export.model.positions import TILE, NewTokens, Ring, rewound_too_far
from mobilize.export.weights.stream import Weights

NEVER = -1e9  # a logit


def build(shape: Shape, weights: Weights, form: Form, no_guess: int | None = None) -> ModelFile:
    model = ModelFile()
    last = max(index for index, block in enumerate(shape.blocks) if not isinstance(block.mixer, GatedMlp))
    for length in form.prefill_lengths:
        # A prefill gives no logits, so it stops once the last layer's state is stored.
        s = Signature(Graph(model, f"prefill_{length}"), length, shape, weights, form)
        decoder.update_state(s, s.run(shape.blocks[:last]), shape.blocks[last])
        s.g.publish(s.state)
    scoring = [Signature(Graph(model, "decode"), 1, shape, weights, form)]
    if form.drafts:
        scoring.append(Signature(Graph(model, "verify"), drafter.GUESSES + 1, shape, weights, form, no_guess))
    for s in scoring:
        outputs = {"logits": s.logits(s.run(shape.blocks))}
        if form.drafts:
            outputs["activations"] = drafter.activations(s.g.inputs["input_pos"])
        s.g.publish(s.state | outputs)
    return model


def state_names(layer: int, kinds: str = "kv") -> list[str]:
    """The runtime carries the tensors with such names from step to step."""
    return [f"kv_cache_{kind}_{layer}" for kind in kinds]


class Signature:
    """The decoder's operations, written into one graph that takes `length` tokens."""

    def __init__(
        self, g: Graph, length: int, shape: Shape, weights: Weights, form: Form, no_guess: int | None = None
    ) -> None:
        """With `no_guess`, the graph is `verify`."""
        self.g, self.length, self.shape, self.weights, self.form = g, length, shape, weights, form
        self.no_guess = no_guess
        self.state: dict[str, Tensor] = {}
        self.tokens, self.new = self._take_tokens()
        new = self.new
        self.rings = {
            mixer.window: Ring(**vars(new), window=mixer.window, size=size, context=form.context)
            for mixer in shape.stateful
            if mixer.window and (size := form.ring_size(mixer))
        }
        self.attention = {
            spec: form.attention(spec, self.rings[spec.window] if spec.window and form.ring_size(spec) else new)
            for spec in dict.fromkeys(shape.attentions)
        }
        self.caches: dict[Block, list[str]] = {}
        self.filter_states: dict[ShortConv, str] = {}
        for block in shape.blocks:
            self._declare_state(block)
        self.lost = self._guard_rings()
        if no_guess is not None:  # the drafter keeps to one tile, unless a constraint has overruled it
            crosses = (new.start % TILE + g.reduce("REDUCE_MAX", new.offsets) - (TILE - 1)).clip(0, 1)
            self.lost = crosses if self.lost is None else crosses.maximum(self.lost)
        if form.drafts:
            history = g.input(name := drafter.history_name(shape.layers), (1, 1, 1, form.slots))
            self.state[name] = new.write(history, self.tokens.cast("float32").reshape(1, 1, 1, -1), 3)
        self._cos_sin: dict[Rope, tuple[Tensor, Tensor]] = {}

    def _take_tokens(self) -> tuple[Tensor, NewTokens]:
        """`verify` takes only the guesses that there are, so with none it costs what `decode` does."""
        g, length, no_guess = self.g, self.length, self.no_guess
        if self.form.drafts:
            tokens = drafter.ids_of(g.input("embeddings", (1, length, drafter.GUESSES)))
        else:
            tokens = g.input("tokens", (1, length), "int32").reshape(-1)
        # The runtime pads a short prefill with position 0, so only the first position says where the tokens go.
        start, offsets = g.input("input_pos", (length,), "int32").narrow(0, 0, 1), g.constant(range(length), "int32")
        if no_guess is not None:
            guessed = (tokens[..., 1:] - no_guess).clip(-1, 1)
            offsets = offsets.first(g.reduce("SUM", guessed * guessed) + 1)
            tokens = g.gather(tokens, offsets)
        mask = g.input("mask", (1, 1, length, self.form.slots))
        return tokens, NewTokens(mask, start, offsets, in_one_tile=length == 1 or no_guess is not None)

    def _declare_state(self, block: Block) -> None:
        if isinstance(mixer := block.mixer, Attention):
            types = self.attention[mixer].cache_types()
            self.caches[block] = names = state_names(block.layer, "kvc"[: len(types)])
            self.state |= {name: self.g.input(name, *type) for name, type in zip(names, types, strict=True)}
        elif isinstance(mixer, ShortConv):
            (name,), size = state_names(block.layer, "c"), (1, 1, self.rings[mixer.window].size, mixer.channels)
            self.state[name] = self.g.input(name, size, DTYPES[self.form.filter_precision])
            self.filter_states[mixer] = name

    def _guard_rings(self) -> Tensor | None:
        """Whether a rewind has gone back to a position that the rings no longer hold."""
        if not (rings := [ring for ring in self.rings.values() if ring.wraps]):
            return None
        names = state_names(self.shape.layers)
        high, low = (self.g.input(name, (1, 1, 1, 1)) for name in names)
        lost, record = rewound_too_far(rings, (high, low))
        self.state.update(zip(names, record, strict=True))
        return lost

    def run(self, blocks: tuple[Block, ...]) -> Tensor:
        x = self._embed(self.shape.embedding)
        for block in blocks:
            x = decoder.run_block(self, x, block)
        return x

    def _embed(self, table: Linear) -> Tensor:
        rows = self.g.lookup(self.tokens, self.weights.matrix(table))
        x, basis = rows.reshape(1, *rows.shape), self.weights.bases.get(table.weight)
        multiplier = self.shape.embedding_multiplier
        if basis:  # a table that is also the head is stored in the head's basis, which is undone here
            return x.rotate_groups(basis.rotation) * (basis.scale * multiplier)
        return x if multiplier == 1 else x * multiplier

    def logits(self, x: Tensor) -> Tensor:
        x, (head,) = self._in_basis(x, self.shape.head), self.shape.head.linears
        if self.form.rounds_inputs and self.weights.calibrated and self.weights.formats[head.weight] == "int8":
            logits = unrounded_product(x, self.weights.matrix(head))
        else:
            logits = self._linear(x, head)
        logits = logits if self.lost is None else self.form.stop_if(self.lost, logits)
        if self.no_guess is None:
            return logits
        logits = self.g.pad(logits, (1, self.length, self.shape.vocabulary))
        return self.g.update(logits, self.g.constant([[[NEVER]] * self.length]), {2: self.no_guess})

    def project(self, x: Tensor, projection: Projection) -> list[Tensor]:
        x = self._in_basis(x, projection)
        return [self._linear(x, linear) for linear in projection.linears]

    def _in_basis(self, x: Tensor, projection: Projection) -> Tensor:
        """What the projection's matrices multiply."""
        basis, norm = self.weights.bases.get(projection.linears[0].weight), projection.norm
        if norm:
            gain = norm.gain(self.weights.vector(norm.weight))
            x = self.form.rms_norm(x, self.g.constant(gain * basis.scale if basis else gain), norm)
        return (x if norm else x * basis.scale).rotate_groups(basis.rotation) if basis else x

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = self.g.fully_connected(x, self.weights.matrix(linear))
        return y + self.weights.vector(linear.bias) if linear.bias else y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.form.rms_norm(x, self.g.constant(norm.gain(self.weights.vector(norm.weight))), norm)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return {"silu": self.g.silu, "gelu": self.g.gelu}[activation](x)

    def rope(self, x: Tensor, rope: Rope) -> Tensor:
        g, head_dim = self.g, x.shape[-1]
        if rope not in self._cos_sin:
            positions = g.inputs["input_pos"] if self.new.count == self.length else self.new.start + self.new.offsets
            cos, sin = self.form.rope_cos_sin(positions, rope, head_dim)
            self._cos_sin[rope] = g.concat([cos, cos], 3), g.concat([sin * -1, sin], 3)
        (cos, sin), width = self._cos_sin[rope], rope.width(head_dim)
        turned = x[..., :width] * cos + g.concat([x[..., width // 2 : width], x[..., : width // 2]], 3) * sin
        return turned if width == head_dim else g.concat([turned, x[..., width:]], 3)

    def convolve(self, x: Tensor, conv: ShortConv) -> Tensor:
        name, ring, filters = self.filter_states[conv], self.rings[conv.window], self.weights.vector(conv.weight)[:, 0]
        new, state = x.reshape(1, *x.shape), self.state[name]
        self.state[name] = state = ring.write(state, new.cast(state.dtype), 2)
        inputs = [new, *(ring.earlier(state, lag) for lag in range(1, conv.window))]
        y = reduce(add, (each * filters[:, -1 - lag] for lag, each in enumerate(inputs)))
        return (y + self.weights.vector(conv.bias) if conv.bias else y).reshape(*x.shape)

    def store(self, k: Tensor, v: Tensor, block: Block) -> Cache:
        assert isinstance(block.mixer, Attention)
        names = self.caches[block]
        cache = self.attention[block.mixer].store([self.state[name] for name in names], k, v)
        self.state.update(zip(names, cache, strict=True))
        return cache

    def attend(self, q: Tensor, cache: Cache, attention: Attention) -> Tensor:
        return self.attention[attention].attend(q * attention.scale, cache)
