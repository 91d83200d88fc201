"""One calibration from end to end: text, choice of formats, weights. Each is made only if the cache lacks it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mobilize.base.files import require_space, sha256_file
from mobilize.bundle.manifest import Calibration
from mobilize.export.architecture.shape import Shape
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.checkpoint.tensors import Tensors
from mobilize.export.child import in_child
from mobilize.export.litert.matrix import Format
from mobilize.export.template.chat_format import ChatFormat
from mobilize.export.weights.basis import Rotation
from mobilize.export.weights.budget import upgrades, weight_bytes
from mobilize.export.weights.calibration import own_text, script
from mobilize.export.weights.calibration.store import VERSION, Store, calibrated_weights, digest, locked, parts
from mobilize.export.weights.recipe import Recipe
from mobilize.export.weights.stream import Weights
from mobilize.progress import Progress

if TYPE_CHECKING:
    from mobilize.export.weights.calibration.worker import Worker

ROW_TOKENS = 384


@dataclass(frozen=True)
class CalibrationJob:
    shape: Shape
    recipe: Recipe
    chat: ChatFormat
    files: ChatFiles
    template: str | None
    text: Path | None
    spare_bytes: int  # for moving matrices from int4 to int8
    progress: Progress

    @property
    def row_tokens(self) -> int:
        return min(ROW_TOKENS, self.shape.max_context)

    @property
    def rows(self) -> int:
        return -(-self.recipe.calibration_tokens // self.row_tokens)


def calibrate(
    job: CalibrationJob, tensors: Tensors, rotation: Rotation, identity: object
) -> tuple[Weights, Calibration]:
    """Calibrate, or read the result from the cache. `identity` must change whenever the checkpoint's logits do."""
    formats = job.recipe.plan(job.shape)
    written = sha256_file(job.text) + job.text.suffix.lower() if job.text else script.prompts_file()
    key = digest(identity, job.chat.tokenization, written, job.rows, job.row_tokens, job.recipe.seed)
    moved = dict[str, Format]()
    with locked(Store(key), "calibrating", job.progress) as texts:
        tokens = _tokens(job, tensors, texts)
        if job.recipe.upgrade:
            if not texts.has(part := f"sensitivity-{digest(rotation.group, rotation.skipped)}"):
                texts.save(part, _worker(job, tensors).sensitivity(tokens, rotation))
            costs = {name: float(cost[0]) for name, cost in texts.load(part).items()}
            moved = upgrades(job.shape, formats, costs, job.spare_bytes)
    formats = formats | moved
    tokens_sha256 = hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()
    key = digest(identity, tokens_sha256, tokens.shape, formats, rotation.group, *rotation.skipped)
    with locked(Store(key), "calibrating", job.progress) as store:
        if not all(map(store.has, parts(job.shape))):
            _require_space(job, store, formats, tokens.size)
            _worker(job, tensors).quantize(tokens, formats, rotation, store)
    record = Calibration(
        method=VERSION,
        text=job.text.name if job.text else None,
        tokens=tokens.size,
        tokens_sha256=tokens_sha256,
        upgraded=[name for name in formats if name in moved],
    )
    return calibrated_weights(store, job.shape, Weights(tensors, formats), rotation), record


def _tokens(job: CalibrationJob, tensors: Tensors, store: Store) -> NDArray[np.int64]:
    if not store.has("text"):
        if job.text:
            arguments = (job.text, job.files, job.template, job.rows, job.row_tokens, job.recipe.seed)
            tokens = np.array(list(in_child("Reading the calibration text", own_text.cut_rows, *arguments)), np.int64)
        else:
            (prompts,) = in_child("Reading the prompts", script.write_script, job.files, job.template, job.chat.stops)
            tokens = _worker(job, tensors).write_text(prompts, job.rows, job.row_tokens, store)
        store.save("text", {"tokens": tokens})
    tokens = store.load("text")["tokens"]
    if len(tokens) < job.rows:
        job.progress.note(
            f"{job.text} gives {tokens.size} tokens of the {job.recipe.calibration_tokens} that calibration would use. "
            "More text brings the bundle closer to the original."
        )
    return tokens


def _worker(job: CalibrationJob, tensors: Tensors) -> "Worker":
    from mobilize.export.weights.calibration.worker import Worker

    return Worker(job.shape, tensors, job.recipe.seed, job.progress)


def _require_space(job: CalibrationJob, store: Store, formats: Mapping[str, Format], tokens: int) -> None:
    """Require room for the weights, and for two copies of both models' states while one replaces the other."""
    done = sum(path.stat().st_size for path in store.folder.glob("*.safetensors"))
    needed = weight_bytes(job.shape, formats) + 16 * tokens * job.shape.hidden - done
    require_space(store.folder, needed, "calibration", "or set MOBILIZE_CACHE to a folder on another disk")
