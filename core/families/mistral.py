"""Mistral: a sliding window in every layer."""

from pydantic import PositiveInt

from mobilize.families.base import Family


class Mistral(Family):
    ARCHITECTURE = "MistralForCausalLM"

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window
