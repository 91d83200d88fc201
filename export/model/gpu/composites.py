"""The GPU backend's own kernels for a block's arithmetic. Each has a decomposition, which the CPU runs in its place."""

import math
from typing import NamedTuple

import numpy as np

from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Shape
from mobilize.export.arrays import Floats
from mobilize.export.litert.graph import Tensor
from mobilize.export.model import arithmetic

LANES = 4  # a kernel reads channels in groups of this many
# The kernel for heads always applies RMSNorm. With this gain and its square as epsilon, that changes nothing.
_NEUTRAL_GAIN = 2.0**15


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """With separate operators, the squares overflow float16 without an error."""
    return x.graph.composite(
        "odml.rms_norm", {"epsilon": eps}, [x, gain], lambda x, gain: [arithmetic.rms_norm(x, gain, eps)]
    )[0]


def times(x: Tensor, matrix: Floats) -> Tensor:
    """x @ matrix.T. A Mali would lay out the float weights of a FULLY_CONNECTED anew at every step."""
    return x.graph.matmul(x, x.graph.constant(np.ascontiguousarray(matrix.T)))


def gated(both: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, from a tensor whose halves are those two."""
    width = both.shape[-1] // 2

    def spelled_out(x: Tensor) -> list[Tensor]:
        return [arithmetic.activate(x[..., :width], activation) * x[..., width:]]

    if width % LANES:
        return spelled_out(both)[0]
    attributes = {"gate_size": width, "activation": {"silu": "silu", "gelu": "gelu_tanh"}[activation]}
    return both.graph.composite("odml.swiglu", attributes, [both], spelled_out)[0]


class HeadNorms(NamedTuple):
    query_gain: Floats
    key_gain: Floats
    eps: float


def kernel_turns(rope: Rope) -> bool:
    """Whether `split_heads` can apply this RoPE."""
    return rope.rope_type in ("default", "linear") and rope.partial_rotary_factor == 1


def other_ropes(shape: Shape) -> dict[Rope, int]:
    """Those that it can't, each with its size of head."""
    return {spec.rope: spec.head_dim for spec in shape.attentions if spec.rope and not kernel_turns(spec.rope)}


def split_heads(
    qkv: Tensor, positions: Tensor, spec: Attention, norms: HeadNorms | None, rope: Rope | None
) -> list[Tensor]:
    """Cut [1, T, channels] into scaled queries, keys and values, each [1, heads, T, D], and apply norms and RoPE.

    `positions` is [1, 1, T, 1].
    """
    g, size = qkv.graph, spec.head_dim
    neutral = np.full(size, _NEUTRAL_GAIN, np.float32)
    query_gain, key_gain, eps = norms or (neutral, neutral, _NEUTRAL_GAIN**2)
    heads = [spec.heads, spec.kv_heads, spec.kv_heads]

    def spelled_out(x: Tensor, at: Tensor, *gains: Tensor) -> list[Tensor]:
        every = x.reshape(1, x.shape[1], -1, size).transpose(0, 2, 1, 3)
        *turned, v = (every.narrow(1, sum(heads[:index]), count) for index, count in enumerate(heads))
        if norms:
            turned = [arithmetic.rms_norm(part, gain, eps) for part, gain in zip(turned, gains, strict=True)]
        else:
            turned[0] = turned[0] * spec.scale
        if rope:
            angles = arithmetic.Angles.at(at, rope, size)
            turned = [angles.turn(part) for part in turned]
        return [*turned, v]

    inputs = [qkv, positions, g.constant(query_gain * spec.scale), g.constant(key_gain)]
    # The kernel sums a head's squares by halving, so a norm needs a power of two.
    if size % (2 * LANES) or (norms and not math.log2(size).is_integer()):
        return spelled_out(*inputs)
    slowed = (rope.factor or 1) if rope and rope.rope_type == "linear" else 1
    attributes = {"num_heads": spec.heads, "num_kv_heads": spec.kv_heads, "head_dim": size, "epsilon": eps}
    attributes |= {"min_timescale": float(slowed), "max_timescale": slowed * float(rope.rope_theta if rope else 1)}
    attributes |= {"proportion": float(bool(rope)), "has_v_norm": False}
    return g.composite("odml.qkv_norm_rope", attributes, inputs, spelled_out, variant=spec.scale)
