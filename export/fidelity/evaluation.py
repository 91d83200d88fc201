"""One `mobilize eval` from end to end. Everything that can be refused is refused before a model runs."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from mobilize.base.data_files import read_text
from mobilize.base.files import sha256_file
from mobilize.bundle.integrity import require_whole
from mobilize.bundle.reader import Bundle, read_bundle
from mobilize.chat.chat import ChatEngine
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.source import Checkpoint, open_checkpoint
from mobilize.export.checkpoint.tensors import weight_files
from mobilize.export.fidelity import verdict
from mobilize.export.fidelity.compare import SAMPLE_TEXT, compare, cut_chunks, require_same_tokens
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.settings import EvalSettings
from mobilize.export.template.reference import Reference
from mobilize.export.weights.calibration import require_torch
from mobilize.export.weights.recipe import Recipe
from mobilize.progress import Progress
from mobilize.runtime import Engine
from mobilize.tasks.scorer import Scorer
from mobilize.tasks.scoring import Accuracy, Manner, run_tasks
from mobilize.tasks.task_file import read_tasks

Load = Callable[..., AbstractContextManager[ChatEngine]]  # takes a bundle and `backend`


@dataclass(frozen=True)
class BundleResult:
    path: Path
    size: int
    recipe: str | None  # None for another tool's bundle
    calibrated: bool | None
    fidelity: Fidelity | None
    tasks: Accuracy | None
    passed: bool | None  # whether the mean KLD is within `max_kld`
    sha256: str | None = None


@dataclass(frozen=True)
class Method:
    reference: str
    revision: str | None
    text: str
    text_sha256: str
    chunks: int
    chunk_size: int


@dataclass(frozen=True)
class Evaluation:
    method: Method | None  # None if only tasks were run
    results: tuple[BundleResult, ...]


def run(paths: Sequence[str | Path], settings: EvalSettings, progress: Progress, load: Load | None) -> Evaluation:
    bundles = [read_bundle(path, progress) for path in paths]
    if not bundles:
        raise BadInputError("There is nothing to evaluate. Give at least one bundle.")
    tasks = read_tasks(settings.tasks, progress, bool(settings.scorer)) if settings.tasks else {}
    if settings.scorer and not tasks:
        raise BadInputError("--scorer judges the replies to tasks. Add --tasks, or leave it out.")
    scorer = Scorer(settings.scorer) if settings.scorer else None
    if not tasks and (load or settings.backend != "cpu"):
        raise BadInputError(
            "--device and --backend apply to tasks, since the runtime gives no logits. Add --tasks, or leave them out."
        )
    _check_thinking(bundles, settings)
    measures = bool(not tasks or settings.reference or settings.text or settings.max_kld is not None)
    _note_unused(settings, measures, progress)
    for bundle in bundles:
        require_whole(bundle)
        if tasks:
            bundle.require_backend(settings.backend)
            bundle.require_loadable_name()
    method, fidelities = _measure(bundles, settings, progress) if measures else (None, [None] * len(bundles))
    manner = Manner(settings.think, settings.max_tokens, settings.temperature, settings.repetition_penalty)
    accuracies = list[Accuracy | None]([None] * len(bundles))
    for index, bundle in enumerate(bundles if tasks else ()):
        with (
            (load or Engine)(bundle, backend=settings.backend) as engine,
            progress.task("tasks", len(tasks)) as advance,
        ):
            accuracies[index] = run_tasks(engine, tasks, manner, scorer, advance, progress)
    results = (
        BundleResult(
            path=bundle.path,
            size=bundle.size,
            recipe=bundle.manifest.recipe["name"] if bundle.manifest else None,
            calibrated=bundle.manifest.calibration is not None if bundle.manifest else None,
            fidelity=fidelity,
            tasks=accuracy,
            passed=None if settings.max_kld is None or not fidelity else fidelity.kld_mean.value <= settings.max_kld,
            sha256=sha256_file(bundle.path),
        )
        for bundle, fidelity, accuracy in zip(bundles, fidelities, accuracies, strict=True)
    )
    return Evaluation(method, tuple(results))


def remedy(bundle: Path) -> str:
    """What would bring a bundle closer to its original."""
    if (manifest := read_bundle(bundle).manifest) is None:
        return "Export its checkpoint with mobilize."
    return verdict.remedy(Recipe.of(manifest), manifest.kv, manifest.engine == "direct", manifest.activations)


def _note_unused(settings: EvalSettings, measures: bool, progress: Progress) -> None:
    needs = dict.fromkeys(("revision", "base", "base_revision", "chunks", "chunk_size"), "--reference or --text")
    for key, needed in (({} if measures else needs) | ({} if settings.tasks else {"max_tokens": "--tasks"})).items():
        if key in settings.model_fields_set:
            progress.note(f"--{key.replace('_', '-')} has no effect without {needed}.")


def _check_thinking(bundles: list[Bundle], settings: EvalSettings) -> None:
    if settings.tasks is None and (settings.think, settings.temperature, settings.repetition_penalty) != (None,) * 3:
        raise BadInputError(
            "--think, --temperature and --repetition-penalty apply to tasks. Add --tasks, or leave them out."
        )
    for bundle in bundles:
        if settings.think and bundle.manifest and not bundle.metadata.supports_thinking:
            raise BadInputError(f"{bundle.path} has no thinking switch. Leave out --think.")


def _measure(bundles: list[Bundle], settings: EvalSettings, progress: Progress) -> tuple[Method, list[Fidelity]]:
    require_torch("Comparing a bundle with its original")
    for bundle in bundles:
        if bundle.context and bundle.context < settings.chunk_size:
            raise BadInputError(f"{bundle.path} holds {bundle.context} tokens. Use --chunk-size {bundle.context}.")
    source = _open_reference(bundles, settings, progress)
    text = settings.text or SAMPLE_TEXT
    if (limit := source.config().get("max_position_embeddings", settings.chunk_size)) < settings.chunk_size:
        raise BadInputError(f"{source.name} handles at most {limit} tokens. Use --chunk-size {limit}.")
    tokenizer = Reference.of_checkpoint(source.chat_files).tokenizer
    for bundle in bundles:
        require_same_tokens(bundle, tokenizer, source.name)
    chunks = cut_chunks(tokenizer, text, settings.chunks, settings.chunk_size, content := read_text(text))
    digest = sha256_file(text) if text.is_file() else hashlib.sha256(content.encode()).hexdigest()
    if len(chunks) < settings.chunks:
        progress.note(f"{text.name} fills {len(chunks)} of the {settings.chunks} chunks.")
    source = source.fetched(progress)
    tensors = source.tensors(progress)
    hashes = {name: sha256_file(source.folder / name) for name in weight_files(source.folder)}
    adapter_hashes = source.adapter.hashes() if source.adapter else None
    for bundle in bundles:
        if made := bundle.manifest and bundle.manifest.source:
            if (merged := made.adapter) and not source.adapter:
                progress.note(f"{bundle.path} has the adapter {merged.model} merged in, and {source.name} hasn't.")
            elif (made.weights, merged and merged.files) != (hashes, adapter_hashes):
                progress.note(f"{bundle.path} was made from other weight files than those of {source.name}.")
    name = str(settings.text or "the built-in sample")
    method = Method(
        source.name, (source.adapter or source.model).revision, name, digest, len(chunks), settings.chunk_size
    )
    with source.for_transformers(tensors) as folder:
        return method, compare(bundles, folder, chunks, progress)


def _open_reference(bundles: list[Bundle], settings: EvalSettings, progress: Progress) -> Checkpoint:
    if settings.reference:
        return open_checkpoint(settings.reference, settings.revision, progress, settings.base, settings.base_revision)
    sources = [bundle.manifest.source for bundle in bundles if bundle.manifest]
    made_from = {((s.adapter or s).model, (s.adapter or s).revision, s.model, s.revision) for s in sources}
    if len(made_from) != 1 or (origin := sources[0].adapter or sources[0]).revision is None:
        raise BadInputError(
            "The bundles don't name one model on the hub that they were made from. Give the original as --reference."
        )
    base, base_revision = settings.base, settings.base_revision
    if not base and (whole := sources[0]).revision and whole.adapter:
        base, base_revision = whole.model, base_revision or whole.revision
    return open_checkpoint(origin.model, settings.revision or origin.revision, progress, base, base_revision)
