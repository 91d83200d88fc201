"""Llama, and the models that use its class, such as MiniCPM5 and SmolLM2."""

from pydantic import PositiveInt

from mobilize.export.architecture.families.base import Family


class Llama(Family):
    ARCHITECTURE = "LlamaForCausalLM"

    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def biased(self) -> list[str]:
        attention, mlp = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
        return attention * self.attention_bias + mlp * self.mlp_bias
