"""Weight caches and calibrations in this computer's cache folder: which are in use, and which to delete.

Each cache or calibration is one folder, an *entry*. A process that uses an entry holds a *claim* on it. A claim is a
locked file, so it ends when the process does. Only an entry with no claim is ever deleted.
"""

import os
import re
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from mobilize.base.validation import parse_size
from mobilize.errors import BadInputError, PlatformError

KINDS = WEIGHTS, CALIBRATION = "weights", "calibration"  # each has a folder of this name
LIMIT_SETTING = "MOBILIZE_CACHE_LIMIT"
DEFAULT_LIMIT = "20GB"  # for each kind, so that chatting never costs a calibration that took hours

_CLAIMS = ".claims"
_ENTRY_NAME = re.compile(r"[0-9a-f]{16,24}(-[0-9a-f]{8})?")  # anything else in the folder isn't mobilize's


@dataclass(frozen=True)
class Entry:
    path: Path
    size_bytes: int
    last_used: float  # seconds since the epoch
    in_use: bool


class Claim(AbstractContextManager["Claim"]):
    """Creates an entry if need be, and keeps it from deletion until the claim is closed or garbage-collected."""

    def __init__(self, entry: Path) -> None:
        self.path = entry
        file = entry.parent / _CLAIMS / f"{entry.name}.{secrets.token_hex(8)}"
        lock = FileLock(file, thread_local=False)
        with _guard(entry.parent):
            lock.acquire()
            self.close: Callable[[], object] = weakref.finalize(self, _release, lock, file, entry)
            entry.mkdir(exist_ok=True)
            os.utime(entry)

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(lock: FileLock, file: Path, entry: Path) -> None:
    with suppress(OSError):  # the user may have deleted the folder
        os.utime(entry)
    lock.release()
    with suppress(OSError):  # on Windows, another process may be testing the claim, and then deletes it
        file.unlink()


def limit_bytes() -> int:
    setting = os.environ.get(LIMIT_SETTING) or DEFAULT_LIMIT
    try:
        return 0 if setting.strip() == "0" else parse_size(setting)
    except ValueError as error:
        raise BadInputError(f"{LIMIT_SETTING} is {setting!r}. {error}.") from error


def entries(folder: Path) -> list[Entry]:
    """The entries of one kind, least recently used first."""
    if not folder.is_dir():
        return []
    with _guard(folder):
        return list(_entries(folder))


def prune(folder: Path, room: int = 0, is_useless: Callable[[Path], bool] = lambda entry: False) -> None:
    """Delete useless entries, then the least recently used, until `room` more bytes fit the limit and the disk."""
    limit = limit_bytes()
    with _guard(folder):
        found = sorted(_entries(folder), key=lambda entry: not is_useless(entry.path))
        total = sum(entry.size_bytes for entry in found)
        idle = [entry for entry in found if not entry.in_use]
        # Where deleting everything wouldn't make room, the disk is no reason to delete anything.
        can_fit = shutil.disk_usage(folder).free + sum(entry.size_bytes for entry in idle) >= room
        for entry in idle:
            if is_useless(entry.path) or total + room > limit or (can_fit and shutil.disk_usage(folder).free < room):
                shutil.rmtree(entry.path, ignore_errors=True)  # what can't be deleted now is no reason to stop a chat
                total -= entry.size_bytes


def empty(folder: Path) -> int:
    """Delete every entry that isn't in use. Returns the bytes freed."""
    if not folder.is_dir():
        return 0
    with _guard(folder):
        idle = [entry for entry in _entries(folder) if not entry.in_use]
        for entry in idle:
            remove_folder(entry.path)
    return sum(entry.size_bytes for entry in idle)


def remove_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except OSError as error:
        if folder.exists():
            raise PlatformError(
                f"Can't remove all of {folder}: {error.strerror or error}. Check its permissions, and that no "
                "program has its files open."
            ) from error


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # the process that uses the entry may be replacing the file
                total += Path(parent, name).lstat().st_size
    return total


def _guard(folder: Path) -> FileLock:
    """Returns the lock that keeps one process from claiming an entry while another is deleting entries."""
    (folder / _CLAIMS).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / _CLAIMS / "lock")


def _entries(folder: Path) -> Iterator[Entry]:
    claimed = {file.stem for file in (folder / _CLAIMS).glob("*.*") if _is_held(file)}
    paths = (path for path in folder.iterdir() if _ENTRY_NAME.fullmatch(path.name) and path.is_dir())
    for used, path in sorted((path.stat().st_mtime, path) for path in paths):
        yield Entry(path, size_of(path), used, path.name in claimed)


def _is_held(claim: Path) -> bool:
    """Whether a running process holds a claim. The file of a claim that nobody holds is deleted."""
    try:
        FileLock(claim, timeout=0).acquire().lock.release()
    except Timeout:
        return True
    claim.unlink(missing_ok=True)
    return False
