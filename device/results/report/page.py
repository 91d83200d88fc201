"""report.html: one file that needs no network and runs no script."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.base.printable import printable
from mobilize.device.results.folder import ATTACHMENTS
from mobilize.device.results.report import charts, choices, review, tables
from mobilize.device.results.result import Result, exit_code

CHARTED_RESULTS = 64  # only this many of the worst results get charts. All have figures and links to traces.
OPEN_RESULTS = 8
LEADING_ROWS = 200  # of the table of figures. If it has more, each result also lists its own.


def render_page(results: Sequence[Result], folder: Path) -> str:
    """The page's HTML. It links to the traces and the logs, which must be in `folder` already."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = environment.from_string(re.sub(r"(?m)^ +", "", source))
    stems = dict(zip(map(id, results), tables.file_stems(results), strict=True))
    made = choices.choices(results)
    ranked = sorted(review.worst_first(results), key=lambda each: each.standing.rank if each.standing else math.inf)
    rows = review.rows(ranked)
    overview, legend = charts.fill_charts(results)

    def files(result: Result) -> dict[str, str]:
        paths = {name: pattern.format(stems[id(result)]) for name, pattern in ATTACHMENTS.items()}
        return {name: path for name, path in paths.items() if result.timeline.series and (folder / path).exists()}

    page = template.render(
        results=ranked,
        choices=made,
        statuses=choices.STATUSES,
        outcome={0: "passed", 1: "failed", 3: "error"}[exit_code(results)],
        rows=rows[:LEADING_ROWS],
        rows_left=len(rows[LEADING_ROWS:]),
        devices={result.device.serial: result.device for result in ranked}.values(),
        columns=list(dict.fromkeys((result.model.name, result.variant) for result in results)),
        cells={(result.device.serial, result.model.name, result.variant): result for result in results},
        overview=overview,
        legend=legend,
        stem=lambda result: stems[id(result)],
        files=files,
        phrases=_phrases,
        charted=CHARTED_RESULTS,
        opened=0 if made else OPEN_RESULTS,
        app_share=APP_RAM_SHARE,
        charts=charts,
        review=review,
        t=tables,
    )
    return printable(page)


def _phrases(cell: str) -> str:
    """Make a cell's spaces non-breaking, except before a bracket or a word that starts a remark."""
    return re.sub(r" (?!\(|from |throttled|screen)", "\N{NO-BREAK SPACE}", cell)
