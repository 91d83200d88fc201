"""One training from end to end. Each part is made only if the cache lacks it, so a run can stop anywhere."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mobilize.base.files import require_space, sha256_file
from mobilize.bundle.manifest import Training
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.checkpoint.tensors import Tensors, read_file
from mobilize.export.child import in_child
from mobilize.export.drafters.training import prompts
from mobilize.export.model.guessing.trained import TrainedHead
from mobilize.export.template.chat_format import ChatFormat
from mobilize.export.weights.calibration import own_text
from mobilize.export.weights.calibration.script import Script
from mobilize.export.weights.calibration.store import Store, digest, locked
from mobilize.export.weights.stream import Weights
from mobilize.progress import Progress

VERSION = 1  # raise it when the method or the files change, so that no stale head is used
ROW_TOKENS = 224
MAX_ROWS, MAX_CACHE_BYTES = 64, 4_300_000_000  # limits on the rows that advance together
# The default text has this many tokens times the model's parameters, within the limit. That takes a little over an hour
# on two cores with bfloat16. Without it, a processor is about four times slower, and gets a quarter of the text.
WORK, MAX_TOKENS, SLOWER = 850e12, 1_500_000, 4
PASSES = 3
OWN_TEXT_WEIGHT = 4  # the user's text counts this many times, or fewer if it would then outweigh the model's
SAVE_SECONDS = 60.0


@dataclass(frozen=True)
class TrainingJob:
    head: TrainedHead
    chat: ChatFormat
    files: ChatFiles
    template: str | None
    text: Path | None  # the user's, which comes before the model's own
    tokens: int | None
    progress: Progress

    @property
    def row_tokens(self) -> int:
        return min(ROW_TOKENS, self.head.shape.max_context)


def train(job: TrainingJob, tensors: Tensors, identity: object) -> tuple[Weights, Training]:
    """Train, or read the head from the cache. `identity` must change whenever the checkpoint's logits do."""
    from mobilize.export.drafters.training.examples import has_fast_bfloat16
    from mobilize.export.weights.calibration.model import best_device

    usual = min(MAX_TOKENS, int(WORK / job.head.shape.parameters)) // (1 if has_fast_bfloat16(best_device()) else SLOWER)
    rows = -(-(job.tokens or usual) // job.row_tokens)
    written = prompts.prompts_file(), job.text and sha256_file(job.text) + job.text.suffix.lower()
    tokenization = hashlib.sha256(job.chat.tokenizer + job.chat.source_template).hexdigest(), sorted(job.chat.stops)
    with locked(Store(digest("head", VERSION, identity, tokenization, written, rows)), job.progress) as store:
        if not store.has("head"):
            _fit(job, tensors, store, _record(job, tensors, store, rows))
        for path in store.folder.glob("*.safetensors"):  # the examples take gigabytes
            if path != store.path("head"):
                path.unlink()
        head = {name: tensor for name, tensor in read_file(store.path("head")).items()}
    formats = {linear.weight: format for linear, format in job.head.formats.items()}
    record = Training(method=VERSION, text=job.text.name if job.text else None, tokens=rows * job.row_tokens)
    return Weights(head, formats), record


def _record(job: TrainingJob, tensors: Tensors, store: Store, rows: int) -> dict[str, int]:
    """Record the examples. Returns the weight of each part that holds some."""
    import torch

    from mobilize.export.drafters.training.examples import Recorder
    from mobilize.export.weights.calibration.model import Original, best_device
    from mobilize.export.weights.calibration.sampling import row_values

    shape, length = job.head.shape, job.row_tokens
    arguments = job.files, job.template
    given = list(in_child("Reading the text", own_text.cut_rows, job.text, *arguments, rows, length, 0)) if job.text else []
    (script,) = in_child("Reading the prompts", prompts.write_script, *arguments, job.chat.stops, rows - len(given))
    step = max(1, min(MAX_ROWS, MAX_CACHE_BYTES // (4 * row_values(shape, length))))
    weight = int(np.clip(len(script.openings) // max(1, len(given)), 1, OWN_TEXT_WEIGHT))
    batches = {
        f"{name}-{start}": (each, range(start, min(start + step, len(each.openings))))
        for name, each in (("given", Script(given, script.follow_ups, script.stops)), ("written", script))
        for start in range(0, len(each.openings), step)
    }
    if missing := {part: batch for part, batch in batches.items() if not store.has(part)}:
        tokens = sum(len(span) for _, span in missing.values()) * (length - 1)
        needed = tokens * (job.head.linears["start"].columns + 200) + 20 * job.head.weight_bytes
        require_space(store.folder, needed, "training", "or set MOBILIZE_CACHE to a folder on another disk")
        with job.progress.task("write text", tokens) as advance, torch.no_grad():
            recorder = Recorder(Original(shape, tensors, best_device()), job.head.taps)
            for part, (each, span) in missing.items():
                arrays = recorder.record(each, span, length, advance)
                arrays["drawn"] |= each is not script  # all of the user's text is learned from
                store.save(part, arrays)
    return {part: 1 if each is script else weight for part, (each, _) in batches.items()}


def _fit(job: TrainingJob, tensors: Tensors, store: Store, parts: dict[str, int]) -> None:
    from mobilize.export.drafters.training.fitting import Examples, Fitting
    from mobilize.export.weights.calibration.model import Original, best_device

    model = Original(job.head.shape, tensors, best_device())
    fitting = Fitting(job.head, model, Examples([*map(store.load, parts)], [*parts.values()], model.device), PASSES)
    start = 0
    if store.has("fitting"):
        fitting.restore(saved := store.load("fitting"))
        start = int(saved["next"][0])
        job.progress.note(f"Resuming training after {start} of {fitting.steps} steps.")
    saved_at = time.monotonic()
    with job.progress.task("train", fitting.steps - start) as advance:
        for number in range(start, fitting.steps):
            fitting.step(number)
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                store.save("fitting", fitting.snapshot() | {"next": np.array([number + 1])})
                saved_at = time.monotonic()
            advance(1)
    store.save("head", fitting.result())
