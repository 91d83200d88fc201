"""What a bundle asks of a phone's GPU, against litert-torch's best options, and how faithful it is there.

    python -m benchmarks.gpu work FOLDER [--model 135M 1B 2B]
    python -m benchmarks.gpu kld FOLDER MODEL [--quant int8] [--chunks 4] [--scored 128]

Both run on the test rig, over software OpenCL, so there are counts and no speeds. FOLDER keeps the bundles.
litert-torch needs more memory for MiniCPM5's shapes than most computers have. Its counts are the same for each layer,
so they are extended from models of two and three layers. That doesn't hold for its peak of memory, so the target is
for the memory that is kept.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from mobilize.export import export, plan
from tests.conftest import SMOL
from tests.rig.image import system_image
from tests.rig.opencl.gpu import CLAIMS
from tests.rig.opencl.image import opencl_image
from tests.rig.phones import Rig
from tests.support.checkpoints import minicpm5_checkpoint
from tests.support.needs import shared_file
from tests.support.opencl import count_work, kld_on_wikitext

CONTEXT, DEPTHS = 8192, (2, 3)
LITERT_TORCH = (
    "import sys; from litert_torch.generative.export_hf.export import export; export(model=sys.argv[1], "
    f"output_dir=sys.argv[2], quantization_recipe=sys.argv[3], cache_length={CONTEXT}, apply_gpu_composites=True)"
)
THEIR_RECIPES = {"int8": "dynamic_wi8_afp32", "int4": "dynamic_wi4b32_afp32"}
# Each with its unit.
FIGURES = {
    "launches": 1,
    "written_bytes": 1e6,
    "kept_bytes": 1e6,
    "held_bytes": 1e6,
    "prefill_launches": 1,
}
# The most of litert-torch's figure. Its int4 has a 4-bit embedding and head, and so has mobilize's here.
TARGETS = {
    "int8": {"launches": 0.7, "written_bytes": 1.1, "kept_bytes": 1.0},
    "int4": {"launches": 0.85, "written_bytes": 1.1, "kept_bytes": 1.0},
}
PLAN_TOLERANCE = 0.1
MOST_KLD = {"int8": 0.003, "int4": 0.05}


@contextmanager
def gpu_rig() -> Iterator[tuple[Rig, Path]]:
    images = system_image(), opencl_image()
    with tempfile.TemporaryDirectory() as folder, Rig(images[0], Path(folder)) as rig:
        yield rig, images[1]


def figures(bundle: Path, maker: str) -> np.ndarray:
    with gpu_rig() as (rig, opencl):
        work = count_work(rig, opencl, bundle, maker, context=CONTEXT)
    return np.array([getattr(work, name) for name in FIGURES], float)


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path

    def checkpoint(self, layers: int | None = None) -> Path:
        if self.name == "135M":
            return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        path, depth = self.folder / f"{self.name}-{layers or 'all'}", {"num_hidden_layers": layers} if layers else {}
        return path if (path / "tokenizer.json").exists() else minicpm5_checkpoint(path, self.name, **depth)

    def recipe(self, quant: str) -> str:
        (path := self.folder / f"all-{quant}.toml").write_text(f'format = "{quant}"')
        return str(path)

    def ours(self, quant: str, maker: str) -> np.ndarray:
        """In float16, as litert-torch's bundles run. Calibration changes no count."""
        if not (path := self.folder / f"{self.name}-{quant}.litertlm").exists():
            options = {"backend": "gpu", "activations": "fp16", "calibrate": False, "verify": False}
            export(self.checkpoint(), output=path, quant=self.recipe(quant), ctx=CONTEXT, **options)
        return figures(path, maker)

    def theirs(self, quant: str, maker: str) -> np.ndarray:
        def counted(layers: int | None) -> np.ndarray:
            path = self.folder / f"litert-torch-{self.name}-{layers or 'all'}-{quant}" / "model.litertlm"
            if not path.exists():
                arguments = self.checkpoint(layers), path.parent, THEIR_RECIPES[quant]
                subprocess.run([sys.executable, "-c", LITERT_TORCH, *arguments], check=True, capture_output=True)
            return figures(path, maker)

        if self.name == "135M":
            return counted(None)
        layers = json.loads(shared_file(f"minicpm5/{self.name}/config.json").read_bytes())["num_hidden_layers"]
        few, more = map(counted, DEPTHS)
        return few + (more - few) * (layers - DEPTHS[0])

    def planned(self, quant: str) -> int:
        (row,) = plan(
            self.checkpoint(), backend="gpu", activations="fp16", ctx=[CONTEXT], quant=[self.recipe(quant)]
        ).rows
        return row.gpu_bytes


def work(arguments: argparse.Namespace) -> bool:
    met = []
    for model in (Model(name, arguments.folder) for name in arguments.model):
        for quant, targets in TARGETS.items():
            for maker in CLAIMS:
                ours, theirs = model.ours(quant, maker), model.theirs(quant, maker)
                print(f"{model.name} in {quant}, as {maker}")
                for (name, unit), own, other in zip(FIGURES.items(), ours, theirs, strict=True):
                    most = targets.get(name, np.inf)
                    if name == "held_bytes":
                        continue
                    met.append(own / other <= most)
                    target = f"(at most {most})" * (name in targets)
                    print(f"  {name:<17}{own / unit:9.5g} against {other / unit:9.5g}: {own / other:.3f} {target}")
                error = model.planned(quant) / ours[list(FIGURES).index("held_bytes")] - 1
                met.append(abs(error) <= PLAN_TOLERANCE)
                print(f"  plan's memory is off the peak by {error:+.1%}", flush=True)
    return all(met)


def kld(arguments: argparse.Namespace) -> bool:
    model, quant = arguments.model, arguments.quant
    done = export(
        model, output=arguments.folder, quant=quant, ctx=512, backend="gpu", activations=arguments.activations
    )
    original = AutoModelForCausalLM.from_pretrained(model, dtype="float32"), AutoTokenizer.from_pretrained(model)
    with gpu_rig() as (rig, opencl):
        phone = rig.phone(opencl=opencl)
        phone.gpu.pose_as(arguments.maker)
        found = kld_on_wikitext(phone, done.path, *original, arguments.chunks, arguments.scored)
    print(f"{model} in {quant} and {done.manifest.activations}, as {arguments.maker}: mean KLD {found:.5f}")
    return found <= MOST_KLD.get(quant, np.inf)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_subparsers(required=True).add_parser
    counting, scoring = add("work"), add("kld")
    for command, measure in ((counting, work), (scoring, kld)):
        command.add_argument("folder", type=Path)
        command.set_defaults(measure=measure)
    counting.add_argument("--model", nargs="+", choices=["135M", "1B", "2B"], default=["135M", "1B", "2B"])
    scoring.add_argument("model")
    scoring.add_argument("--quant", default="int8")
    scoring.add_argument("--activations")
    scoring.add_argument("--maker", choices=CLAIMS, default="adreno")
    scoring.add_argument("--chunks", type=int, default=4)
    scoring.add_argument("--scored", type=int, default=128)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    return int(not arguments.measure(arguments))


if __name__ == "__main__":
    sys.exit(main())
