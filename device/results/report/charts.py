"""The report's charts, as ticks and SVG paths for the page to lay out.

The page stretches the paths and not the labels, so a chart can be read at any width. Its colours are the page's CSS.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.device.results.merits import MERITS, measured
from mobilize.device.results.report.choices import STATUSES, Choice
from mobilize.device.results.result import MeritName, Result, Series

WIDTH, HEIGHT = 500, 200  # of the grid that points are rounded to
COLOURS = tuple(f"c{index}" for index in range(8))
GAP_S = 0.5  # samples come ten times as often, so a longer gap lies between two processes
SHOWN_RUNS = 5  # of each prompt length, in the chart of latency

Point = tuple[float, float]


class Line(NamedTuple):
    label: str  # empty if the legend leaves it out
    style: str  # CSS classes
    strokes: Sequence[Sequence[Point]]  # a stroke of one point is a dot


class Mark(NamedTuple):
    """A labelled point, in percent from the left and from the top."""

    x: float
    y: float
    label: str
    style: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    x_ticks: dict[str, float]  # each label's place, in percent from the left
    y_ticks: dict[str, float]  # each label's place, in percent from the top
    paths: list[tuple[str, str]]  # CSS classes, and path data
    legend: dict[str, str]
    marks: Sequence[Mark] = ()


def ticks(highest: float) -> list[float]:
    """At most six round numbers from zero, of which the last is at least `highest`."""
    highest = min(max(highest, 1e-3), 1e15)
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def path_data(points: Iterable[Point], right: float, top: float, upright: bool = False) -> str:
    """Turn points into the data of an SVG path, on a grid whose edges are the values `right` and `top`.

    Of the points in one column only the highest is kept, so that no peak is lost. An `upright` stroke keeps all.
    """
    cells = [(round(x / right * WIDTH), HEIGHT - round(y / top * HEIGHT)) for x, y in points]
    if not upright:
        cells = [min(column) for _, column in itertools.groupby(cells, lambda cell: cell[0])]
    levels = (list(level) for _, level in itertools.groupby(cells, lambda cell: cell[1]))
    corners = [cell for level in levels for cell in (level[0], *level[1:][-1:])]
    moves = " ".join(f"{x - last_x} {y - last_y}" for (last_x, last_y), (x, y) in itertools.pairwise(corners))
    return f"M{corners[0][0]} {corners[0][1]}l{moves or '0 0'}".replace(" -", "-")


def _chart(
    title: str, x_label: str, y_label: str, lines: Sequence[Line], spans: Mapping[str, list[Point]] | None = None
) -> Chart | None:
    """Lay out a chart, or give None if it has no points. `spans` are intervals of x to shade, by CSS class."""
    points = [point for line in lines for stroke in line.strokes for point in stroke]
    if not points:
        return None
    right = max(1e-3, *(x for x, _ in points))
    y_ticks = ticks(max(y for _, y in points) * 1.02)
    top = y_ticks[-1]
    paths = []
    shaded = {name: intervals for name, intervals in (spans or {}).items() if intervals}
    for name, intervals in shaded.items():
        edges = dict.fromkeys(tuple(round(min(x / right, 1) * WIDTH) for x in each) for each in intervals)
        paths.append((f"span {name}", "".join(f"M{start} 0H{end}V{HEIGHT}H{start}" for start, end in edges)))
    for line in lines:
        drawn = (path_data(stroke, right, top, "range" in line.style) for stroke in line.strokes if stroke)
        paths.append((line.style, "".join(dict.fromkeys(drawn))))
    return Chart(
        title,
        x_label,
        y_label,
        {f"{x:,g}": round(100 * x / right, 1) for x in ticks(right) if x <= right},
        {f"{y:,g}": round(100 - 100 * y / top, 1) for y in y_ticks},
        paths,
        {line.label: line.style for line in lines if line.label} | {name: f"span {name}" for name in shaded},
    )


def _strokes(series: Series, scale: float = 1, gap_s: float = math.inf) -> list[list[Point]]:
    """A series' points, split into strokes wherever two samples are more than `gap_s` apart."""
    strokes: list[list[Point]] = []
    for seconds, value in zip(series.times_s, series.values, strict=False):
        if not strokes or seconds - strokes[-1][-1][0] > gap_s:
            strokes.append([])
        strokes[-1].append((seconds, value / scale))
    return strokes


def result_charts(result: Result) -> list[Chart]:
    kinds = {"Temperature": "temperature", "CPU frequency": "frequency", "Power": "energy"}
    sensors = [_sensors(result, title, prefix) for title, prefix in kinds.items()]
    return [chart for chart in (_memory(result), _latency(result), _sustained(result), *sensors) if chart]


def _memory(result: Result) -> Chart | None:
    series, predicted, ram = result.timeline.series, result.model.predicted_peak_bytes, result.device.ram_bytes
    if not ((resident := series.get("memory.resident")) and resident.values and resident.times_s):
        return None
    highest = max(*resident.values, predicted or 0)
    end_s = resident.times_s[-1]
    unit, scale = ("GB", 1e9) if highest >= 1e9 else ("MB", 1e6)
    lines = []
    for name, colour in zip(("resident", "anonymous", "file_backed", "swap", "gpu"), COLOURS, strict=False):
        if (found := series.get(f"memory.{name}")) and any(found.values):
            label = name.replace("_", "-").replace("gpu", "GPU")
            strokes = _strokes(found, scale, math.inf if name == "gpu" else GAP_S)
            lines.append(Line(label, colour + " bold" * (name == "resident"), strokes))
    share = ram * APP_RAM_SHARE if ram and result.device.kind == "android" else math.inf
    limits = {("predicted peak", "dashed"): predicted, ("an app's share of RAM", "dashed hot"): share}
    for (label, style), level in limits.items():
        if level and level < 2 * highest:
            lines.append(Line(label, style, [[(0, level / scale), (end_s, level / scale)]]))
    phases = result.timeline.phases
    spans = {kind: [(p.start_s, p.end_s) for p in phases if kind in p.name] for kind in ("load", "prefill", "decode")}
    return _chart("Memory", "seconds", unit, lines, spans)


def _latency(result: Result) -> Chart | None:
    lines = []
    for prompt, colour in zip(sorted({run.prompt for run in result.runs}), itertools.cycle(COLOURS)):
        # The runtime streams a reply's last two chunks together, so the gap between them is left out.
        runs = [itertools.pairwise(run.token_times_s[:-1]) for run in result.runs if run.prompt == prompt]
        strokes = [[(token, 1000 * (b - a)) for token, (a, b) in enumerate(run, 2)] for run in runs[:SHOWN_RUNS]]
        lines.append(Line(f"after {prompt:,} tokens", colour, strokes))
    return _chart("Token latency", "token", "ms since the last token", lines)


def _sustained(result: Result) -> Chart | None:
    runs = result.sustained.runs if result.sustained else []
    points = [(run.start_s - runs[0].start_s, run.decode_tps) for run in runs]
    lines = [Line("decode", f"{COLOURS[0]} bold", [points])]
    if hot := [[point] for point, run in zip(points, runs, strict=True) if run.throttled]:
        lines.append(Line("throttled", "hot dots", hot))
    return _chart("Sustained speed", "seconds under load", "tokens/s", lines)


def _sensors(result: Result, title: str, prefix: str) -> Chart | None:
    chosen = {name: series for name, series in result.timeline.series.items() if name.startswith(f"{prefix}.")}
    lines = [
        Line(name.partition(".")[2], colour, _strokes(series))
        for (name, series), colour in zip(chosen.items(), itertools.cycle(COLOURS))
    ]
    return _chart(title, "seconds", next((series.unit for series in chosen.values()), ""), lines)


def choice_charts(choice: Choice) -> list[Chart]:
    """Accuracy against speed and against memory or, with no tasks, memory against speed. A point shows its rank."""
    if "accuracy" in measured([result for result, _ in choice.candidates]):
        charts = [_scatter(choice, "accuracy", "speed", "seconds a task"), _scatter(choice, "accuracy", "memory", "GB")]
    else:
        charts = [_scatter(choice, "memory", "speed", "seconds a reply")]
    return [chart for chart in charts if chart]


def _scatter(choice: Choice, up: MeritName, along: MeritName, x_label: str) -> Chart | None:
    x_scale, y_scale = (1e9 if name == "memory" else 1 for name in (along, up))
    values = ((MERITS[along].value(result), MERITS[up].value(result), own) for result, own in choice.candidates)
    points = [(x / x_scale, y / y_scale, own) for x, y, own in values if x is not None and y is not None]
    if not points:
        return None
    x_ticks = ticks(max(x for x, _, _ in points) * 1.02)
    y_ticks = ticks(100 if up == "accuracy" else max(y for _, y, _ in points) * 1.02)
    right, top = x_ticks[-1] / 100, y_ticks[-1] / 100
    marks = [
        Mark(round(x / right, 1), round(100 - y / top, 1), str(own.rank), STATUSES.get(own.verdict, "skipped"))
        for x, y, own in reversed(points)  # the best is drawn on top
    ]
    across = {f"{x:,g}": round(x / right, 1) for x in x_ticks}
    upward = {f"{y:,g}": round(100 - y / top, 1) for y in y_ticks}
    y_label = "% of tasks" if up == "accuracy" else "GB"
    return Chart(f"{up.capitalize()} against {along}", x_label, y_label, across, upward, [], {}, marks)


def fill_charts(results: Sequence[Result]) -> tuple[list[Chart], dict[str, str]]:
    """Chart speed against the tokens in the context, with a line for each result. Also gives their shared legend.

    With more results than colours, those of one bundle and backend share a colour.
    """
    timed = [(result, result.speeds) for result in results if result.runs]
    few = len(timed) <= len(COLOURS)
    labels = [result.name if few else result.candidate for result, _ in timed]
    legend = dict(zip(dict.fromkeys(labels), itertools.cycle(COLOURS)))
    charts = []
    for title, figure in (("Decode speed against fill", "decode_tps"), ("Prefill speed against fill", "prefill_tps")):
        lines = []
        for label, (_, speeds) in zip(labels, timed, strict=True):
            spreads = {speed.prompt: getattr(speed, figure) for speed in speeds}
            colour = legend[label]
            medians = [(fill, spread.median) for fill, spread in spreads.items()]
            lines += [Line("", colour + " bold" * few, [medians]), Line("", f"{colour} dots", [[m] for m in medians])]
            if few:
                lines.append(Line("", f"{colour} range", [[(x, s.min), (x, s.max)] for x, s in spreads.items()]))
        charts.append(_chart(title, "tokens in the context", "tokens/s", lines))
    return [chart for chart in charts if chart], legend
