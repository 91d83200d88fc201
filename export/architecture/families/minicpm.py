"""MiniCPM and MiniCPM4: Llama with three multipliers, as in the modeling_minicpm.py that OpenBMB publishes with them.

transformers has no class for these models, and mobilize never runs a checkpoint's own code.
"""

from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from mobilize.export.architecture.families.base import with_multipliers
from mobilize.export.architecture.families.llama import Llama
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Shape


class MiniCPM(Llama):
    ARCHITECTURE = "MiniCPMForCausalLM"
    INERT_KEYS = "auto_map|mup_denominator"
    IN_TRANSFORMERS = False

    tie_word_embeddings: bool = True
    scale_emb: PositiveFloat = 1
    scale_depth: PositiveFloat = 1
    dim_model_base: PositiveInt = 1
    num_experts: NonNegativeInt | None = None
    sparse_config: dict[str, Any] | None = None

    def shape(self) -> Shape:
        self.refuse_if_set("num_experts", "sparse_config")
        residual = self.scale_depth / self.num_hidden_layers**0.5
        return with_multipliers(super().shape(), self.scale_emb, residual, self.dim_model_base / self.hidden_size)

    def rope(self, layer: int) -> Rope | None:
        """MiniCPM chooses LongRoPE's factors once, for its longest text, and not by each text's length."""
        rope = super().rope(layer)
        return rope and rope.for_length(self.max_position_embeddings)
