from dataclasses import asdict

from mobilize.cli.console import JsonFlag, err, print_json, print_table

ADVICE = {
    "unauthorized": "accept the USB debugging prompt on it",
    "offline": "plug it in again",
    "no permissions": "add a udev rule for it",
}


def devices(as_json: JsonFlag = False) -> None:
    """List the Android devices that are attached."""
    from mobilize.device.targets.discovery import list_devices, no_device

    attached = list_devices()
    if as_json:
        print_json({"schema": 1, "devices": [asdict(device) for device in attached]})
        return
    rows = [
        (d.serial, "ready" if d.state == "device" else d.state, d.model or ADVICE.get(d.state, "")) for d in attached
    ]
    print_table([("Device", "State", "Model"), *rows, ("local", "ready", "this computer")])
    if not attached:
        err.print(str(no_device()))
