"""What to measure: the flags of `mobilize bench`, which are also keys of a farm's suite."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from mobilize.base.settings import Settings, setting
from mobilize.base.units import parse_tokens
from mobilize.base.validation import AnyCase
from mobilize.device.transport.android import RECONNECT_S
from mobilize.errors import BadInputError

DEFAULT_PROMPT = 256
QUICK_COOLDOWN = "10s"
REAL_PROMPTS = 3
MAX_TOKENS = 1 << 21
SLACK_TOKENS = 4  # a prompt is built as text, and can tokenize to a token or two more than was asked for


def parse_seconds(value: Any) -> Any:
    """`90`, `90s`, `1.5m` and `2 min` are all durations."""
    if not isinstance(value, str | bool):  # pydantic would take `true` as one second
        return value
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(ms|s|sec|m|min|h|)", str(value).strip().lower(), re.ASCII)
    if match is None:
        raise ValueError("Write a duration such as 90s, 5m or 1h")
    return float(match[1]) * {"ms": 0.001, "m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def _tokens(value: Any) -> Any:
    try:
        return parse_tokens(value)
    except BadInputError as error:
        raise ValueError("Write a number of tokens, such as 256 or 4k") from error


def _prompt(value: Any) -> int | str:
    text = str(value).strip().lower()
    if text == "full" or re.fullmatch(r"(100|[1-9]\d?) ?%", text, re.ASCII):
        return text
    try:
        return parse_tokens(text)
    except BadInputError as error:
        raise ValueError("Write a number of tokens such as 4k, a fill such as 50%, or `full`") from error


def _listed(value: Any) -> Any:
    """A single value is accepted in place of a list."""
    return [value] if isinstance(value, str | int | Path) else value


Listed = BeforeValidator(_listed)
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(ge=0, le=86_400, allow_inf_nan=False)]
Tokens = Annotated[int, BeforeValidator(_tokens), Field(le=MAX_TOKENS)]
Backend = Annotated[Literal["cpu", "gpu"], AnyCase]
Prompt = Annotated[int | str, BeforeValidator(_prompt)]


class BenchSettings(Settings, frozen=True):
    VERB = "bench"

    quick: StrictBool = setting(
        False, None, f"Only a prompt of {DEFAULT_PROMPT} tokens, and little wait for a hot phone."
    )
    backends: Annotated[tuple[Backend, ...], Listed] = setting(
        (), "cpu|gpu", "Repeat it for both. Default: those that the bundle declares.", "--backend"
    )
    threads: Annotated[tuple[Annotated[int, Field(ge=1, le=256)], ...], Listed] = setting(
        (), "N", "CPU threads; repeat it. Default: the runtime's."
    )
    prompts: Annotated[tuple[Prompt, ...], Listed, Field(max_length=64)] = setting(
        (), "LENGTH", f"As 4k, 50% or full; repeat it. Default: {DEFAULT_PROMPT}, full.", "--prompt"
    )
    decode: Tokens = setting(64, "TOKENS", "Tokens to decode in each run.")
    repeats: Annotated[int, Field(ge=1, le=1000)] = setting(3, "N", "Runs at each prompt length.")
    ctx: Tokens | None = setting(
        None,
        "TOKENS",
        "Load with a lower cap, or give one to a model with none. It saves memory with a GPU bundle, "
        "and almost none with a CPU bundle, which must be exported again.",
    )
    sustain: Seconds = setting("0s", "TIME", "Also run without rest for this long, as in 5m.")
    think: bool = setting(False, None, "Also ask real questions with thinking on.")
    think_budget: Annotated[Seconds, Field(gt=0)] = setting("60s", "TIME", "What each such answer may take.")
    tasks: Path | None = setting(None, "FILE", "Also score these tasks on the device, as `eval --tasks` does.")
    tasks_scorer: Path | None = setting(None, "FILE.py:NAME", "A function of your own that judges their replies.")
    tasks_think: bool | None = setting(None, "on|off", "For the tasks. Default: the bundle's own.")
    tasks_max_tokens: Tokens = setting("2k", "TOKENS", "The cap on a task's reply, with its thought.")
    tasks_temperature: Annotated[float, Field(ge=0, le=100)] | None = setting(
        None, "T", "For the tasks; 0 is greedy. Default: the bundle's."
    )
    draft_prompts: Annotated[int, Field(ge=0, le=10)] | None = setting(
        None, "N", f"Also time N real prompts of chat, and N of copying. Default: {REAL_PROMPTS} if the bundle guesses."
    )
    energy: Annotated[Seconds, Field(le=3600)] | None = setting(
        None,
        "TIME",
        "The length of each of the four steps that measure energy; 0 for none. Default: to suit the meter.",
    )
    check: bool = setting(True, None, "Compare answers with this computer's CPU.", "--check/--no-check")
    cooldown: Seconds = setting("5m", "TIME", "The longest wait for a hot phone.")
    timeout: Annotated[Seconds, Field(ge=1)] = setting("15m", "TIME", "The silence that counts as a hang.")
    reconnect: Seconds = setting(f"{RECONNECT_S:g}s", "TIME", "The wait for a dropped link.")
    system_trace: bool = setting(False, None, "Pull the phone's own trace.")
    llama_bench: Path | None = setting(None, "FILE", "A llama-bench built for the device, for GGUFs.")

    @model_validator(mode="before")
    @classmethod
    def _quick_waits_less(cls, values: Any) -> Any:
        quick = isinstance(values, dict) and values.get("quick") is True
        return {"cooldown": QUICK_COOLDOWN, **values} if quick else values

    def measures_energy(self, on_phone: bool) -> bool:
        return on_phone and not self.quick if self.energy is None else self.energy > 0

    def real_prompts(self, by_default: bool) -> int:
        """How many real prompts of each kind to time. `by_default` says whether any are, if no number was given."""
        if self.draft_prompts is not None:
            return self.draft_prompts
        return (1 if self.quick else REAL_PROMPTS) if by_default else 0

    def prompt_lengths(self, context: int | None, name: str) -> list[int]:
        """The prompts in tokens. The default is a short one and a nearly full context, where memory peaks."""
        room = self.room(context)
        if room < 2:
            raise BadInputError(f"{name} holds {context} tokens, too few to decode {self.decode}. Lower --decode.")
        if not self.prompts:
            return sorted({min(DEFAULT_PROMPT, room), *([room] if context and not self.quick else [])})
        return sorted({self.prompt_length(prompt, context, name) for prompt in self.prompts})

    def prompt_length(self, prompt: int | str, context: int | None, name: str) -> int:
        """One prompt in tokens, for the model `name` with this context."""
        room = self.room(context)
        if isinstance(prompt, int):
            if prompt > room:
                raise BadInputError(
                    f"A prompt of {prompt} tokens and {self.decode} decoded don't fit in {name}, which holds "
                    f"{context or MAX_TOKENS}. The longest prompt is {room}; `full` stands for that."
                )
            return prompt
        if context is None:
            raise BadInputError(f"{name} states no cap on its context, so `{prompt}` has no meaning. Give --ctx.")
        share = 100 if prompt == "full" else int(prompt.rstrip(" %"))
        return max(2, min(room, context * share // 100))

    def room(self, context: int | None) -> int:
        """The longest prompt."""
        return context - self.decode - SLACK_TOKENS if context else MAX_TOKENS
