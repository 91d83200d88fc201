"""The decoder, defined once. The graph writer, calibration and the weights check each supply its few operations."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Protocol

from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, GatedMlp, Norm, Projection, ShortConv

Array = Any  # [batch, tokens, channels] in the operations' own type. It has +, *, `reshape` and [..., a:b].


class Operations(Protocol):
    def project(self, x: Array, projection: Projection) -> Sequence[Array]:
        """Apply the projection's norm, and then each of its matrices."""

    def norm(self, x: Array, norm: Norm) -> Array: ...

    def activate(self, x: Array, activation: str) -> Array: ...

    def rope(self, x: Array, rope: Rope) -> Array:
        """Rotate [batch, tokens, heads, head_dim] by each token's position."""

    def store(self, k: Array, v: Array, block: Block) -> Any:
        """Add the new tokens' keys and values to the block's cache, and return the cache."""

    def attend(self, q: Array, cache: Any, attention: Attention) -> Array:
        """From [batch, tokens, heads, head_dim] to [batch, tokens, heads * head_dim]."""

    def convolve(self, x: Array, conv: ShortConv) -> Array:
        """Filter each channel over the new tokens and those before them, and keep what later tokens will need."""


def run_block(ops: Operations, x: Array, block: Block) -> Array:
    (y,) = ops.project(mix(ops, ops.project(x, block.inputs), block), block.output)
    return add_output(ops, x, y, block)


def mix(ops: Operations, products: Sequence[Array], block: Block) -> Array:
    inputs = _parts(products, block)
    match block.mixer:
        case GatedMlp(activation):
            gate, up = inputs
            return ops.activate(gate, activation) * up
        case ShortConv() as conv:
            b, c, x = inputs
            return c * ops.convolve(b * x, conv)
        case Attention() as attention:
            q, k, v = inputs
            cache = _store(ops, k, v, block, attention)
            return ops.attend(_heads(ops, q, block.q_norm, attention), cache, attention)


def add_output(ops: Operations, x: Array, y: Array, block: Block) -> Array:
    y = ops.norm(y, block.output_norm) if block.output_norm else y
    return x + (y if block.multiplier == 1 else y * block.multiplier)


def update_state(ops: Operations, x: Array, block: Block) -> None:
    """Do only the part of a block that later tokens depend on."""
    if not isinstance(mixer := block.mixer, Attention):
        mix(ops, ops.project(x, block.inputs), block)
    elif len(linears := block.inputs.linears) == 1:
        _, k, v = _parts(ops.project(x, block.inputs), block)
        _store(ops, k, v, block, mixer)
    else:
        k, v = ops.project(x, replace(block.inputs, linears=linears[1:]))
        _store(ops, k, v, block, mixer)


def _parts(products: Sequence[Array], block: Block) -> Sequence[Array]:
    """The mixer's inputs, cut apart if one fused matrix made them."""
    if len(products) > 1:
        return products
    return [products[0][..., start:end] for start, end in pairwise(accumulate(block.widths, initial=0))]


def _store(ops: Operations, k: Array, v: Array, block: Block, attention: Attention) -> Any:
    k = _heads(ops, k, block.k_norm, attention)
    return ops.store(k, v.reshape(*k.shape), block)


def _heads(ops: Operations, x: Array, norm: Norm | None, attention: Attention) -> Array:
    x = x.reshape(*x.shape[:2], -1, attention.head_dim)
    x = ops.norm(x, norm) if norm else x
    return ops.rope(x, attention.rope) if attention.rope else x
