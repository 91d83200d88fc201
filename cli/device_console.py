"""Flags and output that the device verbs share."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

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
ChooseFlag = Annotated[
    bool, typer.Option("--choose", help="Name the bundle and settings to ship to each phone, and write catalog.json.")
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


def print_choices(results: Sequence[Result]) -> None:
    from mobilize.device.results.report.choices import choices

    for choice in choices(results):
        out.print(f"{choice.first.device.name}: {choice.headline}", style="bold")
        out.print(*choice.sentences, "", sep="\n")
        print_table(choice.rows, indent="  ")
        for result, standing in choice.candidates[1:]:
            if standing.verdict in ("ruled out", "not measured"):
                out.print(f"  {result.candidate}: {standing.reason}")
        out.print()


def exit_with_verdict(results: Sequence[Result]) -> NoReturn:
    """Prints the warnings and then what failed on stderr, and ends the command with the results' exit code."""
    from mobilize.device.results.report import tables
    from mobilize.device.results.report.choices import choices
    from mobilize.device.results.result import exit_code

    def say(label: str, result: Result, message: str) -> None:
        which = f"{result.name}: " if len(results) > 1 else ""
        err.print(f"{label}: {which}{message}", style=STYLES.get(label))

    if made := choices(results):  # a candidate that is not to be shipped needs no attention
        for choice in made:
            for warning in choice.first.warnings if choice.status == "passed" else ():
                say("warning", choice.first, warning)
            if (status := choice.status) != "passed":
                err.print(f"{status}: {choice.first.device.name}: {choice.sentences[0]}", style=STYLES.get(status))
        raise typer.Exit(exit_code(results))
    for result in results:
        for warning in result.warnings:
            say("warning", result, warning)
    for result in results:
        for reason in tables.reasons(result):
            say(result.status, result, reason)
    raise typer.Exit(exit_code(results))
