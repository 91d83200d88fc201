"""One export from end to end."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from mobilize import manifest as manifests
from mobilize.bundle import DECODER
from mobilize.errors import CheckFailedError
from mobilize.export import planning, torch_engine, transformer
from mobilize.export.calibration import budget, job
from mobilize.export.checkpoint import StoredTensor, check_tensors, read_tensors, weight_files
from mobilize.export.checks import Check, run_checks
from mobilize.export.delivery import deliver, require_room, workspace
from mobilize.export.fidelity.scores import Fidelity
from mobilize.export.pack import pack
from mobilize.export.preparation import Order, check_size, prepare
from mobilize.export.quantize import Weights
from mobilize.export.recipe import RoundedWeights
from mobilize.export.settings import Settings
from mobilize.files import sha256_file
from mobilize.progress import SILENT, Progress
from mobilize.shape import Shape, architecture_of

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
    order = prepare(settings, progress)
    source, output = order.source, order.output
    source.fetch_weights(progress)
    tensors = read_tensors(source.folder)
    if order.shape:
        check_tensors(tensors, order.shape, source.name)
    with workspace(output) as work, _background() as background:
        hashing = {name: background.submit(sha256_file, source.folder / name) for name in weight_files(source.folder)}

        def hashes() -> dict[str, str]:
            return {name: digest.result() for name, digest in hashing.items()}

        weights: Weights = RoundedWeights(tensors, order.recipe)
        calibrated = None
        if wanted := order.calibration:
            require_room(work, budget.weight_bytes(wanted.shape, order.recipe.plan(wanted.shape)))
            weights, calibrated = job.calibrate(wanted, tensors, (order.config, hashes()))
        if order.shape:
            parts = _write_graph(order, order.shape, weights, work, progress)
        else:
            parts = _convert(order, tensors, work, progress)
        manifest, partial = _manifest(order, hashes(), calibrated), work / "partial.litertlm"
        with progress.task("pack"):
            pack(partial, parts, order.chat, manifest)
            for part in parts.values():
                part.unlink()
            digest = background.submit(sha256_file, partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        check_size(partial.stat().st_size, settings, order.recipe)
        checks = _verify(order, partial, progress) if settings.verify else ()
        fidelity = order.gate.check(partial, output, progress) if order.gate else None
        deliver(partial, output, digest.result())
    return Exported(output, output.stat().st_size, digest.result(), manifest, checks, fidelity)


@contextmanager
def _background() -> Iterator[ThreadPoolExecutor]:
    """One thread for hashing. What it hasn't begun is dropped when the export fails."""
    thread = ThreadPoolExecutor(1)
    try:
        yield thread
    finally:
        thread.shutdown(cancel_futures=True)


def _write_graph(order: Order, shape: Shape, weights: Weights, work: Path, progress: Progress) -> dict[str, Path]:
    settings = order.settings
    model = transformer.build(shape, weights, settings.backend, order.context, order.kv)
    require_room(work, model.weight_bytes)
    with progress.task("weights", model.weight_bytes, "bytes") as advance, (work / DECODER).open("wb") as file:
        model.write(file, advance)
    return {DECODER: work / DECODER}


def _convert(order: Order, tensors: Mapping[str, StoredTensor], work: Path, progress: Progress) -> dict[str, Path]:
    floats, source = [tensor for tensor in tensors.values() if tensor.is_float and tensor.shape], order.source
    require_room(work, 4 * sum(tensor.size for tensor in floats))
    with progress.task("weights", len(floats)) as advance:
        for tensor in floats:
            for _ in tensor.slices():  # refuses NaN, which litert-torch would export
                pass
            advance(1)
    with progress.task("litert-torch"):
        slots = transformer.cache_slots(order.settings.backend, order.context, [tensor.shape for tensor in floats])
        return torch_engine.write_graphs(source.name, source.folder, work, order.recipe, order.context, slots)


def _manifest(order: Order, hashes: dict[str, str], calibrated: manifests.Calibration | None) -> manifests.Manifest:
    settings, source, shape, peak = order.settings, order.source, order.shape, None
    if shape:
        upgraded = calibrated.upgraded if calibrated else ()
        peak = planning.predict(shape, order.recipe, order.context, settings, upgraded).peak_bytes
    return manifests.Manifest(
        source=manifests.Source(
            model=source.name, revision=source.revision, architecture=architecture_of(order.config), weights=hashes
        ),
        recipe=order.recipe.model_dump(mode="json"),
        calibration=calibrated,
        max_size=settings.max_size,
        max_kld=settings.max_kld,
        context=order.context,
        backend=settings.backend,
        kv=order.kv,
        activations=settings.activations or "fp32",
        predicted_peak_bytes=peak,
        engine="direct" if shape else "litert-torch",
        think=order.chat.think,
        tools={name: version(name) for name in _PACKAGES + (() if shape else torch_engine.PACKAGES)},
    )


def _verify(order: Order, bundle: Path, progress: Progress) -> tuple[Check, ...]:
    checks = tuple(run_checks(bundle, order.source.folder, order.template, progress))
    if failures := "".join(f"  {check.name}: {check.detail}\n" for check in checks if check.outcome == "failed"):
        raise CheckFailedError(
            f"The bundle failed its checks, so {order.output} was not written.\n{failures}"
            "--chat-template takes a corrected template, and --no-verify writes the bundle as it is."
        )
    return checks
