"""Calibrated int4 against plain rounding, on prose, code and chat. It should be at least twice as close on each.

python -m benchmarks.quant_general MODEL [--untied] [--tokens N]

--untied gives the model a head of its own, as MiniCPM5 has. The chat is model-written, and no prompt in it calibrates.
"""

import argparse
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

from safetensors.torch import load_file, save_file

from mobilize.cli.console import TerminalProgress
from mobilize.export import evaluate, export
from mobilize.export.checkpoint.source import open_checkpoint
from mobilize.progress import SILENT
from tests.support.checkpoints import edit_json
from tests.support.needs import shared_file
from tests.support.recipes import preset_with

MIN_GAIN = 2
CODE, CHAT = Path(textwrap.__file__), Path(__file__).with_name("quant_chat.txt")


def untied_copy(model: str, folder: Path) -> Path:
    source = open_checkpoint(model, None, SILENT)
    source.tensors(SILENT)
    shutil.copytree(source.folder, folder)
    weights = load_file(source.folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", tie_word_embeddings=False)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--untied", action="store_true")
    parser.add_argument("--tokens", type=int, help="calibrate on fewer than the recipe's, which is quicker")
    arguments, progress, gains = parser.parse_args(), TerminalProgress(), []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        model = untied_copy(arguments.model, work / "untied") if arguments.untied else arguments.model
        recipe = preset_with(work, "int4", calibration_tokens=arguments.tokens) if arguments.tokens else "int4"
        bundles = [
            export(model, quant=recipe, calibrate=on, output=work / f"{on}.litertlm", progress=progress).path
            for on in (False, True)
        ]
        for name, text in (("prose", shared_file("text/wikitext-2-test.txt")), ("code", CODE), ("chat", CHAT)):
            results = evaluate(*bundles, reference=model, text=text, progress=progress).results
            plain, calibrated = (result.fidelity.kld_mean.value for result in results if result.fidelity)
            gains.append(plain / calibrated)
            print(f"{name:<6}KLD {plain:.4f} plain, {calibrated:.4f} calibrated: {gains[-1]:.1f}x closer", flush=True)
    return int(min(gains) < MIN_GAIN)


if __name__ == "__main__":
    sys.exit(main())
