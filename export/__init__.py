"""Checkpoint to bundle."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mobilize.errors import PlatformError
from mobilize.export.keywords import EvalKeywords, ExportKeywords, PlanKeywords
from mobilize.progress import SILENT, Progress

if TYPE_CHECKING:
    from mobilize.export.bundle.checks import PromptCheck
    from mobilize.export.fidelity.evaluation import Evaluation, Load
    from mobilize.export.pipeline import Exported
    from mobilize.export.planning import Plan

__all__ = ["check", "evaluate", "export", "plan"]


def export(
    model: str | Path | None = None,
    *,
    config: str | Path | None = None,
    progress: Progress = SILENT,
    **settings: Unpack[ExportKeywords],
) -> "Exported":
    """Write a bundle, as `mobilize export` does. `settings` are its flags; one that is None counts as not given."""
    _require_litert("Export on {}, and copy the bundle here.")
    from mobilize.export.pipeline import run
    from mobilize.export.settings import ExportSettings

    return run(ExportSettings.read({"model": model, **settings}, config), progress)


def check(bundle: str | Path, *, progress: Progress = SILENT) -> list["PromptCheck"]:
    """Run export's checks on any bundle, as `mobilize inspect --check` does."""
    from mobilize.bundle.reader import read_bundle
    from mobilize.export.bundle.checks import run_checks

    return run_checks(read_bundle(bundle, progress).path, None, None, progress)


def evaluate(
    *bundles: str | Path, load: "Load | None" = None, progress: Progress = SILENT, **settings: Unpack[EvalKeywords]
) -> "Evaluation":
    """Measure bundles, as `mobilize eval` does. A bundle that misses `max_kld` has `passed` False in its result.

    With `load=functools.partial(mobilize.device.load, device=SERIAL)`, the tasks run on that device.
    """
    _require_litert("Evaluate on {}.")
    from mobilize.export.fidelity.evaluation import run
    from mobilize.export.settings import EvalSettings

    return run(bundles, EvalSettings.read(settings), progress, load)


def plan(model: str | Path | None = None, *, progress: Progress = SILENT, **settings: Unpack[PlanKeywords]) -> "Plan":
    """Predict size, memory and speed from a model's config.json, as `mobilize plan` does."""
    _require_litert("Plan on {}.")
    from mobilize.export.planning import run
    from mobilize.export.settings import PlanSettings

    return run(PlanSettings.read({"model": model, **settings}), progress)


def _require_litert(advice: str) -> None:
    if find_spec("ai_edge_litert") is None:
        hosts = "Linux x86-64 or arm64, macOS on Apple silicon, or Windows x86-64"
        raise PlatformError(f"LiteRT has no build for this computer. {advice.format(hosts)}")
