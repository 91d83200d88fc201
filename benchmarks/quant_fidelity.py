"""Each recipe's KLD on SmolLM2-135M against its target, with the chart in docs/quantization.md.

python -m benchmarks.quant_fidelity FOLDER [--chunks 32]
"""

import argparse
import sys
from pathlib import Path

from mobilize.cli.console import TerminalProgress
from mobilize.export import evaluate, export
from mobilize.export.fidelity.report import write_chart
from tests.support.needs import shared_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most bytes, and the most KLD on the first four chunks.
TARGETS = {"int4": (93e6, 0.074), "int4-mix": (105e6, 0.045), "int8": (144e6, 0.006), "int8-xl": (172e6, 0.004)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the bundles and the chart")
    parser.add_argument("--chunks", type=int, default=4)
    arguments, progress, missed = parser.parse_args(), TerminalProgress(), False
    runs = {f"{recipe}, calibrated": (recipe, True) for recipe in TARGETS}
    runs |= {f"{recipe}, plain": (recipe, False) for recipe in ("int4", "int8")}
    bundles = [
        export(MODEL, quant=recipe, calibrate=on, output=arguments.folder / f"{name}.litertlm", progress=progress).path
        for name, (recipe, on) in runs.items()
    ]
    evaluation = evaluate(
        *bundles, text=shared_file("text/wikitext-2-test.txt"), chunks=arguments.chunks, progress=progress
    )
    write_chart(evaluation, arguments.folder / "fidelity.png")
    for (name, (recipe, calibrated)), result in zip(runs.items(), evaluation.results, strict=True):
        assert result.fidelity is not None
        kld, verdict = result.fidelity.kld_mean, ""
        if calibrated:
            most_bytes, most_kld = TARGETS[recipe]
            met = result.size <= most_bytes and kld.value <= most_kld
            verdict, missed = f"{'met' if met else 'MISSED'}: {most_bytes / 1e6:.0f} MB, {most_kld}", missed or not met
        print(f"{name:<22}{result.size / 1e6:7.1f} MB   KLD {kld.value:.4f} ± {kld.error:.4f}   {verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
