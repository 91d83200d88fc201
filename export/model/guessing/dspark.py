"""A DSpark drafter (Cheng et al., arXiv 2607.05147), whose layers are those of DFlash (arXiv 2602.06036).

The drafter is a small decoder that runs a *block* in one pass: the new token, followed by mask tokens. The block
attends to itself and to the earlier tokens. Their keys and values come from the outputs of a few of the model's layers,
the *taps*, so the drafter never runs on them. Each row of the block gives the logits of one guess. The rows don't know
what the others chose, so a *Markov head* then adds a bias that depends on the guess before.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mobilize.export.architecture import decoder
from mobilize.export.architecture.shape import Attention, Block, Linear, Norm, Projection, Shape
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Format, stored_bytes
from mobilize.export.model.attention import TiledAttention
from mobilize.export.model.cache import Cache
from mobilize.export.model.forms import Form
from mobilize.export.model.guessing.source import Moment, Source
from mobilize.export.model.guessing.tree import DEPTH, Candidates
from mobilize.export.model.head import Head
from mobilize.export.model.positions import Line, NewTokens
from mobilize.export.model.signatures import Model, Signature
from mobilize.export.model.state import Carried, State
from mobilize.export.weights.stream import Weights

PREFIX = "drafter."  # of the names of its tensors, among the model's
GRAPH_FILE_BYTES = 40_000  # for each of its layers


@dataclass(frozen=True, kw_only=True)
class DSparkShape(Shape):
    """The drafter's decoder and what surrounds it. The embedding and the head may be the model's."""

    taps: tuple[int, ...]  # indices of the model's blocks
    fusion: Linear  # from all the taps of a token to one vector
    fusion_norm: Norm
    markov_embedding: Linear
    markov_head: Linear
    confidence: Linear | None  # reads a row, followed by the Markov embedding if it is wider than a row
    block_size: int
    first_row: int  # the row of the block that guesses the token after the new one
    mask_token: int
    causal_windows: bool  # whether a row sees no later row, in the layers that have a window
    token_ids: str | None  # for a head with fewer rows than the vocabulary: the vector that has each row's id

    @property
    def guesses(self) -> int:
        return min(self.block_size - self.first_row, DEPTH)

    @cached_property
    def matrices(self) -> dict[str, Linear]:
        """The drafter's own matrices."""
        tables = [self.embedding, self.lm_head, self.markov_embedding, self.markov_head]
        linears = [*self.block_matrices, *tables, self.fusion, self.confidence]
        return {linear.weight: linear for linear in linears if linear and linear.name.startswith(PREFIX)}

    @cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        ids = {self.token_ids: (self.lm_head.rows,)} if self.token_ids else {}
        return super().tensors | {self.fusion_norm.weight: (self.hidden,)} | ids

    @property
    def looked_up(self) -> tuple[Linear, Linear]:
        """The matrices that are read by row, and never multiplied."""
        return self.embedding, self.markov_embedding


@dataclass(frozen=True)
class DSpark(Source):
    kind = "dspark"

    shape: DSparkShape
    stored_as: Mapping[Linear, Format]

    def propose(self, moment: Moment) -> Candidates:
        shape, g = self.shape, moment.carried.g
        masks = g.constant([shape.mask_token] * (shape.block_size - 1), "int32")
        order = _AfterTheCache(g.constant(range(shape.block_size), "int32"))
        # The block may cross the edge of a tile, but it takes no slots, so no later tile has to be read.
        new = moment.new.replaced(g.concat([moment.new.ids, masks], 0), order, in_one_tile=True)
        block = _BlockPass(_as_model(shape, moment.model.weights, moment.model.form), new, moment.carried)
        rows = block.run().narrow(1, shape.first_row, shape.guesses)
        return _with_runners_up(*self._choose(block, rows, moment.new.ids))

    def _choose(self, block: Signature, rows: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        """The best and the second token at each depth, and their chances if the best ones before them are right.

        Both are [guesses, 2].
        """
        shape, g = self.shape, block.g
        logits = block.logits(rows)
        embeddings, choices, shares = [], [], []
        for depth in range(shape.guesses):
            embeddings.append(g.lookup(token, block.weights.matrix(shape.markov_embedding)).reshape(1, 1, -1))
            (bias,) = block.project(embeddings[-1], Projection((shape.markov_head,)))
            share, ids = g.top(g.softmax(logits.narrow(1, depth, 1) + bias).reshape(1, -1), 2)
            if shape.token_ids:
                ids = g.gather(g.constant(block.weights.vector(shape.token_ids), "int32"), ids)
            choices.append(ids)
            shares.append(share)
            token = ids[..., :1].reshape(1)
        chances = g.concat(shares, 0)
        if shape.confidence:
            features = g.concat([block.norm(rows, shape.norm), g.concat(embeddings, 1)], 2)
            (score,) = block.project(features[..., : shape.confidence.columns], Projection((shape.confidence,)))
            chances = _with_confidence(chances, g.unary("LOGISTIC", score).reshape(-1, 1))
        return g.concat(choices, 0).cast("float32"), chances

    def observe_prefill(self, step: Signature) -> None:
        self.observe_step(step)

    def observe_step(self, step: Signature) -> None:
        """Store the tokens' keys and values. Every layer makes them from the fused taps, without its own norm."""
        attending = [block for block in self.shape.blocks if isinstance(block.mixer, Attention)]
        blocks = tuple(replace(block, inputs=replace(block.inputs, norm=None)) for block in attending)
        shape = replace(self.shape, blocks=blocks)
        ops = Signature(_as_model(shape, step.weights, step.form), step.new, step.state.carried)
        (fused,) = ops.project(step.g.concat([step.outputs[tap] for tap in shape.taps], 2), Projection((shape.fusion,)))
        fused = ops.norm(fused, shape.fusion_norm)
        for block in blocks:
            decoder.update_state(ops, fused, block)

    def fetch(self, model: Model, new: NewTokens, carried: Carried, distance: Tensor) -> None:
        State(self.shape, _without_rings(model.form), new, carried).fetch(distance)

    @property
    def formats(self) -> Mapping[Linear, Format]:
        return self.stored_as

    @property
    def weight_bytes(self) -> int:
        vectors = sum(4 * math.prod(size) for size in self.shape.tensors.values() if len(size) == 1)
        zero_points = 8 * sum({linear.rows for linear in self.shape.block_matrices})
        return super().weight_bytes + vectors + zero_points + GRAPH_FILE_BYTES * len(self.shape.attentions)

    @property
    def round_bytes(self) -> int:
        """The Markov head is read for each guess. A head that is the model's own is counted as int8."""
        shape = self.shape
        formats: dict[Linear, Format] = {shape.lm_head: "int8", **self.formats}
        reads = {shape.markov_head: shape.guesses} | dict.fromkeys(set(shape.looked_up) - {shape.lm_head}, 0)
        return sum(reads.get(m, 1) * stored_bytes(m.rows, m.columns, format) for m, format in formats.items())

    def state_bytes(self, form: Form) -> int:
        """Its caches, the block's logits, and the float32 copies that the CPU makes of fp16 matrices."""
        shape = self.shape
        widened = [m for m, format in self.formats.items() if format == "fp16" and m not in shape.looked_up]
        copies = sum(stored_bytes(m.rows, m.columns, "fp32") for m in widened)
        return _without_rings(form).state_bytes(shape, form.slots) + 4 * shape.guesses * shape.lm_head.rows + copies


def _as_model(shape: DSparkShape, weights: Weights, form: Form) -> Model:
    return Model(shape, weights, _without_rings(form), Head(shape.lm_head))


def _without_rings(form: Form) -> Form:
    """The drafter keeps every position even in a layer with a window, so that it never limits a rewind."""
    return replace(form, rewind=None)


class _AfterTheCache(Line):
    """The order of the block's tokens, which have no slots. They see only the slots before the first of them."""

    def ages(self, rows: Tensor, places: Tensor) -> Tensor:
        is_earlier = (places * -1).clip(0, 1)
        return (super().ages(rows, places) + 1) * is_earlier - 1


class _BlockPass(Signature):
    """The decoder's operations on the block. It writes no state, since the branch that guesses would copy that."""

    shape: DSparkShape

    def store(self, k: Tensor, v: Tensor, block: Block) -> Cache:
        return [*self.state.cache(block), k, v]

    def attend(self, q: Tensor, cache: Cache, attention: Attention) -> Tensor:
        *stored, k, v = cache
        writer = self.state.attention[attention]
        assert isinstance(writer, TiledAttention)
        causal = self.shape.causal_windows and attention.window is not None
        return writer.attend_beside(q * attention.scale, stored, k, v, causal)


def _with_confidence(shares: Tensor, confidence: Tensor) -> Tensor:
    """Correct the softmax's two best shares by the confidence head.

    That head predicts how far the drafter's chances overlap the model's, which is high even where both are spread over
    many tokens. So the best token gets the geometric mean of the two figures, and the second its share of the rest.
    """
    g = shares.graph
    best, second = shares[..., :1], shares[..., 1:]
    chance = g.unary("SQRT", best * confidence)
    return g.concat([chance, (1 - chance) * (second / (1 - best).maximum(second).clip(1e-9))], 1)


def _with_runners_up(tokens: Tensor, chances: Tensor) -> Candidates:
    """Every beginning of the chain of best tokens, and each of them again with the second token at its end."""
    g = tokens.graph
    count = tokens.shape[0]
    chain = Candidates.along(tokens[..., :1].reshape(1, -1), chances[..., :1].reshape(1, -1))
    others = chain.paths + (tokens[..., 1:] - tokens[..., :1]) * np.eye(count, DEPTH)
    odds = chances[..., 1:] / chances[..., :1].clip(1e-9)
    return Candidates(g.concat([chain.paths, others], 0), g.concat([chain.chances, chain.chances * odds], 0))
