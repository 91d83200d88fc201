from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mobilize.cli.console import JsonFlag, out, print_json, print_table
from mobilize.errors import BadInputError, CheckFailedError


def compare(
    old: Annotated[Path, typer.Argument(help="A folder that bench or farm wrote, or its result.json.")],
    new: Annotated[Path, typer.Argument(help="The same, for the newer run.")],
    tolerance: Annotated[float, typer.Option(metavar="PERCENT", help="Ignore changes smaller than this.")] = 5.0,
    as_json: JsonFlag = False,
) -> None:
    """Tell whether a run is worse than an earlier one, beyond noise. Exits 1 if it is."""
    from mobilize.device import compare
    from mobilize.device.results.report.tables import amount

    comparisons = compare(old, new, tolerance_percent=tolerance)
    regressed = sum(comparison.regressed for comparison in comparisons)
    if as_json:
        print_json({"schema": 1, "regressed": bool(regressed), "comparisons": [asdict(each) for each in comparisons]})
    else:
        for comparison in comparisons:
            out.print(comparison.name, style="bold")
            if comparison.changes:
                rows = [
                    (c.figure, amount(c.old, c.unit), amount(c.new, c.unit), f"{c.percent:+.1f}%", c.verdict)
                    for c in comparison.changes
                ]
                print_table([("", "Old", "New", "Change", ""), *rows], indent="  ")
            for line in (*comparison.broke, *comparison.mismatches, *comparison.notes):
                out.print(f"  {line}")
    if regressed:
        raise CheckFailedError(f"{regressed} of {len(comparisons)} results got worse.")
    if mismatch := next((each.mismatches[0] for each in comparisons if each.mismatches), None):
        raise BadInputError(f"The runs measured different things. {mismatch} Measure both the same way.")
    if not any(comparison.changes for comparison in comparisons):
        raise BadInputError(f"Nothing in {old} finished, so there is nothing to compare with. Measure it again.")
    if not as_json:
        left = sum(not comparison.is_whole for comparison in comparisons)
        but = f", but {left} of {len(comparisons)} results could not be judged" if left else ""
        out.print(f"No regression{but}.")
