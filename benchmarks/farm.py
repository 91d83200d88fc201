"""Sixteen rig phones at once, four of them cut off in mid-run: `python -m benchmarks.farm`. Needs root on Debian 12.

No result may be lost: each case has one, all that had finished is kept, and --resume measures only the rest.
"""

import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mobilize.device import farm, read_results
from mobilize.export import export
from tests.rig.image import system_image
from tests.rig.phones import Rig, wait_until
from tests.support.checkpoints import tiny_checkpoint

PHONES, DROPPED = 16, 4
SUITE = 'bundles = ["tiny.litertlm"]\nthreads = [1, 2]\nprompts = 32\ndecode = 8\nrepeats = 2\nreconnect = "3s"\n'


def drop_during_second_case(phone, out):
    wait_until(lambda: list(out.glob(f"runs/*{phone.port}*/result.json")), "the first case", seconds=900)
    wait_until(lambda: phone.runners("work"), "the second case", seconds=900)
    phone.kill_adbd()


def main():
    image = system_image()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        export(tiny_checkpoint(folder / "tiny"), output=folder / "tiny.litertlm", ctx=256)
        suite, out = folder / "suite.toml", folder / "out"
        suite.write_text(SUITE)
        with Rig(image, folder) as rig, ThreadPoolExecutor(DROPPED) as pool:
            phones = [rig.phone() for _ in range(PHONES)]
            drops = [pool.submit(drop_during_second_case, phone, out) for phone in phones[:DROPPED]]
            start = time.perf_counter()
            first = farm(suite, out=out)
            print(f"first run  {time.perf_counter() - start:4.0f} s  {dict(Counter(r.status for r in first))}")
            for drop, phone in zip(drops, phones, strict=False):
                drop.result()
                phone.start_adbd()
            start = time.perf_counter()
            second = farm(suite, out=out, resume=True)
            print(f"--resume   {time.perf_counter() - start:4.0f} s  {dict(Counter(r.status for r in second))}")
            left_running = sum(len(phone.runners()) for phone in phones)
        on_disk = read_results(out)

    kept = sum(a.model_dump() == b.model_dump() for a, b in zip(first, on_disk, strict=True))
    errors = {result.device.serial for result in first if result.error}
    print(f"{kept} results kept, {len(on_disk) - kept} measured again, {left_running} processes left")
    whole = [result.status for result in on_disk] == ["passed"] * 2 * PHONES
    only_dropped = errors == {phone.serial for phone in phones[:DROPPED]}
    return not (whole and only_dropped and kept == 2 * PHONES - DROPPED and not left_running)


if __name__ == "__main__":
    sys.exit(main())
