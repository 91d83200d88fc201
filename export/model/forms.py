"""The forms that a graph takes. Each holds all that is particular to one of the runtime's backends."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from mobilize.bundle.manifest import Precision
from mobilize.export.architecture.shape import Attention, Linear, Shape, ShortConv
from mobilize.export.arrays import Floats
from mobilize.export.litert.graph import Dims, Tensor
from mobilize.export.litert.matrix import Format, stored_bytes
from mobilize.export.model import arithmetic
from mobilize.export.model.attention import AttentionWriter, TiledAttention
from mobilize.export.model.filters import FilterInputs, GatheredFilterInputs
from mobilize.export.model.gpu import composites, in_place
from mobilize.export.model.positions import LONGEST_STEP, TILE, NewTokens, Read, Ring, rewound_too_far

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
    def guard_rings(self, rings: list[Ring], new: NewTokens, read: Read) -> tuple[Tensor | None, dict[str, Tensor]]:
        """`lost` for `stop_if`, which says that a rewind needs overwritten slots, and the state that tracks that."""

    @abstractmethod
    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """Pass `x` on, unless `lost` is 1. Then make the step fail in a way that nobody can take for an answer."""

    @abstractmethod
    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter: ...

    @abstractmethod
    def filter_inputs(self, ring: Ring, channels: int) -> FilterInputs: ...

    @abstractmethod
    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        """The RAM that the weights, the cache and a prefill take. `stored` has the bytes of each matrix."""

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return arithmetic.rms_norm(x, gain, eps)

    def rotate(self, x: Tensor, rotation: Floats) -> Tensor:
        return x.rotate_groups(rotation)

    def read_bytes(self, linear: Linear, format: Format) -> int:
        """The bytes that one product with this matrix reads from memory."""
        return stored_bytes(linear.rows, linear.columns, format)

    def file_bytes(self, shape: Shape) -> int:
        return 0

    def gpu_bytes(self, shape: Shape, stored: dict[str, int]) -> int:
        """The part of `working_bytes` that the GPU's driver holds."""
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
        return max(PREFILL_LENGTHS) * self.slots


class CpuForm(Form):
    runs_on = "cpu"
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

    def guard_rings(self, rings: list[Ring], new: NewTokens, read: Read) -> tuple[Tensor | None, dict[str, Tensor]]:
        return rewound_too_far(rings, read)

    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """Index a table of one entry by `lost`. An index past its end makes the runtime return an error."""
        return x * x.graph.gather(x.graph.constant([1]), lost)

    def filter_inputs(self, ring: Ring, channels: int) -> FilterInputs:
        return GatheredFilterInputs(ring, channels, "float32" if self.kv == "f32" else "float16")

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

    def guard_rings(self, rings: list[Ring], new: NewTokens, read: Read) -> tuple[Tensor | None, dict[str, Tensor]]:
        return in_place.rewound_too_far(rings, new, read)

    def stop_if(self, lost: Tensor, x: Tensor) -> Tensor:
        """Make every logit zero, so that the reply is no text at all. A GPU's kernels can't return an error."""
        return x * (1 - lost)

    def attention(self, spec: Attention, new: NewTokens) -> AttentionWriter:
        return in_place.InPlaceAttention(spec, new)

    def filter_inputs(self, ring: Ring, channels: int) -> FilterInputs:
        return in_place.InPlaceFilterInputs(ring, channels)

    def _slot_bytes(self, mixer: Attention | ShortConv) -> int:
        """A convolution's inputs are kept as values, beside keys that nothing reads."""
        return super()._slot_bytes(mixer) * (2 if isinstance(mixer, ShortConv) else 1)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return composites.rms_norm(x, gain, eps)

    def rotate(self, x: Tensor, rotation: Floats) -> Tensor:
        if len(rotation) == 1:
            return x
        return composites.times(x.reshape(1, -1, len(rotation)), rotation).reshape(*x.shape)

    def file_bytes(self, shape: Shape) -> int:
        return 4 * (self.slots + 1) * sum(rope.width(size) for rope, size in composites.other_ropes(shape).items())

    def working_bytes(self, shape: Shape, stored: dict[str, int], read_bytes: int) -> int:
        return self.gpu_bytes(shape, stored)

    def gpu_bytes(self, shape: Shape, stored: dict[str, int]) -> int:
        """The backend also sets aside room for each cache as an input, though it never uses that.

        For a prefill it needs the scores, or one matrix as floats. An Adreno holds the largest matrix twice and a Mali
        doesn't, so half of that counts.
        """
        size = 2 if self.kv == "f16" else 4
        scores = max((spec.heads * (self.ring_size(spec) or self.slots) for spec in shape.attentions), default=0)
        widened = max(sum(m.rows * m.columns for m in each.linears) for each in shape.projections[:-1])
        weights = sum(stored.values()) + max(stored.values()) // 2
        filters = {mixer for mixer in shape.stateful if isinstance(mixer, ShortConv)}
        pickers = sum((mixer.window - 1) * (self.ring_size(mixer) or 0) for mixer in filters)  # of their inputs
        prefill = size * (max(LONGEST_STEP * scores, widened) + LONGEST_STEP * pickers) + 2 * self.mask_bytes
        return weights + 2 * self.state_bytes(shape, self.slots) + prefill


FORMS: dict[str, type[Form]] = {"cpu": CpuForm, "gpu": GpuForm}
