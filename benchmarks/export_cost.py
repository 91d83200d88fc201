"""The cost of an export, against litert-torch's `export_hf`. Needs 16 GB of RAM and 20 GB of disk.

python -m benchmarks.export_cost
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Cost, measure
from tests.support.checkpoints import minicpm5_checkpoint

MIN_SPEEDUP, MIN_MEMORY_RATIO, MAX_2B_BYTES = 10, 20, 1e9
MAX_CHECK_SECONDS, MAX_CHECK_BYTES = 45, 1e9  # of the weights check, beyond loading the bundle
LITERT_TORCH = (
    "import sys; from litert_torch.generative.export_hf.export import export; "
    "export(model=sys.argv[1], output_dir=sys.argv[2], cache_length=8192)"
)


def report(label: str, cost: Cost) -> Cost:
    print(f"{label:<28}{cost.seconds:8.1f} s{cost.peak_bytes / 1e9:8.2f} GB", flush=True)
    return cost


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        os.environ["MOBILIZE_CACHE"], bundle = str(work / "cache"), work / "model.litertlm"
        export = [sys.executable, "-m", "mobilize.cli", "export", "--ctx", "8k", "-o", bundle]
        small = minicpm5_checkpoint(work / "1B", "1B")
        os.sync()  # or the first to run would share the cores with the writing of that file
        ours = report("1B shape, mobilize", measure([*export, "--no-verify", small]))
        theirs = report("1B shape, litert-torch", measure([sys.executable, "-c", LITERT_TORCH, small, work / "out"]))
        model = minicpm5_checkpoint(work / "2B", "2B")
        large = report("2B shape, mobilize", measure([*export, "--no-verify", model]))
        loading = report("2B shape, prompt checks", measure([*export[:3], "inspect", "--check", bundle]))
        checked = report("2B shape, with all checks", measure([*export, model]))
    speedup, memory = theirs.seconds / ours.seconds, theirs.peak_bytes / ours.peak_bytes
    print(f"{speedup:.1f}x faster (target {MIN_SPEEDUP}x), {memory:.1f}x less memory (target {MIN_MEMORY_RATIO}x)")
    seconds, extra = checked.seconds - large.seconds - loading.seconds, checked.peak_bytes - loading.peak_bytes
    print(f"The weights check adds {seconds:.0f} s (target {MAX_CHECK_SECONDS}) and {extra / 1e9:.2f} GB (target 1)")
    light = memory >= MIN_MEMORY_RATIO and large.peak_bytes < MAX_2B_BYTES and extra <= MAX_CHECK_BYTES
    return int(not (light and speedup >= MIN_SPEEDUP and seconds <= MAX_CHECK_SECONDS))


if __name__ == "__main__":
    sys.exit(main())
