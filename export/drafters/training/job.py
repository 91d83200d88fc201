"""One training from end to end. Each part is made only if the cache lacks it, so a run can stop anywhere."""

from dataclasses import dataclass
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.bundle.manifest import Training
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor
from mobilize.export.child import in_child
from mobilize.export.drafters.training import prompts
from mobilize.export.model.guessing.trained import TrainedHead
from mobilize.export.template.chat_format import ChatFormat
from mobilize.export.weights.calibration import own_text
from mobilize.export.weights.calibration.store import Store, digest, locked
from mobilize.export.weights.stream import Weights
from mobilize.progress import Progress

VERSION = 1  # raise it when the method or the files change, so that no stale head is used
ROW_TOKENS = 224


@dataclass(frozen=True)
class TrainingJob:
    head: TrainedHead
    chat: ChatFormat
    files: ChatFiles
    template: str | None
    text: Path | None  # the user's. The model writes what it leaves of `tokens`.
    tokens: int | None
    progress: Progress


def train(job: TrainingJob, tensors: Tensors, identity: object) -> tuple[Weights, Training]:
    """Train, or read the head from the cache. `identity` must change whenever the checkpoint's logits do."""
    from mobilize.export.drafters.training.worker import Worker, default_tokens

    length = min(ROW_TOKENS, job.head.shape.max_context)
    rows = -(-(job.tokens or default_tokens(job.head.shape.parameters)) // length)
    texts = prompts.prompts_file(), job.text and sha256_file(job.text) + job.text.suffix.lower()
    key = digest("head", VERSION, identity, job.chat.tokenization, texts, rows)
    with locked(Store(key), "training a head for", job.progress) as store:
        if not store.has("head"):
            arguments = job.files, job.template
            reading = (own_text.cut_rows, job.text, *arguments, rows, length, 0, "training", "--draft-text")
            given = list(in_child("Reading the text", *reading)) if job.text else []
            if len(given) == rows:
                job.progress.note(f"Only {rows * length:,} tokens of {job.text} are used. --draft-tokens takes more.")
            writing = (prompts.write_script, *arguments, job.chat.stops, rows - len(given))
            (script,) = in_child("Reading the prompts", *writing)
            worker = Worker(job.head, tensors, store, job.progress)
            worker.fit(worker.record(given, script, length))
        for path in store.folder.glob("*.safetensors"):  # the examples take gigabytes
            if path != store.path("head"):
                path.unlink()
        head = {name: WeightTensor.of(array) for name, array in store.load("head").items()}
    formats = {linear.weight: format for linear, format in job.head.formats.items()}
    return Weights(head, formats), Training(
        method=VERSION, text=job.text.name if job.text else None, tokens=rows * length
    )
