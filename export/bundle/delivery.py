"""Where a bundle is made, and how it gets its name: whole, or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from litert_lm_builder.litertlm_core import HEADER_MAGIC_BYTES

from mobilize.base.files import replacing, require_space
from mobilize.errors import BadInputError, PlatformError

_BUNDLE = re.compile(re.escape(HEADER_MAGIC_BYTES) + rb".*", re.DOTALL)
_CHECKSUM = re.compile(rb"\\?[0-9a-fA-F]{64}([ \t].*)?\s*")  # one line, as sha256sum writes it
_START_BYTES = 1 << 13  # how much of a file is read to recognize it; more than such a line


def require_replaceable(output: Path) -> None:
    """Refuse to write over anything but an older bundle and its checksum, or an empty file."""
    for path, pattern, kind in ((output, _BUNDLE, "a bundle"), (_checksum_file(output), _CHECKSUM, "one checksum")):
        if os.path.exists(path) and not _holds(path, pattern):  # noqa: PTH110  (Path.exists raises for a long name)
            raise BadInputError(f"{path} exists and isn't {kind}, so export won't replace it. Move it, or change -o.")


def _holds(path: Path, pattern: re.Pattern[bytes]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return not start or pattern.fullmatch(start) is not None


def _checksum_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.sha256")


@contextmanager
def workspace(output: Path) -> Iterator[Path]:
    """Lock a folder beside the output. Its name is fixed, so the next export clears what a killed one left."""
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


def require_room(work: Path, weight_bytes: int, fp16_bytes: int = 0, copied: bool = False) -> None:
    """Require room for two copies of the weights: the bundle, and first its graph and then its weight cache.

    `fp16_bytes` is the part of the weights that is in 16 bits, which takes twice its size in the cache. A graph that
    multiplies integers on a GPU is `copied` for its check.
    """
    needed = int((2.05 + copied) * weight_bytes + 1.02 * fp16_bytes) + 30_000_000
    require_space(work.parent, needed, "this export", "or give -o on another disk")


def deliver(partial: Path, output: Path, digest: str) -> None:
    require_replaceable(output)  # a file may have appeared during the export
    with replacing(_checksum_file(output)) as checksum:
        checksum.write_bytes(os.fsencode(f"{digest}  {output.name}\n"))
        partial.replace(output)
