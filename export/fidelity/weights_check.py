"""Measuring a graph's logits against its checkpoint's, in a child process.

The graph is still a file of its own then. LiteRT can map such a file, but would copy a section of a bundle into memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mobilize.bundle.reader import DECODER
from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import WeightTensor
from mobilize.export.child import in_child
from mobilize.export.fidelity.checkpoint_logits import CheckpointPass
from mobilize.export.fidelity.compare import score_passage
from mobilize.export.fidelity.scores import Fidelity, summarize
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.parallel import THREADS
from mobilize.progress import Progress

HEAD_ROWS = 256  # the most tokens whose logits are held at a time


@dataclass(frozen=True)
class Sample:
    """The last `scored` tokens of each passage are predicted from those before them."""

    passages: Sequence[Sequence[int]]
    scored: int


@dataclass(frozen=True)
class Measured:
    fidelity: Fidelity
    largest_activation: float | None  # None where transformers is the reference


@dataclass(frozen=True)
class MadeFrom:
    """What a bundle was made from. Without a shape, litert-torch wrote the graph and transformers is the reference."""

    folder: Path
    shape: Shape | None
    tensors: Mapping[str, WeightTensor]

    def for_length(self, tokens: int) -> "MadeFrom":
        """The model as it runs on a text of this length. Only LongRoPE depends on that."""
        return replace(self, shape=self.shape and self.shape.capped(tokens))


def measure(graphs: Mapping[str, Path], source: MadeFrom, sample: Sample, progress: Progress) -> Measured:
    steps = in_child("Checking the weights", _measure, graphs, source, sample, torch=source.shape is None)
    with progress.task("logits", len(sample.passages) + 1) as advance:
        for measured in steps:  # noqa: B007
            advance(1)
    _cache(graphs).unlink(missing_ok=True)
    assert measured is not None
    return measured


def _cache(graphs: Mapping[str, Path]) -> Path:
    return graphs[DECODER].with_name("weight-cache")


def _measure(graphs: Mapping[str, Path], source: MadeFrom, sample: Sample) -> Iterator[Measured | None]:
    """Yields None after each step but the last."""
    fed = [passage[:-1] for passage in sample.passages]
    counts = [min(sample.scored, len(tokens)) for tokens in fed]
    largest = None
    if source.shape:
        run = CheckpointPass(source.shape, source.tensors, fed)
        states = [rows[-count:] for rows, count in zip(run.final_states(), counts, strict=True)]
        expected, largest = _logits(run, states), run.largest_activation
    else:
        from mobilize.export.fidelity.original import OriginalModel

        expected = iter(list(map(OriginalModel(source.folder).logits, fed, counts)))
    runner, scores = GraphRunner(graphs, THREADS, _cache(graphs)), []
    for passage, logits in zip(sample.passages, expected, strict=True):
        yield None
        if not np.isfinite(logits.sum()):
            raise BadInputError(f"{source.folder} gives logits that are NaN or infinite. Export an earlier save.")
        scores.append(score_passage(runner, passage, logits))
    yield Measured(summarize(np.concatenate(scores)), largest)


def _logits(run: CheckpointPass, states: Sequence[Floats]) -> Iterator[Floats]:
    """Short passages share one reading of the head."""
    step = max(1, HEAD_ROWS // max(map(len, states)))
    for group in (states[start : start + step] for start in range(0, len(states), step)):
        yield from np.split(run.logits(np.concatenate(group)), np.cumsum([len(rows) for rows in group[:-1]], dtype=int))
