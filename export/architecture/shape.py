"""A decoder described layer by layer. `families` writes these specs, and the rest of export follows them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from mobilize.export.architecture.rope import Rope
from mobilize.export.arrays import Floats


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
    offset: float = 0
    multiplier: float = 1

    def gain(self, stored: Floats) -> Floats:
        return (stored + self.offset) * self.multiplier


@dataclass(frozen=True)
class Projection:
    """The matrices that read one input, and the norm that comes before them."""

    linears: tuple[Linear, ...]
    norm: Norm | None = None


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None  # how many tokens a query sees, if the attention slides


@dataclass(frozen=True)
class ShortConv(Module):
    """Mixes three inputs as c * convolve(b * x), where each channel has its own causal filter."""

    channels: int
    window: int  # the filter's length
    bias: str | None = None


@dataclass(frozen=True)
class GatedMlp:
    """Mixes two inputs as activation(gate) * up."""

    activation: str


@dataclass(frozen=True)
class Block:
    """Half of a layer: x + multiplier * output_norm(output(mixer(inputs(x))))."""

    layer: int
    inputs: Projection  # a matrix for each of the mixer's inputs, or one fused matrix for them all
    mixer: Attention | ShortConv | GatedMlp
    output: Projection
    q_norm: Norm | None = None  # of each attention head
    k_norm: Norm | None = None
    output_norm: Norm | None = None
    multiplier: float = 1

    @property
    def norms(self) -> list[Norm]:
        return [norm for norm in (self.inputs.norm, self.q_norm, self.k_norm, self.output_norm) if norm]

    @property
    def widths(self) -> list[int]:
        """The channels of each of the mixer's inputs."""
        mixed = self.output.linears[0].columns
        if isinstance(self.mixer, Attention):
            return [mixed, *[self.mixer.kv_heads * self.mixer.head_dim] * 2]
        return [mixed] * (3 if isinstance(self.mixer, ShortConv) else 2)


@dataclass(frozen=True)
class Shape:
    architecture: str
    max_context: int
    embedding: Linear
    blocks: tuple[Block, ...]
    norm: Norm
    lm_head: Linear  # the checkpoint lacks it if `tied`
    tied: bool
    embedding_multiplier: float = 1
    # For a checkpoint that holds more than the decoder: pairs of a prefix of tensors' names in the checkpoint, and the
    # prefix that replaces it here. None leaves those tensors out.
    prefixes: tuple[tuple[str, str | None], ...] = ()

    def capped(self, context: int) -> "Shape":
        """The model as a bundle with this cap runs it. Only LongRoPE depends on the cap."""

        def capped(block: Block) -> Block:
            if isinstance(mixer := block.mixer, Attention) and mixer.rope:
                return replace(block, mixer=replace(mixer, rope=mixer.rope.for_length(context)))
            return block

        return replace(self, blocks=tuple(map(capped, self.blocks)))

    @property
    def short_context(self) -> int:
        """For a model with LongRoPE, the largest cap that takes its short factors."""
        return min(spec.rope.original_max_position_embeddings for spec in self.attentions if spec.rope)

    @property
    def exact_context(self) -> int:
        """The largest cap at which a bundle computes every chat as the original model does."""
        return self.max_context if self.capped(self.max_context) == self else self.short_context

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
    def stateful(self) -> list[Attention | ShortConv]:
        """The mixers that depend on earlier tokens."""
        return [block.mixer for block in self.blocks if not isinstance(block.mixer, GatedMlp)]

    @cached_property
    def projections(self) -> list[Projection]:
        return [*(projection for block in self.blocks for projection in (block.inputs, block.output)), self.head]

    @property
    def block_matrices(self) -> list[Linear]:
        """Every matrix but the embedding and the head."""
        return [linear for projection in self.projections[:-1] for linear in projection.linears]

    @cached_property
    def matrices(self) -> dict[str, Linear]:
        """Every matrix, by the name of its weight tensor."""
        linears = [self.embedding, *(linear for projection in self.projections for linear in projection.linears)]
        return {linear.weight: linear for linear in linears}

    @cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The size of every tensor that the checkpoint holds, by name."""
        norms = [*(norm for block in self.blocks for norm in block.norms), self.norm]
        filters = [mixer for mixer in self.stateful if isinstance(mixer, ShortConv)]
        return {
            **{name: (linear.rows, linear.columns) for name, linear in self.matrices.items()},
            **{linear.bias: (linear.rows,) for linear in self.matrices.values() if linear.bias},
            **{norm.weight: (norm.size,) for norm in norms},
            **{conv.weight: (conv.channels, 1, conv.window) for conv in filters},
            **{conv.bias: (conv.channels,) for conv in filters if conv.bias},
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))
