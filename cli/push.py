from dataclasses import asdict
from typing import Annotated

import typer

from mobilize.base.units import format_bytes
from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json
from mobilize.cli.device_console import DeviceOption, stop_cleanly_on_termination


def push(
    bundle: Annotated[str, typer.Argument(help="A .litertlm file or a GGUF, or hf://ORG/REPO[/FILE] on the hub.")],
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Send a bundle to a phone and check its SHA-256 there."""
    from mobilize.device import push

    stop_cleanly_on_termination()
    pushed = push(bundle, device, progress=TerminalProgress())
    if as_json:
        print_json({"schema": 1, **asdict(pushed)})
        return
    size = format_bytes(pushed.size_bytes)
    if pushed.sent_bytes == 0:
        out.print(f"Already on {pushed.serial}: {pushed.path} ({size})")
    else:
        resumed = f", resumed with {format_bytes(pushed.sent_bytes)} to go" * (pushed.sent_bytes < pushed.size_bytes)
        out.print(f"Pushed to {pushed.serial}: {pushed.path} ({size}{resumed})")
    out.print(f"SHA-256 {pushed.sha256}")
