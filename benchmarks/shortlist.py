"""What a head's shortlist changes on a real model, against the same weights with every token scored exactly.

python -m benchmarks.shortlist MODEL [--quant PRESET] [--length N] [--chunks N]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest import mock

from transformers import AutoTokenizer

from mobilize.base.toml_files import presets
from mobilize.bundle.reader import read_bundle
from mobilize.cli.console import TerminalProgress
from mobilize.export import evaluate, export
from mobilize.export.fidelity.compare import cut_chunks
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model import head, signatures
from tests.support.needs import shared_file
from tests.support.recipes import preset_with

LEAST_SAME_TOP, MOST_KLD_RISE, CHUNK = 0.999, 0.05, 512


def score_every_token(x, offsets, matrix, weights, _length):
    """Another recipe would be calibrated anew, and then its other weights would differ too."""
    return head.shortlisted(x, offsets, matrix, weights, matrix.rows)


def top_tokens(bundle: Path, chunks: list[list[int]]) -> list[int]:
    runner, tops = GraphRunner(read_bundle(bundle)), []
    for chunk in chunks:
        runner.position = 0
        runner.prefill(chunk[: CHUNK // 2])
        tops += [int(runner.decode(token).argmax()) for token in chunk[CHUNK // 2 :]]
    return tops


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quant", choices=presets("recipes"), default="int4-row")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--chunks", type=int, default=8)
    arguments, text = parser.parse_args(), shared_file("text/wikitext-2-test.txt")
    model = arguments.model
    with tempfile.TemporaryDirectory() as folder:
        recipe = preset_with(Path(folder), arguments.quant, shortlist=arguments.length)
        options = {"quant": recipe, "verify": False, "progress": TerminalProgress()}
        short = export(model, output=Path(folder, "short.litertlm"), **options)
        with mock.patch.object(signatures, "shortlisted", score_every_token):
            exact = export(model, output=Path(folder, "exact.litertlm"), **options)
        if short.sha256 == exact.sha256:
            raise SystemExit("The list must hold some of the vocabulary, but not all of it.")
        results = evaluate(short.path, exact.path, reference=model, text=text, chunks=arguments.chunks).results
        chunks = cut_chunks(AutoTokenizer.from_pretrained(model), text, arguments.chunks, CHUNK)
        same = [a == b for a, b in zip(top_tokens(short.path, chunks), top_tokens(exact.path, chunks), strict=True)]
    ours, theirs = (result.fidelity.kld_mean.value for result in results if result.fidelity)
    print(f"KLD {ours:.4f} against {theirs:.4f}: {ours / theirs - 1:+.1%} (target {MOST_KLD_RISE:.0%})")
    print(f"The same top token {sum(same)} times in {len(same)} (target {LEAST_SAME_TOP:.1%})")
    return int(ours / theirs - 1 > MOST_KLD_RISE or sum(same) < LEAST_SAME_TOP * len(same))


if __name__ == "__main__":
    sys.exit(main())
