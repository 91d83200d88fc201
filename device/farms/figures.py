"""A result's figures, each beside its budget."""

from collections.abc import Iterator

from mobilize.device.farms.suite import Budget, limit_at
from mobilize.device.results.comparison import PREFILL_ENERGY, TOKEN_ENERGY
from mobilize.device.results.figure import Figure, Unit
from mobilize.device.results.result import Energy, Result


def figures(result: Result, budget: Budget) -> Iterator[Figure]:
    """A result's median figures with their budgets, under the names that `compare` gives them."""

    def figure(name: str, unit: Unit, value: float | None, limit: float | None) -> Figure:
        return Figure(name=name, unit=unit, value=value, budget=limit)

    speeds = {s.prompt: (s.decode_tps.median, s.prefill_tps.median, s.first_token_s.median) for s in result.speeds}
    for prompt in sorted({*result.setup.prompts, *speeds}):  # a length with no run misses its budgets
        decode, prefill, first_token = speeds.get(prompt, (None, None, None))
        yield figure(f"decode at {prompt}", "tok/s", decode, limit_at(budget.min_decode_tps, prompt))
        yield figure(f"prefill of {prompt}", "tok/s", prefill, limit_at(budget.min_prefill_tps, prompt))
        yield figure(f"first token after {prompt}", "s", first_token, limit_at(budget.max_first_token_s, prompt))
    yield figure("chat decode", "tok/s", result.real_tps("chat"), budget.min_chat_tps)
    yield figure("copy decode", "tok/s", result.real_tps("copy"), budget.min_copy_tps)
    warm = result.load.warm_s
    yield figure("warm load", "s", warm.median if warm else None, budget.max_load_s)
    yield figure("cold load", "s", result.load.cold_s, budget.max_cold_load_s)
    yield figure("peak memory", "bytes", result.memory.total_bytes, budget.max_peak_memory)
    yield figure("bundle size", "bytes", result.model.size_bytes, budget.max_size)
    yield figure("accuracy", "%", result.accuracy.percent if result.accuracy else None, budget.min_accuracy)
    for percent, limit in budget.max_task_s.items():
        yield figure(
            f"task time (p{percent:g})", "s", result.accuracy.seconds_at(percent) if result.accuracy else None, limit
        )
    energy = result.energy or Energy()
    yield figure(PREFILL_ENERGY, "J", energy.prefill_j.median if energy.prefill_j else None, budget.max_prefill_j)
    yield figure(TOKEN_ENERGY, "J", energy.token_j.median if energy.token_j else None, budget.max_token_j)
    yield figure("1% of the battery", "replies", energy.replies_per_percent, budget.min_replies_per_percent)
