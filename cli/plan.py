"""`mobilize plan`"""

from typing import Annotated

import typer

from mobilize.cli.console import JsonFlag, out, print_json, print_table, quoted
from mobilize.errors import BadInputError, CheckFailedError, PlatformError
from mobilize.units import format_bytes, format_tokens

COLUMNS = ("recipe", "ctx", "bundle", "KV cache", "peak RAM", "disk", "read/token", "head", "ceiling tok/s")


def plan(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder, or a preset: minicpm5-1b or minicpm5-2b (the default).")
    ] = None,
    ram: Annotated[str | None, typer.Option(help="The phone's whole RAM, such as 8GB.")] = None,
    device: Annotated[
        str | None, typer.Option("--device", "-s", metavar="SERIAL", help="Ask this phone its RAM.")
    ] = None,
    ram_share: Annotated[str | None, typer.Option(help="The share of it that an app can use. Default: 50%.")] = None,
    ctx: Annotated[list[str] | None, typer.Option(help="A cap to show; repeat it. Default: 2k to the limit.")] = None,
    quant: Annotated[
        list[str] | None, typer.Option(help="A recipe to show; repeat it. Default: all fixed ones.")
    ] = None,
    kv: Annotated[str | None, typer.Option(help="The CPU cache's precision: int8 (as a rule), f16 or f32.")] = None,
    backend: Annotated[str | None, typer.Option(help="cpu (the default) or gpu.")] = None,
    activations: Annotated[str | None, typer.Option(help="The GPU's precision: fp32 (the default) or fp16.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="The memory's bytes a second. Default: 30GB.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict size, memory and speed for each recipe and cap, from config.json alone."""
    from mobilize import export

    if device and ram:
        raise BadInputError("--ram and --device both give the phone's RAM. Leave one out.")
    target = {"kv": kv, "backend": backend, "activations": activations}
    found = export.plan(
        model,
        ram=_ram_of(device) if device else ram,
        ram_share=ram_share,
        ctx=ctx or (),
        quant=quant or (),
        bandwidth=bandwidth and bandwidth.removesuffix("/s"),
        revision=revision,
        **target,
    )
    if as_json:
        print_json({"schema": 1, **found.model_dump(mode="json")})
    else:
        out.print(f"{found.model} on the {found.backend.upper()}{' (estimates)' * found.estimate}", style="bold")
        caches = {f"{row.kv_bytes_per_token:,} bytes a token in {row.kv}": None for row in found.rows}
        out.print(
            f"{found.parameters / 1e6:,.1f}M parameters, {found.embedding_parameters / 1e6:,.1f}M of them embeddings; "
            f"{found.read_parameters / 1e6:,.1f}M are read for each token. The cache takes {', '.join(caches)}.\n"
        )
        rows = [
            (
                row.recipe,
                format_tokens(row.context),
                format_bytes(row.bundle_bytes),
                f"{format_bytes(row.kv_bytes)} {row.kv}",
                *map(format_bytes, (row.peak_bytes, row.disk_bytes, row.read_bytes)),
                f"{row.head_bytes / row.read_bytes:.0%}",
                f"{row.ceiling_tps:.1f} to {row.full_ceiling_tps:.1f}",
                {None: "", True: "fits", False: "too large"}[row.fits],
            )
            for row in found.rows
        ]
        print_table([(*COLUMNS, ""), *rows])
        out.print(f"\nThe ceiling is for {format_bytes(found.bandwidth)}/s, from an empty context to a full one.")
    if found.ram_bytes is None:
        return
    allowed = (
        f"{format_bytes(found.ram_bytes * found.ram_share)} ({found.ram_share:.0%} of {format_bytes(found.ram_bytes)})"
    )
    if found.recommended is None:
        raise CheckFailedError(f"Nothing fits in {allowed}. Try a smaller --ctx, --kv or model.")
    if not as_json:
        best = found.recommended
        recipe = next(
            (name for name in quant or () if name.lower().endswith(f"{best.recipe}.toml".lower())), best.recipe
        )
        flags = {"revision": revision, "quant": recipe, "ctx": format_tokens(best.context), **target}
        words = [
            *filter(None, [model]),
            *(word for key, value in flags.items() if value for word in (f"--{key}", value)),
        ]
        out.print(f"To fit is to peak within {allowed}. Recommended, at a peak of {format_bytes(best.peak_bytes)}:")
        out.print(f"  mobilize export {' '.join(map(quoted, words))}", style="bold")


def _ram_of(serial: str) -> int:
    from mobilize.device import connect

    with connect(serial) as phone:
        if (ram := phone.describe().ram_bytes) is None:
            raise PlatformError(f"{serial} doesn't tell how much RAM it has. Give --ram.")
    return ram
