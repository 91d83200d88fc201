"""Flags and output that the device verbs share."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mobilize.base.printable import printable
from mobilize.cli.console import STYLES, err, out, print_table

if TYPE_CHECKING:
    from mobilize.device import Result
    from mobilize.device.benchmarking.in_app.run import AppBuilder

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
BaselineOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="An earlier run to compare with, in place of the suite's.")
]
InAppFlag = Annotated[bool, typer.Option("--in-app", help="Measure inside an app, and not in a shell process.")]


def app_builder(in_app: bool) -> AppBuilder | None:
    if not in_app:
        return None
    from mobilize.android_demo import benchmark_apk

    return benchmark_apk


def stop_cleanly_on_termination() -> None:
    """Makes SIGTERM, which a cancelled CI job gets, end as Ctrl-C does, with nothing left running on a phone."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))


def print_result(result: Result) -> None:
    from mobilize.device.results.report import tables

    out.print(printable(f"\n{result.name}: {result.status}"), style="bold")
    out.print(printable(tables.device_facts(result.device)), style="dim")
    if result.runs:
        print_table([tables.SPEED_COLUMNS, *tables.speed_rows(result)], indent="  ")
    print_table(tables.facts(result), header=False, indent="  ")


def print_troubles(results: Sequence[Result]) -> None:
    """Warnings, then what failed, on stderr."""
    from mobilize.device.results.report import tables

    def say(label: str, result: Result, message: str) -> None:
        which = f"{result.name}: " if len(results) > 1 else ""
        err.print(printable(f"{label}: {which}{message}"), style=STYLES.get(label))

    for result in results:
        for warning in result.warnings:
            say("warning", result, warning)
    for result in results:
        for reason in tables.reasons(result):
            say(result.status, result, reason)
