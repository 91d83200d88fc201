"""`mobilize plan` against the real file's size, and against the peak RAM of this computer's runtime with a full cache.

python -m benchmarks.prediction [135M] [1B] [2B]
"""

import sys
import tempfile
from pathlib import Path

from mobilize.device import bench
from mobilize.export import export, plan
from tests.support.checkpoints import minicpm5_checkpoint

MAX_SIZE_ERROR, MAX_PEAK_ERROR = 0.01, 0.10
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(sizes: list[str]) -> int:
    missed = False
    print(f"{'model':<6}{'ctx':>6}{'file MB':>10}{'error':>8}{'peak MB':>10}{'error':>8}")
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            model = SMOL if size == "135M" else minicpm5_checkpoint(Path(folder, size), size)
            for row in plan(model, ctx=["2k", "8k"], quant=["int8"]).rows:
                done = export(model, output=Path(folder, "predicted.litertlm"), ctx=row.context, verify=False)
                (result,) = bench(done.path, "local", prompts=["full"], decode=16, repeats=1, check=False, timeout="1h")
                if not (peak := result.memory.peak_bytes) or result.error:
                    raise SystemExit(result.error)
                size_error, peak_error = row.bundle_bytes / done.size - 1, row.peak_bytes / peak - 1
                figures = f"{done.size / 1e6:10.1f}{size_error:+8.2%}{peak / 1e6:10.0f}{peak_error:+8.1%}"
                print(f"{size:<6}{row.context:>6}{figures}", flush=True)
                missed |= abs(size_error) > MAX_SIZE_ERROR or abs(peak_error) > MAX_PEAK_ERROR
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["135M", "1B", "2B"]))
