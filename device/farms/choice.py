"""Choosing what to ship to each phone. A *candidate* is a bundle with a backend and a thread count."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mobilize.device.benchmarking import accuracy
from mobilize.device.farms.budgets import apply_budgets, read_baselines
from mobilize.device.farms.screening import APP_MEMORY, app_memory
from mobilize.device.farms.suite import DEFAULT_GOAL, Suite
from mobilize.device.results.merits import MERITS, measured
from mobilize.device.results.report import review, tables
from mobilize.device.results.result import MeritName, Result, Standing
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress

LAST_RESORTS: tuple[MeritName, ...] = ("memory", "size")  # between candidates that tie in all of the goal


def choose(
    results: Sequence[Result],
    suite: str | os.PathLike[str] | None = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
) -> dict[str, Result | None]:
    """Give each candidate its `standing`, and return the one to ship to each phone, by its serial.

    A `suite` replaces the goal and the budgets that the results were held to. `baseline` replaces its own.
    """
    if suite is None:
        if baseline is not None:
            raise BadInputError("A baseline needs a suite. Give `suite` too.")
        goal, *others = {tuple(each.standing.goal) for each in results if each.standing} or [DEFAULT_GOAL]
        if others:
            raise BadInputError("These results were chosen among with different goals. Give --suite the one to use.")
        return rank(results, goal)
    read = Suite.read({}, Path(suite))
    _require_measured_as(read, Path(suite), results, progress)
    read, home = (read, Path(suite).parent) if baseline is None else (read.against(Path(baseline)), Path())
    apply_budgets(list(results), read, read_baselines(read, home), progress)
    return rank(results, read.goal)


def _require_measured_as(suite: Suite, path: Path, results: Sequence[Result], progress: Progress) -> None:
    """A budget says nothing of results that left out what it limits, or that had other tasks."""
    _, tasks = accuracy.planned(suite, [], progress)
    for result in (each for each in results if not (each.skipped or each.model.is_gguf)):
        lacking = set(suite.prompt_lengths(result.setup.context, result.model.name)) - set(result.setup.prompts)
        is_whole = not (result.error or result.dropped)
        gaps = {
            f"at a prompt of {max(lacking, default=0)} tokens": lacking,
            "with the same tasks in the same way": tasks and tasks != result.setup.tasks,
            "on real prompts": is_whole and suite.limits("min_chat_tps", "min_copy_tps") and not result.real_prompts,
            "with each task's time": suite.limits("max_task_s") and result.lacks_task_times,
        }
        if what := next((what for what, is_gap in gaps.items() if is_gap), None):
            raise BadInputError(f"{result.name} was not measured {what}, as {path} asks. Run that suite, or change it.")


def rank(results: Sequence[Result], goal: Sequence[MeritName]) -> dict[str, Result | None]:
    phones = defaultdict(list)
    for result in results:
        result.standing = None
        if not (result.skipped or result.model.is_gguf):
            phones[result.device.serial].append(result)
    if not phones:
        raise BadInputError("These results hold no bundle to choose. Measure some .litertlm files.")
    vetoes = {}  # a catalog can't tell two phones of one model apart
    for candidates in phones.values():
        _require_comparable(candidates)
        for result in candidates:
            if (figure := app_memory(result)).missed and APP_MEMORY not in (each.name for each in result.figures):
                result.figures.append(figure)
                result.failures += review.failures(figure)
            if result.status != "passed" and not (figure.missed or _why_unmeasured(result, goal, None)):
                vetoes[_twins(result)] = f"On {result.device.name}, the same model: {' '.join(tables.reasons(result))}"
    chosen: dict[str, Result | None] = {}
    for serial, candidates in phones.items():
        chosen[serial] = _rank_on_one_phone(candidates, goal, vetoes, [each for each in results if each.standing])
    return chosen


def _twins(result: Result) -> object:
    """What is equal for one candidate on all phones of one model."""
    return result.device.model or result.device.serial, result.model.sha256, result.variant


def _why_unmeasured(result: Result, goal: Sequence[MeritName], meter: str | None) -> str | None:
    """Why nothing can be said of a candidate. `meter` is the source of energy that the phone's others have."""
    if result.error:
        return None if result.model_failed else result.error
    has_wrong_answers = result.check and result.check.verdict == "failed"
    missed = [figure for figure in result.figures if figure.failed]
    unknown = [figure for figure in missed if figure.value is None and figure.unit in ("J", "replies")]
    if has_wrong_answers or missed != unknown:
        return None
    if unknown or result.dropped:
        return " ".join(result.problems)
    if "energy" in goal and not (result.energy and result.energy.source):
        return f"The goal needs its energy. {tables.why_no_energy(result)}"
    if "energy" in goal and result.energy and meter not in (None, result.energy.source):
        return "Its energy is from another meter than the others'. Measure them all in one run."
    return None


def _rank_on_one_phone(
    candidates: list[Result], goal: Sequence[MeritName], vetoes: dict[object, str], ranked: Sequence[Result]
) -> Result | None:
    """`ranked` are the candidates of the phones before this one."""
    meter = next((each.energy.source for each in candidates if each.energy and each.energy.source), None)
    standings = [(each, "not measured", why) for each in candidates if (why := _why_unmeasured(each, goal, meter))]
    is_open = bool(standings)
    known = _without(candidates, [each for each, _, _ in standings])
    passed = [each for each in known if each.status == "passed" and _twins(each) not in vetoes]
    if passed:
        best, steps = _best(passed, goal)
        best, steps = _as_on_its_twin(best, passed, ranked) or (best, steps)
        others = sorted(_without(passed, [best]), key=lambda result: [MERITS[name].cost(result) for name in goal])
        second = [_best(others, goal)[0]] if others else []
        if is_open:
            standings += [
                (each, "within budget", "One that was not measured may be better.") for each in (best, *others)
            ]
        else:
            standings.append((best, "ship", " ".join([_field(candidates, passed), *steps])))
            standings += [(each, "runner-up", _trade(each, best)) for each in second]
            standings += [(each, "within budget", _trade(each, best)) for each in _without(others, second)]
    for result in sorted(_without(known, passed), key=_shortfall):
        standings.append((result, "ruled out", " ".join(tables.reasons(result)) or vetoes[_twins(result)]))
    for place, (result, verdict, reason) in enumerate(standings, 1):
        result.standing = Standing.model_validate({"rank": place, "verdict": verdict, "reason": reason, "goal": goal})
    return standings[0][0] if passed and not is_open else None


def _as_on_its_twin(best: Result, passed: list[Result], ranked: Sequence[Result]) -> tuple[Result, list[str]] | None:
    """The choice for another phone of this model, unless that phone's RAM sets the two apart in the catalog."""
    rivals = {each.device.serial for each in ranked if _twins(each) == _twins(best) and each.status == "passed"}
    for other in ranked:
        own = next((each for each in passed if _twins(each) == _twins(other)), best)
        if own is not best and other.device.serial in rivals and other.standing and other.standing.verdict == "ship":
            return own, [f"It is the choice for {other.device.name}, and phones of one model get the same."]
    return None


def _without(results: Sequence[Result], others: Sequence[Result]) -> list[Result]:
    taken = set(map(id, others))
    return [result for result in results if id(result) not in taken]


def _require_comparable(candidates: Sequence[Result]) -> None:
    finished = [result for result in candidates if not (result.error or result.dropped)]
    ways: dict[str, set[object]] = {
        "Some were measured inside an app, and some in a shell": {result.in_app for result in finished},
        "They were not given the same tasks in the same way": {repr(result.setup.tasks) for result in finished},
        "They were scored by different rules": {r.accuracy.scoring for r in finished if r.accuracy},
    }
    if problem := next((problem for problem, kinds in ways.items() if len(kinds) > 1), None):
        raise BadInputError(
            f"The results from {candidates[0].device.name} can't be set against each other. {problem}. "
            "Measure them all with one suite."
        )
    if any(result.setup.tasks and not result.accuracy for result in finished):
        raise BadInputError("A function of the suite judges the tasks of these results, so give --suite.")


def _shortfall(result: Result) -> tuple[bool, float]:
    """Puts first the candidate that came closest to the budgets."""
    worst = min((figure.spare or 0 for figure in result.figures), default=0)
    return bool(result.error), math.inf if review.other_reasons(result) else -worst


def _field(candidates: Sequence[Result], passed: Sequence[Result]) -> str:
    if len(candidates) == 1:
        return "It is the only candidate."
    count = f"All {len(passed)}" if len(passed) == len(candidates) else f"{len(passed)} of {len(candidates)}"
    broken = sum(bool(result.error) for result in candidates)
    untested = " There were no tasks, so nothing says how well they answer." * (not passed[0].setup.tasks)
    verb = "are" if passed[1:] else "is"
    return f"{count} candidates {verb} within the budgets{f', and {broken} could not finish' * bool(broken)}.{untested}"


def _best(pool: list[Result], goal: Sequence[MeritName]) -> tuple[Result, list[str]]:
    """Keeps, for each merit in turn, the candidates that no other beats. Also says what each step did."""
    steps = []
    merits = [name for name in dict.fromkeys([*goal, *LAST_RESORTS]) if name in measured(pool)]
    for name in merits:
        merit = MERITS[name]
        pool = sorted(pool, key=merit.cost)
        tied = [each for each in pool if not any(merit.beats(other, each) for other in pool)] or pool
        if pool[1:] and not tied[1:]:
            steps.append(f"Of those, this is {merit.best} ({merit.shown(tied[0])}).")
        elif pool[1:] and name in goal:
            some = "They" if len(tied) == len(pool) else f"The best {len(tied)}"
            steps.append(f"{some} tie in {name}, within noise.")
        pool = tied
    steps += ["Nothing else tells them apart, so any of those would do."] * bool(pool[1:])
    return min(pool, key=lambda result: [MERITS[name].cost(result) for name in merits]), steps


def _trade(result: Result, chosen: Result) -> str:
    gains, losses = list[str](), list[str]()
    for name, merit in MERITS.items():
        is_known = None not in (merit.value(result), merit.value(chosen))
        if is_known and (merit.beats(result, chosen) or merit.beats(chosen, result)):
            (gains if merit.beats(result, chosen) else losses).append(
                f"{name} ({merit.shown(result)} against {merit.shown(chosen)})"
            )
    parts = [f"{word} in {' and '.join(side)}" for word, side in (("better", gains), ("worse", losses)) if side]
    return f"It is {', but '.join(parts)}." if parts else "It differs from the choice by no more than noise."
