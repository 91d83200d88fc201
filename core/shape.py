"""The shape of a Llama-family transformer, read from a checkpoint's config.json."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from mobilize.config import validate
from mobilize.errors import BadInputError

MAX_LAYERS = 512


class UnsupportedModelError(BadInputError):
    """A valid config that asks for something that `Shape` can't describe."""


class Rope(BaseModel, frozen=True):
    """Rotary position embedding, with transformers' names and defaults."""

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


# The keys that each kind of scaling can't do without.
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}

# What transformers assumes where a family's config.json is silent.
_FAMILIES: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": {"max_position_embeddings": 2048},
    "MistralForCausalLM": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "Qwen2ForCausalLM": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "Qwen3ForCausalLM": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}

# Keys that can't change the logits: labels, token ids (read with the tokenizer), and settings for training.
_INERT_KEYS = frozenset(
    """_name_or_path architectures attention_dropout bos_token_id chunk_size_feed_forward dtype eos_token_id id2label
    initializer_range is_encoder_decoder is_llama_config label2id model_type output_attentions output_hidden_states
    pad_token_id pretraining_tp problem_type return_dict torch_dtype transformers.js_config transformers_version
    use_cache""".split()  # noqa: SIM905
)
_ROPE_KEYS = ("rope_theta", "original_max_position_embeddings", "partial_rotary_factor")


class _Config(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    max_context: int
    window: int | None  # of sliding attention, in any layer
    tied: bool
    qk_norm: bool
    biased: frozenset[str]  # the projections that add a bias

    @property
    def limit(self) -> int:
        """The largest cap that a graph without sliding attention can take."""
        return min(self.max_context, self.window or self.max_context)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    def projections(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of each matrix in a layer."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint of this shape holds, by name."""
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.hidden,),
            "post_attention_layernorm.weight": (self.hidden,),
        }
        for name, size in self.projections().items():
            layer[f"{name}.weight"] = size
            if name in self.biased:
                layer[f"{name}.bias"] = size[:1]
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        return {
            "model.embed_tokens.weight": (self.vocabulary, self.hidden),
            **{f"model.layers.{index}.{name}": size for index in range(self.layers) for name, size in layer.items()},
            "model.norm.weight": (self.hidden,),
            **({} if self.tied else {"lm_head.weight": (self.vocabulary, self.hidden)}),
        }


def architecture_of(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    if isinstance(names, list) and names:
        return str(names[0])
    return f"{str(config.get('model_type', 'Unnamed')).capitalize()}ForCausalLM"


def unread_keys(config: dict[str, Any]) -> list[str]:
    """The options that are switched on in a config, and that neither `read_shape` nor transformers reads."""
    known = _INERT_KEYS.union(_Config.model_fields, _ROPE_KEYS)
    return sorted(key for key, value in config.items() if value and key not in known)


def read_shape(config: dict[str, Any], source: str) -> Shape:
    """Read the parsed config.json of `source`, as any version of transformers writes it."""
    family = architecture_of(config)
    if family not in _FAMILIES:
        raise UnsupportedModelError(f"{source} is a {family}; the direct writer covers {', '.join(_FAMILIES)}.")
    c = validate(_Config, {**_FAMILIES[family], **config}, f"config.json of {source}")
    if c.hidden_act not in ("silu", "swish"):
        raise _unsupported(source, "hidden_act", c.hidden_act)
    kv_heads, head_dim = c.num_key_value_heads or c.num_attention_heads, c.hidden_size // c.num_attention_heads
    head_dim = c.head_dim or head_dim
    if c.num_attention_heads % kv_heads or head_dim % 2 or head_dim == 0:
        raise BadInputError(
            f"config.json of {source} can't be right: {c.num_attention_heads} heads must share {kv_heads} key heads "
            f"evenly, and the head size {head_dim} must be even. Restore the model's own config.json."
        )
    rope = _read_rope(config, c, source)
    stretched = int(rope.original_max_position_embeddings * (rope.factor or 1)) if rope.rope_type == "yarn" else 0
    return Shape(
        architecture=family,
        vocabulary=c.vocab_size,
        hidden=c.hidden_size,
        intermediate=c.intermediate_size,
        layers=c.num_hidden_layers,
        heads=c.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=c.rms_norm_eps,
        rope=rope,
        max_context=max(c.max_position_embeddings, stretched),
        window=c.sliding_window if _slides(family, c) else None,
        tied=c.tie_word_embeddings,
        qk_norm=family == "Qwen3ForCausalLM",
        biased=_biased(family, c),
    )


def _unsupported(source: str, option: str, value: object) -> UnsupportedModelError:
    return UnsupportedModelError(f"{source} sets {option} = {value!r}, which the direct writer doesn't implement.")


def _read_rope(config: dict[str, Any], c: _Config, source: str) -> Rope:
    """transformers 4 spreads these settings over the config and `rope_scaling`; 5 has them in `rope_parameters`."""
    outer = {key: config[key] for key in _ROPE_KEYS if config.get(key) is not None}
    settings = {"original_max_position_embeddings": c.max_position_embeddings, **outer}
    settings |= c.rope_scaling or c.rope_parameters or {}
    if "original_max_position_embeddings" in outer:
        settings["original_max_position_embeddings"] = outer["original_max_position_embeddings"]
    kind = settings.setdefault("rope_type", settings.pop("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_NEEDS:
        raise _unsupported(source, "rope_type", kind)
    if (share := settings.pop("partial_rotary_factor", 1)) != 1:
        raise _unsupported(source, "partial_rotary_factor", share)
    for key in sorted(settings.keys() - Rope.model_fields.keys()):
        raise _unsupported(source, f"the RoPE option {key}", settings[key])
    for key in _ROPE_NEEDS[kind]:
        if settings.get(key) is None:
            raise BadInputError(f"config.json of {source} asks for {kind} RoPE scaling without its `{key}`. Add it.")
    rope = validate(Rope, settings, f"config.json of {source}")
    if kind == "yarn" and rope.factor is None:
        return rope.model_copy(update={"factor": c.max_position_embeddings / rope.original_max_position_embeddings})
    return rope


def _slides(family: str, c: _Config) -> bool:
    if not family.startswith("Qwen"):
        return family == "MistralForCausalLM"
    sliding = "sliding_attention" in c.layer_types if c.layer_types else c.max_window_layers < c.num_hidden_layers
    return c.use_sliding_window and sliding


def _biased(family: str, c: _Config) -> frozenset[str]:
    qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    names = qkv if family == "Qwen2ForCausalLM" else []
    if c.attention_bias and family in ("LlamaForCausalLM", "Qwen3ForCausalLM"):
        names = [*qkv, "self_attn.o_proj"]
    if c.mlp_bias and family == "LlamaForCausalLM":
        names += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    return frozenset(names)
