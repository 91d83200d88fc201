"""The forms that a graph takes. Each holds all that is particular to one of the runtime's backends."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Norm, Shape, ShortConv
from mobilize.export.litert.graph import Dims, Tensor
from mobilize.export.model.attention import AttentionWriter, TiledAttention, WholeAttention
from mobilize.export.model.positions import LONGEST_STEP, TILE, NewTokens

# The runtime cuts a prompt into these lengths, longest first, and pads what is left to the shortest.
PREFILL_LENGTHS = (LONGEST_STEP, 32)
LOOKED_UP_BYTES = 20_000_000  # the pages of the embedding that a chat touches


@dataclass(frozen=True)
class Form(ABC):
    context: int
    kv: Precision
    sizes: Collection[Dims]  # of the model's tensors
    rewind: int | None = None  # how far back a chat can be rewound where layers keep a ring; None is any distance
    drafts: bool = False  # whether the bundle has a drafter

    runs_on: ClassVar[str]  # the backends that the bundle declares
    reads_whole_cache: ClassVar[bool]
    widens_fp16: ClassVar[bool]  # whether 16-bit weights are copied to float32 at load
    rounds_inputs: ClassVar[bool]  # to int8, before a product with integer weights

    @classmethod
    @abstractmethod
    def precision(cls, shape: Shape, rounded: bool, activations: str | None) -> Precision:
        """The cache's default precision. `rounded` says whether any weights are integers."""

    @property
    def prefill_lengths(self) -> list[int]:
        return [length for length in PREFILL_LENGTHS if length <= self.context]

    @cached_property
    @abstractmethod
    def slots(self) -> int:
        """The length of the cache."""

    def ring_size(self, mixer: Attention | ShortConv) -> int | None:
        """The slots of a layer that looks back over a window shorter than the cap. None for other layers."""
        if mixer.window is None or (mixer.window >= self.context and isinstance(mixer, Attention)):
            return None
        kept = self.context if self.rewind is None else min(self.context, mixer.window + self.rewind)
        return -(-(kept + LONGEST_STEP) // TILE) * TILE

    def rewind_limit(self, shape: Shape) -> int | None:
        """How many tokens a chat can be rewound by, or None if it can go back to any position."""
        wraps = any((size := self.ring_size(m)) and size < self.context + LONGEST_STEP for m in shape.stateful)
        return self.rewind if wraps else None

    @abstractmethod
    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """`x`, unless `lost` is 1. Then the step must fail in a way that nobody can take for an answer."""

    @property
    @abstractmethod
    def filter_precision(self) -> Precision:
        """What the graph stores a convolution's earlier inputs in."""

    @abstractmethod
    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter: ...

    @abstractmethod
    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        """The RAM that the weights, the cache and a prefill take. `stored` has the bytes of each matrix."""

    def rms_norm(self, x: Tensor, gain: Tensor, norm: Norm) -> Tensor:
        return x * x.graph.unary("RSQRT", x.graph.reduce("MEAN", x * x) + norm.eps) * gain

    def rope_cos_sin(self, positions: Tensor, rope: Rope, head_dim: int) -> list[Tensor]:
        """The cosine and the sine of each token's angles, as [1, T, 1, pairs]."""
        angles = positions.reshape(1, -1, 1, 1).cast("float32") * rope.frequencies(head_dim)
        return [positions.graph.unary(name, angles) * rope.magnitude for name in ("COS", "SIN")]

    def table_bytes(self, shape: Shape) -> int:
        """What the form adds to the file."""
        return 0

    def token_bytes(self, shape: Shape) -> int:
        """What one token takes in the layers that keep them all."""
        whole = (m for m in shape.stateful if (self.ring_size(m) or self.context) >= self.context)
        return sum(map(self._slot_bytes, whole))

    def state_bytes(self, shape: Shape, tokens: int) -> int:
        return sum(self._slot_bytes(m) * min(tokens, self.ring_size(m) or tokens) for m in shape.stateful)

    def _slot_bytes(self, mixer: Attention | ShortConv) -> int:
        if isinstance(mixer, ShortConv):
            return mixer.channels * (4 if self.kv == "f32" else 2)
        size, scale = {"f32": (4, 0), "f16": (2, 0), "int8": (1, 1)}[self.kv]
        return 2 * mixer.kv_heads * (size * mixer.head_dim + scale)

    @property
    def mask_bytes(self) -> int:
        return 4 * max(PREFILL_LENGTHS) * self.slots


class CpuForm(Form):
    runs_on, reads_whole_cache, widens_fp16 = "cpu", False, True
    rounds_inputs = True

    @classmethod
    def precision(cls, shape: Shape, rounded: bool, activations: str | None) -> Precision:
        # A bias can make every key many times larger than what tells keys apart, and int8 would round that away.
        biased_keys = any(b.inputs.linears[-1].bias for b in shape.blocks if isinstance(b.mixer, Attention))
        return "f32" if not rounded else "f16" if biased_keys else "int8"

    @cached_property
    def slots(self) -> int:
        """Whole tiles, with room for the padding of a prefill that ends at the cap."""
        return -(-(self.context + min(PREFILL_LENGTHS)) // TILE) * TILE

    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """An index past the end of a table makes the runtime return an error."""
        return x * x.graph.gather(x.graph.constant([1]), lost)

    @property
    def filter_precision(self) -> Precision:
        return "f32" if self.kv == "f32" else "f16"

    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter:
        return TiledAttention(spec, new, self.kv)

    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        multiplied = [linear for projection in shape.projections for linear in projection.linears]
        kept_fp16 = sum(size for m in multiplied if (size := stored[m.weight]) == 2 * m.rows * m.columns)
        looked_up = min(stored[shape.embedding.weight], LOOKED_UP_BYTES)
        return read_bytes + kept_fp16 + looked_up + self.state_bytes(shape, self.slots) + self.mask_bytes


class GpuForm(Form):
    """The graph declares a float32 cache. With fp16 activations, the runtime narrows that too, and `kv` is f16."""

    runs_on, reads_whole_cache, widens_fp16 = "gpu,cpu", True, False
    rounds_inputs = False

    @classmethod
    def precision(cls, shape: Shape, rounded: bool, activations: str | None) -> Precision:
        return "f16" if activations == "fp16" else "f32"

    @cached_property
    def slots(self) -> int:
        """At load, the runtime replaces a prime length, and its multiples, with the cap that the app asks for."""
        sizes = {size for dims in self.sizes for size in dims}
        primes = (n for n in itertools.count(self.context + 1) if all(n % d for d in range(2, n)))
        return next(n for n in primes if all(size % n for size in sizes))

    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """A GPU's kernels can't return an error, so every token gets the same logit and the reply is no text at all."""
        return x * (1 - lost).cast("float32")

    @property
    def filter_precision(self) -> Precision:
        return "f32"

    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter:
        return WholeAttention(spec, new)

    def rms_norm(self, x: Tensor, gain: Tensor, norm: Norm) -> Tensor:
        """Spelled out in operators, the squares overflow float16 without an error. The GPU's own kernel is safe."""
        body, (inner, gains) = x.graph.subgraph(norm.name, [x, gain])
        body.returns(super().rms_norm(inner, gains, norm))
        return x.graph.composite("odml.rms_norm", {"epsilon": norm.eps}, body, x, gain)

    def rope_cos_sin(self, positions: Tensor, rope: Rope, head_dim: int) -> list[Tensor]:
        if self.kv != "f16":
            return super().rope_cos_sin(positions, rope, head_dim)
        # float16 can't hold an angle, nor even a position past 2048, so they are looked up. The extra row keeps the
        # tables' length from being the prime that the runtime replaces.
        g, frequencies = positions.graph, rope.frequencies(head_dim)
        angles = np.arange(self.slots + 1, dtype=np.float32)[:, None] * frequencies
        tables = (g.constant(function(angles) * rope.magnitude) for function in (np.cos, np.sin))
        return [g.gather(table, positions).reshape(1, -1, 1, len(frequencies)) for table in tables]

    def table_bytes(self, shape: Shape) -> int:
        widths = {spec.rope: spec.rope.width(spec.head_dim) for spec in shape.attentions if spec.rope}
        return 4 * (self.slots + 1) * sum(widths.values()) * (self.kv == "f16")

    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        """It holds every weight, a second cache to write to, and a prefill's scores before and after the softmax."""
        scores = (
            2
            * 4
            * LONGEST_STEP
            * max((spec.heads * (self.ring_size(spec) or self.slots) for spec in shape.attentions), default=0)
        )
        return sum(stored.values()) + 2 * self.state_bytes(shape, self.slots) + self.mask_bytes + scores


FORMS: dict[str, type[Form]] = {"cpu": CpuForm, "gpu": GpuForm}
