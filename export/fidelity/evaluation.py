"""One `mobilize eval` from end to end. Everything that can be refused is refused before a model runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from mobilize.bundle import Bundle, read_bundle
from mobilize.config import explain
from mobilize.errors import BadInputError
from mobilize.export.calibration import require_torch
from mobilize.export.checkpoint import weight_files
from mobilize.export.fidelity.compare import CHUNK_TOKENS, CHUNKS, SAMPLE_TEXT, compare, cut_chunks, require_same_tokens
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.fidelity.tasks import Accuracy, read_tasks, run_tasks
from mobilize.export.reference import Reference
from mobilize.export.source import Source, open_source
from mobilize.files import sha256_file
from mobilize.progress import Progress
from mobilize.units import parse_tokens


class Options(BaseModel, frozen=True, extra="forbid"):
    reference: str | Path | None = None
    revision: str | None = None
    text: Path | None = None
    chunks: Annotated[int, Field(ge=1, le=100_000)] = CHUNKS
    chunk_size: Annotated[int, BeforeValidator(parse_tokens), Field(ge=8, le=32768)] = CHUNK_TOKENS
    max_kld: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    tasks: Path | None = None
    think: bool | None = None
    max_tokens: Annotated[int, BeforeValidator(parse_tokens), Field(ge=1, le=1 << 20)] = 2048
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


@dataclass(frozen=True)
class Result:
    path: Path
    size: int
    recipe: str | None  # None for another tool's bundle
    calibrated: bool | None
    fidelity: Fidelity | None
    tasks: Accuracy | None
    passed: bool | None  # whether the mean KLD is within `max_kld`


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
    results: tuple[Result, ...]


def read_options(given: dict[str, Any]) -> Options:
    try:
        return Options.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise BadInputError(explain(error, Options, "eval")) from error


def run(paths: Sequence[str | Path], options: Options, progress: Progress) -> Evaluation:
    bundles = [read_bundle(path) for path in paths]
    if not bundles:
        raise BadInputError("There is nothing to evaluate. Give at least one bundle.")
    tasks = read_tasks(options.tasks) if options.tasks else {}
    _check_thinking(bundles, options)
    method, fidelities = None, list[Fidelity | None]([None] * len(bundles))
    if not tasks or options.reference or options.text or options.max_kld is not None:
        method, fidelities[:] = _measure(bundles, options, progress)
    accuracies = list[Accuracy | None]([None] * len(bundles))
    if tasks:
        with progress.task("tasks", len(bundles) * len(tasks)) as advance:
            settings = options.think, options.max_tokens, options.temperature
            accuracies[:] = [run_tasks(bundle, tasks, *settings, advance) for bundle in bundles]
    results = (
        Result(
            path=bundle.path,
            size=bundle.size,
            recipe=bundle.manifest.recipe["name"] if bundle.manifest else None,
            calibrated=bundle.manifest.calibration is not None if bundle.manifest else None,
            fidelity=fidelity,
            tasks=accuracy,
            passed=None if options.max_kld is None or not fidelity else fidelity.kld_mean.value <= options.max_kld,
        )
        for bundle, fidelity, accuracy in zip(bundles, fidelities, accuracies, strict=True)
    )
    return Evaluation(method, tuple(results))


def _check_thinking(bundles: list[Bundle], options: Options) -> None:
    if options.tasks is None and (options.think, options.temperature) != (None, None):
        raise BadInputError("--think and --temperature apply to tasks. Add --tasks, or leave them out.")
    for bundle in bundles:
        if options.think and bundle.manifest and not bundle.metadata.supports_thinking:
            raise BadInputError(f"{bundle.path} has no thinking switch. Leave out --think.")


def _measure(bundles: list[Bundle], options: Options, progress: Progress) -> tuple[Method, list[Fidelity]]:
    require_torch("Comparing a bundle with its original")
    for bundle in bundles:
        if bundle.context and bundle.context < options.chunk_size:
            raise BadInputError(f"{bundle.path} holds {bundle.context} tokens. Use --chunk-size {bundle.context}.")
    source, text = _open_reference(bundles, options, progress), options.text or SAMPLE_TEXT
    if (limit := source.config().get("max_position_embeddings", options.chunk_size)) < options.chunk_size:
        raise BadInputError(f"{source.name} handles at most {limit} tokens. Use --chunk-size {limit}.")
    tokenizer = Reference.of_checkpoint(source.folder).tokenizer
    for bundle in bundles:
        require_same_tokens(bundle, tokenizer, source.name)
    chunks = cut_chunks(tokenizer, text, options.chunks, options.chunk_size)
    if len(chunks) < options.chunks:
        progress.note(f"{text.name} fills {len(chunks)} of the {options.chunks} chunks.")
    source.fetch_weights(progress)
    hashes = {name: sha256_file(source.folder / name) for name in weight_files(source.folder)}
    for bundle in bundles:
        if bundle.manifest and bundle.manifest.source.weights != hashes:
            progress.note(f"{bundle.path} was made from other weight files than those of {source.name}.")
    name = str(options.text or "the built-in sample")
    method = Method(source.name, source.revision, name, sha256_file(text), len(chunks), options.chunk_size)
    return method, compare(bundles, source.folder, chunks, progress)


def _open_reference(bundles: list[Bundle], options: Options, progress: Progress) -> Source:
    if options.reference:
        return open_source(options.reference, options.revision, progress)
    made_from = {(b.manifest.source.model, b.manifest.source.revision) for b in bundles if b.manifest}
    if len(made_from) != 1 or (origin := made_from.pop())[1] is None:
        raise BadInputError(
            "The bundles don't name one model on the hub that they were made from. Give the original as --reference."
        )
    return open_source(origin[0], options.revision or origin[1], progress)
