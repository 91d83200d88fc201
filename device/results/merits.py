"""What a choice can go by: each merit's figure, and whether one result beats another in it by more than noise."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mobilize.base.units import format_bytes
from mobilize.device.results.comparison import TOLERANCE_PERCENT, accuracy_change, judged
from mobilize.device.results.result import STANDARD_PROMPT, STANDARD_REPLY, MeritName, Result, Run, Spread


class Merit(NamedTuple):
    value: Callable[[Result], float | None]
    leads: Callable[[Result, Result], bool]  # whether the first is better beyond noise. Both must have a value.
    in_words: Callable[[Result, float], str]
    best: str  # what the best result is, or has
    more_is_better: bool = False

    def cost(self, result: Result) -> float:
        """Lower is better, and an unknown figure is the worst."""
        value = self.value(result)
        return math.inf if value is None else -value if self.more_is_better else value

    def shown(self, result: Result) -> str:
        value = self.value(result)
        return "" if value is None else self.in_words(result, value)

    def beats(self, a: Result, b: Result) -> bool:
        return self.value(a) is not None and (self.value(b) is None or self.leads(a, b))


def _is_lower(unit: str, a: Spread | None, b: Spread | None, hot: tuple[int, int] = (0, 0)) -> bool:
    return bool(a and b and judged(TOLERANCE_PERCENT, "", unit, a, b, hot).verdict == "regression")


def _is_more_accurate(a: Result, b: Result) -> bool:
    assert a.accuracy is not None
    assert b.accuracy is not None
    return accuracy_change(a.accuracy, b.accuracy, tolerance_percent=0).verdict == "regression"


def _task_times(result: Result) -> dict[int, float]:
    replies = result.accuracy.replies if result.accuracy else []
    return {reply.line: reply.seconds for reply in replies if reply.seconds is not None}


def _standard_runs(result: Result) -> list[Run]:
    """Those whose prompts are nearest the standard one's."""
    nearest = min((run.prompt for run in result.runs), key=lambda prompt: abs(prompt - STANDARD_PROMPT), default=0)
    return [run for run in result.runs if run.prompt == nearest]


def _throttled(result: Result) -> int:
    return sum(bool(run.throttled) for run in _standard_runs(result))


def _standard_reply_s(result: Result) -> Spread | None:
    """With what guessing gains in chat."""
    if not (runs := _standard_runs(result)):
        return None
    gain = (result.real_tps("chat") or result.speeds[0].decode_tps.median) / result.speeds[0].decode_tps.median
    return Spread.of([STANDARD_PROMPT / run.prefill_tps + STANDARD_REPLY / run.decode_tps / gain for run in runs])


def _seconds(result: Result) -> float | None:
    """The mean time of a task or, with no tasks, that of the standard reply."""
    if result.setup.tasks and not result.lacks_task_times:
        return statistics.mean(times.values()) if (times := _task_times(result)) else None
    return reply.median if (reply := _standard_reply_s(result)) else None


def _is_faster(a: Result, b: Result) -> bool:
    """Tasks differ in length, so each that both have timed is set against itself."""
    own, other = _task_times(a), _task_times(b)
    gaps = [other[line] - own[line] for line in own if line in other]
    if len(gaps) < 3:
        return _is_lower("s", _standard_reply_s(a), _standard_reply_s(b), (_throttled(a), _throttled(b)))
    noise = 2 * statistics.stdev(gaps) / math.sqrt(len(gaps))
    least = statistics.mean(own[line] for line in own if line in other) * TOLERANCE_PERCENT / 100
    return statistics.mean(gaps) > max(noise, least)


def _of_bytes(value: Callable[[Result], int | None], best: str) -> Merit:
    def is_less(a: Result, b: Result) -> bool:
        return _is_lower("bytes", Spread.of([value(a) or 0]), Spread.of([value(b) or 0]))

    return Merit(value, is_less, lambda _, size: format_bytes(size), best)


def _reply_j(result: Result) -> Spread | None:
    return result.energy.reply_j if result.energy else None


MERITS: dict[MeritName, Merit] = {
    "accuracy": Merit(
        lambda result: result.accuracy.percent if result.accuracy else None,
        _is_more_accurate,
        lambda _, percent: f"{percent:.3g}%",
        "the most accurate",
        more_is_better=True,
    ),
    "speed": Merit(
        _seconds,
        _is_faster,
        lambda result, seconds: (
            f"{seconds:,.{2 if seconds < 10 else 1}f} s a {'task' if _task_times(result) else 'reply'}"
        ),
        "the fastest",
    ),
    "memory": _of_bytes(
        lambda result: None if result.lacks_gpu_memory else result.memory.total_bytes, "the least in memory"
    ),
    "size": _of_bytes(lambda result: result.model.size_bytes, "the smallest"),
    "energy": Merit(
        lambda result: reply.median if (reply := _reply_j(result)) else None,
        lambda a, b: _is_lower("J", _reply_j(a), _reply_j(b)),
        lambda _, joules: f"{joules:,.1f} J a reply",
        "the least in energy",
    ),
}


def measured(results: Sequence[Result]) -> list[MeritName]:
    return [name for name, merit in MERITS.items() if any(merit.value(result) is not None for result in results)]
