"""Deciding what an export will do, and refusing all that can be refused before the weights are touched."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export import planning, torch_engine
from mobilize.export.calibration import budget, job, own_text, require_torch
from mobilize.export.calibration.choice import settle
from mobilize.export.chat_format import ChatFormat, read_chat_format
from mobilize.export.child import ChildError, in_child
from mobilize.export.fidelity.gate import Gate
from mobilize.export.recipe import Recipe, load_recipe
from mobilize.export.settings import Settings
from mobilize.export.source import Source, open_source
from mobilize.memory import Precision
from mobilize.progress import Progress
from mobilize.shape import Shape, UnsupportedModelError, read_shape, unread_keys
from mobilize.units import format_bytes, format_tokens

GPU_DEFAULT_CONTEXT = 4096
TEMPLATE_SECONDS = 120  # for reading the tokenizer and rendering a few chats, which takes two or three


@dataclass(frozen=True)
class Order:
    """An export's settings, and what follows from them and from the checkpoint's small files."""

    settings: Settings
    recipe: Recipe
    template: str | None  # the user's, in place of the checkpoint's
    source: Source
    config: dict[str, Any]
    shape: Shape | None  # None where litert-torch writes the graph
    context: int
    kv: Precision
    output: Path
    chat: ChatFormat
    calibration: job.Job | None
    gate: Gate | None


def prepare(settings: Settings, progress: Progress) -> Order:
    recipe, template = settle(load_recipe(settings.quant), settings), settings.read_chat_template()
    source = open_source(settings.model, settings.revision, progress)
    config = source.config()
    shape = _direct_shape(source, config, settings, recipe, progress)
    context = _context(source, config, shape, recipe, settings)
    output = _output_path(settings, source, recipe, context)
    if settings.backend == "gpu" and context > GPU_DEFAULT_CONTEXT:
        progress.note(f"On a GPU, the runtime uses {GPU_DEFAULT_CONTEXT} tokens unless the app sets maxNumTokens.")
    chat = _read_chat_format(source, config, template, settings.think, context, progress)
    calibration = _plan_weights(source, shape, recipe, chat, template, settings, progress) if shape else None
    gate = None
    if settings.max_kld is not None:
        gate = Gate.prepare(source.folder, settings.kld_text, context, settings.max_kld)
    kv = planning.cache_precision(shape, recipe, settings) if shape else "f32"
    return Order(settings, recipe, template, source, config, shape, context, kv, output, chat, calibration, gate)


def _output_path(settings: Settings, source: Source, recipe: Recipe, context: int) -> Path:
    model = re.sub(r"[^\w.-]+", "-", source.name.rpartition("/")[2].lower())
    name = f"{model}-{Path(recipe.name).name}-{format_tokens(context)}-{settings.backend}.litertlm"
    output = (settings.output or Path()).expanduser()
    output = output / name if output.is_dir() else output
    if output.suffix != ".litertlm":
        raise BadInputError(f"{output} is no folder, and doesn't end in .litertlm, as the runtime needs. Change -o.")
    return output


def _direct_shape(
    source: Source, config: dict[str, Any], settings: Settings, recipe: Recipe, progress: Progress
) -> Shape | None:
    """The model's shape if the direct writer exports it, or None if litert-torch does."""
    why = "--engine litert-torch was given."
    if settings.engine != "litert-torch":
        try:
            shape = read_shape(config, source.name)
        except UnsupportedModelError as error:
            if settings.engine == "direct":
                raise BadInputError(f"{error} Leave out --engine to go through litert-torch.") from error
            why = str(error)
        else:
            if unread := unread_keys(config):
                progress.note(
                    f"config.json sets {', '.join(unread)}. transformers' {shape.architecture} doesn't read that, and "
                    "the bundle follows transformers."
                )
            return shape
    torch_engine.require(source.name, config, recipe, why)
    progress.note(f"{why} Exporting with litert-torch, which takes minutes and about 14 bytes of RAM a parameter.")
    return None


def _context(source: Source, config: dict[str, Any], shape: Shape | None, recipe: Recipe, settings: Settings) -> int:
    """The cap, once it is known to suit the model and, if its RAM is given, the phone."""
    if shape is None and (settings.ram or settings.kv not in (None, "f32") or settings.activations == "fp16"):
        raise BadInputError(
            f"--kv, --ram and --activations fp16 need the direct writer, and {source.name} goes through "
            "litert-torch. Leave them out."
        )
    if (context := settings.ctx) == "auto":
        assert shape is not None
        return planning.largest_context(shape, recipe, settings)
    limit = shape.max_context if shape else config.get("max_position_embeddings", config.get("n_positions"))
    if isinstance(limit, int) and context > limit:
        raise BadInputError(
            f"{source.name} handles at most {limit} tokens, and --ctx is {context}. Use --ctx {format_tokens(limit)}."
        )
    if shape and shape.window and context > shape.window:
        raise BadInputError(
            f"{source.name} sets sliding_window = {shape.window}, and the direct writer doesn't slide its attention. "
            f"Use --ctx {format_tokens(shape.window)} or less, where the window changes nothing."
        )
    if shape and settings.ram:
        planning.require_fit(shape, recipe, context, settings)
    return context


def _read_chat_format(
    source: Source, config: dict[str, Any], template: str | None, think: bool, context: int, progress: Progress
) -> ChatFormat:
    arguments = (source.folder, template, think, context)
    try:
        (chat,) = in_child(
            "Reading the tokenizer and chat template", read_chat_format, *arguments, seconds=TEMPLATE_SECONDS
        )
    except ChildError as error:
        raise BadInputError(f"{source.name}: {error}") from error
    if chat.tokens > config.get("vocab_size", chat.tokens):
        raise BadInputError(
            f"The tokenizer and stop tokens of {source.name} need {chat.tokens} ids, and the model has "
            f"{config['vocab_size']}. Use the tokenizer and generation_config.json that were saved with these weights."
        )
    for note in chat.notes:
        progress.note(note)
    return chat


def _plan_weights(
    source: Source,
    shape: Shape,
    recipe: Recipe,
    chat: ChatFormat,
    template: str | None,
    settings: Settings,
    progress: Progress,
) -> job.Job | None:
    """The calibration to run, if the recipe has one."""
    check_size(budget.weight_bytes(shape, recipe.plan(shape)), settings, recipe)
    if not recipe.calibrate:
        return None
    require_torch("Calibration", "" if recipe.upgrade else ", or accept a less faithful bundle with --no-calibrate")
    if settings.calibration:
        own_text.read_documents(settings.calibration)
    spare = job.spare_bytes(shape, recipe, chat, settings.max_size)
    return job.Job(shape, recipe, chat, source.folder, template, settings.calibration, spare, progress)


def check_size(size: int, settings: Settings, recipe: Recipe) -> None:
    if settings.max_size is not None and size > settings.max_size:
        raise CheckFailedError(
            f"As {recipe.name}, the bundle takes at least {format_bytes(size)}, which is "
            f"{format_bytes(size - settings.max_size)} over --max-size. Raise that, or choose a smaller recipe."
        )
