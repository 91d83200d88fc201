"""`mobilize eval`"""

from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len

from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json
from mobilize.errors import BadInputError, CheckFailedError

CHART_FORMATS = (".png", ".svg", ".pdf")


def eval(
    bundles: Annotated[list[Path], typer.Argument(help=".litertlm files of one model, made by any tool.")],
    reference: Annotated[
        str | None, typer.Option(help="The original: a hub id, folder or preset. Default: the one the bundles name.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The original's branch, tag or commit on the hub.")] = None,
    text: Annotated[Path | None, typer.Option(help="A UTF-8 text to score. Default: a built-in sample.")] = None,
    chunks: Annotated[int | None, typer.Option(help="How many chunks of the text to score. Default: 4.")] = None,
    chunk_size: Annotated[str | None, typer.Option(help="The tokens in a chunk. Default: 512.")] = None,
    max_kld: Annotated[float | None, typer.Option(help="Exit with 1 if a bundle's mean KLD is above this.")] = None,
    tasks: Annotated[Path | None, typer.Option(help="JSON Lines with a prompt and an answer on each line.")] = None,
    think: Annotated[str | None, typer.Option(help="on or off, for tasks. Default: the bundle's own.")] = None,
    max_tokens: Annotated[str | None, typer.Option(help="The cap on a reply, with its thought. Default: 2k.")] = None,
    temperature: Annotated[float | None, typer.Option(help="For tasks; 0 is greedy. Default: the bundle's.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the figures to this CSV file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw fidelity against size: .png, .svg or .pdf.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure how close bundles are to their original, and how well they answer."""
    if chart and chart.suffix.lower() not in CHART_FORMATS:
        raise BadInputError(f"{chart} doesn't name a kind of chart. End it in {', '.join(CHART_FORMATS)}.")
    for path in filter(None, (csv, chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise BadInputError(f"Can't write {path}. Give a file name in a folder that exists.")
        if path.resolve() in (given.resolve() for given in (*bundles, text, tasks) if given):
            raise BadInputError(f"{path} is an input, and would be overwritten. Give another name.")

    from mobilize.export import evaluate

    evaluation = evaluate(
        *bundles,
        reference=reference,
        revision=revision,
        text=text,
        chunks=chunks,
        chunk_size=chunk_size,
        max_kld=max_kld,
        tasks=tasks,
        think=think,
        max_tokens=max_tokens,
        temperature=temperature,
        progress=TerminalProgress(),
    )
    from mobilize.export.fidelity import report

    if as_json:
        print_json(report.document(evaluation))
    else:
        rows = report.table(evaluation)
        widths = [max(map(cell_len, column)) + 3 for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
            out.print("".join(cells).rstrip(), style="bold" if row is rows[0] else None)
        out.print(f"\n{report.caption(evaluation)}")
    if csv:
        report.write_csv(evaluation, csv)
    if chart:
        report.write_chart(evaluation, chart)
    if failed := [str(result.path) for result in evaluation.results if result.passed is False]:
        raise CheckFailedError(
            f"The mean KLD of {', '.join(failed)} is above {max_kld:g}. Calibrate, or choose a larger recipe."
        )
