"""Everything that is written from results: report.html, CSV, Markdown, traces and logs."""

import os
from collections.abc import Sequence
from pathlib import Path

from mobilize.device.report import tables
from mobilize.device.result import Result, write_results
from mobilize.files import replacing


def write_report(results: Sequence[Result], out: str | os.PathLike[str]) -> Path:
    """Write result.json, report.html, results.csv, summary.md, and each result's trace and log. Gives the page."""
    # These two take a second to import.
    from mobilize.device.report.page import render_page
    from mobilize.device.report.trace import perfetto_trace

    folder = Path(out)
    write_results(results, folder)
    files: dict[str, bytes] = {}
    for result, stem in zip(results, tables.file_stems(results), strict=True):
        files[f"traces/{stem}.pftrace"] = perfetto_trace(result) if result.timeline.series else b""
        files[f"traces/{stem}.system.pftrace"] = result.system_trace
        files[f"logs/{stem}.log"] = result.log.encode()
    files["results.csv"] = tables.render_csv(results).encode("utf-8-sig")  # without the mark, Excel guesses
    files["summary.md"] = tables.render_markdown(results).encode()
    files["report.html"] = render_page(results).encode()
    for name, content in files.items():
        if content:
            write_file(folder / name, content)
    return folder / "report.html"


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)
