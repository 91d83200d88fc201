"""Phi-3 and Phi-4-mini: fused matrices, RoPE on part of each head, and LongRoPE."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from mobilize.export.architecture.families.base import Family


class Phi3(Family):
    ARCHITECTURE = "Phi3ForCausalLM"
    INERT_KEYS = "auto_map|resid_pdrop|embd_pdrop|full_attn_mod|interpolate_factor"
    PARTIAL_ROPE = True
    ATTENTION = replace(Family.ATTENTION, inputs=("self_attn.qkv_proj",))
    MLP = replace(Family.MLP, inputs=("mlp.gate_up_proj",))

    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def rope_settings(self, layer: int) -> dict[str, Any]:
        """Read `su` and `yarn` as LongRoPE, which the first Phi-3 models called by those names."""
        settings = super().rope_settings(layer)
        older = settings.get("rope_type", settings.get("type")) in ("su", "yarn")
        return settings | {"rope_type": "longrope"} if older else settings
