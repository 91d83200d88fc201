"""A decoder described layer by layer. `mobilize.families` writes these specs, and the rest of export follows them."""

import math
from dataclasses import dataclass
from functools import cached_property

from mobilize.rope import Rope


@dataclass(frozen=True)
class Module:
    name: str  # in the checkpoint

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"


@dataclass(frozen=True)
class Linear(Module):
    rows: int
    columns: int
    bias: str | None = None  # the name of its tensor


@dataclass(frozen=True)
class Norm(Module):
    """RMSNorm."""

    size: int
    eps: float


@dataclass(frozen=True)
class Projection:
    """The matrices that read one input, and the norm that comes before them."""

    linears: tuple[Linear, ...]
    norm: Norm | None = None


@dataclass(frozen=True)
class Attention:
    """Mixes queries, keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: Rope
    window: int | None = None  # how many tokens a query sees, if the attention slides


@dataclass(frozen=True)
class GatedMlp:
    """Mixes two inputs as activation(gate) * up."""

    activation: str


@dataclass(frozen=True)
class Block:
    """Half of a layer: x + multiplier * output(mixer(inputs(x)))."""

    layer: int
    inputs: Projection
    mixer: Attention | GatedMlp
    output: Projection
    q_norm: Norm | None = None  # of each attention head
    k_norm: Norm | None = None
    multiplier: float = 1

    @property
    def norms(self) -> list[Norm]:
        return [norm for norm in (self.inputs.norm, self.q_norm, self.k_norm) if norm]


@dataclass(frozen=True)
class Shape:
    architecture: str
    max_context: int
    embedding: Linear
    blocks: tuple[Block, ...]
    norm: Norm
    lm_head: Linear  # the checkpoint lacks it if `tied`
    tied: bool

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def hidden(self) -> int:
        return self.embedding.columns

    @property
    def layers(self) -> int:
        return self.blocks[-1].layer + 1

    @property
    def head(self) -> Projection:
        return Projection((self.embedding if self.tied else self.lm_head,), self.norm)

    @property
    def attentions(self) -> list[Attention]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]

    @property
    def window(self) -> int | None:
        """The shortest sliding window of any layer."""
        return min((attention.window for attention in self.attentions if attention.window), default=None)

    @property
    def limit(self) -> int:
        """The largest cap that a graph without sliding attention can take."""
        return min(self.max_context, self.window or self.max_context)

    @cached_property
    def projections(self) -> list[Projection]:
        return [*(projection for block in self.blocks for projection in (block.inputs, block.output)), self.head]

    @cached_property
    def matrices(self) -> dict[str, Linear]:
        """By the name of their weights."""
        linears = [self.embedding, *(linear for projection in self.projections for linear in projection.linears)]
        return {linear.weight: linear for linear in linears}

    @cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The size of every tensor that the checkpoint holds, by name."""
        norms = [*(norm for block in self.blocks for norm in block.norms), self.norm]
        return {
            **{name: (linear.rows, linear.columns) for name, linear in self.matrices.items()},
            **{linear.bias: (linear.rows,) for linear in self.matrices.values() if linear.bias},
            **{norm.weight: (norm.size,) for norm in norms},
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))
