"""Which recipe and cap suit a phone, from a model's config.json alone."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from mobilize.config import explain, presets
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export.quantize import Format, stored_bytes
from mobilize.export.recipe import Recipe, load_recipe
from mobilize.export.settings import Context, Size, Target
from mobilize.export.source import read_config
from mobilize.export.transformer import PREFILL_LENGTHS, cache_slots
from mobilize.memory import Footprint, Precision, footprint, kv_bytes_per_token
from mobilize.shape import Shape, read_shape
from mobilize.units import format_bytes, format_tokens

CONTEXTS = (2048, 8192, 32768)  # and the model's limit
USEFUL_CONTEXT = 8192  # a recommendation gives up precision before it gives up this
LEAST_CONTEXT = 512
RECOMMENDED = ("int8", "int4")  # the more faithful first


class Options(Target, frozen=True):
    model: str | Path = "minicpm5-2b"
    revision: str | None = None
    ctx: Annotated[tuple[Context, ...], Field(max_length=64)] = ()
    quant: Annotated[tuple[str | Path, ...], Field(max_length=64)] = ()
    bandwidth: Size = 30_000_000_000


@dataclass(frozen=True)
class Row(Footprint):
    recipe: str
    context: int
    kv: Precision
    kv_bytes_per_token: int
    ceiling_tps: float  # with an empty context
    full_ceiling_tps: float
    fits: bool | None  # None without a phone's RAM


class Plan(BaseModel, frozen=True):
    model: str
    parameters: int
    embedding_parameters: int  # of the embedding and, if it is a matrix of its own, the head
    read_parameters: int  # for each token that is decoded
    backend: str
    estimate: bool  # the GPU's memory is modelled, and has never been measured on a phone
    bandwidth: int
    ram_bytes: int | None
    ram_share: float
    rows: list[Row]
    recommended: Row | None


def cache_precision(shape: Shape, recipe: Recipe, target: Target) -> Precision:
    """The precision that the cache has while the model runs."""
    if target.backend == "gpu":
        return "f16" if target.activations == "fp16" else "f32"
    if target.kv:
        return target.kv
    if recipe.formats <= {"fp16", "fp32"}:  # a reference
        return "f32"
    # A bias can make every key many times larger than what tells keys apart, and int8 would round that away.
    return "f16" if "self_attn.k_proj" in shape.biased else "int8"


def predict(shape: Shape, recipe: Recipe, context: int, target: Target, upgraded: Collection[str] = ()) -> Footprint:
    """`upgraded` names the matrices that calibration moved to int8."""
    sizes, gpu = shape.tensors(), target.backend == "gpu"
    formats: dict[str, Format] = {
        name: "int8" if name in upgraded else format for name, format in recipe.plan(shape).items()
    }
    stored = {name: stored_bytes(sizes[name][0], sizes[name][1], format) for name, format in formats.items()}
    slots, kv = cache_slots(target.backend, context, sizes.values()), cache_precision(shape, recipe, target)
    return footprint(shape, stored, context=context, slots=slots, prefill=max(PREFILL_LENGTHS), kv=kv, gpu=gpu)


def largest_context(shape: Shape, recipe: Recipe, target: Target) -> int:
    """The largest cap that fits the phone: the model's limit, or a power of two below it."""
    caps = [shape.limit, *(1 << bits for bits in range(20, 0, -1) if LEAST_CONTEXT <= 1 << bits < shape.limit)]
    cap = next((cap for cap in caps if _peak(shape, recipe, cap, target) <= target.allowed_bytes), caps[-1])
    require_fit(shape, recipe, cap, target)
    return cap


def require_fit(shape: Shape, recipe: Recipe, context: int, target: Target) -> None:
    if (peak := _peak(shape, recipe, context, target)) > target.allowed_bytes:
        raise CheckFailedError(
            f"As {recipe.name} at --ctx {format_tokens(context)}, the model needs {format_bytes(peak)}, and an app can "
            f"count on {format_bytes(target.allowed_bytes)} of the phone's RAM. `mobilize plan --ram` shows what fits."
        )


def _peak(shape: Shape, recipe: Recipe, context: int, target: Target) -> float:
    """What a recipe will move to int8 isn't known beforehand, only how much that may be."""
    room = predict(shape, recipe, context, target)
    return room.peak_bytes + recipe.upgrade * room.bundle_bytes


def run(given: dict[str, Any]) -> Plan:
    try:
        options = Options.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise BadInputError(explain(error, Options, "plan")) from error
    name, config = read_config(options.model, options.revision)
    shape = read_shape(config, name)
    if too_long := [context for context in options.ctx if context > shape.limit]:
        raise BadInputError(f"{name} handles at most {shape.limit} tokens, and --ctx is {too_long[0]}. Lower it.")
    contexts = sorted(set(options.ctx) or {*(context for context in CONTEXTS if context < shape.limit), shape.limit})
    shipped = [recipe for recipe in map(load_recipe, presets("recipes")) if _is_fixed(recipe, shape)]
    recipes = [load_recipe(quant) for quant in options.quant] or shipped
    if measured := [recipe.name for recipe in recipes if recipe.upgrade]:
        raise BadInputError(f"The size of {measured[0]} is chosen by measurement. It lies between int4's and int8's.")
    rows = [_row(shape, recipe, context, options) for recipe in recipes for context in contexts]
    table, parameters = shape.vocabulary * shape.hidden, shape.parameters
    return Plan(
        model=name,
        parameters=parameters,
        embedding_parameters=table * (1 if shape.tied else 2),
        read_parameters=parameters - (0 if shape.tied else table),
        backend=options.backend,
        estimate=options.backend == "gpu",
        bandwidth=options.bandwidth,
        ram_bytes=options.ram,
        ram_share=options.ram_share,
        rows=sorted(rows, key=lambda row: (row.bundle_bytes, row.context)),
        recommended=_recommend(shape, recipes, options) if options.ram else None,
    )


def _is_fixed(recipe: Recipe, shape: Shape) -> bool:
    """Whether a recipe's formats are known beforehand, and the model can take them."""
    try:
        recipe.plan(shape)
    except BadInputError:
        return False
    return not recipe.upgrade


def _row(shape: Shape, recipe: Recipe, context: int, options: Options) -> Row:
    room, kv = predict(shape, recipe, context, options), cache_precision(shape, recipe, options)
    # The GPU graph reads the whole cache at every step.
    empty = room.read_bytes + room.kv_bytes * (options.backend == "gpu")
    return Row(
        **asdict(room),
        recipe=recipe.name,
        context=context,
        kv=kv,
        kv_bytes_per_token=kv_bytes_per_token(shape, kv),
        ceiling_tps=options.bandwidth / empty,
        full_ceiling_tps=options.bandwidth / (room.read_bytes + room.kv_bytes),
        fits=None if options.ram is None else room.peak_bytes <= options.allowed_bytes,
    )


def _recommend(shape: Shape, recipes: Sequence[Recipe], options: Options) -> Row | None:
    candidates = recipes if options.quant else [r for name in RECOMMENDED for r in recipes if r.name == name]
    rows = []
    for recipe in candidates:
        try:
            contexts = options.ctx or [largest_context(shape, recipe, options)]
        except CheckFailedError:
            continue
        rows += [row for context in contexts if (row := _row(shape, recipe, context, options)).fits]
    return max(rows, key=lambda row: (min(row.context, USEFUL_CONTEXT), row.bundle_bytes, row.context), default=None)
