"""summary.md: the verdict, what went wrong and the figures, for a CI job's summary or a pull request."""

import itertools
import re
from collections.abc import Iterable, Sequence

from mobilize.base.printable import printable
from mobilize.device.results.report import review, tables
from mobilize.device.results.report.choices import Choice, choices
from mobilize.device.results.result import Result

OPEN_LINES = 20  # of a list or a table. The rest is folded.
PART_BYTES = 200_000  # for each list or table, since GitHub drops a summary that is larger than 1 MiB


def render_markdown(results: Sequence[Result]) -> str:
    ranked = review.worst_first(results)
    rows = review.rows(ranked)
    columns = review.columns(rows, where=len(results) > 1)
    figures = (_row((getattr(row, field) for field in columns), bold=3 * (row.status == "failed")) for row in rows)
    header, *speeds = tables.summary_rows(ranked)
    parts = [
        f"## mobilize: {escape(tables.verdict(results))}",
        _folded([], map(_choice, choices(results)), "phones"),
        _folded([], map(_item, review.reasons(ranked)), "reasons"),
        _folded([_row(columns.values()), _row(["---"] * len(columns))], figures, "figures"),
        _folded([_row(header), _row(["---"] * 3 + ["---:"] * (len(header) - 3))], map(_row, speeds), "rows"),
        _folded([], map(_item, review.warnings(ranked)), "warnings"),
        "Medians, with the lowest and highest run. " + escape(" ".join(tables.notes(results))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def escape(value: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$@!])", r"\\\1", " ".join(printable(value).split()))


def _row(cells: Iterable[str], bold: int = 0) -> str:
    """A row of a Markdown table, with its first `bold` cells in bold."""
    return "| " + " | ".join(f"**{escape(c)}**" if i < bold else escape(c) for i, c in enumerate(cells)) + " |"


def _choice(choice: Choice) -> str:
    return f"- **{escape(f'{choice.first.device.name}: {choice.headline}')}.** {escape(' '.join(choice.sentences))}"


def _item(remark: review.Remark) -> str:
    return f"- {remark.status}: **{escape(remark.where)}**: {escape(remark.text)}"


def _folded(head: list[str], body: Iterable[str], what: str) -> str:
    """A list or a table whose first lines are shown and whose rest is folded, cut to PART_BYTES."""
    lines = list(body)
    fitting = sum(size <= PART_BYTES for size in itertools.accumulate(len(line.encode()) + 1 for line in lines))
    first, rest = lines[:fitting][:OPEN_LINES], lines[OPEN_LINES:fitting]
    blocks = ["\n".join([*head, *first])] if first else []
    if rest:
        blocks += [f"<details><summary>{len(rest):,} more {what}</summary>", "\n".join([*head, *rest]), "</details>"]
    if left_out := len(lines) - fitting:
        blocks.append(f"{left_out:,} more {what} are in report.html.")
    return "\n\n".join(blocks)
