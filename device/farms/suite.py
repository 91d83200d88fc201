"""A farm's suite file: what to measure, on which devices, and the budgets that the results must meet."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from mobilize.config import parse_size
from mobilize.device.benchmarking.settings import BenchSettings, Listed, Seconds
from mobilize.device.results.comparison import TOLERANCE_PERCENT
from mobilize.device.results.report.tables import number, size
from mobilize.device.results.result import DeviceInfo, Result

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Budget(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    min_decode_tps: Rate | None = None
    min_prefill_tps: Rate | None = None
    max_first_token_s: Seconds | None = None
    max_load_s: Seconds | None = None
    max_cold_load_s: Seconds | None = None
    max_peak_memory: Annotated[int, BeforeValidator(parse_size)] | None = None
    baseline: Path | None = None
    tolerance_percent: float = Field(default=TOLERANCE_PERCENT, ge=0, lt=100)

    def misses(self, result: Result) -> Iterator[str]:
        """Compares medians: the speeds at every prompt length, and the first token at the shortest."""
        for speed in result.speeds:
            for what, rate, least in (
                ("Decode", speed.decode_tps.median, self.min_decode_tps),
                ("Prefill", speed.prefill_tps.median, self.min_prefill_tps),
            ):
                if least is not None and rate < least:
                    yield f"{what} is {number(rate)} tok/s at {speed.prompt} tokens; the budget is {least:g} or more."
        warm, first = result.load.warm_s, result.speeds[0].first_token_s.median if result.runs else None
        for what, seconds, most in (
            ("The first token", first, self.max_first_token_s),
            ("A warm load", warm.median if warm else None, self.max_load_s),
            ("A cold load", result.load.cold_s, self.max_cold_load_s),
        ):
            if most is not None and (seconds is None or seconds > most):
                yield f"{what} takes {number(seconds)} s; the budget is {most:g} s."
        peak = result.memory.total_bytes
        if self.max_peak_memory is not None and (peak is None or peak > self.max_peak_memory):
            yield f"Peak memory is {size(peak)}; the budget is {size(self.max_peak_memory)}."


class Override(Budget):
    device: str = Field(min_length=1)


class Suite(BenchSettings, frozen=True):
    version: Literal[1] = 1
    bundles: Annotated[tuple[Path, ...], Listed, Field(min_length=1, max_length=256)]
    devices: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Listed, Field(max_length=256)] = ()
    budget: Budget = Budget()
    override: Annotated[tuple[Override, ...], BeforeValidator(lambda v: [v] if isinstance(v, dict) else v)] = ()

    def budget_for(self, device: DeviceInfo) -> Budget:
        """The budget, with each matching override applied in order."""
        budget = self.budget
        for override in self.override:
            if matches(override.device, [device.serial, device.model, device.soc]):
                keys = override.model_fields_set - {"device"}
                budget = budget.model_copy(update={key: getattr(override, key) for key in keys})
        return budget


def matches(pattern: str, names: Iterable[str | None]) -> bool:
    """A glob, in any letter case. `-`, `_` and a space are equal, because adb lists SM-A546B as SM_A546B."""

    def plain(text: str) -> str:
        return re.sub(r"[-_ ]", " ", text.strip().lower()).replace("[", "[[]")

    return any(fnmatch.fnmatchcase(re.sub(r"[-_]", " ", name.lower()), plain(pattern)) for name in names if name)
