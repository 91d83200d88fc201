"""What checking the weight cache costs a load: `python -m benchmarks.weight_cache [BUNDLE]`. Linux only.

Without a bundle it exports MiniCPM5-2B's shape, which needs 13 GB of disk. Each figure is the time from the start of
a load to the first token, in a new process. "Unchecked" is the runtime alone, given the same files.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from mobilize.caches.folder import remove_folder
from mobilize.caches.weights import WeightCache
from mobilize.export import export
from mobilize.runtime import Engine
from tests.support.checkpoints import minicpm5_checkpoint

ROUNDS, MAX_RATIO = 3, 1.5


def first_token_s(bundle: Path, folder: Path, files: Path | None) -> float:
    """With `files`, the runtime gets that folder as it is."""
    unchecked = mock.patch.object(WeightCache, "loading", return_value=nullcontext(str(files)))
    start = time.perf_counter()
    with unchecked if files else nullcontext(), Engine(bundle, cache=folder, threads=2) as engine:
        list(engine.chat().send("Hi", max_tokens=1))
        return time.perf_counter() - start


def timed(bundle: Path, folder: Path, files: Path | None = None, from_disk: bool = False) -> float:
    os.sync()
    for path in (bundle, *folder.rglob("*.xnnpack_cache")):
        with path.open("rb") as file:
            if from_disk:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not from_disk and file.read(1 << 24):
                pass
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_token_s, bundle, folder, files).result()


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        work, seconds = Path(name), {}
        if sys.argv[1:]:
            bundle = Path(sys.argv[1])
        else:
            bundle = export(minicpm5_checkpoint(work / "2B", "2B"), output=work, verify=False).path
        for _ in range(ROUNDS):
            (scratch := work / "scratch").mkdir()
            first_unchecked = timed(bundle, scratch, scratch)
            remove_folder(scratch)
            pairs = {"first load": (first_unchecked, timed(bundle, scratch))}
            (files,) = scratch.glob("*/*/files")
            for label, from_disk in (("later, files in RAM", False), ("later, files on disk", True)):
                pairs[label] = timed(bundle, scratch, files, from_disk), timed(bundle, scratch, None, from_disk)
            remove_folder(scratch)
            for label, pair in pairs.items():
                seconds.setdefault(label, []).append(pair)
        print(f"{bundle.stat().st_size / 1e9:.2f} GB{'unchecked':>26}{'checked':>10}")
    ratios = {}
    for label, pairs in seconds.items():
        unchecked, checked = map(statistics.median, zip(*pairs, strict=True))
        ratios[label] = checked / unchecked
        print(f"{label:<24}{unchecked:7.2f} s{checked:8.2f} s{ratios[label]:7.2f}x")
    return int(ratios["later, files in RAM"] > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
