"""`mobilize compare`: telling a regression from noise.

A figure has changed when its median moved by more than the tolerance and the two sets of runs don't overlap. With
three runs a side, equal builds fail to overlap one time in twenty, and the tolerance rules out most of those.
Real prompts differ in speed, so each is set against itself, and all of a kind must have moved the same way.
"""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from mobilize.base.real_prompts import PROMPT_KINDS, PromptKind
from mobilize.device.results.figure import Verdict
from mobilize.device.results.files import read_results
from mobilize.device.results.result import Accuracy, RealSpeed, Result, Spread
from mobilize.errors import BadInputError

TOLERANCE_PERCENT = 5.0
ENOUGH_RUNS = 3
FEW_RUNS_PERCENT = 25.0  # with fewer runs the spread is unknown, so only a change above this counts
LEAST_CHANGE = {"s": 0.02, "bytes": 8e6, "tok/s": 0.0, "J": 0.0}  # smaller changes are scheduling noise
PREFILL_ENERGY, TOKEN_ENERGY = "energy of a prefill", "energy of a token"
NOT_COMPARED = "isn't compared."
NO_ACCURACY = f"so accuracy {NOT_COMPARED}"

Results = str | os.PathLike[str] | Sequence[Result]


@dataclass(frozen=True)
class Change:
    figure: str
    unit: str
    old: float
    new: float
    verdict: Verdict

    @property
    def percent(self) -> float:
        return 100 * (self.new / self.old - 1) if self.old else math.inf if self.new else 0


@dataclass
class Comparison:
    """A new result against the old one. If there are `mismatches`, the two measured different things."""

    name: str
    changes: list[Change] = field(default_factory=list)
    broke: list[str] = field(default_factory=list)  # what worked before and doesn't now
    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def regressed(self) -> bool:
        return bool(self.broke) or any(change.verdict == "regression" for change in self.changes)

    @property
    def is_whole(self) -> bool:
        """Whether all that either run measured was judged."""
        throttled = any(change.verdict == "throttled" for change in self.changes)
        return bool(self.changes) and not throttled and not any(NOT_COMPARED in note for note in self.notes)


def compare(old: Results, new: Results, *, tolerance_percent: float = TOLERANCE_PERCENT) -> list[Comparison]:
    """Compare two runs, each given as its results or as the folder that holds them."""
    if not 0 <= tolerance_percent < 100:
        raise BadInputError(f"The tolerance is {tolerance_percent:g}%. Give a percentage from 0 to below 100.")
    before, after = (
        [r for r in (read_results(run) if isinstance(run, str | os.PathLike) else run) if not r.skipped]
        for run in (old, new)
    )
    pairs = [counterpart(result, before, after) for result in after]
    if len(before) == len(after) == 1:
        pairs = [before[0]]  # one result each, so compare them and report any mismatch
    comparisons = [
        compare_pair(earlier, result, tolerance_percent)
        if earlier
        else Comparison(result.name, notes=["The old run has no matching result."])
        for earlier, result in zip(pairs, after, strict=True)
    ]
    if not any(pairs) and {r.in_app for r in before}.isdisjoint(r.in_app for r in after) and before and after:
        raise BadInputError("One run was measured inside an app and the other in a shell. Measure both the same way.")
    if not any(pairs):
        raise BadInputError("The two runs have no device and backend in common, so there is nothing to compare.")
    dropped = [result for result in before if not any(result is paired for paired in pairs)]
    return comparisons + [Comparison(result.name, notes=["The new run has no matching result."]) for result in dropped]


def counterpart(result: Result, before: Sequence[Result], after: Sequence[Result]) -> Result | None:
    """The old result to compare a new one with: from the same phone, or else from a phone of the same model."""

    def alike(run: Sequence[Result]) -> list[Result]:
        return [r for r in run if (r.variant, r.device.kind, r.device.model, r.model.is_gguf) == own]

    before, after = ([r for r in run if not r.skipped] for run in (before, after))
    own = result.variant, result.device.kind, result.device.model, result.model.is_gguf
    candidates = [old for old in alike(before) if old.model.name == result.model.name]
    if not candidates and all(len({r.model.name for r in alike(run)}) == 1 for run in (before, after)):
        candidates = alike(before)  # each run has one bundle, under another name
    # An absent device's model is unknown, so match by serial.
    key = result.device.serial, result.model.name, result.variant
    candidates = candidates or [old for old in before if (old.device.serial, old.model.name, old.variant) == key]
    return min(candidates, key=lambda old: (bool(old.error), old.device.serial != key[0]), default=None)


def compare_pair(old: Result, new: Result, tolerance_percent: float) -> Comparison:
    comparison = Comparison(new.name)
    if old.runtime and new.runtime and old.runtime != new.runtime:
        now = new.runtime if str(new.runtime) != str(old.runtime) else "another build of it"
        comparison.notes.append(f"The runtimes differ: the old run had {old.runtime}, and the new one {now}.")
    if old.in_app != new.in_app:
        comparison.mismatches.append("One was measured inside an app and the other in a shell.")
        return comparison
    if old.error or old.dropped:
        why = old.error or old.problems[0]
        comparison.notes.append(f"The old run did not finish, so there is nothing to compare with: {why}")
        return comparison
    if new.error or new.dropped:
        comparison.broke.append(f"It no longer finishes: {new.error or new.problems[0]}")
        return comparison
    settings = {
        "context": (old.setup.context, new.setup.context),
        "prompt lengths": (old.setup.prompts, new.setup.prompts),
        "decoded tokens": (old.setup.decode_tokens, new.setup.decode_tokens),
        "backend and threads": (old.variant, new.variant),
        "device": (old.device.model, new.device.model),
    }
    comparison.mismatches = [f"Different {what}: {a} and {b}." for what, (a, b) in settings.items() if a != b]
    for which, result in {"old": old, "new": new}.items():
        if not result.runs:
            comparison.mismatches.append(f"The {which} result has no runs, so nothing was compared.")
    ran = [[speed.prompt for speed in result.speeds] for result in (old, new)]
    if not comparison.mismatches and ran[0] != ran[1]:
        comparison.mismatches.append(f"Different prompt lengths were run: {ran[0]} and {ran[1]}.")
    if comparison.mismatches:
        return comparison

    comparison.changes = list(_changes(old, new, tolerance_percent))
    for kind in PROMPT_KINDS:
        if change := _real_change(old, new, kind, tolerance_percent):
            comparison.changes.append(change)
        elif kind in old.real_speeds or kind in new.real_speeds:
            comparison.notes.append(f"No {kind} prompt was timed in both runs, so that speed {NOT_COMPARED}")
    if old.accuracy and new.accuracy and old.accuracy.scoring != new.accuracy.scoring:
        comparison.notes.append(f"The runs' replies were scored by different rules, {NO_ACCURACY} Measure both again.")
    elif old.accuracy and new.accuracy and old.setup.tasks == new.setup.tasks:
        comparison.changes.append(accuracy_change(old.accuracy, new.accuracy, tolerance_percent))
    elif old.accuracy or new.accuracy:
        comparison.notes.append(f"The runs were not given the same tasks in the same way, {NO_ACCURACY}")
    comparison.changes += (energies := list(_energy_changes(old, new, tolerance_percent)))
    if not energies and any(result.energy and result.energy.source for result in (old, new)):
        comparison.notes.append(f"The runs were not metered in the same way, so energy {NOT_COMPARED}")
    if new.check and new.check.verdict == "failed" and not (old.check and old.check.verdict == "failed"):
        comparison.broke.append(new.check.reason)
    if new.fallbacks and not old.fallbacks:
        comparison.broke.append(f"Part of the GPU's work now runs on the CPU: {new.fallbacks[0]}")
    if old.check and old.check.verdict == "passed" and (not new.check or new.check.verdict == "undecided"):
        comparison.notes.append("The new run's answers were not checked.")
    if old.device.os != new.device.os:
        comparison.notes.append(f"The system went from {old.device.os} to {new.device.os}.")
    if old.cores and new.cores and old.cores != new.cores:
        comparison.notes.append(f"The cores went from {old.cores} to {new.cores}.")
    for which, result in {"old": old, "new": new}.items():
        if (result.device.battery and result.device.battery.saver) or any(run.screen_off for run in result.runs):
            comparison.notes.append(f"The {which} run had Battery Saver on or the screen off, which slows a phone.")
    if any(speed.decode_tps.count < ENOUGH_RUNS for speed in (*old.speeds, *new.speeds)):
        comparison.notes.append(f"With under {ENOUGH_RUNS} repeats, only a change above {FEW_RUNS_PERCENT:g}% counts.")
    return comparison


def accuracy_change(old: Accuracy, new: Accuracy, tolerance_percent: float) -> Change:
    """Judge a change in accuracy, with McNemar's test on the tasks whose outcome flipped.

    Any change to a model flips some close answers in both directions, so a small net change is noise.
    """
    pairs = zip(old.replies, new.replies, strict=False)
    flips = sum((a.outcome == "correct") != (b.outcome == "correct") for a, b in pairs)
    net = abs(new.correct - old.correct)
    verdict: Verdict = "regression" if new.correct < old.correct else "improvement"
    if net <= old.correct * tolerance_percent / 100:
        verdict = "unchanged"
    elif net <= 2 * math.sqrt(flips) and (net == 1 or net <= len(old.replies) * FEW_RUNS_PERCENT / 100):
        verdict = "noise"
    return Change("accuracy", "%", old.percent, new.percent, verdict)


def judged(
    tolerance_percent: float, figure: str, unit: str, a: Spread, b: Spread, hot: tuple[int, int] = (0, 0)
) -> Change:
    known_noise = unit == "bytes" or min(a.count, b.count) >= ENOUGH_RUNS
    percent = tolerance_percent if known_noise else max(tolerance_percent, FEW_RUNS_PERCENT)
    worse = (b.median < a.median) == (unit == "tok/s")
    verdict: Verdict = "regression" if worse else "improvement"
    if abs(b.median - a.median) <= max(a.median * percent / 100, LEAST_CHANGE[unit]):
        verdict = "unchanged"
    elif a.min <= b.max and b.min <= a.max:
        verdict = "noise"
    elif hot[worse] > hot[not worse]:  # heat explains a change only if the slower side throttled more
        verdict = "throttled"
    return Change(figure, unit, a.median, b.median, verdict)


def _real_change(old: Result, new: Result, kind: PromptKind, tolerance_percent: float) -> Change | None:
    """Judge the speed on those prompts of a kind that count in both runs. None if there are none."""
    before, after = old.counted_prompts(kind), new.counted_prompts(kind)
    pairs = [(a, b) for a in before for b in after if a.prompt == b.prompt]
    if not pairs:
        return None
    a, b = (RealSpeed.of(side) for side in zip(*pairs, strict=True))
    # Each prompt's change, applied to the old speed, stands for one new run.
    scaled = [a.decode_tps * RealSpeed.of([now]).decode_tps / RealSpeed.of([then]).decode_tps for then, now in pairs]
    runs = Spread(median=b.decode_tps, min=min(scaled), max=max(scaled), count=len(pairs))
    figure = f"{kind} decode" + ("" if len(pairs) == len(before) == len(after) else " on shared prompts")
    hot = a.throttled_prompts or 0, b.throttled_prompts or 0
    return judged(tolerance_percent, figure, "tok/s", Spread.of([a.decode_tps] * len(pairs)), runs, hot)


def _energy_changes(old: Result, new: Result, tolerance_percent: float) -> Iterator[Change]:
    a, b = old.energy, new.energy
    if a and b and (a.source, a.prompt) == (b.source, b.prompt):
        for name, before, after in ((PREFILL_ENERGY, a.prefill_j, b.prefill_j), (TOKEN_ENERGY, a.token_j, b.token_j)):
            if before and after:
                yield judged(tolerance_percent, name, "J", before, after)


def _changes(old: Result, new: Result, tolerance_percent: float) -> Iterator[Change]:
    change = partial(judged, tolerance_percent)
    for a, b in zip(old.speeds, new.speeds, strict=False):
        hot = a.throttled_runs or 0, b.throttled_runs or 0
        yield change(f"prefill of {a.prompt}", "tok/s", a.prefill_tps, b.prefill_tps, hot)
        yield change(f"decode at {a.prompt}", "tok/s", a.decode_tps, b.decode_tps, hot)
        yield change(f"first token after {a.prompt}", "s", a.first_token_s, b.first_token_s, hot)
    if old.load.warm_s and new.load.warm_s:
        yield change("warm load", "s", old.load.warm_s, new.load.warm_s)
    earlier, twice = old.memory, new.memory.gpu_resident_bytes
    if earlier.gpu_bytes and earlier.gpu_resident_bytes is None and twice and new.memory.gpu_bytes:
        # A result from version 0.1.0 lacks the GPU memory that is also counted as resident. Both runs are from the same
        # kind of phone, so take the new run's share for it.
        earlier = earlier.model_copy(update={"gpu_resident_bytes": earlier.gpu_bytes * twice // new.memory.gpu_bytes})
    if (before := earlier.total_bytes) and (after := new.memory.total_bytes):
        yield change("peak memory", "bytes", Spread.of([before]), Spread.of([after]))
