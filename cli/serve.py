import time
from typing import Annotated, Any

import typer

from mobilize.base.units import parse_tokens
from mobilize.cli.console import TerminalProgress, err
from mobilize.cli.device_console import DeviceOption, stop_cleanly_on_termination
from mobilize.cli.flags import BundleArgument, DropOldestFlag


def serve(
    bundle: BundleArgument,
    device: DeviceOption = None,
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key in MOBILIZE_API_KEY.")] = "127.0.0.1",
    name: Annotated[str | None, typer.Option(help="The model's id. Default: the bundle's file name.")] = None,
    queue: Annotated[int, typer.Option(help="How many requests may wait. Others get a 429.")] = 32,
    drop_oldest: DropOldestFlag = False,
    backend: Annotated[str, typer.Option(help="cpu or gpu.")] = "cpu",
    ctx: Annotated[str | None, typer.Option(help="A lower cap on a chat's tokens than the bundle's.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: the runtime's.")] = None,
) -> None:
    """Serve OpenAI's API on this computer, for a model that runs on a phone."""
    from mobilize.bundle.reader import read_bundle
    from mobilize.device import load
    from mobilize.server import serve

    stop_cleanly_on_termination()
    found = read_bundle(bundle, TerminalProgress())
    name = name or found.path.stem
    options: dict[str, Any] = {"backend": backend.lower(), "context": parse_tokens(ctx) if ctx else None}
    engine = load(found, device, threads=threads, progress=TerminalProgress(), **options)
    with serve(engine, host=host, port=port, name=name, queue=queue, drop_oldest=drop_oldest, log=_log) as url:
        print(url, flush=True)
        err.print(f"The model's id is {name}. Ctrl-C stops the server.", style="dim")
        while True:
            time.sleep(3600)


def _log(line: str) -> None:
    err.print(" ".join(line.split()), style="dim")
