"""Granite 3, which is Llama with four multipliers, and the Granite 4 models that have neither experts nor Mamba."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from mobilize.export.architecture.families.base import with_multipliers
from mobilize.export.architecture.families.llama import Llama
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, Shape


class Granite(Llama):
    ARCHITECTURE = "GraniteForCausalLM"

    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    def shape(self) -> Shape:
        multipliers = self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling
        return with_multipliers(super().shape(), *multipliers)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.attention_multiplier)


class GraniteMoeHybrid(Granite):
    ARCHITECTURE = "GraniteMoeHybridForCausalLM"
    INERT_KEYS = r"mamba_\w+|time_step_\w+|\w*router_\w+|num_experts_per_tok|init_method|normalization_function"
    MLP = replace(Granite.MLP, inputs=("shared_mlp.input_linear",), output="shared_mlp.output_linear")

    shared_intermediate_size: PositiveInt = 1024
    num_local_experts: NonNegativeInt | None = 8
    position_embedding_type: str | None = None
    layer_types: list[str] | None = None  # without it, every layer is a Mamba

    @classmethod
    def decoder_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        older = {key: value for key, value in config.items() if key != "layers_block_type"}
        return {"layer_types": config.get("layers_block_type")} | older

    def attention_block(self, layer: int) -> Block:
        if self.layer_types is None:
            raise self.unsupported("layer_types", None)
        self.of_layer("layer_types", layer, ("attention", "full_attention"))
        return super().attention_block(layer)

    def mlp_block(self, layer: int) -> Block:
        self.refuse_if_set("num_local_experts")
        return super().mlp_block(layer)

    def mlp_width(self) -> int:
        return self.shared_intermediate_size

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self.position_embedding_type == "rope" else None
