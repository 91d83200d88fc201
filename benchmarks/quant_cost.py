"""What calibration costs: the export's time and memory, and the bundle's decode speed against plain rounding's.

python -m benchmarks.quant_cost            SmolLM2-135M
python -m benchmarks.quant_cost --2b       memory at MiniCPM5-2B's shape; hours on two cores, and 10 GB of disk
"""

import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.export_cost import report
from benchmarks.measure import measure
from benchmarks.quant_fidelity import MODEL
from mobilize.runtime import Engine
from tests.support.checkpoints import minicpm5_checkpoint

MAX_SECONDS, MIN_SPEED_RATIO, MAX_2B_BYTES = 600, 0.95, 8e9
ROUNDS, TOKENS, THREADS = 20, 24, 2


def token_seconds(engine: Engine) -> float:
    with engine.chat(temperature=0) as chat:
        times = [time.perf_counter() for _ in chat.send("Write a long story about a fox.", max_tokens=TOKENS)]
    return statistics.median(b - a for a, b in pairwise(times))


def speed_ratio(plain: Path, calibrated: Path) -> float:
    """The two take turns in the real runtime, so that both meet the same load."""
    with Engine(plain, threads=THREADS) as first, Engine(calibrated, threads=THREADS) as second:
        rounds = [(token_seconds(first), token_seconds(second)) for _ in range(ROUNDS)]
    ratio = statistics.median(a / b for a, b in rounds)
    before, after = (1 / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"decode: {before:.1f} tokens/s plain, {after:.1f} calibrated; ratio {ratio:.3f} (target {MIN_SPEED_RATIO})")
    return ratio


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        os.environ["MOBILIZE_CACHE"] = str(work / "cache")
        export = [sys.executable, "-m", "mobilize.cli", "export", "--quant", "int4", "-o"]
        plain, calibrated = work / "plain.litertlm", work / "calibrated.litertlm"
        if "--2b" in sys.argv:
            large = report("2B shape", measure([*export, calibrated, minicpm5_checkpoint(work / "2B", "2B")]))
            return int(large.peak_bytes >= MAX_2B_BYTES)
        report("plain", measure([*export, plain, MODEL, "--no-calibrate"]))
        first = report("calibrated", measure([*export, calibrated, MODEL]))
        report("again, for the GPU at 4k", measure([*export, work, MODEL, "--backend", "gpu", "--ctx", "4k"]))
        return int(speed_ratio(plain, calibrated) < MIN_SPEED_RATIO or first.seconds >= MAX_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
