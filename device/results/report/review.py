"""What a reviewer reads first, in the page and in summary.md: what went wrong, and each figure beside its limits."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mobilize.device.results.figure import Figure
from mobilize.device.results.report import tables
from mobilize.device.results.result import Result

STATUS_ORDER = ("error", "failed", "passed", "skipped")
NAMED_RESULTS = 3  # if more results than this share a remark, only the first is named


class Row(NamedTuple):
    """A figure in words."""

    verdict: str
    figure: str
    value: str
    budget: str
    baseline: str
    where: str
    status: str  # a result's status, or warning
    result: Result  # the first, if several have this very figure


class Remark(NamedTuple):
    """A reason or a warning, and the results that it is about."""

    status: str
    where: str
    text: str


def _rank(figure: Figure) -> tuple[bool, float]:
    shares = [share for share in (figure.spare, figure.gain) if share is not None]
    return not figure.failed, min(shares, default=0)


def worst_first(results: Iterable[Result]) -> list[Result]:
    def rank(result: Result) -> tuple[int, tuple[bool, float]]:
        # Wrong answers are worse than any slow figure.
        unexplained = (False, -math.inf) if other_reasons(result) else (True, math.inf)
        return STATUS_ORDER.index(result.status), min([unexplained, *map(_rank, result.figures)])

    return sorted(results, key=rank)


def label(figure: Figure) -> str:
    return figure.name + " tokens" * figure.name[-1:].isdigit()


def _value(figure: Figure, value: float | None) -> str:
    return tables.UNKNOWN if value is None else tables.amount(value, figure.unit)


def _percent(share: float) -> str:
    share = abs(share)
    return f"{share:,.0%}" if share >= 0.0995 or not share else f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _limit(figure: Figure, budget: float) -> str:
    """A budget in words. One with few digits is shown as the suite wrote it, without rounding."""
    if figure.unit != "bytes" and len(text := f"{budget:g}") <= 6 and "e" not in text:
        return text + ("%" if figure.unit == "%" else f" {figure.unit}")
    return _value(figure, budget)


def _distance(figure: Figure, other: float) -> str:
    """How far the figure's value is from `other`, in percent or, for an accuracy, in points."""
    difference = abs((figure.value or 0) - other)
    if figure.unit == "%":
        return f"{difference:.3g} point{'s' * (f'{difference:.3g}' != '1')}"
    return _percent(difference / other) if other else _value(figure, difference)


def _budget(figure: Figure) -> str:
    if figure.budget is None:
        return ""
    limit = f"at {'least' if figure.more_is_better else 'most'} {_limit(figure, figure.budget)}"
    if figure.value is None:
        return limit
    side = ("short" if figure.more_is_better else "over") if figure.missed else "to spare"
    return f"{limit} ({_distance(figure, figure.budget)} {side})"


def _change(figure: Figure) -> str:
    if figure.baseline is None or figure.value is None:
        return ""
    if figure.value == figure.baseline:
        return "the same"
    if abs(figure.gain or 0) < 0.001 and figure.change != "regression":
        return "about the same"
    way = "up" if figure.value > figure.baseline else "down"
    return f"{way} {_distance(figure, figure.baseline)} from {_value(figure, figure.baseline)}"


def failures(figure: Figure) -> list[str]:
    """The sentences that say why a figure fails its result."""
    name = label(figure)
    value = _value(figure, figure.value)
    found = []
    if figure.missed:
        found.append(f"{name.capitalize()} is {value}; the budget is {_budget(figure)}.")
    if figure.change == "regression":
        found.append(f"Against the baseline, {name} is {value}, {_change(figure)}.")
    return found


def other_reasons(result: Result) -> list[str]:
    """Why a result did not pass, apart from what its figures show."""
    shown = {sentence for figure in result.figures for sentence in failures(figure)}
    return [reason for reason in tables.reasons(result) if reason not in shown]


def _verdict(figure: Figure) -> tuple[str, str]:
    if figure.failed:
        words = ["missed"] * figure.missed + ["regression"] * (figure.change == "regression")
        return ", ".join(words), "failed"
    if figure.change == "throttled":
        return "throttled", "warning"
    if figure.budget is None and figure.change is None:
        return "not judged", "skipped"
    return {"noise": "within noise", "improvement": "improvement"}.get(figure.change or "", "ok"), "passed"


def rows(results: Iterable[Result]) -> list[Row]:
    """The table of figures, worst first. A figure that a bundle's results share, such as its size, has one row."""
    holders: dict[tuple[str, Figure], list[Result]] = defaultdict(list)
    for result in results:
        for figure in result.figures:
            holders[result.model.name, figure].append(result)
    found = []
    for (model, figure), (first, *others) in sorted(holders.items(), key=lambda item: _rank(item[0][1])):
        verdict, status = _verdict(figure)
        value = _value(figure, figure.value)
        where = f"{model}, in {len(others) + 1} results" if others else first.name
        found.append(Row(verdict, label(figure), value, _budget(figure), _change(figure), where, status, first))
    return found


def columns(shown: Sequence[Row], where: bool = True) -> dict[str, str]:
    """The titles of the table's columns, by field of `Row`. A column that would be empty is left out."""
    titles = {"verdict": "Verdict", "figure": "Figure", "value": "Value", "budget": "Budget"}
    titles |= {"baseline": "Against the baseline"} | ({"where": "Result"} if where else {})
    return {field: title for field, title in titles.items() if any(getattr(row, field) for row in shown)}


def reasons(results: Iterable[Result]) -> list[Remark]:
    return _remarks(results, lambda result: ((result.status, text) for text in other_reasons(result)))


def warnings(results: Iterable[Result]) -> list[Remark]:
    return _remarks(results, lambda result: (("warning", text) for text in result.warnings))


def _remarks(results: Iterable[Result], said: Callable[[Result], Iterable[tuple[str, str]]]) -> list[Remark]:
    names = defaultdict(list)
    for result in results:
        for key in dict.fromkeys(said(result)):
            names[key].append(result.name)
    return [
        Remark(status, f"{named[0]} and {len(named) - 1} more" if named[NAMED_RESULTS:] else "; ".join(named), text)
        for (status, text), named in names.items()
    ]
