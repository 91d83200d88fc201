"""Parsers for what Android prints. Each names the source that it follows. A missing value is None, never 0."""

import math
import re

from mobilize.device.results.result import Battery, DeviceInfo

# android.os.Temperature.TYPE_*. Types 6 to 8 are voltages, currents and percentages in the same list.
TEMPERATURE_TYPES = {0: "cpu", 1: "gpu", 2: "battery", 3: "skin", 9: "npu", 13: "soc"}
THERMAL_STATUS = ("NONE", "LIGHT", "MODERATE", "SEVERE", "CRITICAL", "EMERGENCY", "SHUTDOWN")


def parse_props(text: str) -> dict[str, str]:
    """`getprop`. A value may span lines."""
    return dict(re.findall(r"^\[([^\]\n]+)\]: \[(.*?)\]\r?$", text, re.MULTILINE | re.DOTALL))


def describe(serial: str, props: dict[str, str], meminfo: str, battery: str) -> DeviceInfo:
    def prop(*keys: str) -> str | None:
        values = (" ".join(props.get(key, "").split()) for key in keys)
        return next((value for value in values if value and value != "unknown"), None)

    # ro.soc.* came with Android 12; before it, the platform's code name is the best there is.
    soc = " ".join(filter(None, [prop("ro.soc.manufacturer"), prop("ro.soc.model")]))
    release, sdk = prop("ro.build.version.release"), prop("ro.build.version.sdk") or ""
    ram = re.search(r"^MemTotal:\s+(\d+) kB", meminfo, re.MULTILINE)
    return DeviceInfo(
        serial=serial,
        model=prop("ro.product.model"),
        manufacturer=prop("ro.product.manufacturer"),
        soc=soc or prop("ro.board.platform", "ro.hardware"),
        os=f"Android {release}" if release else None,
        api_level=int(sdk) if sdk.isdecimal() else None,
        abi=prop("ro.product.cpu.abi"),
        ram_bytes=int(ram[1]) * 1024 if ram else None,
        battery=parse_battery(battery),
    )


def parse_battery(text: str) -> Battery | None:
    """`dumpsys battery`, from BatteryService. Some vendors repeat a key for a second battery; the first counts."""
    fields = dict(reversed(re.findall(r"^  (\w[\w ]*): ?(\S+)", text, re.MULTILINE)))
    if "level" not in fields or fields.get("present") == "false":
        return None
    level, scale = fields["level"], fields.get("scale", "100")
    known = level.isdecimal() and scale.isdecimal() and int(scale) > 0
    return Battery(
        percent=100 * int(level) // int(scale) if known else None,
        charging=any(value == "true" for key, value in fields.items() if key.endswith(" powered")),
    )


def parse_thermal_status(text: str) -> int | None:
    """`dumpsys thermalservice`, from ThermalManagerService (Android 10 on). With no HAL it always says NONE."""
    match = re.search(r"^Thermal Status: ([0-6])\s*$", text, re.MULTILINE)
    no_sensors = "HAL Ready: false" in text and "IsStatusOverride: true" not in text
    return int(match[1]) if match and not no_sensors else None


def parse_temperatures(text: str) -> dict[str, float]:
    """The hottest sensor of each kind, in °C. The list headed "Cached" changes only when a threshold is crossed."""
    current = text.partition("Current temperatures from HAL:")[2]
    hottest: dict[str, float] = {}
    for value, code in re.findall(r"Temperature\{mValue=(-?\d+\.\d+(?:E-?\d+)?), mType=(\d{1,3}),", current):
        kind = TEMPERATURE_TYPES.get(int(code))
        if kind and -40 < float(value) < 200:  # HALs give absolute zero or the lowest float for "no reading"
            hottest[kind] = max(float(value), hottest.get(kind, -math.inf))
    return hottest


def parse_gpu_bytes(text: str, pid: int) -> int | None:
    """`dumpsys gpu --gpumem`, from GpuMem.cpp (Android 12 on), which has a line for each GPU that a process uses."""
    sizes = re.findall(rf"^Proc {pid} total: (\d+)", text, re.MULTILINE)
    return sum(map(int, sizes)) if sizes else None
