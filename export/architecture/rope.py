"""Rotary position embedding, with the scalings that transformers calls linear, llama3, yarn and longrope.

RoPE: Su et al., arXiv 2104.09864. YaRN: Peng et al., arXiv 2309.00071. LongRoPE: Ding et al., arXiv 2402.13753.
"""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from mobilize.export.arrays import Floats

# The keys that each kind of scaling requires.
REQUIRED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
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
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1

    def for_length(self, tokens: int) -> Self:
        """This RoPE for a text of `tokens`. Past the trained length, LongRoPE uses its long factors for all of it."""
        is_long = tokens > self.original_max_position_embeddings
        return self.model_copy(update={"short_factor": self.long_factor}) if is_long else self

    def width(self, head_dim: int) -> int:
        """How many of a head's channels are turned, from the first."""
        return int(head_dim * self.partial_rotary_factor)

    def frequencies(self, head_dim: int) -> Floats:
        """Radians per position, for each pair of the channels that are turned."""
        pairs = np.arange((width := self.width(head_dim)) // 2)
        plain = self.rope_theta ** (-2 * pairs / width)
        if self.rope_type == "longrope":
            return np.asarray(plain / np.array(self.short_factor), np.float32)
        trained = self.original_max_position_embeddings
        # How far each frequency is slowed by the factor: 0 is not at all, 1 is in full.
        slowed = np.full(len(pairs), float(self.rope_type == "linear"))
        if self.rope_type == "llama3":
            assert self.low_freq_factor is not None
            assert self.high_freq_factor is not None
            slowed = np.interp(trained * plain / math.tau, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        elif self.rope_type == "yarn":
            first, last = (
                width * math.log(trained / (periods * math.tau)) / (2 * math.log(self.rope_theta))
                for periods in (self.beta_fast or 32, self.beta_slow or 1)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            slowed = ((pairs - first) / ((last - first) or 0.001)).clip(0, 1)
        return np.asarray(plain * (1 - slowed + slowed / (self.factor or 1)), np.float32)

    @property
    def magnitude(self) -> float:
        """What the rotation multiplies queries and keys by."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        stretch = math.log(max(self.factor or 1, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / math.log(max(self.original_max_position_embeddings, 2)))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * stretch) / (1 + 0.1 * self.mscale_all_dim * stretch)
        return 1 + 0.1 * stretch
