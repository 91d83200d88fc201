"""`mobilize farm`"""

from pathlib import Path
from typing import Annotated

import typer

from mobilize.cli import console
from mobilize.cli.console import JsonFlag, TerminalProgress, print_json, print_table
from mobilize.cli.device_console import DevicesOption, print_troubles, stop_cleanly_on_termination


def farm(
    suite: Annotated[Path, typer.Argument(help="A TOML file of bundles, settings and budgets.")],
    device: DevicesOption = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for results and reports.")] = Path("results"),
    resume: Annotated[bool, typer.Option("--resume", help="Measure only the results that --out lacks.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a suite on many devices at once, and check the results against its budgets."""
    from mobilize.device import farm
    from mobilize.device.results.report import tables
    from mobilize.device.results.result import document, exit_code

    stop_cleanly_on_termination()
    results = farm(suite, device or (), out=out, resume=resume, progress=TerminalProgress())
    if as_json:
        print_json(document(results))
    else:
        print_table(tables.summary_rows(results))
        console.out.print(f"\nMedians, with the lowest and highest run. {' '.join(tables.notes(results))}", style="dim")
        console.out.print(f"{tables.verdict(results)}. Report: {out / 'report.html'}")
    print_troubles(results)
    raise typer.Exit(exit_code(results))
