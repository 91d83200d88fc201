"""Push against plain `adb push`, on the rig: `python -m benchmarks.push`. Needs root on Debian 12.

The target is 80% of adb's speed, hashing aside. To set it aside, SHA-256 is replaced by a constant on both sides.
The link is loopback, so this shows our own overhead at its largest, and is no phone's speed.
"""

import hashlib
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from mobilize.device import connect, push
from tests.rig.image import system_image
from tests.rig.phones import Rig

MEGABYTES, ROUNDS, TARGET = 1000, 3, 0.8


def main():
    image = system_image()
    with tempfile.TemporaryDirectory() as folder, Rig(image, Path(folder)) as rig:
        phone, model = rig.phone(), Path(folder, "model.gguf")
        with model.open("wb") as file:
            file.write(b"GGUF")
            for _ in range(MEGABYTES):
                file.write(os.urandom(1_000_000))

        def ours(hashing):
            nothing = hashlib.sha256()
            if not hashing:
                phone.program("sha256sum", f"echo {nothing.hexdigest()}")
            fixed = {"sha256": lambda *_: nothing, "file_digest": lambda *_: nothing}
            with connect() as device, nullcontext() if hashing else mock.patch.multiple(hashlib, **fixed):
                assert push(model, device).sent_bytes == model.stat().st_size
            (phone.root / "rig/bin/sha256sum").unlink(missing_ok=True)

        contenders = {
            "adb push": lambda: rig.adb("push", model, "/data/local/tmp/plain"),
            "adb push -Z": lambda: rig.adb("push", "-Z", model, "/data/local/tmp/plain"),
            "mobilize, hashing aside": lambda: ours(hashing=False),
            "mobilize": lambda: ours(hashing=True),
        }
        rates = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, send in contenders.items():
                start = time.perf_counter()
                send()
                rates[name].append(MEGABYTES / (time.perf_counter() - start))
                arrived = [file for file in phone.path("/data/local/tmp").rglob("*") if file.stat().st_size > 1e6]
                assert [file.stat().st_size for file in arrived] == [model.stat().st_size]
                arrived[0].unlink()

    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, rate in medians.items():
        print(f"{name:<24} {rate:5.0f} MB/s  {rate / medians['adb push']:.2f}x")
    return medians["mobilize, hashing aside"] / medians["adb push"] < TARGET


if __name__ == "__main__":
    sys.exit(main())
