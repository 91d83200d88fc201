"""A farm's suite file: what to measure, on which devices, and the budgets that the results must meet."""

import fnmatch
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from mobilize.base.validation import AnyCase, parse_size
from mobilize.device.benchmarking.settings import BenchSettings, Listed, Prompt, Seconds
from mobilize.device.results.comparison import TOLERANCE_PERCENT
from mobilize.device.results.result import DeviceInfo, MeritName, Setup
from mobilize.errors import BadInputError

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Size = Annotated[int, BeforeValidator(parse_size)]
Limit = float | dict[int | str, float] | None  # one for every prompt length, or one for each length that is named

BY_LENGTH = ("min_decode_tps", "min_prefill_tps", "max_first_token_s")
DEFAULT_PERCENTILE = 95
DEFAULT_GOAL: tuple[MeritName, ...] = ("accuracy", "speed")


def _by_length(kind: Any) -> BeforeValidator:
    """A validator that takes either one value of the type `kind`, or a table of them by prompt length."""
    one: TypeAdapter[Any] = TypeAdapter(kind | None)
    table: TypeAdapter[Any] = TypeAdapter(Annotated[dict[Prompt, kind], Field(min_length=1)])

    def read(value: object) -> Any:
        try:
            return (table if isinstance(value, dict) else one).validate_python(value)
        except ValidationError as error:  # a union of the two forms would report an error for each
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error

    return BeforeValidator(read)


def _percent(value: object) -> float:
    """Read a share, written as 80% or 0.8, in percent. A bare 80 is refused, since 1 could then be 1% or all."""
    text = str(value).strip()
    with suppress(ValueError, ArithmeticError):
        if 0 <= (percent := Decimal(text.removesuffix("%")) * (1 if text.endswith("%") else 100)) <= 100:
            return float(percent)
    raise ValueError('Write a share such as "80%" or 0.8')


def _percentile(value: object) -> float:
    named = re.fullmatch(
        r"p?(\d{1,3}(?:\.\d{1,3})?) ?%?", str(value).strip().lower().replace("median", "50").replace("max", "100")
    )
    if not (named and 1 <= float(named[1]) <= 100):
        raise ValueError("Name a percentile, such as p50, p95 or max")
    return float(named[1])


def _by_percentile(value: object) -> object:
    return value if isinstance(value, dict) else {DEFAULT_PERCENTILE: value}


class Budget(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    min_decode_tps: Annotated[Limit, _by_length(Rate)] = None
    min_prefill_tps: Annotated[Limit, _by_length(Rate)] = None
    max_first_token_s: Annotated[Limit, _by_length(Seconds)] = None
    min_chat_tps: Rate | None = None
    min_copy_tps: Rate | None = None
    max_load_s: Seconds | None = None
    max_cold_load_s: Seconds | None = None
    max_peak_memory: Size | None = None
    max_size: Size | None = None
    min_accuracy: Annotated[float, BeforeValidator(_percent)] | None = None  # in percent
    max_task_s: Annotated[
        dict[Annotated[float, BeforeValidator(_percentile)], Seconds], BeforeValidator(_by_percentile)
    ] = {}
    max_prefill_j: Rate | None = None
    max_token_j: Rate | None = None
    min_replies_per_percent: Rate | None = None
    baseline: Path | None = None
    tolerance_percent: float = Field(default=TOLERANCE_PERCENT, ge=0, lt=100)


class Override(Budget):
    device: str = Field(min_length=1)


class Suite(BenchSettings, frozen=True):
    version: Literal[1] = 1
    bundles: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Listed, Field(min_length=1, max_length=256)]
    devices: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Listed, Field(max_length=256)] = ()
    goal: Annotated[tuple[Annotated[MeritName, AnyCase], ...], Listed, Field(min_length=1)] = DEFAULT_GOAL
    budget: Budget = Budget()
    override: Annotated[tuple[Override, ...], BeforeValidator(lambda v: [v] if isinstance(v, dict) else v)] = ()

    @model_validator(mode="after")
    def _accuracy_needs_tasks(self) -> Self:
        needing = [f"`{key}`" for key in ("min_accuracy", "max_task_s") if self.limits(key)]
        needing += ["The goal `accuracy`"] * ("goal" in self.model_fields_set and "accuracy" in self.goal)
        if self.tasks is None and needing:
            raise ValueError(f'{needing[0]} needs tasks. Add `tasks = "FILE.jsonl"` above the first table')
        return self

    @model_validator(mode="after")
    def _energy_needs_metering(self) -> Self:
        if self.needs_energy and self.energy == 0:
            raise ValueError("A budget or a goal for energy needs it measured. Leave `energy = 0` out")
        return self

    def limits(self, *keys: str) -> bool:
        return any(getattr(each, key) not in (None, {}) for each in (self.budget, *self.override) for key in keys)

    @property
    def needs_energy(self) -> bool:
        return "energy" in self.goal or self.limits("max_prefill_j", "max_token_j", "min_replies_per_percent")

    def measures_energy(self, on_phone: bool) -> bool:
        return self.needs_energy or super().measures_energy(on_phone)

    @model_validator(mode="after")
    def _real_speeds_need_prompts(self) -> Self:
        if self._limits_real_speeds and self.draft_prompts == 0:
            raise ValueError("`min_chat_tps` and `min_copy_tps` need real prompts. Leave `draft_prompts = 0` out")
        return self

    @property
    def _limits_real_speeds(self) -> bool:
        return self.limits("min_chat_tps", "min_copy_tps")

    def real_prompts(self, by_default: bool) -> int:
        return super().real_prompts(by_default or self._limits_real_speeds)

    def against(self, baseline: Path) -> Self:
        """The suite with one baseline in place of those that it names."""
        budget, *override = (each.model_copy(update={"baseline": baseline}) for each in (self.budget, *self.override))
        return self.model_copy(update={"budget": budget, "override": tuple(override)})

    def require_measured_lengths(self, setup: Setup, name: str) -> None:
        """Refuse a budget for a prompt length at which the model `name` isn't run, since nothing could miss it."""
        for budget in (self.budget, *self.override):
            for key in BY_LENGTH:
                self._in_tokens(budget, key, setup, name)

    def budget_for(self, device: DeviceInfo, setup: Setup) -> Budget:
        """The budget, with each matching override applied in order, and with its prompt lengths in tokens.

        An override that names lengths or percentiles changes only those.
        """
        names = [device.serial, device.model, device.soc]
        values: dict[str, Any] = {}
        for budget in (self.budget, *(each for each in self.override if matches(each.device, names))):
            for key in budget.model_fields_set - {"device"}:
                if key == "max_task_s":
                    values[key] = values.get(key, {}) | budget.max_task_s
                elif named := self._in_tokens(budget, key, setup, "the bundle"):
                    earlier = {prompt: limit_at(values.get(key), prompt) for prompt in setup.prompts}
                    values[key] = {prompt: limit for prompt, limit in earlier.items() if limit is not None} | named
                else:
                    values[key] = getattr(budget, key)
        return Budget().model_copy(update=values)

    def _in_tokens(self, budget: Budget, key: str, setup: Setup, name: str) -> dict[int, float]:
        """A budget's table for `key`, with its prompt lengths in tokens. Empty if the key holds no table.

        If two entries come to the same length, as `full` and `100%` do, the stricter limit holds.
        """
        table: Limit = getattr(budget, key)
        limits: dict[int, float] = {}
        for prompt, limit in table.items() if isinstance(table, dict) else ():
            if (tokens := self.prompt_length(prompt, setup.context, name)) not in setup.prompts:
                raise BadInputError(
                    f"`{key}` names a prompt of {prompt}, and {name} is run at {', '.join(map(str, setup.prompts))} "
                    "tokens. Add that length to `prompts`, or name one of those."
                )
            limits[tokens] = (max if key.startswith("min") else min)(limit, limits.get(tokens, limit))
        return limits


def limit_at(limit: Limit, prompt: int) -> float | None:
    """The limit at one prompt length, from a budget that `Suite.budget_for` gave."""
    return limit.get(prompt) if isinstance(limit, dict) else limit


def matches(pattern: str, names: Iterable[str | None]) -> bool:
    """Whether a glob matches any of the names, in any letter case.

    `-`, `_` and a space count as equal, because adb lists SM-A546B as SM_A546B.
    """

    def plain(text: str) -> str:
        return re.sub(r"[-_ ]", " ", text.strip().lower()).replace("[", "[[]")

    return any(fnmatch.fnmatchcase(re.sub(r"[-_]", " ", name.lower()), plain(pattern)) for name in names if name)
