"""Holding results to a suite's budgets and to its baseline."""

from pathlib import Path

from mobilize.device.benchmarking.run import BenchCase, plan_cases
from mobilize.device.farms.figures import figures
from mobilize.device.farms.screening import clear_misses
from mobilize.device.farms.suite import Budget, Suite, matches
from mobilize.device.results.comparison import Comparison, compare_pair, counterpart
from mobilize.device.results.figure import Figure
from mobilize.device.results.files import FILE_NAME, read_results
from mobilize.device.results.report import review, tables
from mobilize.device.results.result import DeviceInfo, Result
from mobilize.errors import BadInputError
from mobilize.progress import Progress

ONLY_SHOWN = ("bundle size", "cold load", "1% of the battery")  # `compare` doesn't judge their change

Baselines = dict[Path, list[Result]]


def read_baselines(suite: Suite, home: Path, out: Path | None = None) -> Baselines:
    """Read each baseline that the suite names. Relative paths start at `home`, and none may lead to `out`."""
    named = (budget.baseline for budget in (suite.budget, *suite.override) if budget.baseline)
    places = {name: home / name.expanduser() for name in named}
    if out and any(place.resolve() in (out.resolve(), out.resolve() / FILE_NAME) for place in places.values()):
        raise BadInputError(f"{out} holds the baseline, which this run would replace. Choose another --out.")
    return {name: read_results(place) for name, place in places.items()}


def plan_suite(suite: Suite, home: Path, progress: Progress, in_app: bool) -> list[BenchCase]:
    """The suite's cases. A budget that can't be checked on them is refused here, before a device is used."""
    cases = plan_cases(suite.bundles, suite, progress, in_app, home)
    for case in cases:
        if not (case.skipped or case.model.is_gguf):
            suite.require_measured_lengths(case.setup, case.model.name)
    return cases


def apply_budgets(results: list[Result], suite: Suite, baselines: Baselines, progress: Progress) -> None:
    """Fill in each result's `figures` and `failures`. A GGUF is measured only for comparison, so it gets none."""
    for result in results:
        if not (result.error or result.skipped or result.model.is_gguf):
            result.failures = []
            budget = suite.budget_for(result.device, result.setup)
            result.figures = (
                clear_misses(result, suite) if result.dropped else _judged(result, budget, results, baselines)
            )
            result.failures[:0] = [sentence for each in result.figures for sentence in review.failures(each)]
            if any(each.unit in ("J", "replies") and each.value is None for each in result.figures):
                result.failures.append(tables.why_no_energy(result))
            result.warnings = list(dict.fromkeys(result.warnings))
    for override in suite.override:
        if not any(matches(override.device, [r.device.serial, r.device.model, r.device.soc]) for r in results):
            progress.note(f"The override for `{override.device}` matches none of these devices.")
    budgets = (suite.budget, *suite.override)
    if not baselines and any("tolerance_percent" in budget.model_fields_set for budget in budgets):
        progress.note("`tolerance_percent` has no effect without a `baseline`.")


def _judged(result: Result, budget: Budget, results: list[Result], baselines: Baselines) -> list[Figure]:
    own = list(figures(result, budget))
    if budget.baseline and (old := _baseline_of(result, results, baselines[budget.baseline], budget.baseline)):
        comparison = compare_pair(old, result, budget.tolerance_percent)
        _pass_on(comparison, result)
        if not comparison.mismatches:
            before = {each.name: {"baseline": each.value} for each in figures(old, Budget()) if each.name in ONLY_SHOWN}
            judged = {each.figure: {"baseline": each.old, "change": each.verdict} for each in comparison.changes}
            own = [each.model_copy(update=judged.get(each.name) or before.get(each.name)) for each in own]
            names = {each.name for each in own}
            own += [  # a speed on only those real prompts that both runs timed
                Figure(name=each.figure, unit="tok/s", value=each.new, baseline=each.old, change=each.verdict)
                for each in comparison.changes
                if each.figure not in names
            ]
    return [each for each in own if each.budget is not None or None not in (each.value, each.baseline)]


def _baseline_of(result: Result, results: list[Result], baseline: list[Result], place: Path) -> Result | None:
    """Find the baseline's result to compare with. If there is none, add a failure or a warning to `result`."""
    old = counterpart(result, baseline, results)
    if old is None and _is_unrelated(baseline, result.device, results):
        result.failures.append(
            f"The baseline in {place} measured other bundles, backends or threads on this kind of device, "
            "or only one of the runs was inside an app, so nothing can be compared. "
            "Measure it again with this suite."
        )
    elif old is None or old.error or old.dropped:
        result.warnings.append(f"The baseline in {place} has no finished run to compare with.")
    else:
        return old
    return None


def _is_unrelated(baseline: list[Result], device: DeviceInfo, results: list[Result]) -> bool:
    """Whether the baseline measured this model of phone, and yet has no case in common with the new run."""
    known = any(old.device.model == device.model and old.runs for old in baseline)
    own = [new for new in results if new.device.serial == device.serial and not new.skipped]
    return known and not any(counterpart(new, baseline, results) for new in own)


def _pass_on(comparison: Comparison, result: Result) -> None:
    """Add to the result what a comparison found apart from its figures, as warnings and failures."""
    result.warnings += [f"Against the baseline: {note}" for note in comparison.notes]
    if hot := [change.figure for change in comparison.changes if change.verdict == "throttled"]:
        result.warnings.append(f"Against the baseline, throttling leaves these unjudged: {', '.join(hot)}.")
    result.failures += [f"The baseline can't be compared. {mismatch}" for mismatch in comparison.mismatches]
    result.failures += [reason for reason in comparison.broke if reason not in result.problems]
