"""Gemma 3: sliding windows with a RoPE of their own in most layers, and a norm before and after every block."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from mobilize.export.architecture.families.base import Family, Layers
from mobilize.export.architecture.shape import Attention, Norm, Shape


class Gemma3(Family):
    ARCHITECTURE = "Gemma3ForCausalLM"
    INERT_KEYS = "cache_implementation|_sliding_window_pattern"
    ACTIVATION_KEY = "hidden_activation"
    ATTENTION = replace(
        Family.ATTENTION, head_norms=("self_attn.q_norm", "self_attn.k_norm"), output_norm="post_attention_layernorm"
    )
    MLP = replace(Family.MLP, norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm")

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    layer_types: list[str] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None  # by the layer's type
    rope_theta: PositiveFloat | None = 1_000_000
    rope_local_base_freq: PositiveFloat = 10_000
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None

    def shape(self) -> Shape:
        self.refuse_if_set("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
        return replace(super().shape(), embedding_multiplier=self.hidden_size**0.5)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.query_pre_attn_scalar**-0.5)

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else bool((layer + 1) % self.sliding_window_pattern)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None

    def biased(self) -> list[str]:
        return ["q_proj", "k_proj", "v_proj", "o_proj"] * self.attention_bias

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        return replace(super().norm(module, layer, size), offset=1)

    def rope_settings(self, layer: int) -> dict[str, Any]:
        by_type = self.rope_parameters or {}
        if self.slides(layer):
            return {"rope_theta": self.rope_local_base_freq} | (by_type.get("sliding_attention") or {})
        scaling = {("rope_type" if key == "type" else key): value for key, value in (self.rope_scaling or {}).items()}
        return {"rope_theta": self.rope_theta} | (by_type.get("full_attention") or {}) | scaling


class Gemma3WithVision(Gemma3):
    """The 4B and larger models. Only the decoder is exported, so a bundle takes no images."""

    ARCHITECTURE = "Gemma3ForConditionalGeneration"

    # These configs leave out whatever equals the default.
    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: PositiveInt = 8

    @classmethod
    def decoder_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
        return text | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}

    def shape(self) -> Shape:
        """Add the prefixes of both sets of names under which transformers has saved these checkpoints."""
        vision = [f"{outer}{part}." for outer in ("", "model.") for part in ("vision_tower", "multi_modal_projector")]
        renamed = ("language_model.", ""), ("model.language_model.", "model.")
        return replace(super().shape(), prefixes=(*renamed, *((prefix, None) for prefix in vision)))
