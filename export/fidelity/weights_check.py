"""Measuring a graph's logits against its checkpoint's, in a child process.

The check runs before packing: LiteRT can map a graph's own file, but would copy a section of a bundle into memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mobilize.bundle.reader import DECODER
from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import Tensors
from mobilize.export.child import in_child
from mobilize.export.fidelity.checkpoint_logits import CheckpointPass, Float16Pass, Largest
from mobilize.export.fidelity.compare import score_passage
from mobilize.export.fidelity.guesses import Gain, Trial, require_same_logits
from mobilize.export.fidelity.scores import Fidelity, score_token, summarize
from mobilize.export.litert.interpreter import UNROUNDED, GraphRunner
from mobilize.export.parallel import THREADS
from mobilize.progress import Progress

FLOAT16_MAX = float(np.finfo(np.float16).max)
HEAD_ROWS = 256  # the most tokens whose logits are held at a time
WEIGHT_CACHE = "weight-cache"  # XNNPACK's file, beside the graph


@dataclass(frozen=True)
class Sample:
    """The last `scored` tokens of each passage are predicted from those before them."""

    passages: Sequence[Sequence[int]]
    scored: int
    trial: Trial | None = None  # to check and try a graph's guesses too
    in_float16: bool = False  # to measure what float16 activations would lose too


@dataclass(frozen=True)
class Measured:
    fidelity: Fidelity
    largest: Largest | None  # None where transformers is the reference
    gains: tuple[Gain, ...]
    float16_kld: float | None = None  # of the checkpoint with such activations, if asked for and if they fit


@dataclass(frozen=True)
class MadeFrom:
    """What a bundle was made from. Without a shape, litert-torch wrote the graph and transformers is the reference."""

    folder: Path
    shape: Shape | None
    tensors: Tensors
    scales: Mapping[str, Floats] | None = None  # of each matrix's input, in a graph that may run in float16

    def for_length(self, tokens: int) -> "MadeFrom":
        """The model as it runs on a text of this length. Only LongRoPE depends on that."""
        return replace(self, shape=self.shape and self.shape.capped(tokens))


def measure(
    graphs: Mapping[str, Path], source: MadeFrom, sample: Sample, unrounded: bool, progress: Progress
) -> Measured:
    steps = in_child("Checking the weights", _measure, graphs, source, sample, unrounded, torch=source.shape is None)
    with progress.task(
        "logits", len(sample.passages) + len(sample.trial.prompts if sample.trial else ()) + 1
    ) as advance:
        for measured in steps:  # noqa: B007
            advance(1)
    for name in (WEIGHT_CACHE, UNROUNDED):
        graphs[DECODER].with_name(name).unlink(missing_ok=True)
    assert measured is not None
    return measured


def _measure(
    graphs: Mapping[str, Path], source: MadeFrom, sample: Sample, unrounded: bool
) -> Iterator[Measured | None]:
    """Yield None as each passage or prompt starts, to show progress, and then the result."""
    fed = [passage[:-1] for passage in sample.passages]
    counts = [min(sample.scored, len(tokens)) for tokens in fed]
    largest = float16_kld = None
    if source.shape:
        run = CheckpointPass(source.shape, source.tensors, fed, source.scales)
        expected = _logits(run, states := _last_states(run, counts))
        largest = run.largest
        if sample.in_float16 and max(largest) < FLOAT16_MAX:
            half = Float16Pass(source.shape, source.tensors, fed, source.scales)
            both = zip(_logits(run, states), _logits(half, _last_states(half, counts)), strict=True)
            rows = [score_token(*row, 0) for passage in both for row in zip(*passage, strict=True)]
            float16_kld = summarize(np.array(rows)).kld_mean.value
    else:
        from mobilize.export.fidelity.original import OriginalModel

        expected = iter(list(map(OriginalModel(source.folder).logits, fed, counts)))
    runner = GraphRunner(graphs, THREADS, graphs[DECODER].with_name(WEIGHT_CACHE), unrounded)
    scores = []
    for passage, logits in zip(sample.passages, expected, strict=True):
        yield None
        if not np.isfinite(logits.sum()):
            raise BadInputError(f"{source.folder} gives logits that are NaN or infinite. Export an earlier save.")
        scores.append(score_passage(runner, passage, logits))
    fidelity = summarize(np.concatenate(scores))
    gains: tuple[Gain, ...] = ()
    if trial := sample.trial:
        require_same_logits(runner, [token for each in sample.passages for token in each], fidelity.kld_mean.value)
        replies = []
        for _, prompt in trial.prompts:
            yield None
            replies.append(trial.run(runner, prompt))
        gains = tuple(trial.gains(replies))
    yield Measured(fidelity, largest, gains, float16_kld)


def _last_states(run: CheckpointPass, counts: Sequence[int]) -> list[Floats]:
    return [rows[-count:] for rows, count in zip(run.final_states(), counts, strict=True)]


def _logits(run: CheckpointPass, states: Sequence[Floats]) -> Iterator[Floats]:
    """Yield each passage's logits. Short passages are grouped, so that they share one reading of the head."""
    step = max(1, HEAD_ROWS // max(map(len, states)))
    for group in (states[start : start + step] for start in range(0, len(states), step)):
        yield from np.split(run.logits(np.concatenate(group)), np.cumsum([len(rows) for rows in group[:-1]], dtype=int))
