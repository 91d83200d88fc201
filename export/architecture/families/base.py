"""What the families share: Llama's config keys, tensor names and layers. A family overrides what it changes."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from mobilize.base.validation import validate
from mobilize.errors import BadInputError
from mobilize.export.architecture.rope import REQUIRED_KEYS, Rope
from mobilize.export.architecture.shape import Attention, Block, GatedMlp, Linear, Norm, Projection, Shape, ShortConv

MAX_LAYERS = 512
# By transformers' names.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]


class UnsupportedModelError(BadInputError):
    """A valid config that asks for something that `Shape` can't describe."""


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls the modules of a block, within its layer."""

    norm: str
    inputs: tuple[str, ...]  # a matrix for each of the mixer's inputs, or one fused matrix for them all
    output: str
    head_norms: tuple[str, str] | None = None  # of the queries and the keys
    output_norm: str | None = None


class Family(BaseModel):
    """The fields are the keys of config.json, with the defaults that transformers gives them."""

    ARCHITECTURE: ClassVar[str]
    INERT_KEYS: ClassVar[str] = ""  # a pattern for the keys in its published configs that can't change the logits
    IN_TRANSFORMERS: ClassVar[bool] = True
    PARTIAL_ROPE: ClassVar[bool] = False  # whether its class in transformers heeds `partial_rotary_factor`
    ACTIVATION_KEY: ClassVar[str] = "hidden_act"
    ATTENTION: ClassVar[Names] = Names(
        "input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
    )
    MLP: ClassVar[Names] = Names("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")

    source: str  # names the model in errors
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Layers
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

    @classmethod
    def decoder_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The keys that describe the decoder."""
        return config

    def shape(self) -> Shape:
        layers = range(self.num_hidden_layers)
        yarns = [rope for rope in map(self.rope, layers) if rope and rope.rope_type == "yarn"]
        stretched = [int(rope.original_max_position_embeddings * (rope.factor or 1)) for rope in yarns]
        return Shape(
            architecture=self.ARCHITECTURE,
            max_context=max([self.max_position_embeddings, *stretched]),
            embedding=Linear("model.embed_tokens", self.vocab_size, self.hidden_size),
            blocks=tuple(block(layer) for layer in layers for block in (self.attention_block, self.mlp_block)),
            norm=self.norm("model.norm"),
            lm_head=Linear("lm_head", self.vocab_size, self.hidden_size),
            tied=self.tie_word_embeddings,
        )

    def attention_block(self, layer: int) -> Block:
        mixer = self.attention(layer)
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        block = self.block(layer, self.ATTENTION, mixer, [queries, keys, keys])
        if head_norms := self.ATTENTION.head_norms:
            q_norm, k_norm = (self.norm(name, layer, mixer.head_dim) for name in head_norms)
            return replace(block, q_norm=q_norm, k_norm=k_norm)
        return block

    def mlp_block(self, layer: int) -> Block:
        if (activation := getattr(self, self.ACTIVATION_KEY)) not in ACTIVATIONS:
            raise self.unsupported(self.ACTIVATION_KEY, activation)
        return self.block(layer, self.MLP, GatedMlp(ACTIVATIONS[activation]), [self.mlp_width()] * 2)

    def mlp_width(self) -> int:
        return self.intermediate_size

    def block(self, layer: int, names: Names, mixer: Attention | ShortConv | GatedMlp, widths: list[int]) -> Block:
        """`widths` are the channels of the mixer's inputs. Its output is as wide as the first of them."""
        rows = zip(names.inputs, widths if len(names.inputs) > 1 else [sum(widths)], strict=True)
        inputs = tuple(self.linear(layer, name, count, self.hidden_size) for name, count in rows)
        output = Projection((self.linear(layer, names.output, self.hidden_size, widths[0]),))
        after = self.norm(names.output_norm, layer) if names.output_norm else None
        return Block(layer, Projection(inputs, self.norm(names.norm, layer)), mixer, output, output_norm=after)

    def attention(self, layer: int) -> Attention:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads or head_dim % 2 or head_dim == 0:
            raise BadInputError(
                f"config.json of {self.source} can't be right: {heads} heads must share {kv_heads} key heads "
                f"evenly, and the head size {head_dim} must be even. Restore the model's own config.json."
            )
        if rope := self.rope(layer):
            width = rope.width(head_dim)
            factors = [each for each in (rope.short_factor, rope.long_factor) if each is not None]
            if width % 2 or width == 0 or any(len(each) != width // 2 for each in factors):
                raise BadInputError(
                    f"config.json of {self.source} can't be right: RoPE turns {width} channels of a head, which must "
                    "be an even number, with one LongRoPE factor for each pair. Restore the model's own config.json."
                )
        return Attention(heads, kv_heads, head_dim, head_dim**-0.5, rope, self.window(layer))

    def of_layer(self, key: str, layer: int, allowed: Container[object]) -> Any:
        """The entry for a layer in a list such as `layer_types`."""
        if len(values := getattr(self, key)) < self.num_hidden_layers:
            raise BadInputError(
                f"config.json of {self.source} has {len(values)} entries in `{key}` for {self.num_hidden_layers} "
                "layers. Restore the model's own config.json."
            )
        if values[layer] not in allowed:
            raise self.unsupported(f"{key}[{layer}]", values[layer])
        return values[layer]

    def slides(self, layer: int) -> bool:
        """Whether `layer_types` gives the layer a sliding window."""
        return bool(self.of_layer("layer_types", layer, ("full_attention", "sliding_attention")) == "sliding_attention")

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            if getattr(self, key):
                raise self.unsupported(key, getattr(self, key))

    def window(self, layer: int) -> int | None:
        return None

    def biased(self) -> Sequence[str]:
        """The matrices that add a bias, by the ends of their names, such as `q_proj`."""
        return ()

    def linear(self, layer: int, module: str, rows: int, columns: int) -> Linear:
        name = f"model.layers.{layer}.{module}"
        return Linear(name, rows, columns, f"{name}.bias" if module.endswith(tuple(self.biased())) else None)

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        name = module if layer is None else f"model.layers.{layer}.{module}"
        return Norm(name, size or self.hidden_size, self.rms_norm_eps)

    def rope_settings(self, layer: int) -> dict[str, Any]:
        settings = self.model_dump(include={"rope_theta", "partial_rotary_factor"}, exclude_none=True)
        return settings | (self.rope_scaling or self.rope_parameters or {})

    def rope(self, layer: int) -> Rope | None:
        settings = self.rope_settings(layer)
        trained = "original_max_position_embeddings"
        settings[trained] = getattr(self, trained) or settings.get(trained, self.max_position_embeddings)
        kind = settings.setdefault("rope_type", settings.pop("type", "default"))
        if not isinstance(kind, str) or kind not in REQUIRED_KEYS:
            raise self.unsupported("rope_type", kind)
        if (share := settings.get("partial_rotary_factor", 1)) != 1 and not self.PARTIAL_ROPE:
            raise self.unsupported("partial_rotary_factor", share)
        for key in sorted(settings.keys() - Rope.model_fields.keys()):
            raise self.unsupported(f"the RoPE option {key}", settings[key])
        where = f"config.json of {self.source}"
        for key in REQUIRED_KEYS[kind]:
            if settings.get(key) is None:
                raise BadInputError(f"{where} asks for {kind} RoPE scaling without its `{key}`. Add it.")
        rope = validate(Rope, settings, where)
        if kind in ("yarn", "longrope") and rope.factor is None:
            return rope.model_copy(update={"factor": self.max_position_embeddings / getattr(rope, trained)})
        return rope

    def unsupported(self, option: str, value: object) -> UnsupportedModelError:
        message = f"{self.source} sets {option} = {value!r}, which the direct writer doesn't implement."
        return UnsupportedModelError(message)


def with_multipliers(shape: Shape, embedding: float, residual: float, logits: float) -> Shape:
    """Apply the multipliers of maximal update parametrization (Yang et al., arXiv 2203.03466)."""
    return replace(
        shape,
        embedding_multiplier=embedding,
        blocks=tuple(replace(block, multiplier=residual) for block in shape.blocks),
        norm=replace(shape.norm, multiplier=logits),
    )
