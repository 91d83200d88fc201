from dataclasses import asdict

import typer

from mobilize.cli.console import JsonFlag, TerminalProgress, print_json, print_table
from mobilize.cli.device_console import DevicesOption
from mobilize.errors import PlatformError


def doctor(device: DevicesOption = None, as_json: JsonFlag = False) -> None:
    """Check this computer, adb and each phone, and start the runner on them."""
    from mobilize.device import doctor

    findings = doctor(device or (), progress=TerminalProgress())
    if as_json:
        print_json({"schema": 1, "findings": [asdict(finding) for finding in findings]})
    else:
        print_table([(found.device, found.topic, found.level, found.detail) for found in findings], header=False)
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(PlatformError.exit_code)
