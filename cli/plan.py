from collections.abc import Sequence
from typing import Annotated, Any

import typer

from mobilize.base.units import format_bytes, format_tokens
from mobilize.cli.console import JsonFlag, TerminalProgress, err, out, print_json, print_table, quoted
from mobilize.errors import BadInputError, CheckFailedError, PlatformError

COLUMNS = (
    "recipe",
    "usual KLD",
    "ctx",
    "bundle",
    "KV cache",
    "peak RAM",
    "disk",
    "read/token",
    "head",
    "ceiling tok/s",
)


def plan(
    device: Annotated[
        str | None, typer.Option("--device", "-s", metavar="SERIAL", help="Ask this phone its RAM.")
    ] = None,
    as_json: JsonFlag = False,
    **settings: Annotated[Any, "mobilize.export.settings:PlanSettings"],
) -> None:
    """Predict size, memory and speed for each recipe and cap, without the weights."""
    from mobilize import export

    if device and settings["ram"]:
        raise BadInputError("--ram and --device both give the phone's RAM. Leave one out.")
    if device:
        settings["ram"] = _ram_of(device)
    found = export.plan(progress=TerminalProgress(), **settings)
    for key in ("ram_share", "app_ram"):
        if settings[key] is not None and found.ram_bytes is None:
            err.print(f"note: --{key.replace('_', '-')} has no effect without --ram or --device.")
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
                f"{row.usual_kld:g}",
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
        out.print("The usual KLD is from other models. `mobilize export` measures this one's.")
    if found.ram_bytes is None:
        return
    allowed = (
        f"{format_bytes(found.ram_bytes * found.ram_share)} ({found.ram_share:.0%} of {format_bytes(found.ram_bytes)})"
    )
    if found.recommended is None:
        raise CheckFailedError(f"Nothing fits in {allowed}. Try a smaller --ctx, --kv or model.")
    if not as_json:
        best = found.recommended
        flags = {
            "revision": settings["revision"],
            "base": settings["base"],
            "base-revision": settings["base_revision"],
            "quant": _as_typed(best.recipe, settings["quant"] or ()),
            "ctx": format_tokens(best.context),
        }
        flags |= {key: settings[key] for key in ("kv", "rewind", "draft", "backend", "activations")}
        words = [
            *filter(None, [settings["model"]]),
            *(word for key, value in flags.items() if value for word in (f"--{key}", value)),
        ]
        left = found.ram_bytes * found.ram_share - best.peak_bytes
        out.print(
            f"A bundle fits if it peaks within {allowed}. This one peaks at {format_bytes(best.peak_bytes)}, "
            f"which leaves {'only ' * (left < found.app_ram_bytes)}{format_bytes(left)} for the app itself:"
        )
        out.print(f"  mobilize export {' '.join(map(quoted, words))}", style="bold")


def _as_typed(recipe: str, given: Sequence[str]) -> str:
    """What --quant takes for the recipe of this name."""
    from mobilize.export.weights.recipe import load_recipe

    return recipe if recipe in given else next((each for each in given if load_recipe(each).name == recipe), recipe)


def _ram_of(serial: str) -> int:
    from mobilize.device import connect

    with connect(serial) as phone:
        if (ram := phone.describe().ram_bytes) is None:
            raise PlatformError(f"{serial} doesn't tell how much RAM it has. Give --ram.")
    return ram
