"""The report's charts, as SVG to put inside the page."""

import io
import itertools
from collections.abc import Callable, Sequence

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mobilize.device.results.result import Result, Series
from mobilize.memory import APP_RAM_SHARE
from mobilize.text import printable

INK, MUTED, GRID, WARNING = "#1c2430", "#667085", "#e6e9ee", "#c2410c"
COLOURS = ("#2563eb", "#0d9488", "#d97706", "#9333ea", "#db2777", "#65a30d", "#0891b2", "#78716c")
MAX_POINTS = 1200
GAP_S = 0.5  # samples come ten times as often, so a longer gap lies between two processes
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GRID,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": GRID,
    "xtick.color": GRID,
    "ytick.color": GRID,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "legend.frameon": False,
}


def _chart(draw: Callable[[Axes], None], x: str, y: str, width: float = 5.4, legend_columns: int = 4) -> str:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, 2.6))
        axes = figure.add_subplot()
        axes.set_prop_cycle(color=COLOURS)
        draw(axes)
        axes.set(xlabel=x, ylabel=y)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        if legend_columns and axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=legend_columns, borderaxespad=0.2)
        buffer = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", bbox_inches="tight", transparent=True, metadata=no_metadata)
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def _points(series: Series, scale: float, gaps: bool) -> tuple[Sequence[float], Sequence[float]]:
    """At most MAX_POINTS, each the highest of its interval, so that no peak is lost."""
    pairs = list(zip(series.times_s, series.values, strict=False))
    step = len(pairs) // MAX_POINTS + 1
    times, values = [], []
    for start in range(0, len(pairs), step):
        if gaps and start and pairs[start][0] - pairs[start - step][0] > GAP_S * step:
            times.append(pairs[start][0])
            values.append(numpy.nan)
        times.append(pairs[start][0])
        values.append(max(value for _, value in pairs[start : start + step]) / scale)
    return times, values


def memory_chart(result: Result) -> str | None:
    series, predicted, ram = result.timeline.series, result.model.predicted_peak_bytes, result.device.ram_bytes
    if not series.get("memory.resident", Series(unit="bytes")).values:
        return None
    highest = max(*series["memory.resident"].values, predicted or 0)
    unit, scale = ("GB", 1e9) if highest >= 1e9 else ("MB", 1e6)
    shades = {"load": "#fef3c7", "prefill": "#dbeafe", "decode": "#d1fae5"}

    def draw(axes: Axes) -> None:
        for name in ("resident", "anonymous", "file_backed", "swap", "gpu"):
            if (found := series.get(f"memory.{name}")) and any(found.values):
                label = name.replace("_", "-").replace("gpu", "GPU")
                axes.plot(*_points(found, scale, name != "gpu"), label=label, lw=1.8 if name == "resident" else 1)
        if predicted:
            axes.axhline(predicted / scale, color=INK, ls="--", lw=1, label="predicted peak")
        if ram and result.device.kind == "android" and ram * APP_RAM_SHARE < 2 * highest:
            axes.axhline(ram * APP_RAM_SHARE / scale, color=WARNING, ls=":", lw=1.4, label="an app's share of RAM")
        for kind, colour in shades.items():
            spans = [(p.start_s, p.end_s - p.start_s) for p in result.timeline.phases if kind in p.name]
            if spans:
                axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), fc=colour, label=kind, zorder=0)
        axes.margins(x=0)

    return _chart(draw, "seconds", unit, width=11.6, legend_columns=10)


def latency_chart(result: Result) -> str | None:
    # The last piece is flushed together with the one before it, so its gap means nothing.
    gaps = [(run.prompt, numpy.diff(run.token_times_s[:-1]) * 1000) for run in result.runs]
    if not any(len(each) for _, each in gaps):
        return None

    def draw(axes: Axes) -> None:
        for prompt, colour in zip(sorted({prompt for prompt, _ in gaps}), itertools.cycle(COLOURS)):
            for index, each in enumerate([each for length, each in gaps if length == prompt][:5]):
                label = f"after {prompt:,} tokens" if index == 0 else None
                axes.plot(range(2, len(each) + 2), each, color=colour, lw=1, alpha=0.7, label=label)

    return _chart(draw, "token", "ms since the last token", legend_columns=3)


def fill_chart(results: Sequence[Result], figure: str) -> str | None:
    """One line for each result, in the order of COLOURS. The bars span the lowest and highest run."""
    if not any(result.runs for result in results):
        return None

    def draw(axes: Axes) -> None:
        for result, colour in zip(results, itertools.cycle(COLOURS)):
            spreads = [getattr(speed, figure) for speed in result.speeds]
            bars = [[each.median - each.min for each in spreads], [each.max - each.median for each in spreads]]
            fills, medians = [speed.prompt for speed in result.speeds], [each.median for each in spreads]
            axes.errorbar(fills, medians, bars, color=colour, marker="o", ms=4, lw=1.4, capsize=3)
        axes.set_xlim(left=0)

    return _chart(draw, "tokens in the context", "tokens/s", legend_columns=0)


def sustained_chart(result: Result) -> str | None:
    if not (result.sustained and (runs := result.sustained.runs)):
        return None

    def draw(axes: Axes) -> None:
        axes.plot([run.start_s - runs[0].start_s for run in runs], [run.decode_tps for run in runs], label="decode")
        if hot := [run for run in runs if run.throttled]:
            times, speeds = [run.start_s - runs[0].start_s for run in hot], [run.decode_tps for run in hot]
            axes.plot(times, speeds, "o", ms=3.5, color=WARNING, label="throttled")

    return _chart(draw, "seconds under load", "tokens/s")


def series_chart(result: Result, prefix: str) -> str | None:
    chosen = {name: series for name, series in result.timeline.series.items() if name.startswith(f"{prefix}.")}
    if not chosen:
        return None

    def draw(axes: Axes) -> None:
        for name, series in chosen.items():
            axes.plot(*_points(series, 1, gaps=False), lw=1.2, label=printable(name.partition(".")[2]))

    return _chart(draw, "seconds", printable(next(iter(chosen.values())).unit))
