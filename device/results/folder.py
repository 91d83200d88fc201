"""The folder of `--out`: which of its files belong to a run, and making way for the next run.

A file's *sign* is how its content begins, which tells mobilize's files from a user's of the same name. A result's
*stem* is the name of its own files, such as its trace, without their folder and extension.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mobilize.base.files import WriteError, cache_dir, require_space
from mobilize.base.outputs import EARLIER, begins_with, is_own, is_plain_file, keeping, require_folder, require_writable
from mobilize.catalog import FILE as CATALOG
from mobilize.device.results.files import FILE_NAME, read_results
from mobilize.device.results.result import Result
from mobilize.errors import BadInputError
from mobilize.progress import Progress

REPORT_BYTES = 2_000_000  # of a short run, with its traces
PAGE, SUMMARY, TABLE, JUNIT, STATE = "report.html", "summary.md", "results.csv", "junit.xml", "farm.json"
REPORT = (FILE_NAME, SUMMARY, TABLE, PAGE)
SIGNS = {
    PAGE: begins_with(rb"<!doctype html>.*<title>mobilize: "),
    SUMMARY: begins_with(rb"## mobilize: "),
    TABLE: begins_with(rb"serial,device,kind,soc,"),
    JUNIT: begins_with(rb'<\?xml[^>]*>\s*<testsuites name="mobilize"'),
    STATE: begins_with(rb'\{\s*"schema": ?\d+,\s*"devices": ?\[[^\]{]*(\]|\Z)'),
    CATALOG: begins_with(rb'\{\s*"schema": ?\d+,\s*"origin": ?"mobilize --choose"'),
    FILE_NAME: begins_with(rb'\{\s*"schema": ?\d+,\s*"results": ?\['),
}
# A result's own files. The braces take its stem.
ATTACHMENTS = {"trace": "traces/{}.pftrace", "system trace": "traces/{}.system.pftrace", "log": "logs/{}.log"}
RUNS = "runs"  # the folder where a farm saves each result as soon as it has finished


def make_output_folder(out: Path) -> None:
    """Make the folder and check that it can be written, so that a fault shows before anything is measured."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInputError(f"Can't make the folder {out}: {error.strerror}. Choose another --out.") from error
    require_space(out, REPORT_BYTES, "a report", "or choose another --out")
    try:
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise WriteError(f"Can't write in {out}: {error.strerror}. Choose another --out.") from error


def require_room(out: Path, names: Collection[str], stems: Iterable[str] = ()) -> None:
    """Make the folder, and refuse it if a user's file is in the way of the files `names` or of those of `stems`."""
    make_output_folder(out)
    for name in names:
        require_writable(out / name, SIGNS[name], "--out")
    holds_run = bool(_own(out, SIGNS))
    for name in ("traces", "logs", *[RUNS] * (STATE in names), *[EARLIER] * holds_run):
        require_folder(out / name, "--out")
    for stem in stems:
        # A log or a trace has no sign, so it counts as mobilize's only if the folder holds a run.
        for file in _attachments(out, stem):
            require_writable(file, lambda _: holds_run, "--out")
        if STATE in names:
            require_folder(saved_result(out, stem).parent, "--out")
            require_writable(saved_result(out, stem), SIGNS[FILE_NAME], "--out")


def saved_result(out: Path, stem: str) -> Path:
    return out / RUNS / stem / FILE_NAME


def files_of(out: Path, stems: Iterable[str]) -> set[Path]:
    """The paths at which the results with these stems would have their own files."""
    return {file for stem in stems for file in (*_attachments(out, stem), saved_result(out, stem))}


def earlier_results(out: Path) -> list[Result]:
    with suppress(BadInputError):
        return read_results(out) if _own(out, [FILE_NAME]) else []
    return []


@contextmanager
def holding(out: Path, progress: Progress) -> Iterator[None]:
    """Wait until no other command is writing in the folder, and keep them out until the block ends."""
    with ExitStack() as stack:
        with suppress(WriteError):  # a report can be written on a computer that has no cache folder
            lock = FileLock(cache_dir("locks") / hashlib.sha256(bytes(out.resolve())).hexdigest()[:16])
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                progress.note(f"Another mobilize run is writing in {out}. Waiting for it to end.")
                stack.enter_context(lock.acquire())
        yield


@contextmanager
def making_way(out: Path, stems: Iterable[str], stays: Callable[[Path], bool], progress: Progress) -> Iterator[None]:
    """Keep a copy of the folder's run under `earlier/`, and remove each of its files for which `stays` is false.

    `stems` are those of the old results and of the new ones. The files that have a sign are removed last. If this
    command is killed, the next can then still tell that the logs and traces are mobilize's.
    """
    files = _run_files(out, stems)
    with keeping(out, files, progress):
        for file in (file for file in files if not stays(file)):
            file.unlink()
            if file.parent.parent == out / RUNS:
                with suppress(OSError):  # the user has put something there
                    file.parent.rmdir()
        yield


def _own(out: Path, names: Iterable[str]) -> list[Path]:
    """Those of these files that exist and have mobilize's sign."""
    return [out / name for name in names if is_own(out / name, SIGNS[name])]


def _attachments(out: Path, stem: str) -> list[Path]:
    return [out / pattern.format(stem) for pattern in ATTACHMENTS.values()]


def _run_files(out: Path, stems: Iterable[str]) -> list[Path]:
    """All the files of the run that is in the folder, with those that have a sign at the end."""
    if not (main := _own(out, SIGNS)):
        return []
    saved = [file for file in sorted(out.glob(f"{RUNS}/*/{FILE_NAME}")) if is_own(file, SIGNS[FILE_NAME])]
    page = (out / PAGE).read_text("utf-8", "replace") if out / PAGE in main else ""
    # The page's links name the results too, in case the user has moved result.json away.
    linked = re.findall(r'href="traces/([\w.-]+)\.pftrace"', page)
    known = {*stems, *linked, *(file.parent.name for file in saved)}
    attached = sorted({file for stem in known for file in _attachments(out, stem) if is_plain_file(file)})
    return [*saved, *attached, *main]
