"""The keywords' types, for editors and type checkers. Don't edit this file.

`python -m tests.support.keywords` writes it from settings.py, where each setting is declared.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict


class BenchKeywords(TypedDict, total=False):
    quick: bool | None
    backends: Sequence[Literal["cpu", "gpu"]] | Literal["cpu", "gpu"] | None
    threads: Sequence[int] | int | None
    prompts: Sequence[int | str] | int | str | None
    decode: int | str | None
    repeats: int | None
    ctx: int | str | None
    sustain: float | str | None
    think: bool | None
    think_budget: float | str | None
    tasks: Path | str | None
    tasks_scorer: Path | str | None
    tasks_think: bool | None
    tasks_max_tokens: int | str | None
    tasks_temperature: float | None
    draft_prompts: int | None
    energy: float | str | None
    check: bool | None
    cooldown: float | str | None
    timeout: float | str | None
    reconnect: float | str | None
    system_trace: bool | None
    llama_bench: Path | str | None
