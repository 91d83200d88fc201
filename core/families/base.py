"""What the families share: Llama's config keys, tensor names and layers. A family overrides what it changes."""

from collections.abc import Container
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from mobilize.config import validate
from mobilize.errors import BadInputError
from mobilize.rope import REQUIRED_KEYS, Rope
from mobilize.shape import Attention, Block, GatedMlp, Linear, Norm, Projection, Shape

MAX_LAYERS = 512
ACTIVATIONS = {"silu": "silu", "swish": "silu"}  # by transformers' names


class UnsupportedModelError(BadInputError):
    """A valid config that asks for something that `Shape` can't describe."""


class Family(BaseModel):
    """The fields are the keys of config.json, with the defaults that transformers gives them."""

    ARCHITECTURE: ClassVar[str]

    source: str  # names the model in errors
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
    rope_parameters: dict[str, Any] | None = None
    # transformers 4 has these in place of `rope_parameters`.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: PositiveFloat | None = None

    def shape(self) -> Shape:
        rope, layers = self.rope(), range(self.num_hidden_layers)
        stretched = int(rope.original_max_position_embeddings * (rope.factor or 1)) if rope.rope_type == "yarn" else 0
        return Shape(
            architecture=self.ARCHITECTURE,
            max_context=max(self.max_position_embeddings, stretched),
            embedding=Linear("model.embed_tokens", self.vocab_size, self.hidden_size),
            blocks=tuple(block(layer) for layer in layers for block in (self.attention_block, self.mlp_block)),
            norm=self.norm("model.norm"),
            lm_head=Linear("lm_head", self.vocab_size, self.hidden_size),
            tied=self.tie_word_embeddings,
        )

    def attention_block(self, layer: int) -> Block:
        mixer, hidden = self.attention(layer), self.hidden_size
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        inputs = tuple(self.linear(layer, f"self_attn.{name}", rows[name], hidden) for name in rows)
        output = self.linear(layer, "self_attn.o_proj", hidden, queries)
        return Block(layer, Projection(inputs, self.norm("input_layernorm", layer)), mixer, Projection((output,)))

    def mlp_block(self, layer: int) -> Block:
        if self.hidden_act not in ACTIVATIONS:
            raise self.unsupported("hidden_act", self.hidden_act)
        sizes, mixer = (self.intermediate_size, self.hidden_size), GatedMlp(ACTIVATIONS[self.hidden_act])
        inputs = tuple(self.linear(layer, f"mlp.{name}_proj", *sizes) for name in ("gate", "up"))
        output = Projection((self.linear(layer, "mlp.down_proj", *sizes[::-1]),))
        return Block(layer, Projection(inputs, self.norm("post_attention_layernorm", layer)), mixer, output)

    def attention(self, layer: int) -> Attention:
        heads = self.num_attention_heads
        kv_heads, head_dim = self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads
        if heads % kv_heads or head_dim % 2 or head_dim == 0:
            raise BadInputError(
                f"config.json of {self.source} can't be right: {heads} heads must share {kv_heads} key heads "
                f"evenly, and the head size {head_dim} must be even. Restore the model's own config.json."
            )
        return Attention(heads, kv_heads, head_dim, head_dim**-0.5, self.rope(), self.window(layer))

    def window(self, layer: int) -> int | None:
        return None

    def biased(self) -> Container[str]:
        """The matrices that add a bias, such as `q_proj`."""
        return ()

    def linear(self, layer: int, module: str, rows: int, columns: int) -> Linear:
        name = f"model.layers.{layer}.{module}"
        return Linear(name, rows, columns, f"{name}.bias" if module.rpartition(".")[2] in self.biased() else None)

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        name = module if layer is None else f"model.layers.{layer}.{module}"
        return Norm(name, size or self.hidden_size, self.rms_norm_eps)

    def rope(self) -> Rope:
        settings = self.model_dump(include={"rope_theta", "partial_rotary_factor"}, exclude_none=True)
        settings |= self.rope_scaling or self.rope_parameters or {}
        trained = "original_max_position_embeddings"
        settings[trained] = getattr(self, trained) or settings.get(trained, self.max_position_embeddings)
        kind = settings.setdefault("rope_type", settings.pop("type", "default"))
        if not isinstance(kind, str) or kind not in REQUIRED_KEYS:
            raise self.unsupported("rope_type", kind)
        if (share := settings.pop("partial_rotary_factor", 1)) != 1:
            raise self.unsupported("partial_rotary_factor", share)
        for key in sorted(settings.keys() - Rope.model_fields.keys()):
            raise self.unsupported(f"the RoPE option {key}", settings[key])
        where = f"config.json of {self.source}"
        for key in REQUIRED_KEYS[kind]:
            if settings.get(key) is None:
                raise BadInputError(f"{where} asks for {kind} RoPE scaling without its `{key}`. Add it.")
        rope = validate(Rope, settings, where)
        if kind == "yarn" and rope.factor is None:
            return rope.model_copy(update={"factor": self.max_position_embeddings / getattr(rope, trained)})
        return rope

    def unsupported(self, option: str, value: object) -> UnsupportedModelError:
        message = f"{self.source} sets {option} = {value!r}, which the direct writer doesn't implement."
        return UnsupportedModelError(message)
