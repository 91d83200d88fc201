"""A choice in words and rows, for the terminal, the page, Markdown and JUnit."""

from collections.abc import Sequence
from typing import NamedTuple

from mobilize.device.results.merits import MERITS, measured
from mobilize.device.results.result import Result, Standing, by_phone

STATUSES = {"ship": "passed", "ruled out": "failed", "not measured": "error"}  # a standing's colour, as a result's


class Choice(NamedTuple):
    """The candidates of one phone, best first."""

    candidates: list[tuple[Result, Standing]]

    @property
    def first(self) -> Result:
        return self.candidates[0][0]

    @property
    def status(self) -> str:
        return "error" if self.first.error else STATUSES[self.candidates[0][1].verdict]

    @property
    def headline(self) -> str:
        return f"Ship {self.first.candidate}" if self.status == "passed" else "No choice"

    @property
    def sentences(self) -> list[str]:
        (first, standing), *others = self.candidates
        if standing.verdict == "ship":
            runners_up = [(result, each) for result, each in others if each.verdict == "runner-up"]
            return [standing.reason, *(f"The runner-up is {r.candidate}. {each.reason}" for r, each in runners_up)]
        if self.status == "error":
            return [f"{first.candidate} could not be judged. {standing.reason}"]
        return [f"No candidate is within the budgets. The closest is {first.candidate}. {standing.reason}"]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """A header, and a row for each candidate."""
        names = measured([result for result, _ in self.candidates])
        return [
            ("", "Candidate", *map(str.capitalize, names)),
            *((each.verdict, r.candidate, *(MERITS[name].shown(r) for name in names)) for r, each in self.candidates),
        ]


def choices(results: Sequence[Result]) -> list[Choice]:
    """Those that have failed come first."""
    found = [Choice([(r, r.standing) for r in ranked if r.standing]) for ranked in by_phone(results)]
    return sorted(found, key=lambda choice: choice.status == "passed")


def verdict(made: Sequence[Choice]) -> str:
    if len(made) == 1:
        return f"{made[0].headline} for {made[0].first.device.name}"
    if lacking := sum(choice.status != "passed" for choice in made):
        return f"No choice for {lacking} of {len(made)} phones"
    headlines = {choice.headline for choice in made}
    return f"{headlines.pop() if len(headlines) == 1 else 'A choice'} for each of {len(made)} phones"
