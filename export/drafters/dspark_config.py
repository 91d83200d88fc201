"""From a DSpark drafter's config.json to its shape.

DeepSpec and OpenBMB put the drafter's keys beside those of its Qwen3 layers. SpecForge and LiquidAI put some of them in
`dflash_config`. speculators puts the layers' keys in `transformer_layer_config`, and numbers the model's layers from 1.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from mobilize.base.validation import validate
from mobilize.errors import BadInputError
from mobilize.export.architecture.families import architecture_of
from mobilize.export.architecture.families.base import UnsupportedModelError
from mobilize.export.architecture.families.qwen import Qwen3
from mobilize.export.architecture.shape import Linear, Norm, Shape
from mobilize.export.model.guessing.dspark import PREFIX, DSparkShape

ARCHITECTURES = ("Qwen3DSparkModel", "Lfm2DSparkDraftModel", "DSparkDraftModel", "DSparkSpeculator")
EMBEDDING, HEAD, TOKEN_IDS = "embed_tokens", "lm_head", "d2t"  # by the checkpoint's names
MAX_BLOCK = 64
OTHERWISE = "Give another drafter, or use --draft lookup or --draft train."

LayerIds = Annotated[list[int], Field(min_length=1, max_length=64)]


class DSparkConfig(Qwen3):
    """The keys of all the layouts, as DeepSpec names them."""

    ARCHITECTURE = ARCHITECTURES[0]

    block_size: Annotated[int, Field(ge=2, le=MAX_BLOCK)]
    mask_token_id: NonNegativeInt
    target_layer_ids: LayerIds  # the layers whose outputs it reads, from 0
    num_target_layers: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    target_name: str | None = None
    draft_vocab_size: PositiveInt | None = None
    markov_rank: NonNegativeInt
    markov_head_type: str = "vanilla"
    projector_type: str | None = None
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True
    sample_from_anchor: bool = True  # whether the row of the new token makes a guess too
    sliding_window_non_causal: bool = False
    rope_is_neox_style: bool = True  # if not, RoPE turns pairs of neighbouring channels
    # vLLM and llama.cpp read these, in place of what `layer_types` implies.
    causal: bool | None = None
    is_causal: bool | None = None
    use_swa: bool = False

    def drafter_shape(self, model: Shape, own_tables: Collection[str] = ()) -> DSparkShape:
        """The drafter for this model. It shares the model's EMBEDDING and HEAD, except for those in `own_tables`."""
        self._require_supported()
        self._require_made_for(model)
        hidden, rank = self.hidden_size, self.markov_rank
        scored = self.draft_vocab_size or self.vocab_size
        shortened = scored != self.vocab_size
        layers = self.shape()
        confidence = f"{PREFIX}confidence_head.proj"
        width = hidden + rank * self.confidence_head_with_markov
        last_blocks = {block.layer: index for index, block in enumerate(model.blocks)}
        return DSparkShape(
            architecture=self.ARCHITECTURE,
            max_context=layers.max_context,
            embedding=Linear(PREFIX + EMBEDDING, self.vocab_size, hidden)
            if EMBEDDING in own_tables
            else model.embedding,
            # A layer's number names its cache.
            blocks=tuple(replace(block, layer=model.layers + block.layer) for block in layers.blocks),
            norm=layers.norm,
            lm_head=Linear(PREFIX + HEAD, scored, hidden) if shortened or HEAD in own_tables else model.head.linears[0],
            tied=False,
            taps=tuple(last_blocks[layer] for layer in self.target_layer_ids),
            fusion=Linear(f"{PREFIX}fc", hidden, hidden * len(self.target_layer_ids)),
            fusion_norm=self.norm("hidden_norm"),
            markov_embedding=Linear(f"{PREFIX}markov_head.markov_w1", self.vocab_size, rank),
            markov_head=Linear(f"{PREFIX}markov_head.markov_w2", scored, rank),
            confidence=Linear(confidence, 1, width, f"{confidence}.bias") if self.enable_confidence_head else None,
            block_size=self.block_size,
            first_row=0 if self.sample_from_anchor else 1,
            mask_token=self.mask_token_id,
            causal_windows=not self.sliding_window_non_causal and False not in (self.causal, self.is_causal),
            token_ids=PREFIX + TOKEN_IDS if shortened else None,
        )

    def _require_supported(self) -> None:
        if self.markov_rank == 0:
            raise self.unsupported("markov_rank", 0)
        if self.markov_head_type.lower() != "vanilla":
            raise self.unsupported("markov_head_type", self.markov_head_type)
        if self.projector_type not in (None, "dspark"):
            raise self.unsupported("projector_type", self.projector_type)
        if self.target_hidden_size not in (None, self.hidden_size):
            raise self.unsupported("target_hidden_size", self.target_hidden_size)
        self.refuse_if_set("causal", "is_causal", "use_swa")
        if self.mask_token_id >= self.vocab_size or (self.draft_vocab_size or 0) > self.vocab_size:
            raise BadInputError(
                f"config.json of {self.source} can't be right: `mask_token_id` or `draft_vocab_size` lies past its "
                f"vocabulary of {self.vocab_size}. Restore the drafter's own config.json."
            )

    def _require_made_for(self, model: Shape) -> None:
        deepest = max(self.target_layer_ids)
        layers = self.num_target_layers or max(model.layers, deepest + 1)
        sizes = {
            "a hidden size of {}": (self.hidden_size, model.hidden),
            "a vocabulary of {}": (self.vocab_size, model.vocabulary),
            "{} layers" if self.num_target_layers else "at least {} layers": (layers, model.layers),
        }
        if wrong := [f"{what.format(its)}, not {ours}" for what, (its, ours) in sizes.items() if its != ours]:
            raise BadInputError(
                f"{self.source} is a drafter for {self.target_name or 'another model'}: it needs "
                f"{', and '.join(wrong)}. Give one that was trained for this model, or use --draft lookup or "
                "--draft train."
            )
        if min(self.target_layer_ids) < 0 or deepest >= model.layers - 1:  # a prefill doesn't finish the last layer
            raise BadInputError(
                f"{self.source} reads the layers {self.target_layer_ids} of the model, counted from 0, and a bundle "
                f"can give it only 0 to {model.layers - 2}: not the embedding or the last layer. {OTHERWISE}"
            )

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types and self.slides(layer) else None

    def linear(self, layer: int, module: str, rows: int, columns: int) -> Linear:
        linear = super().linear(layer, module, rows, columns)
        return replace(linear, name=_renamed(linear.name), bias=linear.bias and _renamed(linear.bias))

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        norm = super().norm(module, layer, size)
        return replace(norm, name=_renamed(norm.name))

    def unsupported(self, option: str, value: object) -> UnsupportedModelError:
        message = f"The drafter {self.source} sets {option} = {value!r}, which mobilize doesn't implement. {OTHERWISE}"
        return UnsupportedModelError(message)


def _renamed(name: str) -> str:
    return PREFIX + name.removeprefix("model.")


class _Verifier(BaseModel):
    name_or_path: str | None = None


class _Pairing(BaseModel):
    verifier: _Verifier = _Verifier()


class _SpeculatorsLayout(BaseModel):
    transformer_layer_config: dict[str, Any]
    aux_hidden_state_layer_ids: LayerIds
    speculators_config: _Pairing = _Pairing()
    sample_from_anchor: bool = False  # checkpoints from before this key was added didn't

    def flattened(self, config: dict[str, Any]) -> dict[str, Any]:
        renamed = {
            "target_layer_ids": [layer - 1 for layer in self.aux_hidden_state_layer_ids],
            "target_name": self.speculators_config.verifier.name_or_path,
            "sample_from_anchor": self.sample_from_anchor,
        }
        return config | self.transformer_layer_config | renamed


class _OtherLayouts(BaseModel):
    dflash_config: dict[str, Any] | None = None


def _specforge_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    return {"enable_confidence_head": bool(keys.get("confidence_head_alpha")), "confidence_head_with_markov": False}


def read_dspark_config(config: dict[str, Any], name: str) -> DSparkConfig:
    """Read the parsed config.json of the drafter `name`, in any of the layouts."""
    where = f"config.json of {name}"
    kind = config.get("speculators_model_type") or architecture_of(config)
    if kind not in ("dspark", *ARCHITECTURES):
        raise BadInputError(
            f"{name} is a {kind}, and --draft takes only a DSpark drafter with Qwen3's layers, such as "
            f"openbmb/MiniCPM5-2B-DSpark. {OTHERWISE}"
        )
    if config.get("quantization_config") or config.get("quantization"):
        raise BadInputError(f"The drafter {name} is already quantized. Give the original bf16, f16 or f32 one.")
    if kind == "dspark":
        keys = validate(_SpeculatorsLayout, config, where).flattened(config)
    else:
        keys = config | (validate(_OtherLayouts, config, where).dflash_config or {})
        keys = _specforge_defaults(keys) | keys if kind == "DSparkDraftModel" else keys
    drafter = validate(DSparkConfig, keys | {"source": name}, where)
    if kind == "DSparkDraftModel" and keys.get("model_type", "qwen3") != "qwen3":  # the others imply Qwen3's layers
        raise drafter.unsupported("model_type", keys["model_type"])
    return drafter
