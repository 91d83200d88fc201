from pathlib import Path
from typing import Annotated

import typer

from mobilize.cli import console
from mobilize.cli.console import JsonFlag, TerminalProgress, print_json, print_table, quoted
from mobilize.cli.device_console import (
    BaselineOption,
    ChooseFlag,
    DevicesOption,
    InAppFlag,
    app_builder,
    exit_with_verdict,
    print_choices,
    stop_cleanly_on_termination,
)
from mobilize.errors import BadInputError


def farm(
    suite: Annotated[Path, typer.Argument(help="A TOML file of bundles, settings and budgets.")],
    device: DevicesOption = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for results and reports.")] = Path("results"),
    resume: Annotated[bool, typer.Option("--resume", help="Measure only the results that --out lacks.")] = False,
    baseline: BaselineOption = None,
    in_app: InAppFlag = False,
    choose: ChooseFlag = False,
    test_lab: Annotated[
        bool, typer.Option("--test-lab", help="Run nothing, and write what Firebase Test Lab needs to --out.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a suite on many devices at once, and check the results against its budgets."""
    from mobilize.device import farm
    from mobilize.device.results.files import document
    from mobilize.device.results.report import tables

    if test_lab:
        if device or resume:
            raise BadInputError("--device and --resume are for phones that adb reaches. Give gcloud its own --device.")
        if baseline or choose:
            flag = "--baseline" if baseline else "--choose"
            raise BadInputError(f"--test-lab runs nothing. Give {flag} to `mobilize report` afterwards.")
        _prepare_test_lab(suite, out, as_json)
        return
    stop_cleanly_on_termination()
    results = farm(
        suite,
        device or (),
        out=out,
        resume=resume,
        baseline=baseline,
        in_app=app_builder(in_app),
        choose=choose,
        progress=TerminalProgress(),
    )
    if as_json:
        print_json(document(results))
    elif choose:
        print_choices(results)
        console.out.print(" ".join(tables.notes(results)), style="dim")
        console.out.print(f"Report: {out / 'report.html'}")
    else:
        print_table(tables.summary_rows(results))
        console.out.print(f"\nMedians, with the lowest and highest run. {' '.join(tables.notes(results))}", style="dim")
        console.out.print(f"{tables.verdict(results)}. Report: {out / 'report.html'}")
    exit_with_verdict(results)


def _prepare_test_lab(suite: Path, out: Path, as_json: bool) -> None:
    from mobilize.android_demo import benchmark_apk
    from mobilize.device.farms.game_loop import GROUP, prepare_test_lab

    arguments = f"{prepare_test_lab(suite, benchmark_apk, out=out, progress=TerminalProgress())}:{GROUP}"
    if as_json:
        print_json({"schema": 1, "arguments": arguments})
        return
    console.out.print("Run it on Test Lab, download the folder of raw results that gcloud names, and report on that:")
    console.out.print(f"  gcloud firebase test android run {quoted(arguments)}")
    console.out.print(f"  mobilize report FOLDER --suite {quoted(suite)}")
