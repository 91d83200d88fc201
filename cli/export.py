"""`mobilize export`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json, quoted
from mobilize.units import format_bytes, format_tokens


def export(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder, or a preset: minicpm5-1b or minicpm5-2b (the default).")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The bundle's file, or a folder for it.")
    ] = None,
    ctx: Annotated[
        str | None, typer.Option(help="The cap on a chat's tokens, or auto with --ram. Default: 8k.")
    ] = None,
    ram: Annotated[str | None, typer.Option(help="The phone's whole RAM, such as 8GB. The bundle must fit it.")] = None,
    ram_share: Annotated[str | None, typer.Option(help="The share of it that an app can use. Default: 50%.")] = None,
    quant: Annotated[
        str | None,
        typer.Option(help="int8 (the default), int8-xl, int4, int4-mix, fp16, fp32, or a recipe's TOML file."),
    ] = None,
    calibrate: Annotated[
        bool | None,
        typer.Option("--calibrate/--no-calibrate", help="Fit the rounding to the model. Default: on for int4."),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Text or JSON Lines chats to calibrate on. Default: the model's own replies.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(help="The most that the bundle may take, such as 1.5GB. int4-mix fills it.")
    ] = None,
    max_kld: Annotated[
        float | None, typer.Option(help="Write the bundle only if its mean KLD from the original is at most this.")
    ] = None,
    kld_text: Annotated[Path | None, typer.Option(help="The text for --max-kld. Default: a built-in sample.")] = None,
    backend: Annotated[str | None, typer.Option(help="cpu (the default), or gpu, which also runs on the CPU.")] = None,
    activations: Annotated[str | None, typer.Option(help="The GPU's precision: fp32 (the default) or fp16.")] = None,
    kv: Annotated[str | None, typer.Option(help="The CPU cache's precision: int8 (as a rule), f16 or f32.")] = None,
    think: Annotated[
        str | None, typer.Option(help="on or off (the default): think unless a request says not to.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    engine: Annotated[str | None, typer.Option(help="auto (the default), direct or litert-torch.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use in place of the checkpoint's.")
    ] = None,
    verify: Annotated[
        bool | None, typer.Option("--verify/--no-verify", help="Check the bundle in the real runtime. Default: on.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of these settings. Flags win over it.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a LiteRT-LM bundle from a Hugging Face checkpoint."""
    from mobilize import export as api

    done = api.export(
        model,
        output=output,
        ctx=ctx,
        quant=quant,
        calibrate=calibrate,
        calibration=calibration,
        max_size=max_size,
        max_kld=max_kld,
        kld_text=kld_text,
        backend=backend,
        activations=activations,
        kv=kv,
        ram=ram,
        ram_share=ram_share,
        think=think,
        revision=revision,
        engine=engine,
        chat_template=chat_template,
        verify=verify,
        config=config,
        progress=TerminalProgress(),
    )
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
