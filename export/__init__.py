"""Checkpoint to bundle."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mobilize.errors import PlatformError
from mobilize.progress import SILENT, Progress

if TYPE_CHECKING:
    from mobilize.export.checks import Check
    from mobilize.export.fidelity.evaluation import Evaluation
    from mobilize.export.pipeline import Exported
    from mobilize.export.planning import Plan

__all__ = ["check", "evaluate", "export", "plan"]


def export(
    model: str | Path | None = None,
    *,
    output: str | Path | None = None,
    ctx: str | int | None = None,
    quant: str | Path | None = None,
    calibrate: bool | None = None,
    calibration: str | Path | None = None,
    max_size: str | int | None = None,
    max_kld: float | None = None,
    kld_text: str | Path | None = None,
    backend: str | None = None,
    activations: str | None = None,
    kv: str | None = None,
    ram: str | int | None = None,
    ram_share: str | float | None = None,
    think: bool | str | None = None,
    revision: str | None = None,
    engine: str | None = None,
    chat_template: str | Path | None = None,
    verify: bool | None = None,
    config: str | Path | None = None,
    progress: Progress = SILENT,
) -> Exported:
    """Write a bundle, as `mobilize export` does. What is None comes from `config`, or is the default."""
    given = {key: value for key, value in locals().items() if key not in ("config", "progress")}
    _require_litert("Export on {}, and copy the bundle here.")
    from mobilize.export.pipeline import run
    from mobilize.export.settings import read_settings

    return run(read_settings(None if config is None else Path(config), given), progress)


def check(bundle: str | Path, *, progress: Progress = SILENT) -> list[Check]:
    """Run export's checks on any bundle, as `mobilize inspect --check` does."""
    from mobilize.bundle import read_bundle
    from mobilize.export.checks import run_checks

    return run_checks(read_bundle(bundle).path, None, None, progress)


def evaluate(
    *bundles: str | Path,
    reference: str | Path | None = None,
    revision: str | None = None,
    text: str | Path | None = None,
    chunks: int | None = None,
    chunk_size: str | int | None = None,
    max_kld: float | None = None,
    tasks: str | Path | None = None,
    think: bool | str | None = None,
    max_tokens: str | int | None = None,
    temperature: float | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Measure bundles, as `mobilize eval` does. A bundle that misses `max_kld` has `passed` False in its result."""
    given = {key: value for key, value in locals().items() if key not in ("bundles", "progress")}
    _require_litert("Evaluate on {}.")
    from mobilize.export.fidelity.evaluation import read_options, run

    return run(bundles, read_options(given), progress)


def plan(
    model: str | Path | None = None,
    *,
    ram: str | int | None = None,
    ram_share: str | float | None = None,
    ctx: Sequence[str | int] = (),
    quant: Sequence[str | Path] = (),
    kv: str | None = None,
    backend: str | None = None,
    activations: str | None = None,
    bandwidth: str | int | None = None,
    revision: str | None = None,
) -> Plan:
    """Predict size, memory and speed from a model's config.json, as `mobilize plan` does."""
    given = dict(locals())
    _require_litert("Plan on {}.")
    from mobilize.export.planning import run

    return run(given)


def _require_litert(advice: str) -> None:
    if find_spec("ai_edge_litert") is None:
        hosts = "Linux x86-64 or arm64, macOS on Apple silicon, or Windows x86-64"
        raise PlatformError(f"LiteRT has no build for this computer. {advice.format(hosts)}")
