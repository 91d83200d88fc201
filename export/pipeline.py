"""One export from end to end. Everything that can be refused is refused before the weights are touched."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mobilize import manifest as manifests
from mobilize.bundle import DECODER
from mobilize.errors import BadInputError, CheckFailedError, PlatformError
from mobilize.export import planning, torch_engine, transformer
from mobilize.export.calibration import budget, job, own_text, require_torch
from mobilize.export.calibration.choice import settle
from mobilize.export.chat_format import ChatFormat, read_chat_format
from mobilize.export.checkpoint import StoredTensor, check_tensors, read_tensors, weight_files
from mobilize.export.checks import Check, run_checks
from mobilize.export.child import ChildError, in_child
from mobilize.export.fidelity.gate import Gate
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.pack import pack
from mobilize.export.quantize import Weights
from mobilize.export.recipe import Recipe, RoundedWeights, load_recipe
from mobilize.export.settings import Settings
from mobilize.export.source import Source, open_source
from mobilize.files import replacing, require_space, sha256_file
from mobilize.progress import SILENT, Progress
from mobilize.shape import Shape, UnsupportedModelError, architecture_of, read_shape, unread_keys
from mobilize.units import format_bytes, format_tokens

GPU_DEFAULT_CONTEXT = 4096
TEMPLATE_SECONDS = 120  # for reading the tokenizer and rendering a few chats, which takes two or three
_PACKAGES = ("mobilize", "litert-lm-builder", "ai-edge-litert", "transformers", "tokenizers")


@dataclass(frozen=True)
class Exported:
    path: Path
    size: int
    sha256: str
    manifest: manifests.Manifest
    checks: tuple[Check, ...]  # empty if they were turned off
    fidelity: Fidelity | None = None  # measured only for `max_kld`


def run(settings: Settings, progress: Progress = SILENT) -> Exported:
    recipe, template = settle(load_recipe(settings.quant), settings), settings.read_chat_template()
    source = open_source(settings.model, settings.revision, progress)
    config = source.config()
    shape = _direct_shape(source, config, settings, recipe, progress)
    context = _context(source, config, shape, recipe, settings)
    output = _output_path(settings, source, recipe, context)
    if settings.backend == "gpu" and context > GPU_DEFAULT_CONTEXT:
        progress.note(f"On a GPU, the runtime uses {GPU_DEFAULT_CONTEXT} tokens unless the app sets maxNumTokens.")
    chat = _read_chat_format(source, config, template, settings.think, context, progress)
    calibration = shape and _plan_weights(source, shape, recipe, chat, template, settings, progress)
    gate = None
    if settings.max_kld is not None:
        gate = Gate.prepare(source.folder, settings.kld_text, context, settings.max_kld)

    source.fetch_weights(progress)
    tensors = read_tensors(source.folder)
    with _workspace(output) as work, ThreadPoolExecutor(1) as background:
        if shape is not None:
            check_tensors(tensors, shape, source.name)
        hashes = {name: background.submit(sha256_file, source.folder / name) for name in weight_files(source.folder)}
        weights: Weights = RoundedWeights(tensors, recipe)
        calibrated = None
        try:
            if calibration:
                _require_space(work, budget.weight_bytes(calibration.shape, recipe.plan(calibration.shape)))
                identity = config, {name: digest.result() for name, digest in hashes.items()}
                weights, calibrated = job.calibrate(calibration, tensors, identity)
            if shape is None:
                parts = _convert(source, tensors, work, recipe, settings, context, progress)
            else:
                parts = _write_graph(shape, weights, work, settings, context, progress)
        except BaseException:
            background.shutdown(wait=False, cancel_futures=True)
            raise
        upgraded = calibrated.upgraded if calibrated else ()
        manifest = manifests.Manifest(
            source=manifests.Source(
                model=source.name,
                revision=source.revision,
                architecture=architecture_of(config),
                weights={name: digest.result() for name, digest in hashes.items()},
            ),
            recipe=recipe.model_dump(mode="json"),
            calibration=calibrated,
            max_size=settings.max_size,
            max_kld=settings.max_kld,
            context=context,
            backend=settings.backend,
            kv=settings.kv,
            activations=settings.activations or "fp32",
            predicted_peak_bytes=shape and planning.predict(shape, recipe, context, settings, upgraded).peak_bytes,
            engine="litert-torch" if shape is None else "direct",
            think=chat.think,
            tools={name: version(name) for name in _PACKAGES + (torch_engine.PACKAGES if shape is None else ())},
        )
        partial = work / "partial.litertlm"
        with progress.task("pack"):
            pack(partial, parts, chat, manifest)
            for part in parts.values():
                part.unlink()
            digest = background.submit(sha256_file, partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        _check_size(partial.stat().st_size, settings, recipe)
        checks = run_checks(partial, source.folder, template, progress) if settings.verify else []
        if failures := [f"  {check.name}: {check.detail}" for check in checks if check.outcome == "failed"]:
            lines = "\n".join(failures)
            raise CheckFailedError(
                f"The bundle failed its checks, so {output} was not written.\n{lines}\n"
                "--chat-template takes a corrected template, and --no-verify writes the bundle as it is."
            )
        fidelity = gate.check(partial, output, progress) if gate else None
        _deliver(partial, output, digest.result())
    return Exported(output, output.stat().st_size, digest.result(), manifest, tuple(checks), fidelity)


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
    if shape is None and (settings.ram or settings.cache != "f32"):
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
    _check_size(budget.weight_bytes(shape, recipe.plan(shape)), settings, recipe)
    if not recipe.calibrate:
        return None
    require_torch("Calibration", "" if recipe.upgrade else ", or accept a less faithful bundle with --no-calibrate")
    if settings.calibration:
        own_text.read_documents(settings.calibration)
    spare = job.spare_bytes(shape, recipe, chat, settings.max_size)
    return job.Job(shape, recipe, chat, source.folder, template, settings.calibration, spare, progress)


def _check_size(size: int, settings: Settings, recipe: Recipe) -> None:
    if settings.max_size is not None and size > settings.max_size:
        raise CheckFailedError(
            f"As {recipe.name}, the bundle takes at least {format_bytes(size)}, which is "
            f"{format_bytes(size - settings.max_size)} over --max-size. Raise that, or choose a smaller recipe."
        )


def _write_graph(
    shape: Shape, weights: Weights, work: Path, settings: Settings, context: int, progress: Progress
) -> dict[str, Path]:
    model = transformer.build(
        shape, weights, settings.backend, context, settings.kv, half=settings.activations == "fp16"
    )
    _require_space(work, model.weight_bytes)
    with progress.task("weights", model.weight_bytes, "bytes") as advance, (work / DECODER).open("wb") as file:
        model.write(file, advance)
    return {DECODER: work / DECODER}


def _convert(
    source: Source,
    tensors: Mapping[str, StoredTensor],
    work: Path,
    recipe: Recipe,
    settings: Settings,
    context: int,
    progress: Progress,
) -> dict[str, Path]:
    floats = [tensor for tensor in tensors.values() if tensor.is_float and tensor.shape]
    _require_space(work, 4 * sum(tensor.size for tensor in floats))
    with progress.task("weights", len(floats)) as advance:
        for tensor in floats:
            for _ in tensor.slices():  # refuses NaN, which litert-torch would export
                pass
            advance(1)
    with progress.task("litert-torch"):
        slots = transformer.cache_slots(settings.backend, context, [tensor.shape for tensor in floats])
        return torch_engine.write_graphs(source.name, source.folder, work, recipe, context, slots)


def _require_space(work: Path, weight_bytes: int) -> None:
    """The bundle lies beside its graph while it is packed, and beside the runtime's weight cache while checked."""
    require_space(work.parent, int(2.05 * weight_bytes) + 30_000_000, "this export", "or give -o on another disk")


@contextmanager
def _workspace(output: Path) -> Iterator[Path]:
    """A folder beside the output. Its name is fixed, so what a killed export left goes with the next one."""
    work = output.with_name(f".{output.name}.partial")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / "lock", timeout=0).acquire()
    except Timeout as error:
        raise PlatformError(f"Another export is writing {output}. Wait for it, or give another -o.") from error
    except OSError as error:
        raise BadInputError(f"Can't write in {output.parent}: {error.strerror}. Give another -o.") from error
    try:
        with lock:
            shutil.rmtree(work / "files", ignore_errors=True)
            (work / "files").mkdir()
            yield work / "files"
    except OSError as error:
        raise PlatformError(f"{output} was not written: {error}. Fix that and export again.") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _deliver(partial: Path, output: Path, digest: str) -> None:
    with replacing(output.with_name(f"{output.name}.sha256")) as checksum:
        checksum.write_bytes(f"{digest}  {output.name}\n".encode())
        partial.replace(output)
