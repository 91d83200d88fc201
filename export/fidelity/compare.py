"""Bundles against their original on a text, by llama-perplexity's method.

The text is cut into chunks, each read from an empty cache. The second half of a chunk is scored, so every
prediction has some context. One chunk's logits are held at a time.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mobilize.base.data_files import read_text
from mobilize.bundle.manifest import Manifest
from mobilize.bundle.reader import Bundle
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export.architecture.families import architecture_of, families, read_shape
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.checkpoint.tensors import check_tensors, read_tensors
from mobilize.export.fidelity.checkpoint_logits import CheckpointPass
from mobilize.export.fidelity.scores import Doubles, Fidelity, score_token, summarize
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.litert.matrix import INTEGER_FORMATS
from mobilize.export.weights.recipe import Recipe
from mobilize.progress import Progress
from mobilize.runtime import native_logs_hidden

SAMPLE_TEXT = Path(__file__).with_name("sample.txt")
MAX_LOADED_BYTES = 1_500_000_000  # bundles are loaded together up to this size, to share one pass of the original
THREADS = min(4, max(1, (os.cpu_count() or 1) // 2))  # LiteRT's threads spin between operators, so leave cores free


def cut_chunks(tokenizer: Any, path: Path, count: int, length: int, text: str = "") -> list[list[int]]:
    """Cut a text into up to `count` whole chunks. A start token, if the tokenizer adds one, replaces each one's first.

    `text` is the file's, if it has been read already. A pipe can be read only once.
    """
    text = (text or read_text(path)).removesuffix("\n")
    wanted = count * length
    characters = 8 * wanted
    while len(tokens := tokenizer(text[:characters], verbose=False)["input_ids"]) < wanted + 64 and text[characters:]:
        characters *= 2
    if len(tokens) < length:
        raise BadInputError(f"{path} has {len(tokens)} tokens, and one chunk takes {length}. Give a longer text.")
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    ends = range(length, min(wanted, len(tokens)) + 1, length)
    return [start + tokens[end - length + len(start) : end] for end in ends]


def require_same_tokens(bundle: Bundle, tokenizer: Any, reference: str) -> None:
    ours = json.loads(bundle.tokenizer() or "{}").get("model", {}).get("vocab")
    theirs = tokenizer.get_vocab()
    if isinstance(ours, dict) and any(theirs.get(token) != index for token, index in ours.items()):
        raise BadInputError(
            f"{bundle.path} and {reference} have different tokenizers, so their predictions can't be compared. "
            "Give the model that the bundle was made from as --reference."
        )


def compare(bundles: Sequence[Bundle], checkpoint: Path, chunks: list[list[int]], progress: Progress) -> list[Fidelity]:
    with progress.task("reference"), native_logs_hidden():  # torch's add-ons print warnings as they are imported
        original = _original(checkpoint)
    scored = (len(chunks[0]) - 1) // 2
    results = []
    with progress.task("score", len(bundles) * len(chunks) * scored) as advance:
        for group in _groups(bundles):
            runners = [GraphRunner(bundle, THREADS, unrounded=runs_unrounded(bundle.manifest)) for bundle in group]
            scores = np.empty((len(group), len(chunks), scored, 4))
            for index, chunk in enumerate(chunks):
                expected = original(chunk[:-1], scored)
                if not np.isfinite(expected.sum()):
                    raise BadInputError(f"{checkpoint} gives logits that are NaN or infinite. Check --reference.")
                scores[:, index] = [score_passage(runner, chunk, expected) for runner in runners]
                advance(len(runners) * scored)
                del expected
            results += [summarize(rows.reshape(-1, 4)) for rows in scores]
            del runners
    return results


def runs_unrounded(manifest: Manifest | None) -> bool:
    """Whether a bundle multiplies integer weights on a GPU, which doesn't round their inputs as the CPU would."""
    return manifest is not None and manifest.backend == "gpu" and bool(Recipe.of(manifest).formats & INTEGER_FORMATS)


def _original(checkpoint: Path) -> Callable[[Sequence[int], int], Floats]:
    """Load the original, as a function from tokens and a count to the logits at that many last positions."""
    config = read_json(checkpoint / "config.json")
    if (family := families().get(architecture_of(config))) is None or family.IN_TRANSFORMERS:
        from mobilize.export.fidelity.original import OriginalModel

        return OriginalModel(checkpoint).logits
    shape = read_shape(config, str(checkpoint))
    tensors = read_tensors(checkpoint)
    check_tensors(tensors, shape, str(checkpoint))

    def logits(tokens: Sequence[int], last: int) -> Floats:
        run = CheckpointPass(shape, tensors, [tokens])
        return run.logits(run.final_states()[0][-last:])

    return logits


def _groups(bundles: Sequence[Bundle]) -> Iterator[list[Bundle]]:
    group: list[Bundle] = []
    for bundle in bundles:
        if group and sum(member.size for member in group) + bundle.size > MAX_LOADED_BYTES:
            yield group
            group = []
        group.append(bundle)
    yield group


def score_passage(runner: GraphRunner, chunk: Sequence[int], expected: Floats) -> Doubles:
    """Score a bundle on the last tokens of `chunk`, for which `expected` has the reference's logits."""
    if runner.slots < len(chunk):
        raise BadInputError(f"{runner.path} holds {runner.slots} tokens, less than a chunk. Lower --chunk-size.")
    runner.position = 0
    runner.prefill(chunk[: (first := len(chunk) - 1 - len(expected))])
    rows = []
    for position, reference in enumerate(expected, first):
        logits = runner.decode(chunk[position])
        if len(logits) != len(reference):
            raise BadInputError(
                f"{runner.path} predicts {len(logits)} tokens and the reference {len(reference)}. Give the model "
                "that the bundle was made from as --reference."
            )
        if not np.isfinite(logits).all():
            raise CheckFailedError(f"{runner.path} gives logits that are NaN or infinite. Export it again.")
        rows.append(score_token(reference, logits, chunk[position + 1]))
    return np.array(rows)
