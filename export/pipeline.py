"""One export from end to end."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.base.units import format_bytes
from mobilize.bundle.manifest import Adapter, Calibration, Manifest, Source, Training
from mobilize.bundle.reader import DECODER
from mobilize.errors import CheckFailedError
from mobilize.export.architecture.families import architecture_of, read_shape
from mobilize.export.bundle.checks import PromptCheck
from mobilize.export.bundle.delivery import deliver, require_room, workspace
from mobilize.export.bundle.pack import pack
from mobilize.export.bundle.verification import Candidate
from mobilize.export.checkpoint.tensors import Tensors, check_tensors, decoder_tensors, weight_files
from mobilize.export.drafters.training.job import train
from mobilize.export.fidelity import verdict
from mobilize.export.fidelity.guesses import Trial
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.fidelity.verdict import WeightsCheck
from mobilize.export.fidelity.weights_check import MadeFrom, Sample
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.matrix import INTEGER_FORMATS
from mobilize.export.model.design import Design
from mobilize.export.model.forms import FORMS
from mobilize.export.model.guessing.ahead import AheadGuesser
from mobilize.export.preparation import ExportPlan, check_size, prepare
from mobilize.export.settings import ExportSettings
from mobilize.export.template.passages import SCORED_TOKENS
from mobilize.export.torch_engine import engine as torch_engine
from mobilize.export.weights.basis import Basis, Rotation
from mobilize.export.weights.budget import weight_bytes
from mobilize.export.weights.calibration import job
from mobilize.export.weights.estimate import estimate_bases
from mobilize.export.weights.rotations import needed_rotation
from mobilize.export.weights.stream import Weights
from mobilize.progress import SILENT, Progress

_PACKAGES = ("mobilize", "litert-lm-builder", "ai-edge-litert", "transformers", "tokenizers")
Hashes = dict[str, str]  # the SHA-256 of each file, by its name


@dataclass(frozen=True)
class Exported:
    path: Path
    size: int
    sha256: str
    manifest: Manifest
    checks: tuple[PromptCheck, ...]  # empty if they were turned off
    fidelity: Fidelity | None = None  # measured only for `max_kld`
    weights_check: WeightsCheck | None = None  # None if the checks were turned off


def run(settings: ExportSettings, progress: Progress = SILENT) -> Exported:
    plan = prepare(settings, progress)
    if plan.source.fetched(progress) != plan.source:  # the weights show a larger model than the config did
        plan = prepare(settings, progress)
    source = plan.source
    tensors = source.tensors(progress)
    if plan.shape:
        tensors = decoder_tensors(tensors, plan.shape)
        check_tensors(tensors, plan.shape, source.name)
    plan, drafter_weights = _with_drafter(plan, tensors, progress)
    with workspace(plan.output) as work, ExitStack() as stack:
        background = ThreadPoolExecutor(1)  # for hashing
        stack.callback(background.shutdown, cancel_futures=True)
        hashing = {name: background.submit(sha256_file, source.folder / name) for name in weight_files(source.folder)}
        adapter = source.adapter.hashes() if source.adapter else {}

        def hashes() -> Hashes:
            return {name: digest.result() for name, digest in hashing.items()}

        def identity() -> object:
            """All that decides the checkpoint's logits, for the key of a cache."""
            ropes = [spec.rope for spec in plan.shape.attentions if spec.rope] if plan.shape else []
            return plan.config, hashes() | adapter, *sorted({rope.short_factor for rope in ropes if rope.short_factor})

        calibrated = trained = None
        folder = source.folder if plan.shape else stack.enter_context(source.for_transformers(tensors, work))
        if design := plan.design:
            weights, calibrated = _weights(plan, design, tensors, identity, work, progress)
            if plan.training:
                drafter_weights, trained = train(plan.training, tensors, identity())
            parts = {DECODER: _write_graph(design.graph(weights | drafter_weights), work / DECODER, progress)}
            peak = design.footprint(weights.formats).peak_bytes
            rewind = design.form.rewind_limit(design.shape)
            usual = verdict.usual_kld(design.shape, weights.formats, calibrated is not None, design.form.kv)
        else:
            parts = _convert(plan, tensors, folder, work, progress)
            peak = None
            usual = verdict.USUAL_KLD.get(plan.recipe.format, (0, 0))[0]
            if (rewind := torch_engine.rewind_limit(parts)) == 0 and plan.chat.has_thoughts:
                progress.note(
                    "This model's state can't be rewound, as the runtime does to drop a thought. After a reply with "
                    "a thought, an app must start a new conversation with the history, or a later message fails."
                )
        manifest = _manifest(plan, _source(plan, hashes(), adapter), calibrated, trained, peak, rewind)
        partial = work / "partial.litertlm"
        in_float16 = design is not None and settings.backend == "gpu" and settings.activations != "fp32"
        scales = {name: basis.scale for name, basis in weights.bases.items()} if in_float16 else None
        made_from = MadeFrom(folder, plan.shape and read_shape(plan.config, source.name), tensors, scales)
        candidate = Candidate(parts, plan.output, manifest, plan.recipe, made_from, progress)
        sample = Sample(plan.chat.passages, SCORED_TOKENS, _trial(plan), in_float16)
        weights_check = candidate.check_weights(sample, usual) if settings.verify else None
        fidelity = candidate.hold_to_max_kld(plan.kld_sample, settings.max_kld or 0) if plan.kld_sample else None
        added = weights_check.float16_kld if weights_check else None
        room = (settings.max_kld or 0) - fidelity.kld_mean.value if fidelity else math.inf
        if design and added is not None and added <= room:  # the graph is the same in either precision
            peak = replace(design, form=replace(design.form, kv="f16")).footprint(weights.formats).peak_bytes
            manifest = manifest.model_copy(update={"activations": "fp16", "kv": "f16", "predicted_peak_bytes": peak})
        with progress.task("pack"):
            pack(partial, parts, plan.chat, manifest)
            digest = background.submit(sha256_file, partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        check_size(size := partial.stat().st_size, settings, plan.recipe)
        checks = candidate.check_prompts(partial, source.chat_files, plan.template) if settings.verify else ()
        deliver(partial, plan.output, digest.result())
    return Exported(plan.output, size, digest.result(), manifest, checks, fidelity, weights_check)


def _trial(plan: ExportPlan) -> Trial | None:
    if plan.design and isinstance(guesser := plan.design.guesser, AheadGuesser):
        return Trial(guesser, plan.design.shape, plan.chat, plan.context)
    return None


def _with_drafter(plan: ExportPlan, tensors: Tensors, progress: Progress) -> tuple[ExportPlan, Weights]:
    """Fetch and check a published drafter's weights. Returns the plan as they make it, and the weights."""
    if not (plan.drafter and plan.design):
        return plan, Weights({}, {})
    design, weights = plan.drafter.load(plan.design, tensors, plan.recipe, progress)
    peak = design.footprint(plan.recipe.plan(design.shape)).peak_bytes
    if peak > plan.settings.allowed_bytes:
        raise CheckFailedError(
            f"With the drafter's own embedding or head, the model needs {format_bytes(peak)}, and an app can count on "
            f"{format_bytes(plan.settings.allowed_bytes)} of the phone's RAM. Lower --ctx, or use --draft lookup."
        )
    return replace(plan, design=design), weights


def _weights(
    plan: ExportPlan, design: Design, tensors: Tensors, identity: Callable[[], object], work: Path, progress: Progress
) -> tuple[Weights, Calibration | None]:
    shape = design.shape
    formats = plan.recipe.plan(shape)
    fp16_bytes = sum(2 * m.rows * m.columns for name, m in shape.matrices.items() if formats[name] == "fp16")
    copied = not design.form.rounds_inputs and bool(plan.recipe.formats & INTEGER_FORMATS)
    require_room(work, weight_bytes(shape, formats) + design.guesser.weight_bytes, fp16_bytes, copied)
    rotation, bases = Rotation(plan.recipe.rotation or 1), dict[str, Basis]()
    rotates = plan.recipe.rotation and plan.recipe.formats & INTEGER_FORMATS
    if rotates and not (plan.calibration and design.form.rounds_inputs):
        with progress.task("basis", len(shape.blocks)) as advance:
            bases = estimate_bases(shape, tensors, formats, rotation.group, advance)
            if not design.form.rounds_inputs:
                rotation = needed_rotation(shape, tensors, formats, bases, rotation.group)
    if plan.calibration:
        return job.calibrate(plan.calibration, tensors, rotation, identity())
    return Weights(tensors, formats, {name: Basis(b.scale, rotation.group_of(name)) for name, b in bases.items()}), None


def _write_graph(graph: ModelFile, path: Path, progress: Progress) -> Path:
    with progress.task("weights", graph.weight_bytes, "bytes") as advance, path.open("wb") as file:
        graph.write(file, advance)
    return path


def _convert(plan: ExportPlan, tensors: Tensors, folder: Path, work: Path, progress: Progress) -> dict[str, Path]:
    floats = [tensor for tensor in tensors.values() if tensor.is_float and tensor.shape]
    require_room(work, 4 * sum(tensor.size for tensor in floats))
    with progress.task("weights", len(floats)) as advance:
        for tensor in floats:
            for _ in tensor.slices():  # refuses NaN, which litert-torch would export
                pass
            advance(1)
    with progress.task("litert-torch"):
        form = FORMS[plan.settings.backend](plan.context, "f32", [tensor.shape for tensor in floats])
        return torch_engine.write_graphs(plan.source.name, plan.config, folder, work, plan.recipe, form)


def _source(plan: ExportPlan, hashes: Hashes, adapter_hashes: Hashes) -> Source:
    model, adapter = plan.source.model, plan.source.adapter
    merged = Adapter(model=adapter.name, revision=adapter.revision, files=adapter_hashes) if adapter else None
    kind = architecture_of(plan.config)
    return Source(model=model.name, revision=model.revision, architecture=kind, weights=hashes, adapter=merged)


def _manifest(
    plan: ExportPlan,
    source: Source,
    calibrated: Calibration | None,
    trained: Training | None,
    peak: int | None,
    rewind: int | None,
) -> Manifest:
    settings = plan.settings
    return Manifest(
        source=source,
        recipe=plan.recipe.model_dump(mode="json"),
        calibration=calibrated,
        max_size=settings.max_size,
        max_kld=settings.max_kld,
        context=plan.context,
        backend=settings.backend,
        kv=plan.design.form.kv if plan.design else "f32",
        rewind=rewind,
        **plan.design.guesser.for_manifest if plan.design else {},
        drafter=plan.drafter.for_manifest() if plan.drafter else None,
        training=trained,
        activations=settings.activations or "fp32",
        predicted_peak_bytes=peak,
        engine="direct" if plan.design else "litert-torch",
        **plan.chat.for_manifest,
        tools={name: version(name) for name in _PACKAGES + (() if plan.design else torch_engine.PACKAGES)},
    )
