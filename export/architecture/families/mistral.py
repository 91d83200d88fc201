"""Mistral: a sliding window in every layer or, as in Ministral, in those that `layer_types` names."""

from pydantic import PositiveInt

from mobilize.export.architecture.families.base import Family


class Mistral(Family):
    ARCHITECTURE = "MistralForCausalLM"

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if not self.layer_types or self.slides(layer) else None
