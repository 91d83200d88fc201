"""Where a bundle is made, and how it gets its name: whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mobilize.errors import BadInputError, PlatformError
from mobilize.files import replacing, require_space


@contextmanager
def workspace(output: Path) -> Iterator[Path]:
    """A folder beside the output. Its name is fixed, so what a killed export left goes with the next one."""
    work = output.with_name(f".{output.name}.partial")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / "lock", timeout=0).acquire()
    except Timeout as error:
        raise PlatformError(f"Another export is writing {output}. Wait for it, or give another -o.") from error
    except OSError as error:
        raise BadInputError(f"Can't write in {output.parent}: {error.strerror}. Give another -o.") from error
    try:
        with lock:
            shutil.rmtree(work / "files", ignore_errors=True)
            (work / "files").mkdir()
            yield work / "files"
    except PlatformError:
        raise
    except OSError as error:
        raise PlatformError(f"{output} was not written: {error}. Fix that and export again.") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)


def require_room(work: Path, weight_bytes: int, fp16_bytes: int = 0) -> None:
    """The bundle lies beside its graph while it is packed, and beside the runtime's weight cache while checked.

    `fp16_bytes` is the part of the weights that is in 16 bits, which takes twice its size in the cache.
    """
    needed = int(2.05 * weight_bytes + 1.02 * fp16_bytes) + 30_000_000
    require_space(work.parent, needed, "this export", "or give -o on another disk")


def deliver(partial: Path, output: Path, digest: str) -> None:
    with replacing(output.with_name(f"{output.name}.sha256")) as checksum:
        checksum.write_bytes(os.fsencode(f"{digest}  {output.name}\n"))
        partial.replace(output)
