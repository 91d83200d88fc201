"""LFM2: short convolutions in place of attention in most layers."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from mobilize.export.architecture.families.base import Family
from mobilize.export.architecture.shape import Block, Norm, Projection, Shape, ShortConv

MAX_FILTER = 32


class Lfm2(Family):
    ARCHITECTURE = "Lfm2ForCausalLM"
    INERT_KEYS = r"block_(dim|norm_eps|use_\w+|\w+_init_scale)|conv_(dim\w*|use_\w+)|num_heads|use_pos_enc|theta"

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
        norm = self.norm("operator_norm", layer)
        if not self.attends(layer):
            hidden = self.hidden_size
            name = f"model.layers.{layer}.conv.conv"
            conv = ShortConv(name, hidden, self.conv_L_cache, f"{name}.bias" if self.conv_bias else None)
            inputs = self.linear(layer, "conv.in_proj", 3 * hidden, hidden)
            output = self.linear(layer, "conv.out_proj", hidden, hidden)
            return Block(layer, Projection((inputs,), norm), conv, Projection((output,)))
        block = super().attention_block(layer)
        output = replace(block.output.linears[0], name=f"model.layers.{layer}.self_attn.out_proj")
        q, k = (self.norm(f"self_attn.{name}_layernorm", layer, self.attention(layer).head_dim) for name in "qk")
        return replace(block, inputs=replace(block.inputs, norm=norm), output=Projection((output,)), q_norm=q, k_norm=k)

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.full_attn_idxs is None or layer in self.full_attn_idxs
        return bool(self.of_layer("layer_types", layer, ("full_attention", "conv")) == "full_attention")

    def mlp_block(self, layer: int) -> Block:
        width, hidden = self.intermediate_size, self.hidden_size
        if self.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if self.block_ffn_dim_multiplier is not None:
                width = int(self.block_ffn_dim_multiplier * width)
                width += -width % self.block_multiple_of
        inputs = tuple(self.linear(layer, f"feed_forward.{name}", width, hidden) for name in ("w1", "w3"))
        output = Projection((self.linear(layer, "feed_forward.w2", hidden, width),))
        return Block(layer, Projection(inputs, self.norm("ffn_norm", layer)), self.mlp(), output)

    def biased(self) -> list[str]:
        return ["in_proj", "out_proj"] * self.conv_bias

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        return replace(super().norm(module, layer, size), eps=self.norm_eps)
