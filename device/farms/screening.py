"""Ruling a candidate out from what little has been measured of it, which saves the phone's time in a choice."""

from collections.abc import Iterator

from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.device.benchmarking.jobs import DroppedError
from mobilize.device.farms.figures import figures
from mobilize.device.farms.suite import Budget, Suite, limit_at
from mobilize.device.results.figure import Figure
from mobilize.device.results.result import Result

CLEAR_MISS = 0.2  # of a budget
ENOUGH_RUNS = 2
APP_MEMORY = "predicted memory in an app"


def screen(suite: Suite, result: Result) -> None:
    """Raises if no more measurements could make this candidate the one to ship."""
    has_wrong_answers = result.check and result.check.verdict == "failed"
    if has_wrong_answers or clear_misses(result, suite):
        raise DroppedError


def app_memory(result: Result) -> Figure:
    """Whatever the budgets, the library loads no model that is predicted to need more than an app's share of RAM."""
    needed = max(result.model.predicted_peak_bytes or 0, result.memory.total_bytes or 0)
    ram = result.device.ram_bytes if result.device.kind == "android" else None
    return Figure(name=APP_MEMORY, unit="bytes", value=needed, budget=ram and int(ram * APP_RAM_SHARE))


def clear_misses(result: Result, suite: Suite) -> list[Figure]:
    budget = suite.budget_for(result.device, result.setup)
    exact = [
        app_memory(result),
        Figure(name="bundle size", unit="bytes", value=result.model.size_bytes, budget=budget.max_size),
    ]
    rough = _settled(result, budget, min(ENOUGH_RUNS, suite.repeats))
    return [each for each in exact if each.missed] + [each for each in rough if (each.spare or 0) < -CLEAR_MISS]


def _settled(result: Result, budget: Budget, runs: int) -> Iterator[Figure]:
    """The figures that are known well enough by now."""
    prompts, context = result.setup.prompts, result.setup.context
    predicted = result.model.predicted_peak_bytes
    if predicted and context and prompts[-1] > 0.9 * context and not result.memory.peak_bytes:
        yield Figure(name="predicted peak", unit="bytes", value=predicted, budget=budget.max_peak_memory)
    cool = [speed.prompt for speed in result.speeds if speed.decode_tps.count >= runs and not speed.throttled_runs]

    def strictest(key: str, prompt: int) -> float | None:
        """A longer prompt never makes decoding faster, or the first token come sooner."""
        limits = [limit for longer in prompts if longer >= prompt and (limit := limit_at(getattr(budget, key), longer))]
        return (max if key.startswith("min") else min)(limits, default=None)

    keys = ("min_decode_tps", "max_first_token_s")
    names = {"peak memory", "cold load", *["warm load"] * (len(result.load.warm_runs_s) >= runs)}
    names |= {f"{name} {prompt}" for name in ("decode at", "prefill of", "first token after") for prompt in cool}
    strict = budget.model_copy(update={key: {prompt: strictest(key, prompt) for prompt in cool} for key in keys})
    for figure in figures(_at_its_best(result), strict):
        is_energy = figure.unit in ("J", "replies")
        if result.energy if is_energy else figure.name in names and figure.value is not None:
            yield figure


def _at_its_best(result: Result) -> Result:
    """The result with only its best times, so that one disturbed run can't drop it."""
    runs = []
    for prompt in {run.prompt for run in result.runs}:
        own = [run for run in result.runs if run.prompt == prompt]
        best = {key: min(getattr(run, key) for run in own) for key in ("prefill_s", "decode_s", "first_token_s")}
        runs.append(own[0].model_copy(update=best))
    load = result.load.model_copy(update={"warm_runs_s": sorted(result.load.warm_runs_s)[:1]})
    return result.model_copy(update={"runs": runs, "load": load})
