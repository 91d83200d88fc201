"""The guesser of `--draft learned`, from the cache or else trained on text that the model writes."""

from collections.abc import Mapping
from dataclasses import dataclass

from mobilize.child import in_child
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.checkpoint.tensors import WeightTensor
from mobilize.export.template.chat_format import ChatFormat
from mobilize.export.weights.calibration import script
from mobilize.export.weights.calibration.store import Store, digest
from mobilize.export.weights.guesser import Guesser, matrix_sizes
from mobilize.files import require_space
from mobilize.manifest import DraftTraining
from mobilize.progress import Progress
from mobilize.shape import Shape

VERSION = 1  # raise it when the training changes, so that no stale weights are used
ROW_TOKENS = 256
LEAST_TOKENS, MOST_TOKENS, TOKENS_TIMES_PARAMETERS = 49152, 196608, 72e12
USEFUL_ACCURACY = 0.2


def default_tokens(shape: Shape) -> int:
    """Fewer for a larger model, which takes longer to write each."""
    return int(min(MOST_TOKENS, max(LEAST_TOKENS, TOKENS_TIMES_PARAMETERS / shape.parameters)))


@dataclass(frozen=True)
class GuesserJob:
    shape: Shape
    chat: ChatFormat
    files: ChatFiles
    template: str | None
    tokens: int
    seed: int
    progress: Progress

    @property
    def row_tokens(self) -> int:
        return min(ROW_TOKENS, self.shape.max_context)

    @property
    def rows(self) -> int:
        return -(-self.tokens // self.row_tokens)


def train(job: GuesserJob, tensors: Mapping[str, WeightTensor], identity: object) -> tuple[Guesser, DraftTraining]:
    """`identity` stands for the checkpoint. The guesser learns from that, and so serves every recipe."""
    barred = sorted(job.chat.stops | job.chat.suppressed)
    questions = script.varied_questions(2 * job.rows, job.seed)  # half of them follow a finished reply
    text = script.identity(job.chat), script.prompts_file(), questions, job.rows, job.row_tokens, job.seed
    with Store.named(digest("guesser", VERSION, identity, text, barred)).locked(job.progress) as store:
        if not store.has("guesser"):
            from mobilize.export.weights.calibration.worker import Worker

            weights = sum(rows * columns for rows, columns in matrix_sizes(job.shape).values())
            needed = 2 * job.tokens * job.shape.hidden + 24 * weights - store.saved_bytes()
            require_space(store.folder, needed, "the drafter", "or set MOBILIZE_CACHE to a folder on another disk")
            arguments = job.files, job.template, job.chat.stops, questions
            (prompts,) = in_child("Reading the prompts", script.write_script, *arguments)
            worker = Worker(job.shape, tensors, job.seed, job.progress)
            worker.train_guesser(prompts, job.rows, job.row_tokens, barred, store)
        arrays = store.load("guesser")
    record = DraftTraining(tokens=job.rows * job.row_tokens, accuracy=round(float(arrays.pop("accuracy")[0]), 3))
    if record.accuracy < USEFUL_ACCURACY:
        job.progress.note(
            f"The drafter guesses only {record.accuracy:.0%} of this model's tokens, so it may slow replies down. "
            f"Raise --draft-tokens above {record.tokens}, or use --draft lookup."
        )
    return Guesser(arrays), record
