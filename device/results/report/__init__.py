"""Everything that is written from results: report.html, CSV, Markdown, traces and logs."""

import os
from collections.abc import Sequence
from pathlib import Path

from mobilize.base.outputs import free_name, is_own
from mobilize.catalog import FILE as CATALOG
from mobilize.device.results import folder
from mobilize.device.results.files import FILE_NAME, write_file, write_results
from mobilize.device.results.folder import ATTACHMENTS, JUNIT, PAGE, REPORT, SIGNS, SUMMARY, TABLE
from mobilize.device.results.report import choices, tables
from mobilize.device.results.report.catalog import render_catalog
from mobilize.device.results.report.summary import render_markdown
from mobilize.device.results.result import Result
from mobilize.progress import SILENT, Progress


def write_report(
    results: Sequence[Result], out: str | os.PathLike[str], *, junit: bool = False, progress: Progress = SILENT
) -> Path:
    """Write result.json, report.html, results.csv, summary.md, and each result's trace and log. Returns the page.

    With `junit`, junit.xml is written too. A run that is in `out` already is kept under `earlier/`, and a folder with
    a user's file under one of those names is refused.
    """
    names = [*REPORT, *[JUNIT] * junit, *[CATALOG] * any(result.standing for result in results)]
    folder.require_room(Path(out), names, tables.file_stems(results))
    return replace_report(results, Path(out), progress, junit)


def replace_report(results: Sequence[Result], out: Path, progress: Progress, junit: bool = False) -> Path:
    """Write the report in place of the folder's run, which is kept under `earlier/`.

    A result that is in both runs keeps its log and its system trace, since result.json doesn't hold them. If the two
    runs have all the same results, a farm's own files stay too.
    """
    with folder.holding(out, progress):
        before, now = _measurements(folder.earlier_results(out)), _measurements(results)
        junit |= before == now and is_own(out / JUNIT, SIGNS[JUNIT])  # a choice or other budgets change its verdict
        carried = folder.files_of(out, (stem for stem in now if before.get(stem) == now[stem]))

        def stays(file: Path) -> bool:
            # result.json is overwritten. The catalog is written again if there still is a choice.
            return file != out / CATALOG and (before == now or file in carried or file == out / FILE_NAME)

        with folder.making_way(out, [*before, *now], stays, progress):
            return write_files(results, out, progress, junit)


def _measurements(results: Sequence[Result]) -> dict[str, object]:
    """For each result's stem, the facts that tell that result from one of another run."""
    pairs = zip(tables.file_stems(results), results, strict=True)
    return {stem: (result.started, result.timeline.origin_us, result.error) for stem, result in pairs}


def write_files(results: Sequence[Result], out: Path, progress: Progress, junit: bool) -> Path:
    """Write the report in a folder that has made way for it. The page takes longest, and comes last."""
    from mobilize.device.results.report.page import render_page

    def place(name: str) -> Path:
        return free_name(out / name, SIGNS[name], progress)

    if junit:
        from mobilize.device.results.report.junit import render_junit

        write_file(place(JUNIT), render_junit(results))
    # A phone that the catalog doesn't name takes what fits its RAM, which may be what was ruled out on it.
    if (made := choices.choices(results)) and all(choice.status == "passed" for choice in made):
        write_file(place(CATALOG), render_catalog([choice.first for choice in made]))
    write_results(results, out, place(FILE_NAME).name)
    write_file(place(SUMMARY), render_markdown(results).encode())
    write_file(place(TABLE), tables.render_csv(results).encode("utf-8-sig"))  # Excel needs the BOM
    for result, stem in zip(results, tables.file_stems(results), strict=True):
        write_attachments(result, out, stem)
    write_file(page := place(PAGE), render_page(results, out).encode())
    return page


def write_attachments(result: Result, out: Path, stem: str) -> None:
    from mobilize.device.results.report.trace import perfetto_trace

    trace = perfetto_trace(result) if result.timeline.series else b""
    for kind, content in {"trace": trace, "system trace": result.system_trace, "log": result.log.encode()}.items():
        if content:
            write_file(out / ATTACHMENTS[kind].format(stem), content)
