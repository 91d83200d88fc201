"""A small head that guesses from the model's own states, in the manner of EAGLE-3 (Li et al., arXiv 2503.01840).

Its first state comes from the outputs of two of the model's blocks, the *taps*, for the token before the new one. Each
turn joins a state and a token into the next state, which scores a *shortlist* of common tokens for the place after.
It has no attention, since lookup supplies what the chat holds.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from mobilize.export.architecture.shape import Linear, Shape
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import Format
from mobilize.export.model.forms import Form
from mobilize.export.model.guessing.source import Moment, Source
from mobilize.export.model.guessing.tree import NODES, Candidates, padded
from mobilize.export.model.signatures import Signature, embed
from mobilize.export.weights.stream import Weights

MAX_WIDTH, MAX_LISTED = 512, 8192
EXPANSION = 3  # of the MLP
EPS = 1e-6
# At each depth: how many of the likeliest paths of the depth before are extended, and how many extensions are proposed.
BEAMS = ((1, 4), (3, 4), (2, 3), (1, 1))
# The vectors that go with the matrices. The shortlist's last entry stands for every other token, and is never proposed.
TAP_MEAN, TAP_SCALE, TOKEN_MEAN, LISTED = (f"drafter.{name}" for name in ("tap_mean", "tap_scale", "token_mean", "ids"))
STATES = "kv_cache_c_taps"

Array = Any


class HeadOperations(Protocol):
    """What training and the graph each supply."""

    def linear(self, x: Array, linear: Linear) -> Array: ...

    def norm(self, x: Array) -> Array:
        """RMSNorm with no gain."""

    def concat(self, parts: list[Array]) -> Array: ...

    def silu(self, x: Array) -> Array: ...


@dataclass(frozen=True)
class TrainedHead(Source):
    kind = "trained"

    shape: Shape  # the model's

    @property
    def taps(self) -> tuple[int, int]:
        return 2 * (3 * self.shape.layers // 4) - 1 if self.shape.layers > 1 else 0, len(self.shape.blocks) - 1

    @cached_property
    def linears(self) -> dict[str, Linear]:
        hidden = self.shape.hidden
        width = min(MAX_WIDTH, hidden)
        sizes = {
            "start": (width, len(self.taps) * hidden),
            "token": (width, hidden),
            "skip": (width, 2 * width),
            "gate": (EXPANSION * width, 2 * width),
            "up": (EXPANSION * width, 2 * width),
            "down": (width, EXPANSION * width),
        }
        scores = Linear("drafter.scores", min(MAX_LISTED, self.shape.vocabulary + 1), width, "drafter.scores.bias")
        return {name: Linear(f"drafter.{name}", *size) for name, size in sizes.items()} | {"scores": scores}

    def turn(self, ops: HeadOperations, state: Array, embedding: Array) -> tuple[Array, Array]:
        """The next state, and its scores for the shortlist. `embedding` is the model's, less TOKEN_MEAN."""
        m = self.linears
        x = ops.concat([ops.norm(state), ops.norm(ops.linear(ops.norm(embedding), m["token"]))])
        gated = ops.silu(ops.linear(x, m["gate"])) * ops.linear(x, m["up"])
        state = ops.linear(x, m["skip"]) + ops.linear(gated, m["down"])
        return state, ops.linear(state, m["scores"])

    def observe_step(self, step: Signature) -> None:
        ops = _InGraph(step.weights)
        taps = ops.concat([ops.norm(step.outputs[tap]) for tap in self.taps])
        taps = (taps - step.weights.vector(TAP_MEAN)) * step.weights.vector(TAP_SCALE)
        carried = step.state.carried
        carried[STATES] = step.g.update(carried.read(STATES, self._dims), taps.reshape(1, *taps.shape), {})

    @property
    def _dims(self) -> tuple[int, ...]:
        return 1, 1, NODES, self.linears["start"].columns

    def propose(self, moment: Moment) -> Candidates:
        g, weights = moment.carried.g, moment.model.weights
        ops = _InGraph(weights)
        listed = g.constant(weights.vector(LISTED)[:-1], "int32")
        taps = g.matmul(moment.drawn_from, moment.carried.read(STATES, self._dims).reshape(NODES, -1))
        states = ops.linear(taps, self.linears["start"])
        tokens = moment.new.ids
        chances = g.reduce("SUM", moment.drawn_from)  # 0 if the last step has no state for this token
        paths: Tensor | None = None
        found = []
        for extended, proposed in BEAMS:
            embeddings = embed(moment.model, tokens.narrow(0, 0, extended)).reshape(extended, -1)
            states, scores = self.turn(ops, states.narrow(0, 0, extended), embeddings - weights.vector(TOKEN_MEAN))
            joint = g.softmax(scores)[..., :-1] * chances.narrow(0, 0, extended)
            chances, best = g.top(joint.reshape(-1), proposed)
            chances = chances.reshape(-1, 1)
            parents = best // listed.shape[0]
            states = g.gather(states, parents)
            tokens = g.gather(listed, best % listed.shape[0])
            before = [g.gather(paths, parents)] if paths else []
            paths = g.concat([*before, tokens.cast("float32").reshape(-1, 1)], 1)
            found.append((padded(paths), chances))
        return Candidates(*(g.concat(parts, 0) for parts in zip(*found, strict=True)))

    @property
    def formats(self) -> Mapping[Linear, Format]:
        return dict.fromkeys(self.linears.values(), "int8")

    @property
    def round_bytes(self) -> int:
        return self.weight_bytes * len(BEAMS)

    def state_bytes(self, form: Form) -> int:
        return 4 * int(np.prod(self._dims))


@dataclass(frozen=True)
class _InGraph:
    weights: Weights

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = x.graph.fully_connected(x, self.weights.matrix(linear))
        return y + self.weights.vector(linear.bias) if linear.bias else y

    def norm(self, x: Tensor) -> Tensor:
        return x * x.graph.unary("RSQRT", x.graph.reduce("MEAN", x * x) + EPS)

    def concat(self, parts: list[Tensor]) -> Tensor:
        return parts[0].graph.concat(parts, -1)

    def silu(self, x: Tensor) -> Tensor:
        return x.graph.silu(x)
