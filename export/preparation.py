"""Deciding what an export will do, and refusing all that can be refused before the weights are touched."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobilize.base.files import read_text
from mobilize.base.units import format_bytes, format_tokens
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export import planning
from mobilize.export.architecture.families import families, read_shape, unread_keys
from mobilize.export.architecture.families.base import UnsupportedModelError
from mobilize.export.architecture.shape import Shape
from mobilize.export.bundle.delivery import require_replaceable
from mobilize.export.checkpoint.source import Checkpoint, open_checkpoint
from mobilize.export.checkpoint.text_half import decoder_config
from mobilize.export.child import ChildError, in_child
from mobilize.export.drafters.dspark import PublishedDrafter, open_drafter
from mobilize.export.drafters.training.job import TrainingJob
from mobilize.export.fidelity.compare import SAMPLE_TEXT, cut_chunks
from mobilize.export.fidelity.weights_check import Sample
from mobilize.export.model.design import Design
from mobilize.export.model.guessing.trained import TrainedHead
from mobilize.export.settings import CHUNK_TOKENS, CHUNKS, TEMPLATE_SECONDS, ExportSettings
from mobilize.export.template.chat_format import ChatFormat, read_chat_format
from mobilize.export.template.reference import Reference
from mobilize.export.torch_engine import engine as torch_engine
from mobilize.export.weights.budget import weight_bytes
from mobilize.export.weights.calibration import job, own_text, require_torch
from mobilize.export.weights.recipe import Recipe, load_recipe
from mobilize.progress import SILENT, Progress

GPU_DEFAULT_CONTEXT = 4096
MAX_TEMPLATE_BYTES = 1_000_000


@dataclass(frozen=True)
class ExportPlan:
    """An export's settings, and what follows from them and from the checkpoint's small files."""

    settings: ExportSettings
    recipe: Recipe
    template: str | None  # the user's, in place of the checkpoint's
    source: Checkpoint
    config: dict[str, Any]
    shape: Shape | None  # None where litert-torch writes the graph
    design: Design | None  # likewise
    context: int
    output: Path
    chat: ChatFormat
    calibration: job.CalibrationJob | None
    kld_sample: Sample | None  # for --max-kld
    drafter: PublishedDrafter | None
    training: TrainingJob | None


def prepare(settings: ExportSettings, progress: Progress) -> ExportPlan:
    asked = load_recipe(settings.quant, progress).choose_calibration(settings.wants_calibration)
    template = read_text(settings.chat_template, MAX_TEMPLATE_BYTES, "a template") if settings.chat_template else None
    source = open_checkpoint(
        settings.model, settings.revision, progress, settings.base, settings.base_revision, settings.completion
    )
    config = source.config()
    shape = _direct_shape(source, config, settings, asked, progress)
    drafter = open_drafter(settings, source.model, shape, progress) if shape else None
    recipe, context = _recipe_and_cap(source.name, config, shape, asked, settings, SILENT)
    for key in ("ram_share", "app_ram"):
        if key in settings.model_fields_set and settings.ram is None:
            progress.note(f"--{key.replace('_', '-')} has no effect without --ram.")
    if shape and settings.rewind and not any(mixer.window for mixer in shape.stateful):
        progress.note("--rewind has no effect, since every layer of this model keeps all its tokens.")
    vocabulary = shape.vocabulary if shape else decoder_config(config).get("vocab_size")
    chat = _read_chat_format(source, vocabulary, template, settings, context, progress)
    if shape:  # the template may call for more memory, and so for another choice under --ctx auto
        settings = planning.with_rewind_for(chat, settings)
        first_context = context
        recipe, context = _recipe_and_cap(source.name, config, shape, asked, settings, progress)
        if context != first_context:
            chat = _read_chat_format(source, vocabulary, template, settings, context, SILENT)
    output = _output_path(settings, source, recipe, context)
    if settings.backend == "gpu" and context > GPU_DEFAULT_CONTEXT:
        progress.note(f"On a GPU, the runtime uses {GPU_DEFAULT_CONTEXT} tokens unless the app sets maxNumTokens.")
    design = calibration = training = kld_sample = None
    if shape:
        for note in recipe.without_effect(shape):
            progress.note(note)
        shape = _capped(shape, context, progress)
        recipe = recipe.sized_for(shape)
        planning.require_fit(shape, recipe, context, settings, progress)
        design = planning.choose_design(shape, recipe, context, settings)
        check_size(weight_bytes(shape, recipe.plan(shape)) + design.guesser.weight_bytes, settings, recipe)
        if recipe.calibrate:
            otherwise = "" if recipe.needs_calibration else ", or accept a less faithful bundle with --no-calibrate"
            require_torch("Calibration", otherwise)
            _require_text(settings.calibration, "Calibration")
            spare = _spare_bytes(design, recipe, chat, settings.max_size)
            calibration = job.CalibrationJob(
                shape, recipe, chat, source.chat_files, template, settings.calibration, spare, progress
            )
        if settings.draft == "train":
            require_torch("--draft train", ", or use --draft lookup")
            _require_text(settings.draft_text, "Training")
            texts = settings.draft_text, settings.draft_tokens
            training = TrainingJob(TrainedHead(shape), chat, source.chat_files, template, *texts, progress)
    else:  # litert-torch changes no basis, and the manifest must not say that it did
        recipe = recipe.model_copy(update={"rotation": 0})
    if settings.max_kld is not None:
        tokenizer = Reference.of_checkpoint(source.chat_files).tokenizer
        length = min(CHUNK_TOKENS, context)
        kld_sample = Sample(cut_chunks(tokenizer, settings.kld_text or SAMPLE_TEXT, CHUNKS, length), (length - 1) // 2)
    return ExportPlan(
        settings,
        recipe,
        template,
        source,
        config,
        shape,
        design,
        context,
        output,
        chat,
        calibration,
        kld_sample,
        drafter,
        training,
    )


def _require_text(path: Path | None, purpose: str) -> None:
    if path and path.is_fifo():
        raise BadInputError(f"{path} is a pipe. {purpose} needs its text in a file.")
    if path:
        own_text.read_documents(path)


def _output_path(settings: ExportSettings, source: Checkpoint, recipe: Recipe, context: int) -> Path:
    # A name that starts with a dash would be taken for a flag, and one that starts with a dot is hidden.
    model = re.sub(r"[^\w.-]+", "-", source.name.rpartition("/")[2].lower()).strip("-.") or "model"
    name = f"{model}-{Path(recipe.name).name}-{format_tokens(context)}-{settings.backend}.litertlm"
    output = (settings.output or Path()).expanduser()
    output = output / name if output.is_dir() else output
    if output.suffix != ".litertlm":
        raise BadInputError(f"{output} is no folder, and doesn't end in .litertlm, as the runtime needs. Change -o.")
    require_replaceable(output)
    return output


def _direct_shape(
    source: Checkpoint, config: dict[str, Any], settings: ExportSettings, recipe: Recipe, progress: Progress
) -> Shape | None:
    """The model's shape if the direct writer exports it, or None if litert-torch does."""
    why = "--engine litert-torch was given."
    text_only = f"Only the text decoder of {source.name} is exported, so the bundle takes no images."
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
                    if families()[shape.architecture].IN_TRANSFORMERS
                    else f"config.json sets {', '.join(unread)}, which the bundle doesn't follow."
                )
            if any(here is None for _, here in shape.prefixes):
                progress.note(text_only)
            return shape
    torch_engine.require(source.name, config, recipe, settings.backend, why)
    progress.note(f"{why} Exporting with litert-torch, which takes minutes and about 14 bytes of RAM a parameter.")
    if source.model.config().get("vision_config"):
        progress.note(text_only)
    return None


def _recipe_and_cap(
    name: str, config: dict[str, Any], shape: Shape | None, recipe: Recipe, settings: ExportSettings, progress: Progress
) -> tuple[Recipe, int]:
    """Decides the cap and, under --ctx auto, the recipe. Refuses a cap that doesn't suit the model."""
    direct_only = settings.ram, settings.rewind, settings.guesses, settings.kv not in (None, "f32")
    if shape is None and (any(direct_only) or settings.activations == "fp16"):
        raise BadInputError(
            f"--kv, --rewind, --draft, --ram and --activations fp16 need the direct writer, and {name} goes "
            "through litert-torch. Leave them out."
        )
    if (context := settings.ctx) == "auto":
        assert shape is not None
        recipe, context = planning.choose_for_phone(shape, recipe, settings, progress)
    elif shape and "ctx" not in settings.model_fields_set and shape.exact_context < min(context, shape.max_context):
        context = shape.exact_context
        progress.note(
            f"The cap is {format_tokens(context)}, since a higher --ctx changes how this model reads short chats."
        )
    decoder = decoder_config(config)
    limit = shape.max_context if shape else decoder.get("max_position_embeddings", decoder.get("n_positions"))
    if isinstance(limit, int) and context > limit:
        raise BadInputError(
            f"{name} handles at most {limit} tokens, and --ctx is {context}. Use --ctx {format_tokens(limit)}."
        )
    return recipe, context


def _capped(shape: Shape, context: int, progress: Progress) -> Shape:
    if (capped := shape.capped(context)) != shape:
        short = shape.short_context
        progress.note(
            f"With a cap above {short}, the bundle uses LongRoPE's long factors for every chat. transformers uses "
            f"them only past {short} tokens, so shorter chats differ. --ctx {format_tokens(short)} avoids that."
        )
    return capped


def _read_chat_format(
    source: Checkpoint,
    vocabulary: int | None,
    template: str | None,
    settings: ExportSettings,
    context: int,
    progress: Progress,
) -> ChatFormat:
    arguments = (source.chat_files, template, settings.think, context, vocabulary, settings.backend == "gpu")
    task = "Reading the tokenizer and chat template"
    try:
        (chat,) = in_child(task, read_chat_format, *arguments, seconds=TEMPLATE_SECONDS)
    except ChildError as error:
        raise BadInputError(f"{source.name}: {error}") from error
    if vocabulary and chat.tokens > vocabulary:
        raise BadInputError(
            f"The tokenizer and stop tokens of {source.name} need {chat.tokens} ids, and the model has "
            f"{vocabulary}. Use the tokenizer and generation_config.json that were saved with these weights."
        )
    for note in chat.notes:
        progress.note(note)
    return chat


def _spare_bytes(design: Design, recipe: Recipe, chat: ChatFormat, max_size: int | None) -> int:
    """The bytes that calibration may spend on moving matrices from int4 to int8."""
    formats = recipe.plan(design.shape)
    if not recipe.upgrade or max_size is None:
        return int(recipe.upgrade * weight_bytes(design.shape, formats))
    texts = len(zlib.compress(chat.tokenizer)) + len(chat.metadata) + len(chat.source_template)
    if (least := design.most_bundle_bytes(formats, texts)) > max_size:
        raise CheckFailedError(
            f"With nothing moved to int8, {recipe.name} takes up to {format_bytes(least)}, and --max-size is "
            f"{format_bytes(max_size)}. Raise it, or export a smaller model."
        )
    return max_size - least


def check_size(size: int, settings: ExportSettings, recipe: Recipe) -> None:
    if settings.max_size is not None and size > settings.max_size:
        raise CheckFailedError(
            f"As {recipe.name}, the bundle takes at least {format_bytes(size)}, which is "
            f"{format_bytes(size - settings.max_size)} over --max-size. Raise that, or choose a smaller recipe."
        )
