"""Which recipe and cap suit a phone, without the model's weights."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TypeVar

from pydantic import BaseModel

from mobilize.base.toml_files import presets
from mobilize.base.units import format_bytes, format_tokens
from mobilize.bundle.manifest import Precision
from mobilize.errors import BadInputError, CheckFailedError, MobilizeError
from mobilize.export.architecture.families import read_shape
from mobilize.export.architecture.shape import Shape
from mobilize.export.checkpoint.source import open_checkpoint, read_config
from mobilize.export.child import in_child
from mobilize.export.drafters.choice import choose_guesser
from mobilize.export.fidelity.verdict import usual_kld
from mobilize.export.litert.matrix import INTEGER_FORMATS
from mobilize.export.model.design import Design, Footprint, step_bytes
from mobilize.export.model.forms import FORMS
from mobilize.export.model.head import Head, UnroundedHead
from mobilize.export.settings import DEFAULT_REWIND, TEMPLATE_SECONDS, ExportSettings, PlanSettings, Target
from mobilize.export.template.chat_format import ChatFormat, read_chat_format
from mobilize.export.weights.recipe import Recipe, load_recipe
from mobilize.progress import SILENT, Progress

CONTEXTS = (2048, 8192, 32768)  # the caps that a plan shows, besides the model's limit
USEFUL_CONTEXT = 8192  # int4 is recommended if only that reaches this cap
LEAST_CONTEXT = 512
SHORTEST_AUTO_CONTEXT = 1024  # a system message and a few turns fill a shorter cap, so only --ctx can ask for one
RECOMMENDED = ("int8", "int4")  # the more faithful first

AnyTarget = TypeVar("AnyTarget", bound=Target)


@dataclass(frozen=True)
class Row(Footprint):
    recipe: str
    context: int
    kv: Precision
    kv_bytes_per_token: int
    rewind: int | None  # the most tokens that a chat can be rewound by; None if there is no limit
    ceiling_tps: float  # with an empty context
    full_ceiling_tps: float
    usual_kld: float  # of the recipe on other models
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
    app_ram_bytes: int
    rows: list[Row]
    recommended: Row | None


def choose_design(shape: Shape, recipe: Recipe, context: int, target: Target) -> Design:
    kind = FORMS[target.backend]
    kv = target.kv or kind.precision(shape, bool(recipe.formats & INTEGER_FORMATS), target.activations)
    form = kind(context, kv, shape.tensors.values(), target.rewind_tokens)
    (linear,) = shape.head.linears
    unrounded = form.rounds_inputs and recipe.calibrates and recipe.format_of(linear.weight) == "int8"
    head = UnroundedHead(linear) if unrounded else Head(linear)
    guesser = choose_guesser(shape, recipe, step_bytes(shape, form, head, recipe.plan(shape)), target)
    return Design(shape, form, head, guesser)


def largest_context(shape: Shape, recipe: Recipe, target: Target) -> int:
    """The largest cap that leaves room for the app or, if none does, the smallest cap."""
    roomy = (cap for cap in _caps(shape) if _peak(shape, recipe, cap, target) + target.app_ram <= target.allowed_bytes)
    return next(roomy, _caps(shape)[-1])


def _caps(shape: Shape) -> list[int]:
    """The largest cap that changes no reply, and the powers of two below it."""
    limit = shape.exact_context
    return [limit, *(1 << bits for bits in range(20, 0, -1) if LEAST_CONTEXT <= 1 << bits < limit)]


def recommend(
    shape: Shape, recipes: Sequence[Recipe], target: Target, contexts: Sequence[int] = ()
) -> tuple[Recipe, int] | None:
    """The recipe and cap that suit the phone best, or None if nothing fits. Without `contexts`, any cap may do."""

    def spare(choice: tuple[Recipe, int]) -> float:
        return target.allowed_bytes - _peak(shape, *choice, target)

    def rank(choice: tuple[Recipe, int]) -> tuple[float, ...]:
        recipe, context = choice
        if spare(choice) < target.app_ram:
            return 0, spare(choice)
        size = choose_design(shape, recipe, context, target).bundle_bytes(recipe.likely_formats(shape))
        return 1, min(context, USEFUL_CONTEXT), size, context

    choices = [(recipe, cap) for recipe in recipes for cap in contexts or [largest_context(shape, recipe, target)]]
    return max((choice for choice in choices if spare(choice) >= 0), key=rank, default=None)


def choose_for_phone(shape: Shape, recipe: Recipe, settings: ExportSettings, progress: Progress) -> tuple[Recipe, int]:
    """The recipe and the cap for --ctx auto: those that `plan` recommends, unless --quant fixes the recipe."""
    best = recommend(shape, _suitable(RECOMMENDED, shape), settings)
    if best and "quant" not in settings.model_fields_set and best[0].name != recipe.name:
        progress.note(f"{best[0].name} suits this phone better than {recipe.name}, as `mobilize plan --ram` shows.")
        recipe = best[0].choose_calibration(settings.wants_calibration)
    context = largest_context(shape, recipe, settings)
    better = f" `mobilize plan` recommends --quant {best[0].name} --ctx {format_tokens(best[1])}." if best else ""
    short = f"As {recipe.name}, the model leaves this phone room for a cap of only {format_tokens(context)} tokens."
    if best and context < min(SHORTEST_AUTO_CONTEXT, shape.exact_context):
        otherwise = better if best[1] > context else " A smaller model leaves more."
        raise CheckFailedError(f"{short}{otherwise} If chats that short are enough, give --ctx {context}.")
    if best and context < min(best[1], USEFUL_CONTEXT):
        progress.note(short + better)
    return recipe, context


def with_rewind_for(chat: ChatFormat, settings: AnyTarget) -> AnyTarget:
    """Default --rewind to `all` for a model that thinks: the runtime rewinds over a thought of any length."""
    return settings.model_copy(update={"rewind": "all"}) if chat.has_thoughts and settings.rewind is None else settings


def require_fit(shape: Shape, recipe: Recipe, context: int, target: ExportSettings, progress: Progress) -> None:
    if (peak := _peak(shape, recipe, context, target)) > target.allowed_bytes:
        fills = " This recipe grows to fill --max-size, so lower that." if recipe.upgrade and target.max_size else ""
        raise CheckFailedError(
            f"As {recipe.name} at --ctx {format_tokens(context)}, the model needs {format_bytes(peak)}, and an app can "
            f"count on {format_bytes(target.allowed_bytes)} of the phone's RAM. `mobilize plan --ram` shows what fits."
            f"{fills}"
        )
    if (left := target.allowed_bytes - peak) < target.app_ram:
        progress.note(f"The model leaves only {format_bytes(left)} of the phone's RAM for the app itself.")


def _peak(shape: Shape, recipe: Recipe, context: int, target: Target) -> int:
    design = choose_design(shape, recipe, context, target)
    limit = target.max_size if recipe.upgrade and isinstance(target, ExportSettings) else None
    spare = None if limit is None else limit - design.bundle_bytes(recipe.plan(shape))
    return design.footprint(recipe.likely_formats(shape, spare)).peak_bytes


def run(settings: PlanSettings, progress: Progress = SILENT) -> Plan:
    name, config = read_config(settings.model, settings.revision, settings.base, settings.base_revision)
    shape = read_shape(config, name)
    if too_long := [context for context in settings.ctx if context > shape.max_context]:
        raise BadInputError(f"{name} handles at most {shape.max_context} tokens, and --ctx is {too_long[0]}. Lower it.")
    settings = _with_exports_rewind(settings, shape, progress)
    contexts = sorted(set(settings.ctx) or {min(cap, shape.max_context) for cap in (*CONTEXTS, shape.max_context)})
    recipes = _given_recipes(settings, progress) or _suitable(presets("recipes"), shape)
    rows = [_row(shape, recipe, context, settings) for recipe in recipes for context in contexts]
    candidates = recipes if settings.quant else _suitable(RECOMMENDED, shape)
    best = recommend(shape, candidates, settings, settings.ctx) if settings.ram else None
    table = shape.vocabulary * shape.hidden
    return Plan(
        model=name,
        parameters=shape.parameters,
        embedding_parameters=table * (1 if shape.tied else 2),
        read_parameters=shape.parameters - (0 if shape.tied else table),
        backend=settings.backend,
        estimate=settings.backend == "gpu",
        bandwidth=settings.bandwidth,
        ram_bytes=settings.ram,
        ram_share=settings.ram_share,
        app_ram_bytes=settings.app_ram,
        rows=sorted(rows, key=lambda row: (row.bundle_bytes, row.context)),
        recommended=_row(shape, *best, settings) if best else None,
    )


def _given_recipes(settings: PlanSettings, progress: Progress) -> list[Recipe]:
    """Load the recipes of --quant. Two with one name, such as a preset and a copy of it, are named as typed."""
    recipes = {str(quant): load_recipe(quant, progress) for quant in settings.quant}
    names = [recipe.name for recipe in recipes.values()]
    return [r if names.count(r.name) == 1 else r.model_copy(update={"name": typed}) for typed, r in recipes.items()]


def _suitable(names: Iterable[str], shape: Shape) -> list[Recipe]:
    """Load those of the named presets whose formats the model can take."""
    recipes = []
    for recipe in map(load_recipe, names):
        with suppress(BadInputError):
            recipe.plan(shape)
            recipes.append(recipe)
    return recipes


def _row(shape: Shape, recipe: Recipe, context: int, settings: PlanSettings) -> Row:
    design = choose_design(shape, recipe, context, settings)
    formats = recipe.likely_formats(shape)
    room = design.footprint(formats)
    return Row(
        **asdict(room),
        recipe=recipe.name,
        context=context,
        kv=design.form.kv,
        kv_bytes_per_token=design.form.token_bytes(shape),
        rewind=design.form.rewind_limit(shape),
        ceiling_tps=settings.bandwidth / room.read_bytes,
        full_ceiling_tps=settings.bandwidth / (room.read_bytes + room.kv_bytes),
        usual_kld=usual_kld(shape, formats, recipe.calibrates, design.form.kv),
        fits=None if settings.ram is None else room.peak_bytes <= settings.allowed_bytes,
    )


def _with_exports_rewind(settings: PlanSettings, shape: Shape, progress: Progress) -> PlanSettings:
    """Default --rewind as export would. That takes seconds, so it is done only for a model with windows."""
    if settings.rewind or not any(mixer.window for mixer in shape.stateful):
        return settings
    try:
        source = open_checkpoint(settings.model, settings.revision, SILENT, settings.base, settings.base_revision)
        arguments = source.chat_files, None, False, shape.max_context, shape.vocabulary
        (chat,) = in_child("Reading the chat template", read_chat_format, *arguments, seconds=TEMPLATE_SECONDS)
    except MobilizeError as error:
        progress.note(
            f"The chat template can't be read, so the figures are for a model that thinks, which needs the most "
            f"memory. If this one doesn't, add --rewind {DEFAULT_REWIND}. {error}"
        )
        return settings.model_copy(update={"rewind": "all"})
    return with_rewind_for(chat, settings)
