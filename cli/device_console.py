"""Flags and output that the device verbs share."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from mobilize.cli.console import err, out

if TYPE_CHECKING:
    from mobilize.device import Result

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        "-s",
        metavar="SERIAL",
        help="A serial, HOST:PORT or `local`. Default: ANDROID_SERIAL, or the only one.",
    ),
]
DevicesOption = Annotated[
    list[str] | None,
    typer.Option("--device", "-s", metavar="SERIAL", help="A serial, HOST:PORT or `local`; repeat it. Default: all."),
]
STYLES = {"ok": "green", "passed": "green", "warning": "yellow", "failed": "red", "error": "red", "regression": "red"}


def stop_cleanly_on_termination() -> None:
    """A CI job that is cancelled gets SIGTERM. Take it as Ctrl-C, so that nothing is left running on a phone."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def print_table(rows: Sequence[Sequence[str]], header: bool = True, indent: str = "") -> None:
    """Plain columns. A line is never wrapped or cut, so it reads the same in a CI log and can be searched."""
    from rich.cells import cell_len
    from rich.text import Text

    from mobilize.device.report.tables import printable

    rows = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        line = Text(indent, style="bold" if header and index == 0 else "")
        for cell, width in zip(row, widths, strict=True):
            line.append(cell, STYLES.get(cell)).append(" " * (width - cell_len(cell) + 2))
        line.rstrip()
        out.print(line)


def print_result(result: Result) -> None:
    from mobilize.device.report import tables

    out.print(tables.printable(f"\n{result.name}: {result.status}"), style="bold")
    out.print(tables.printable(tables.device_facts(result.device)), style="dim")
    if result.runs:
        print_table([tables.SPEED_COLUMNS, *tables.speed_rows(result)], indent="  ")
    print_table(tables.facts(result), header=False, indent="  ")


def print_troubles(results: Sequence[Result]) -> None:
    """Warnings, then what failed, on stderr."""
    from mobilize.device.report import tables

    def say(label: str, result: Result, message: str) -> None:
        which = f"{result.name}: " if len(results) > 1 else ""
        err.print(tables.printable(f"{label}: {which}{message}"), style=STYLES.get(label))

    for result in results:
        for warning in result.warnings:
            say("warning", result, warning)
    for result in results:
        for reason in tables.reasons(result):
            say(result.status, result, reason)
