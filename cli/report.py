"""`mobilize report`"""

from pathlib import Path
from typing import Annotated

import typer

from mobilize.cli import console
from mobilize.cli.console import JsonFlag, print_json
from mobilize.errors import BadInputError


def report(
    results: Annotated[list[Path], typer.Argument(help="Folders that bench or farm wrote, or their result.json.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Where to write. Default: beside the results.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the report again, or one report from several runs."""
    from mobilize.device import read_results, write_report
    from mobilize.device.benchmarking.run import make_output_folder
    from mobilize.device.results.result import FILE_NAME

    merged = [result for path in results for result in read_results(path)]
    if out is None:
        if len(results) > 1 or not (results[0].is_dir() or results[0].name == FILE_NAME):
            raise BadInputError("Give --out a folder for the report.")
        out = results[0] if results[0].is_dir() else results[0].parent
    names = [result.name for result in merged]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInputError(f"These results hold {twice} twice. To compare two runs, use `mobilize compare`.")
    make_output_folder(out)
    page = write_report(merged, out)
    if as_json:
        print_json({"schema": 1, "report": str(page)})
    else:
        console.out.print(str(page))
