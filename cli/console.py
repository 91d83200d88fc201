"""The terminal: results go to stdout, and progress, notes and errors to stderr."""

import json
import math
import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from mobilize.base.printable import printable
from mobilize.progress import Advance, Progress, Unit


class _Console(Console):
    """A console that prints names and model output as plain text: no markup, and control codes are replaced."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)

    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*(printable(item) if isinstance(item, str) else item for item in objects), **options)


out, err = _Console(stderr=False), _Console(stderr=True)

STYLES = {"ok": "green", "passed": "green", "warning": "yellow", "failed": "red", "error": "red", "regression": "red"}
TOKENS = "{task.completed:,.0f}/{task.total:,.0f} tokens"

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def print_table(rows: Sequence[Sequence[str]], header: bool = True, indent: str = "") -> None:
    """Prints plain columns. A line is never wrapped or cut, so it reads the same in a CI log and can be searched."""
    rows = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        line = Text(indent, style="bold" if header and index == 0 else "")
        for cell, width in zip(row, widths, strict=True):
            line.append(cell, STYLES.get(cell)).append(" " * (width - cell_len(cell) + 2))
        line.rstrip()
        out.print(line)


def quoted(argument: object) -> str:
    """Quotes an argument of a command that the user is invited to paste into this computer's shell."""
    return subprocess.list2cmdline([str(argument)]) if os.name == "nt" else shlex.quote(str(argument))


class _TimeLeft(bars.TimeRemainingColumn):
    """A column for the time left, which prefers the task's own estimate to rich's."""

    def render(self, task: bars.Task) -> Text:
        if task.finished or "left_s" not in task.fields:
            return super().render(task)
        return Text(f"{timedelta(seconds=math.ceil(task.fields['left_s']))} left", style="progress.remaining")


class TerminalProgress(Progress):
    """Draws a bar for each task. Where stderr is no terminal, each task leaves one line."""

    def __init__(self) -> None:
        self._running: list[tuple[bars.Progress, bars.TaskID]] = []

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: Unit = "steps") -> Iterator[Advance]:
        columns: list[bars.ProgressColumn] = [bars.TextColumn("{task.description:<12}", markup=False), bars.BarColumn()]
        if total is not None:
            counts = {"bytes": bars.DownloadColumn(), "tokens": bars.TextColumn(TOKENS, "progress.download")}
            columns.append(counts.get(unit, bars.MofNCompleteColumn()))
        columns.append(_TimeLeft(elapsed_when_finished=True) if total else bars.TimeElapsedColumn())
        with bars.Progress(*columns, console=err, redirect_stdout=False, speed_estimate_period=3600) as bar:
            task = bar.add_task(label, total=total)
            self._running.append((bar, task))
            try:
                yield lambda amount: bar.advance(task, amount)
            finally:
                self._running.pop()
            bar.update(task, total=total or 1, completed=total or 1)

    def time_left(self, seconds: float) -> None:
        for bar, task in self._running[-1:]:
            bar.update(task, left_s=seconds)

    def announce(self, message: str) -> None:
        err.print(message)

    def note(self, message: str) -> None:
        err.print(f"note: {message}", style="yellow")
