from pathlib import Path
from typing import Annotated, Any

import typer

from mobilize.cli import console
from mobilize.cli.console import JsonFlag, TerminalProgress, print_json
from mobilize.cli.device_console import BaselineOption, ChooseFlag, exit_with_verdict, print_choices
from mobilize.errors import BadInputError


def report(
    results: Annotated[
        list[Path], typer.Argument(help="Folders from bench, farm or Firebase Test Lab, or their result.json.")
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Where to write. Default: beside the results.")
    ] = None,
    suite: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check its budgets, for a run on Test Lab or for --choose.")
    ] = None,
    baseline: BaselineOption = None,
    choose: ChooseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the report again, one report from several runs, or the report of a run on Firebase Test Lab."""
    from mobilize import device
    from mobilize.device import read_results, read_test_lab, write_report
    from mobilize.device.farms.game_loop import is_from_test_lab
    from mobilize.device.results.files import FILE_NAME

    from_lab = [path for path in results if is_from_test_lab(path)]
    if baseline and not suite:
        raise BadInputError("--baseline needs --suite. To compare two runs of bench or farm, use `mobilize compare`.")
    if suite and not choose and (other := next((path for path in results if path not in from_lab), None)):
        raise BadInputError(
            f"--suite is for a folder from Test Lab, and {other} is not one. Add --choose, or leave it out."
        )
    if out is not None and any(out.resolve() == path.resolve() for path in from_lab):
        raise BadInputError(f"{out} is the folder from Test Lab. Choose another --out.")
    if out is None and len(results) == 1 and results[0].is_dir():
        out = results[0] / "report" if from_lab else results[0]
    elif out is None and len(results) == 1 and results[0].name == FILE_NAME:
        out = results[0].parent
    progress = TerminalProgress()
    measured = {path: read_test_lab(path, suite, baseline=baseline, out=out, progress=progress) for path in from_lab}
    merged = [result for path in results for result in measured.get(path) or read_results(path)]
    if out is None:
        raise BadInputError("Give --out a folder for the report.")
    names = [result.name for result in merged]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInputError(f"These results hold {twice} twice. To compare two runs, use `mobilize compare`.")
    document: dict[str, Any] = {"schema": 1}
    if choose:
        chosen = device.choose(merged, suite, baseline=baseline, progress=progress).items()
        kept = {"model", "setup", "standing"}
        document["choices"] = {serial: each and each.model_dump(mode="json", include=kept) for serial, each in chosen}
    elif len(results) > 1:  # each run's choice was made without the others' candidates
        for result in merged:
            result.standing = None
    page = write_report(merged, out, junit=bool(from_lab), progress=progress)
    if as_json:
        print_json(document | {"report": str(page)})
    else:
        print_choices(merged if choose else [])
        console.out.print(str(page))
    if from_lab or choose:  # this is where a run on Test Lab gets its verdict
        if from_lab and not suite:
            progress.note("No budget was checked. Give --suite the suite that was run.")
        exit_with_verdict(merged)
