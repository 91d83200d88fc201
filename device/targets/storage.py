"""`mobilize push` and `mobilize clean`: putting a model on a device, and removing mobilize's files from it."""

import os
from contextlib import suppress
from pathlib import Path

from mobilize.bundle import read_bundle
from mobilize.device.targets.base import Device, PushedFile
from mobilize.device.targets.discovery import using
from mobilize.files import sha256_file
from mobilize.progress import SILENT, Progress


def is_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def push(
    model: str | os.PathLike[str], device: Device | str | None = None, *, progress: Progress = SILENT
) -> PushedFile:
    """Send a bundle or a GGUF and check its SHA-256 there. A file that is already there is left untouched."""
    path = Path(model)
    if not is_gguf(path):
        read_bundle(path)
    with using(device, progress) as held:
        with progress.task("hash"):
            sha256 = sha256_file(path)
        return held.place(path, sha256, progress)


def clean(device: Device | str | None = None, *, progress: Progress = SILENT) -> int:
    """Remove mobilize's folder from a device, and nothing else. Returns the bytes freed."""
    with using(device, progress) as held:
        freed = held.used_bytes()
        held.transport.remove(held.home)
        held.runner = None
        return freed
