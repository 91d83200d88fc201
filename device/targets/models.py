"""Putting a model on a device, loading it there for a chat, and removing it again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mobilize.bundle import Bundle, read_bundle
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import RunnerJob
from mobilize.device.targets.base import Device, PushedFile
from mobilize.device.targets.discovery import using
from mobilize.files import sha256_file
from mobilize.progress import SILENT, Progress

CHAT_POLL_S = 0.05
CHAT_HANG_S = 900
CHAT_IDLE_S = 4 * 3600  # a person may leave a chat open for hours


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


@contextmanager
def load(
    bundle: str | Path | Bundle,
    device: Device | str | None = None,
    *,
    backend: str = "cpu",
    context: int | None = None,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> Iterator[DeviceEngine]:
    """Push a bundle if it isn't there, and keep it loaded on the device until the block ends."""
    bundle = bundle if isinstance(bundle, Bundle) else read_bundle(bundle)
    bundle.require_backend(backend)
    context = bundle.capped(context)
    with using(device, progress) as held:
        with progress.task("hash"):
            sha256 = sha256_file(bundle.path)
        runner = held.install(progress)
        pushed = held.place(bundle.path, sha256, progress, spare=bundle.size)
        cache = held.cache_folder(bundle.path.name, sha256)
        engine = DeviceEngine(bundle, pushed.path, cache, backend, threads, context)
        engine.poll_s = CHAT_POLL_S
        with RunnerJob(runner, runner.worker(CHAT_IDLE_S), CHAT_HANG_S) as job, engine:
            with progress.task("load"):
                engine.load(job)
            yield engine


def clean(device: Device | str | None = None, *, progress: Progress = SILENT) -> int:
    """Remove mobilize's folder from a device, and nothing else. Returns the bytes freed."""
    with using(device, progress) as held:
        freed = held.used_bytes()
        held.transport.remove(held.home)
        held.runner = None
        return freed
