"""Writing where something may be already, and losing none of it.

A *sign* is a test of a file's content that tells whether mobilize wrote it, wherever it was copied since. Such a file,
edited or not, is kept in a dated folder under `earlier/` when a new one takes its name. Any other file stays in place.
"""

import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from mobilize.base.files import WriteError, replacing
from mobilize.errors import BadInputError
from mobilize.progress import Progress

EARLIER = "earlier"
HEAD_BYTES = 4096
# CI tools collect `**/junit.xml`, and would take an earlier verdict for this run's.
KEPT_AS = {"junit.xml": "junit.xml.old"}

Sign = Callable[[Path], bool]


def begins_with(pattern: bytes) -> Sign:
    """The sign of files whose first bytes, after any byte order mark, match a regular expression."""

    def sign(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(HEAD_BYTES).removeprefix(b"\xef\xbb\xbf"), re.DOTALL) is not None

    return sign


def is_plain_file(path: Path) -> bool:
    """Whether a path is a file and not a link. mobilize writes no links, so a link is always the user's."""
    return path.is_file() and not path.is_symlink()


def is_own(path: Path, sign: Sign) -> bool:
    with suppress(OSError):
        return is_plain_file(path) and sign(path)
    return False


def _may_write(path: Path, sign: Sign) -> bool:
    """Whether a path is free, mobilize's own, or an empty file such as `mktemp` or a shell's `>` makes."""
    return not os.path.lexists(path) or is_own(path, sign) or (is_plain_file(path) and not path.stat().st_size)


def require_writable(path: Path, sign: Sign, flag: str) -> None:
    """Refuse, before the work is done, to write in place of a user's file. `flag` is what chose the place."""
    if not _may_write(path, sign):
        raise BadInputError(
            f"{path} is not a file that mobilize wrote, and would be overwritten. Move it, or choose another {flag}."
        )
    if is_own(path, sign):
        require_folder(path.parent / EARLIER, flag)


def require_folder(path: Path, flag: str) -> None:
    """Refuse a place for a folder where there is something else, or a folder that is read-only."""
    if os.path.lexists(path) and not (path.is_dir() and os.access(path, os.W_OK)):
        raise BadInputError(f"{path} is not a folder that mobilize can write in. Move it, or choose another {flag}.")


def free_name(path: Path, sign: Sign, progress: Progress) -> Path:
    """`path`, or a name beside it if a user's file has appeared there since `require_writable`."""
    if _may_write(path, sign):
        return path
    other = _unused(path.with_stem(f"{path.stem}-{_date(datetime.now(UTC))}"))
    progress.note(f"{path} is not a file that mobilize wrote, so it stays, and the new one is {other}.")
    return other


@contextmanager
def keeping(folder: Path, files: Collection[Path], progress: Progress) -> Iterator[None]:
    """Keep `files`, which are under `folder`, in a dated folder, so that the block may replace or delete them.

    That folder gets its name only once it is whole, so a process that is killed at any moment loses nothing. It is
    removed again if the block leaves every file as it was.
    """
    if not files:
        yield
        return
    names = {file: file.relative_to(folder).with_name(KEPT_AS.get(file.name, file.name)) for file in files}
    kept = _keep(names, folder / EARLIER)
    try:
        yield
    finally:
        if all(file.is_file() and filecmp.cmp(file, kept / name, shallow=False) for file, name in names.items()):
            shutil.rmtree(kept)
            with suppress(OSError):
                kept.parent.rmdir()
        else:
            what = next(iter(files)) if len(files) == 1 else f"run in {folder}"
            progress.note(f"The earlier {what} is kept in {kept}.")


@contextmanager
def superseding(path: Path, sign: Sign, progress: Progress) -> Iterator[Path]:
    """Yields a temporary path to write, as `replacing` does, and keeps the file that was there under `earlier/`."""
    path = free_name(path, sign, progress)
    with keeping(path.parent, [path] * is_own(path, sign), progress), replacing(path) as partial:
        yield partial


def _keep(names: dict[Path, Path], home: Path) -> Path:
    try:
        home.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".mobilize-") as work:
            for file, name in names.items():
                _link_or_copy(file, Path(work, "partial", name))
            written = datetime.fromtimestamp(max(file.stat().st_mtime for file in names), UTC)
            return Path(work, "partial").rename(_unused(home / _date(written)))
    except OSError as error:
        raise WriteError(
            f"Can't keep the earlier files in {home}: {error.strerror or error}. Fix that, or write elsewhere."
        ) from error


def _link_or_copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, copy)
    except OSError:  # FAT and many network drives have no hard links
        with replacing(copy) as partial:
            shutil.copyfile(file, partial)


def _date(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H-%M-%SZ")  # Windows allows no colon in a name


def _unused(path: Path) -> Path:
    names = itertools.chain([path], (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))
