"""`mobilize bench`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from mobilize.cli import console
from mobilize.cli.console import JsonFlag, TerminalProgress, print_json
from mobilize.cli.device_console import DeviceOption, print_result, print_troubles, stop_cleanly_on_termination


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def bench(
    bundles: Annotated[
        list[Path], typer.Argument(help="One or more .litertlm files, and any GGUFs to set beside them.")
    ],
    device: DeviceOption = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for results and the report.")] = Path("results"),
    backend: Annotated[list[str] | None, _option("cpu|gpu", "Repeat for both. Default: those declared.")] = None,
    threads: Annotated[list[str] | None, _option("N", "CPU threads; repeat it. Default: the runtime's.")] = None,
    prompt: Annotated[list[str] | None, _option("LENGTH", "As 4k, 50% or full; repeat it. Default: 256, full.")] = None,
    decode: Annotated[str | None, _option("TOKENS", "Tokens to decode in each run. Default: 64.")] = None,
    repeats: Annotated[int | None, _option("N", "Runs at each prompt length. Default: 3.")] = None,
    ctx: Annotated[str | None, _option("TOKENS", "Load with a lower cap, or give one to a model with none.")] = None,
    sustain: Annotated[str | None, _option("TIME", "Also run without rest for this long, as in 5m.")] = None,
    think: Annotated[bool | None, typer.Option("--think", help="Also ask real questions with thinking on.")] = None,
    think_budget: Annotated[str | None, _option("TIME", "What each such answer may take. Default: 60s.")] = None,
    check: Annotated[bool | None, typer.Option(help="Compare answers with this computer's CPU. Default: on.")] = None,
    cooldown: Annotated[str | None, _option("TIME", "The longest wait for a hot phone. Default: 5m.")] = None,
    timeout: Annotated[str | None, _option("TIME", "The silence that counts as a hang. Default: 15m.")] = None,
    reconnect: Annotated[str | None, _option("TIME", "The wait for a dropped link. Default: 60s.")] = None,
    system_trace: Annotated[bool | None, typer.Option("--system-trace", help="Pull the phone's own trace.")] = None,
    llama_bench: Annotated[Path | None, _option("FILE", "A llama-bench built for the device, for GGUFs.")] = None,
    config: Annotated[Path | None, _option("FILE", "A TOML file of these settings; flags win over it.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Push a bundle to a phone and measure its speed and memory. With no phone attached, measure this computer."""
    from mobilize.config import read_toml
    from mobilize.device import bench
    from mobilize.device.benchmarking.settings import BenchSettings
    from mobilize.device.results.report import tables
    from mobilize.device.results.result import document, exit_code

    flags: dict[str, Any] = {"decode": decode, "repeats": repeats, "ctx": ctx, "sustain": sustain, "think": think}
    flags |= {"think_budget": think_budget, "check": check, "cooldown": cooldown, "timeout": timeout}
    flags |= {"reconnect": reconnect, "system_trace": system_trace, "llama_bench": llama_bench}
    for key, values in {"backends": backend, "threads": threads, "prompts": prompt}.items():
        flags[key] = [part for value in values for part in value.split(",")] if values else None
    settings = read_toml(config, BenchSettings).beside(config).model_dump(exclude_unset=True) if config else {}
    settings |= {key: value for key, value in flags.items() if value is not None}

    stop_cleanly_on_termination()
    results = bench(bundles, device, out=out, progress=TerminalProgress(), **settings)
    if as_json:
        print_json(document(results))
    else:
        for result in results:
            print_result(result)
        console.out.print(f"\nMedians, with the lowest and highest run. {' '.join(tables.notes(results))}", style="dim")
        console.out.print(f"Report: {out / 'report.html'}")
    print_troubles(results)
    raise typer.Exit(exit_code(results))
