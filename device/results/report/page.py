"""report.html: one file that needs no network and runs no script."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from mobilize.device.results.report import charts, tables
from mobilize.device.results.result import Result, exit_code
from mobilize.memory import APP_RAM_SHARE
from mobilize.text import printable


def render_page(results: Sequence[Result]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    stems = tables.file_stems(results)
    devices = {result.device.serial: result.device for result in results}
    columns = list(dict.fromkeys((result.model.name, result.variant) for result in results))
    cells = {(r.device.serial, r.model.name, r.variant): (r, stem) for r, stem in zip(results, stems, strict=True)}
    measured = [result for result in results if result.runs]
    overview = {
        "Decode speed against fill": charts.fill_chart(measured, "decode_tps"),
        "Prefill speed against fill": charts.fill_chart(measured, "prefill_tps"),
    }
    page = template.render(
        results=results,
        outcome={0: "passed", 1: "failed", 3: "error"}[exit_code(results)],
        devices=devices.values(),
        columns=columns,
        cells=cells,
        overview=overview,
        legend=list(zip(measured, itertools.cycle(charts.COLOURS))),
        details=[(r, stem, _charts(r)) for r, stem in zip(results, stems, strict=True) if r.timeline.series],
        app_share=APP_RAM_SHARE,
        t=tables,
    )
    return printable(page)


def _charts(result: Result) -> dict[str, str | None]:
    return {
        "Memory": charts.memory_chart(result),
        "Token latency": charts.latency_chart(result),
        "Sustained speed": charts.sustained_chart(result),
        "Temperature": charts.series_chart(result, "temperature"),
        "CPU frequency": charts.series_chart(result, "frequency"),
    }
