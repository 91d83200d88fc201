from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json, print_table
from mobilize.cli.device_console import stop_cleanly_on_termination
from mobilize.errors import BadInputError, CheckFailedError

CHART_FORMATS = (".png", ".svg", ".pdf")


def eval(
    bundles: Annotated[list[str], typer.Argument(help="Bundles of one model from any tool, here or on the hub.")],
    device: Annotated[
        str | None, typer.Option("--device", "-s", metavar="SERIAL", help="Run the tasks on this phone.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the figures to this CSV file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw fidelity against size: .png, .svg or .pdf.")] = None,
    as_json: JsonFlag = False,
    **settings: Annotated[Any, "mobilize.export.settings:EvalSettings"],
) -> None:
    """Measure how close bundles are to their original, and how well they answer."""
    if chart and chart.suffix.lower() not in CHART_FORMATS:
        raise BadInputError(f"{chart} doesn't name a kind of chart. End it in {', '.join(CHART_FORMATS)}.")
    inputs = [*bundles, settings["text"], settings["tasks"]]
    for path in filter(None, (csv, chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise BadInputError(f"Can't write {path}. Give a file name in a folder that exists.")
        if path.resolve() in (Path(given).resolve() for given in inputs if given):
            raise BadInputError(f"{path} is an input, and would be overwritten. Give another name.")

    from mobilize.base.outputs import require_writable
    from mobilize.export import evaluate
    from mobilize.export.fidelity import report
    from mobilize.export.fidelity.evaluation import remedy

    if csv:
        require_writable(csv, report.CSV_SIGN, "--csv")
    if chart:
        require_writable(chart, report.is_chart, "--chart")
    progress = TerminalProgress()
    on_device = None
    with ExitStack() as stack:
        if device is not None:
            from mobilize.device import connect, load

            stop_cleanly_on_termination()
            # `evaluate` refuses a device without tasks, so there is then no need to connect.
            held = stack.enter_context(connect(device, progress=progress)) if settings["tasks"] else device
            on_device = partial(load, device=held, progress=progress)
        evaluation = evaluate(*bundles, load=on_device, progress=progress, **settings)
    if as_json:
        print_json(report.document(evaluation))
    else:
        print_table(report.table(evaluation))
        out.print("", *report.differences(evaluation), report.caption(evaluation), sep="\n")
    if csv:
        report.write_csv(evaluation, csv, progress)
    if chart:
        report.write_chart(evaluation, chart, progress)
    if failed := [result.path for result in evaluation.results if result.passed is False]:
        raise CheckFailedError(
            "\n".join(f"The mean KLD of {path} is above {settings['max_kld']}. {remedy(path)}" for path in failed)
        )
