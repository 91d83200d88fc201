"""Rotary position frequencies, with the scalings that transformers calls linear, llama3 and yarn.

RoPE: Su et al., arXiv 2104.09864. YaRN: Peng et al., arXiv 2309.00071.
"""

import math

import numpy as np

from mobilize.export.quantize import Floats
from mobilize.shape import Rope


def frequencies(rope: Rope, head_dim: int) -> Floats:
    """Radians per position, for each pair of a head's channels."""
    pairs = np.arange(head_dim // 2)
    plain = rope.rope_theta ** (-2 * pairs / head_dim)
    trained = rope.original_max_position_embeddings
    # How far each frequency is slowed by the factor: 0 is not at all, 1 is in full.
    slowed = np.full(len(pairs), float(rope.rope_type == "linear"))
    if rope.rope_type == "llama3":
        assert rope.low_freq_factor is not None
        assert rope.high_freq_factor is not None
        turns = trained * plain / math.tau
        slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
    elif rope.rope_type == "yarn":
        first, last = (
            head_dim * math.log(trained / (turns * math.tau)) / (2 * math.log(rope.rope_theta))
            for turns in (rope.beta_fast or 32, rope.beta_slow or 1)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = ((pairs - first) / ((last - first) or 0.001)).clip(0, 1)
    return np.asarray(plain * (1 - slowed + slowed / (rope.factor or 1)), np.float32)


def magnitude(rope: Rope) -> float:
    """What the rotation multiplies queries and keys by."""
    if rope.rope_type != "yarn":
        return 1.0

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor or 1, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    return gain(rope.mscale) / gain(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else gain(1)
