"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from pydantic import PositiveFloat, PositiveInt

from mobilize.export.architecture.families.llama import Llama
from mobilize.export.architecture.rope import Rope


class SmolLM3(Llama):
    ARCHITECTURE = "SmolLM3ForCausalLM"
    INERT_KEYS = "max_window_layers"

    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 4
    tie_word_embeddings: bool = True
    rope_theta: PositiveFloat | None = 2_000_000
    no_rope_layers: list[int] | None = None  # despite the name, 1 marks a layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: list[str] | None = None

    def rope(self, layer: int) -> Rope | None:
        listed = self.no_rope_layers is not None
        turns = self.of_layer("no_rope_layers", layer, (0, 1)) if listed else (layer + 1) % self.no_rope_layer_interval
        return super().rope(layer) if turns else None

    def window(self, layer: int) -> int | None:
        slides = self.slides(layer) if self.layer_types else self.use_sliding_window and not self.rope(layer)
        return self.sliding_window if slides else None
