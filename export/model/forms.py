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
from mobilize.export.architecture.shape import Attention, Linear, Norm, Shape, ShortConv
from mobilize.export.litert.graph import Dims, Tensor
from mobilize.export.litert.matrix import Format, stored_bytes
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

    runs_on: ClassVar[str]  # the backends that the bundle declares
    reads_whole_cache: ClassVar[bool]
    rounds_inputs: ClassVar[bool]  # whether activations are rounded to int8 before a product with integer weights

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
        """The slots in the ring of a layer that looks back over a window. None if the layer keeps every position."""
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
        """Pass `x` on, unless `lost` is 1. Then make the step fail in a way that nobody can take for an answer."""

    @abstractmethod
    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter: ...

    @abstractmethod
    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        """The RAM that the weights, the cache and a prefill take. `stored` has the bytes of each matrix."""

    @property
    def filter_precision(self) -> Precision:
        """The precision in which the graph stores a convolution's earlier inputs."""
        return "f32"

    def rms_norm(self, x: Tensor, gain: Tensor, norm: Norm) -> Tensor:
        return x * x.graph.unary("RSQRT", x.graph.reduce("MEAN", x * x) + norm.eps) * gain

    def rope_cos_sin(self, positions: Tensor, rope: Rope, head_dim: int) -> list[Tensor]:
        """The cosine and the sine of each token's angles, as [1, T, 1, pairs]."""
        angles = positions.reshape(1, -1, 1, 1).cast("float32") * rope.frequencies(head_dim)
        return [positions.graph.unary(name, angles) * rope.magnitude for name in ("COS", "SIN")]

    def read_bytes(self, linear: Linear, format: Format) -> int:
        """The bytes that one product with this matrix reads from memory."""
        return stored_bytes(linear.rows, linear.columns, format)

    def file_bytes(self, shape: Shape) -> int:
        return 0

    def token_bytes(self, shape: Shape) -> int:
        """The bytes of state that one token adds, in the layers that keep every position."""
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
    runs_on = "cpu"
    reads_whole_cache = False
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
        """Index a table of one entry by `lost`. An index past its end makes the runtime return an error."""
        return x * x.graph.gather(x.graph.constant([1]), lost)

    @property
    def filter_precision(self) -> Precision:
        return "f32" if self.kv == "f32" else "f16"

    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter:
        return TiledAttention(spec, new, self.kv)

    def read_bytes(self, linear: Linear, format: Format) -> int:
        return super().read_bytes(linear, "fp32" if format == "fp16" else format)  # XNNPACK widens fp16 at load

    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        multiplied = [linear for projection in shape.projections for linear in projection.linears]
        kept_fp16 = sum(size for m in multiplied if (size := stored[m.weight]) == 2 * m.rows * m.columns)
        looked_up = min(stored[shape.embedding.weight], LOOKED_UP_BYTES)
        return read_bytes + kept_fp16 + looked_up + self.state_bytes(shape, self.slots) + self.mask_bytes


class GpuForm(Form):
    """The graph declares a float32 cache. With fp16 activations, the runtime narrows that too, and `kv` is f16."""

    runs_on = "gpu,cpu"
    reads_whole_cache = True
    rounds_inputs = False

    @classmethod
    def precision(cls, shape: Shape, rounded: bool, activations: str | None) -> Precision:
        return "f16" if activations == "fp16" else "f32"

    @cached_property
    def slots(self) -> int:
        """A prime that divides no tensor's size: at load, the runtime replaces it with the cap that the app sets."""
        sizes = {size for dims in self.sizes for size in dims}
        primes = (n for n in itertools.count(self.context + 1) if all(n % d for d in range(2, n)))
        return next(n for n in primes if all(size % n for size in sizes))

    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """Make every logit zero, so that the reply is no text at all. A GPU's kernels can't return an error."""
        return x * (1 - lost).cast("float32")

    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter:
        return WholeAttention(spec, new)

    def rms_norm(self, x: Tensor, gain: Tensor, norm: Norm) -> Tensor:
        """Use the GPU's own kernel, since with separate operators the squares overflow float16 without an error."""
        body, (inner, gains) = x.graph.subgraph(norm.name, [x, gain])
        body.returns(super().rms_norm(inner, gains, norm))
        return x.graph.composite("odml.rms_norm", {"epsilon": norm.eps}, body, x, gain)

    def rope_cos_sin(self, positions: Tensor, rope: Rope, head_dim: int) -> list[Tensor]:
        if self.kv != "f16":
            return super().rope_cos_sin(positions, rope, head_dim)
        # float16 can't hold an angle, nor even a position past 2048, so they are looked up. The extra row keeps the
        # tables' length from being the prime that the runtime replaces.
        g = positions.graph
        frequencies = rope.frequencies(head_dim)
        angles = np.arange(self.slots + 1, dtype=np.float32)[:, None] * frequencies
        tables = (g.constant(function(angles) * rope.magnitude) for function in (np.cos, np.sin))
        return [g.gather(table, positions).reshape(1, -1, 1, len(frequencies)) for table in tables]

    def file_bytes(self, shape: Shape) -> int:
        widths = {spec.rope: spec.rope.width(spec.head_dim) for spec in shape.attentions if spec.rope}
        return 4 * (self.slots + 1) * sum(widths.values()) * (self.kv == "f16")

    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        """The GPU holds every weight, a second cache to write to, and a prefill's scores before and after softmax."""
        per_token = max((spec.heads * (self.ring_size(spec) or self.slots) for spec in shape.attentions), default=0)
        scores = 2 * 4 * LONGEST_STEP * per_token
        return sum(stored.values()) + 2 * self.state_bytes(shape, self.slots) + self.mask_bytes + scores


FORMS: dict[str, type[Form]] = {"cpu": CpuForm, "gpu": GpuForm}
