"""`mobilize export`"""

from dataclasses import asdict
from typing import Annotated, Any

from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json, quoted
from mobilize.cli.flags import ConfigOption
from mobilize.units import format_bytes, format_tokens


def export(
    config: ConfigOption = None,
    as_json: JsonFlag = False,
    **settings: Annotated[Any, "mobilize.export.settings:ExportSettings"],
) -> None:
    """Write a LiteRT-LM bundle from a Hugging Face checkpoint."""
    from mobilize import export as api

    done = api.export(config=config, progress=TerminalProgress(), **settings)
    manifest = done.manifest
    if as_json:
        checks = [asdict(check) for check in done.checks]
        fields = {
            "path": str(done.path),
            "size": done.size,
            "sha256": done.sha256,
            "fidelity": done.fidelity and asdict(done.fidelity),
        }
        print_json({"schema": 1, **fields, "manifest": manifest.model_dump(mode="json"), "checks": checks})
        return
    passed = [check.name for check in done.checks if check.outcome == "passed"]
    out.print(f"Wrote {done.path} ({format_bytes(done.size)})", style="bold")
    out.print(
        f"  {manifest.source.model}, {manifest.recipe['name']}{', calibrated' if manifest.calibration else ''}, "
        f"{format_tokens(manifest.context)} tokens, "
        f"for the {manifest.backend.upper()}"
    )
    out.print(f"  Checked on this computer's CPU: {', '.join(passed)}" if passed else "  Not checked (--no-verify)")
    for check in done.checks:
        if check.outcome == "skipped":
            out.print(f"  Not checked: {check.name}, since {check.detail}")
    if peak := manifest.predicted_peak_bytes:
        out.print(f"  {'Estimated' if manifest.backend == 'gpu' else 'Predicted'} peak RAM: {format_bytes(peak)}")
    if done.fidelity:
        out.print(f"  Mean KLD from the original: {done.fidelity.kld_mean.value:.3g} (at most {manifest.max_kld:g})")
    elif not manifest.calibration and manifest.recipe["format"] in ("int4", "int8"):
        out.print("  Not calibrated, which harms some models badly. `mobilize eval` measures it; --calibrate mends it.")
    out.print(f"Next: mobilize chat {quoted(done.path)}\n      mobilize bench {quoted(done.path)}")
