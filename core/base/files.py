"""Reading text, writing files whole, hashing them, and the folder where mobilize keeps what it can make again."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from mobilize.base.units import format_bytes
from mobilize.errors import BadInputError, PlatformError

BLOCK_BYTES = 1 << 20


class WriteError(PlatformError, OSError):
    """A file could not be written."""


def cache_root() -> Path:
    """MOBILIZE_CACHE, or mobilize's folder in the user's cache folder."""
    folder = os.environ.get("MOBILIZE_CACHE") or platformdirs.user_cache_dir("mobilize", appauthor=False)
    return Path(folder).expanduser().absolute()


def cache_dir(name: str) -> Path:
    """A folder under `cache_root`, made if need be, that can be written in."""
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        why = None if os.access(folder, os.W_OK) else "It is read-only"
    except OSError as error:
        why = error.strerror
    if why:
        raise WriteError(f"Can't write in {folder}: {why}. Set MOBILIZE_CACHE to a folder that you can write in.")
    return folder


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    """Reads a UTF-8 file, with or without a byte order mark. Every kind of line ending becomes a newline."""
    try:
        with path.open("rb") as file:  # a pipe has no size
            too_large = path.stat().st_size > max_bytes or len(content := file.read(max_bytes + 1)) > max_bytes
        if too_large:
            raise BadInputError(f"{path} is larger than {max_bytes / 1e6:g} MB, the limit for {kind}. Check the path.")
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise BadInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_blocks(path: Path, start: int, end: int) -> Iterator[memoryview]:
    """Yields a file's bytes from `start` to `end`, or to its end. Each block is valid only until the next is read."""
    buffer = memoryview(bytearray(BLOCK_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while start < end and (count := file.readinto(buffer[: end - start])):
            start += count
            yield buffer[:count]


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_space(folder: Path, size: int, purpose: str, otherwise: str) -> None:
    """Refuse work that would fill the disk. The folder needn't exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < size:
        raise PlatformError(
            f"The disk of {existing} has {format_bytes(free)} free, and {purpose} needs {format_bytes(size)}. "
            f"Free {format_bytes(size - free)}, {otherwise}."
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It takes the name `path` only if the block ends without an error."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mobilize-") as folder:
            partial = Path(folder) / "partial"
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        advice = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix that"
        raise WriteError(f"Can't write {path}: {error.strerror or error}. {advice}, or write elsewhere.") from error
