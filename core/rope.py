"""Rotary position embedding, with the scalings that transformers calls linear, llama3 and yarn.

RoPE: Su et al., arXiv 2104.09864. YaRN: Peng et al., arXiv 2309.00071.
"""

import math

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from mobilize.arrays import Floats

# The keys that each kind of scaling requires.
REQUIRED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class Rope(BaseModel, frozen=True):
    """The fields have transformers' names and defaults."""

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def frequencies(self, head_dim: int) -> Floats:
        """Radians per position, for each pair of a head's channels."""
        pairs = np.arange(head_dim // 2)
        plain = self.rope_theta ** (-2 * pairs / head_dim)
        trained = self.original_max_position_embeddings
        # How far each frequency is slowed by the factor: 0 is not at all, 1 is in full.
        slowed = np.full(len(pairs), float(self.rope_type == "linear"))
        if self.rope_type == "llama3":
            assert self.low_freq_factor is not None
            assert self.high_freq_factor is not None
            slowed = np.interp(trained * plain / math.tau, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        elif self.rope_type == "yarn":
            first, last = (
                head_dim * math.log(trained / (periods * math.tau)) / (2 * math.log(self.rope_theta))
                for periods in (self.beta_fast or 32, self.beta_slow or 1)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            slowed = ((pairs - first) / ((last - first) or 0.001)).clip(0, 1)
        return np.asarray(plain * (1 - slowed + slowed / (self.factor or 1)), np.float32)

    @property
    def magnitude(self) -> float:
        """What the rotation multiplies queries and keys by."""
        if self.rope_type != "yarn":
            return 1.0

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.factor or 1, 1))

        if self.attention_factor is not None:
            return self.attention_factor
        return gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)
