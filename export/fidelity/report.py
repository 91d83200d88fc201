"""An evaluation as JSON, as a table, as CSV and as a chart."""

import csv
import io
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mobilize.base.estimate import Estimate
from mobilize.base.outputs import begins_with, superseding
from mobilize.base.printable import printable
from mobilize.base.units import format_bytes
from mobilize.export.fidelity.evaluation import BundleResult, Evaluation
from mobilize.progress import SILENT, Progress

SCHEMA = 1
SHOWN_DIFFERENCES = 10
MAX_CHART_BYTES = 10_000_000
# The chart's 8 by 4.5 inches, as a PNG, an SVG and a PDF state them
CHART_SIZES = (b"IHDR" + struct.pack(">II", 960, 540), b'width="576pt" height="324pt"', b"/MediaBox [ 0 0 576 324 ]")
CSV_SIGN = begins_with(rb"path,size,recipe,calibrated,")


def is_chart(path: Path) -> bool:
    """Whether matplotlib drew the file, and at the size that `write_chart` asks for."""
    content = path.read_bytes() if path.stat().st_size < MAX_CHART_BYTES else b""
    return b"Matplotlib v" in content and any(size in content for size in CHART_SIZES)


def document(evaluation: Evaluation) -> dict[str, Any]:
    results = [asdict(result) | {"path": str(result.path)} for result in evaluation.results]
    return {"schema": SCHEMA, "method": evaluation.method and asdict(evaluation.method), "results": results}


def names(evaluation: Evaluation) -> list[str]:
    """Each bundle's file name, or its whole path where two share a name."""
    counts = Counter(result.path.stem for result in evaluation.results)
    return [r.path.stem if counts[r.path.stem] == 1 else str(r.path) for r in evaluation.results]


def table(evaluation: Evaluation) -> list[list[str]]:
    """A row for each measure and a column for each bundle, under a row of names."""
    columns = [dict(_cells(result)) for result in evaluation.results]
    return [["", *names(evaluation)], *([label, *(column[label] for column in columns)] for label in columns[0])]


def differences(evaluation: Evaluation) -> Iterator[str]:
    """For each bundle, how its first wrong replies differ from what was expected."""
    for name, result in zip(names(evaluation), evaluation.results, strict=True):
        wrong = [reply for reply in result.tasks.replies if reply.difference] if result.tasks else []
        yield from (printable(f"{name}, line {reply.line}: {reply.difference}") for reply in wrong[:SHOWN_DIFFERENCES])
        if rest := wrong[SHOWN_DIFFERENCES:]:
            yield f"{name}: --json has {len(rest):,} more."


def caption(evaluation: Evaluation) -> str:
    lines = []
    first = evaluation.results[0]
    if (method := evaluation.method) and first.fidelity:
        lines.append(
            f"{method.reference} has a perplexity of {first.fidelity.reference_perplexity.value:.5g} on {method.text}: "
            f"{first.fidelity.tokens} tokens scored, in {method.chunks} chunks of {method.chunk_size}."
        )
    where = "Measured on this computer's CPU."
    if (tasks := first.tasks) and (tasks.device, tasks.backend) != ("local", "cpu"):
        whose = "this computer" if tasks.device == "local" else tasks.device
        where = f"The tasks ran on the {tasks.backend.upper()} of {whose}."
        where += " The rest was measured on this computer's CPU." * bool(evaluation.method)
    return "\n".join([*lines, f"{where} ± is one standard error."])


def _cells(result: BundleResult) -> Iterator[tuple[str, str]]:
    def share(estimate: Estimate, sign: str = "") -> str:
        return f"{100 * estimate.value:{sign}.1f}% ± {100 * estimate.error:.1f}"

    yield "recipe", (result.recipe or "unknown") + (", calibrated" if result.calibrated else "")
    yield "size", format_bytes(result.size)
    if f := result.fidelity:
        yield "perplexity", f"{f.perplexity.value:.5g} ± {f.perplexity.error:.3g}"
        yield "perplexity change", share(f.perplexity_change, "+")
        klds = {"KLD mean": f.kld_mean, "KLD median": f.kld_median, "KLD p95": f.kld_p95, "KLD p99": f.kld_p99}
        for label, kld in klds.items():
            small = kld.value < 5e-4
            yield label, f"{kld.value:.1e} ± {kld.error:.0e}" if small else f"{kld.value:.4f} ± {kld.error:.4f}"
        yield "same top token", share(f.top1_agreement)
    if t := result.tasks:
        yield "accuracy", share(t.accuracy)
        yield "correct", f"{t.correct} of {t.tasks}"
        yield "unclear", f"{t.unclear} of {t.tasks}"
        yield "no answer", f"{t.no_answer} of {t.tasks}"
        for label, seconds in {"task time, median": t.median_s, "task time, p95": t.p95_s}.items():
            yield label, "unknown" if seconds is None else f"{seconds:,.2f} s"
        finished = t.thoughts_finished
        yield "thoughts finished", f"{finished.value:.0%} of {t.thoughts}" if finished else "no thoughts"
    if result.passed is not None:
        yield "--max-kld", "passed" if result.passed else "FAILED"


def write_csv(evaluation: Evaluation, path: Path, progress: Progress = SILENT) -> None:
    method = asdict(evaluation.method) if evaluation.method else {}
    rows = [dict(_flat(result)) | method for result in evaluation.results]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    with superseding(path, CSV_SIGN, progress) as partial:
        partial.write_bytes(buffer.getvalue().encode("utf-8-sig", "replace"))


def _flat(record: Any) -> Iterator[tuple[str, Any]]:
    for name, value in ((field.name, getattr(record, field.name)) for field in fields(record)):
        if isinstance(value, Estimate):
            yield from ((name, value.value), (f"{name}_error", value.error))
        elif isinstance(record, BundleResult) and name in ("fidelity", "tasks"):
            yield from _flat(value) if value else ()
        elif name != "replies":
            yield name, str(value) if isinstance(value, Path) else value


def _as_text(value: Any) -> Any:
    """Put a quote before text that begins like a formula, which a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_chart(evaluation: Evaluation, path: Path, progress: Progress = SILENT) -> None:
    """Mean KLD against size or, where only tasks were run, accuracy against size."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.hashsalt": "mobilize"}):
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for index, (name, result) in enumerate(zip(names(evaluation), evaluation.results, strict=True)):
            if result.fidelity:
                point = Estimate(max(result.fidelity.kld_mean.value, 1e-12), result.fidelity.kld_mean.error)
            else:
                assert result.tasks is not None
                point = Estimate(100 * result.tasks.accuracy.value, 100 * result.tasks.accuracy.error)
            marker = "osD^v"[index % 5]
            axes.errorbar(result.size / 1e6, point.value, point.error, fmt=marker, capsize=3, label=f" {name}")
        if method := evaluation.method:
            text = f"{Path(method.text).name}, {method.chunks} chunks of {method.chunk_size} tokens"
            axes.set(yscale="log", ylabel="Mean KLD (lower is closer)", title=f"{method.reference}\n{text}")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_formatter=ticker.NullFormatter())
        else:
            axes.set(ylabel="Tasks answered correctly (%)")
        axes.set_xlabel("Bundle size (MB)")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right center", frameon=False)
        with superseding(path, is_chart, progress) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=120)
