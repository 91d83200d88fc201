"""Putting a model on a device, loading it there for a chat, and removing it again."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mobilize.base.gpu_fallbacks import FALLBACK_WARNING, broken_kernel
from mobilize.bundle.integrity import verified_sha256
from mobilize.bundle.locate import locate
from mobilize.bundle.reader import Bundle, read_bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.chat.chat import require_threads
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import RunnerJob
from mobilize.device.runner.live import LiveEngine
from mobilize.device.targets.base import Device, PushedFile
from mobilize.device.targets.discovery import using
from mobilize.device.targets.readings import find_fallbacks
from mobilize.errors import PlatformError
from mobilize.progress import SILENT, Progress


def is_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def push(
    model: str | os.PathLike[str], device: Device | str | None = None, *, progress: Progress = SILENT
) -> PushedFile:
    """Send a bundle or a GGUF and check its SHA-256 there. A file that is already there is left untouched."""
    path = locate(model, progress, or_gguf=True).path
    read = path if is_gguf(path) else read_bundle(path)
    with using(device, progress) as held:
        held.keep_awake()  # a phone on Wi-Fi would suspend in a long push
        return held.place(path, verified_sha256(read, progress), progress, take_name=True)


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
    bundle = bundle if isinstance(bundle, Bundle) else read_bundle(bundle, progress)
    bundle.require_backend(backend)
    bundle.require_loadable_name()
    context = bundle.capped(context)
    require_threads(threads, backend)
    with using(device, progress) as held:
        held.keep_awake()
        sha256 = verified_sha256(bundle, progress)
        runner = held.install(progress)
        pushed = held.place(bundle.path, sha256, progress, spare=cache_bytes(bundle, backend))
        with (
            held.weight_cache(bundle, pushed, backend, context) as cache,
            LiveEngine(bundle, pushed.path, backend, threads, context, runner, cache.loading) as engine,
        ):
            began = time.monotonic()
            with progress.task("load"):
                engine.start()
            log = _log(held, engine.job, time.monotonic() - began) if backend == "gpu" else ""
            if broken := broken_kernel(log):
                raise PlatformError(f"{held.serial} can't run {bundle.path}: {broken}.")
            if fallbacks := find_fallbacks(log):
                progress.note(FALLBACK_WARNING.format(fallbacks[0]))
            yield engine


def _log(device: Device, job: RunnerJob, seconds: float) -> str:
    job.read_events()
    job.read_log()
    return job.log + (device.system_log(job.pid, seconds).text if job.pid else "")


def clean(device: Device | str | None = None, *, progress: Progress = SILENT) -> int:
    """Remove mobilize's files from a device, and nothing else. Returns the bytes freed."""
    with using(device, progress) as held:
        return held.remove_files()
