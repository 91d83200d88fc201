from dataclasses import asdict
from typing import Annotated, Any

from mobilize.base.units import format_bytes, format_tokens
from mobilize.cli.console import JsonFlag, TerminalProgress, err, out, print_json, quoted
from mobilize.cli.flags import ConfigOption


def export(
    config: ConfigOption = None,
    as_json: JsonFlag = False,
    **settings: Annotated[Any, "mobilize.export.settings:ExportSettings"],
) -> None:
    """Write a LiteRT-LM bundle from a Hugging Face checkpoint."""
    from mobilize import export as api

    done = api.export(config=config, progress=TerminalProgress(), **settings)
    manifest, weights = done.manifest, done.weights_check
    if weights and weights.verdict in ("degraded", "wrecked"):
        err.print(f"warning: The bundle's mean KLD is {weights.kld:.3g}. {weights.detail}", style="yellow")
    if as_json:
        checks = [asdict(check) for check in done.checks]
        fields = {
            "path": str(done.path),
            "size": done.size,
            "sha256": done.sha256,
            "fidelity": done.fidelity and asdict(done.fidelity),
            "weights_check": done.weights_check and asdict(done.weights_check),
        }
        print_json({"schema": 1, **fields, "manifest": manifest.model_dump(mode="json"), "checks": checks})
        return
    passed = [check.name for check in done.checks if check.outcome == "passed"]
    out.print(f"Wrote {done.path} ({format_bytes(done.size)})", style="bold")
    source = manifest.source
    model = f"{source.adapter.model} merged into {source.model}" if source.adapter else source.model
    out.print(
        f"  {model}, {manifest.recipe['name']}{', calibrated' if manifest.calibration else ''}, "
        f"{format_tokens(manifest.context)} tokens, "
        f"for the {f'GPU in {manifest.activations}' if manifest.backend == 'gpu' else 'CPU'}"
        f"{f', with guesses ({manifest.draft})' if manifest.draft else ''}"
    )
    out.print(f"  Checked on this computer's CPU: {', '.join(passed)}" if passed else "  Not checked (--no-verify)")
    for check in done.checks:
        if check.outcome == "skipped":
            out.print(f"  Not checked: {check.name}, since {check.detail}")
    if weights and weights.kld is not None:
        figures = f"mean KLD {weights.kld:.2g}, same top token {weights.same_top_token:.0%}, on {weights.tokens} tokens"
        out.print(f"  Weights: {weights.verdict}, with {figures}. {weights.detail}")
    elif weights:
        out.print(f"  Not checked: the weights, since {weights.detail}")
    for gain in weights.guesses if weights else ():
        replies = "in free chat" if gain.kind == "chat" else "in a reply that repeats its prompt"
        out.print(f"  Guesses: {gain.tokens_a_step:.2f} tokens a step {replies}, for an estimated {gain.speedup:.1f}x")
    if peak := manifest.predicted_peak_bytes:
        out.print(f"  {'Estimated' if manifest.backend == 'gpu' else 'Predicted'} peak RAM: {format_bytes(peak)}")
    if done.fidelity:
        out.print(f"  Mean KLD from the original: {done.fidelity.kld_mean.value:.3g} (at most {manifest.max_kld:g})")
    out.print(f"Next: mobilize chat {quoted(done.path)}\n      mobilize bench {quoted(done.path)}")
