"""LFM2: short convolutions in place of attention in most layers."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from mobilize.export.architecture.families.base import Family, Names
from mobilize.export.architecture.shape import Block, Norm, Shape, ShortConv

MAX_FILTER = 32
HEAD_NORMS = ("self_attn.q_layernorm", "self_attn.k_layernorm")
CONVOLUTION = Names("operator_norm", ("conv.in_proj",), "conv.out_proj")


class Lfm2(Family):
    ARCHITECTURE = "Lfm2ForCausalLM"
    INERT_KEYS = r"block_(dim|norm_eps|use_\w+|\w+_init_scale)|conv_(dim\w*|use_\w+)|num_heads|use_pos_enc|theta"
    ATTENTION = Names("operator_norm", Family.ATTENTION.inputs, "self_attn.out_proj", HEAD_NORMS)
    MLP = Names("ffn_norm", ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2")

    max_position_embeddings: PositiveInt = 128000
    num_key_value_heads: PositiveInt | None = 8
    tie_word_embeddings: bool = True
    rope_theta: PositiveFloat | None = 1_000_000
    norm_eps: PositiveFloat = 1e-5
    conv_bias: bool = False
    conv_L_cache: Annotated[int, Field(ge=2, le=MAX_FILTER)] = 3
    block_multiple_of: PositiveInt = 256
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_auto_adjust_ff_dim: bool = True
    full_attn_idxs: list[int] | None = None
    layer_types: list[str] | None = None

    @classmethod
    def decoder_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Rename the keys that have older names. If a config has both, the older one wins, as in transformers."""
        older = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
        renamed = {new: config[old] for old, new in older.items() if old in config}
        return {key: value for key, value in config.items() if key not in older} | renamed

    def shape(self) -> Shape:
        return replace(super().shape(), norm=self.norm("model.embedding_norm"))

    def attention_block(self, layer: int) -> Block:
        if self.attends(layer):
            return super().attention_block(layer)
        name = f"model.layers.{layer}.conv.conv"
        conv = ShortConv(name, self.hidden_size, self.conv_L_cache, f"{name}.bias" if self.conv_bias else None)
        return self.block(layer, CONVOLUTION, conv, [self.hidden_size] * 3)

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.full_attn_idxs is None or layer in self.full_attn_idxs
        return bool(self.of_layer("layer_types", layer, ("full_attention", "conv")) == "full_attention")

    def mlp_width(self) -> int:
        width = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if self.block_ffn_dim_multiplier is not None:
                width = int(self.block_ffn_dim_multiplier * width)
                width += -width % self.block_multiple_of
        return width

    def biased(self) -> list[str]:
        return ["conv.in_proj", "conv.out_proj"] * self.conv_bias

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        return replace(super().norm(module, layer, size), eps=self.norm_eps)
