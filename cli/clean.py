"""`mobilize clean`"""

from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json
from mobilize.cli.device_console import DeviceOption
from mobilize.units import format_bytes


def clean(device: DeviceOption = None, as_json: JsonFlag = False) -> None:
    """Remove mobilize's files from a device, and no others."""
    from mobilize.device import clean, connect

    with connect(device, progress=TerminalProgress()) as held:
        freed = clean(held)
    if as_json:
        print_json({"schema": 1, "serial": held.serial, "freed_bytes": freed})
    else:
        out.print(f"Freed {format_bytes(freed)} on {held.serial}." if freed else f"Nothing to remove on {held.serial}.")
