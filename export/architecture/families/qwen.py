"""Qwen2, with biases on queries, keys and values, and Qwen3, with a norm on each query and key head."""

from dataclasses import replace

from pydantic import PositiveInt

from mobilize.export.architecture.families.base import Family


class Qwen2(Family):
    ARCHITECTURE = "Qwen2ForCausalLM"

    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 32
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    def biased(self) -> list[str]:
        return ["q_proj", "k_proj", "v_proj"]

    def window(self, layer: int) -> int | None:
        slides = self.slides(layer) if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3(Qwen2):
    ARCHITECTURE = "Qwen3ForCausalLM"
    ATTENTION = replace(Family.ATTENTION, head_norms=("self_attn.q_norm", "self_attn.k_norm"))

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def biased(self) -> list[str]:
        return ["q_proj", "k_proj", "v_proj", "o_proj"] * self.attention_bias
