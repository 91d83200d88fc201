import re
from pathlib import Path
from typing import Annotated, Any

import typer

from mobilize.cli import console
from mobilize.cli.console import JsonFlag, TerminalProgress, print_json, print_table
from mobilize.cli.device_console import (
    DeviceOption,
    InAppFlag,
    app_builder,
    exit_with_verdict,
    stop_cleanly_on_termination,
)
from mobilize.cli.flags import ConfigOption
from mobilize.errors import BadInputError


def bench(
    bundles: Annotated[
        list[str],
        typer.Argument(help="Bundles, as files or names on the hub, and any GGUFs to set beside them."),
    ],
    device: DeviceOption = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for results and the report.")] = Path("results"),
    in_app: InAppFlag = False,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
    **settings: Annotated[Any, "mobilize.device.benchmarking.settings:BenchSettings"],
) -> None:
    """Push a bundle to a phone and measure its speed and memory. With no phone attached, measure this computer."""
    from mobilize.device import bench
    from mobilize.device.results.files import document
    from mobilize.device.results.report import tables

    progress = TerminalProgress()
    for prompt in settings["prompts"] or ():
        if re.fullmatch(r"\d,\d{3}|\d+,0\d\d", prompt):
            first, second = prompt.split(",")
            raise BadInputError(
                f"--prompt {prompt} could be one length or two. "
                f"Write --prompt {first}{second}, or --prompt {first} --prompt {int(second)}."
            )
    for key in ("backends", "threads", "prompts"):
        settings[key] = settings[key] and ",".join(settings[key]).split(",")
    stop_cleanly_on_termination()
    results = bench(bundles, device, out=out, config=config, in_app=app_builder(in_app), progress=progress, **settings)
    if as_json:
        print_json(document(results))
    else:
        for result in results:
            console.out.print(f"\n{result.name}: {result.status}", style="bold")
            console.out.print(tables.device_facts(result.device), style="dim")
            if result.runs:
                print_table([tables.SPEED_COLUMNS, *tables.speed_rows(result)], indent="  ")
            print_table(tables.facts(result), header=False, indent="  ")
        console.out.print(f"\nMedians, with the lowest and highest run. {' '.join(tables.notes(results))}", style="dim")
        console.out.print(f"Report: {out / 'report.html'}")
    exit_with_verdict(results)
