"""The keywords' types, for editors and type checkers. Don't edit this file.

`python -m tests.support.keywords` writes it from settings.py, where each setting is declared.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict


class TargetKeywords(TypedDict, total=False):
    base: str | Path | None
    base_revision: str | None
    revision: str | None
    backend: Literal["cpu", "gpu"] | None
    activations: Literal["fp16", "fp32"] | None
    kv: Literal["f32", "f16", "int8"] | None
    rewind: int | str | None
    draft: str | Path | None
    ram: int | str | None
    ram_share: float | str | None
    app_ram: int | str | None


class ExportKeywords(TargetKeywords, total=False):
    output: Path | str | None
    ctx: int | str | None
    quant: str | Path | None
    calibrate: bool | None
    calibration: Path | str | None
    draft_text: Path | str | None
    draft_tokens: int | str | None
    max_size: int | str | None
    max_kld: float | None
    kld_text: Path | str | None
    engine: Literal["auto", "direct", "litert-torch"] | None
    think: bool | None
    chat_template: Path | str | None
    completion: bool | None
    verify: bool | None


class PlanKeywords(TargetKeywords, total=False):
    ctx: Sequence[int | str] | None
    quant: Sequence[str | Path] | None
    bandwidth: int | str | None


class EvalKeywords(TypedDict, total=False):
    base: str | Path | None
    base_revision: str | None
    reference: str | Path | None
    revision: str | None
    text: Path | str | None
    chunks: int | None
    chunk_size: int | str | None
    max_kld: float | None
    tasks: Path | str | None
    scorer: Path | str | None
    think: bool | None
    max_tokens: int | str | None
    temperature: float | None
    repetition_penalty: float | None
    backend: Literal["cpu", "gpu"] | None
