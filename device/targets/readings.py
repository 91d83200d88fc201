"""Parsers for what Android prints. Each names the source that it follows. A missing value is None, never 0."""

import math
import re
from typing import NamedTuple

from mobilize.base.gpu_fallbacks import fallback_lines
from mobilize.device.results.result import Battery, DeviceInfo

# android.os.Temperature.TYPE_*. Types 6 to 8 are voltages, currents and percentages in the same list.
TEMPERATURE_TYPES = {0: "cpu", 1: "gpu", 2: "battery", 3: "skin", 9: "npu", 13: "soc"}
THERMAL_STATUS = ("NONE", "LIGHT", "MODERATE", "SEVERE", "CRITICAL", "EMERGENCY", "SHUTDOWN")
EMULATED = ("goldfish", "ranchu", "cutf_cvm", "gce_x86", "gce_x86_64")  # values of ro.hardware
# A line of `logcat -v threadtime`: the date and time, the process, the thread, the priority, the tag and the text.
LOG_LINE = re.compile(r"^\d\d-\d\d [\d:.]+ +(\d+) +\d+ [A-Z] .*?: ?(.*?)\r?$", re.MULTILINE)


def parse_props(text: str) -> dict[str, str]:
    """Parse `getprop`. A value may span lines."""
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
        virtual=prop("ro.hardware") in EMULATED,
    )


def _battery_fields(text: str) -> dict[str, str]:
    """If a key is repeated for a second battery, the first counts."""
    return dict(reversed(re.findall(r"^  (\w[\w ]*): ?(\S+)", text, re.MULTILINE)))


def parse_battery(text: str) -> Battery | None:
    """Parse `dumpsys battery`, from BatteryService."""
    fields = _battery_fields(text)
    if "level" not in fields or fields.get("present") == "false":
        return None
    level, scale = fields["level"], fields.get("scale", "100")
    known = level.isdecimal() and scale.isdecimal() and int(scale) > 0
    return Battery(
        percent=100 * int(level) // int(scale) if known else None,
        charging=any(value == "true" for key, value in fields.items() if key.endswith(" powered")),
        saver=parse_battery_saver(text),
    )


class Gauge(NamedTuple):
    is_plugged: bool
    is_overridden: bool  # by `dumpsys battery set` or `unplug`
    volts: float | None
    counter_ah: float | None  # the charge that is left
    capacity_ah: float | None


def parse_gauge(text: str) -> Gauge:
    """Parse `dumpsys battery` for measuring energy. A value whose unit can't be told is None.

    Android gives mV and µAh, and some makers µV and mAh. Others give whole volts, which are too coarse.
    """
    fields, battery = _battery_fields(text), parse_battery(text)
    voltage, counter = (
        int(value) if (value := fields.get(key, "")).isdecimal() else 0 for key in ("voltage", "Charge counter")
    )
    volts = next((voltage * unit for unit in (1e-3, 1e-6) if 2.5 < voltage * unit < 5), None)
    share = battery.percent / 100 if battery and (battery.percent or 0) >= 10 and battery.percent else math.nan
    left_ah = next((counter * unit for unit in (1e-6, 1e-3) if volts and 1 < counter * unit / share < 30), None)
    return Gauge(
        not battery or battery.charging, "UPDATES STOPPED" in text, volts, left_ah, left_ah and left_ah / share
    )


def parse_screen_on(text: str) -> bool | None:
    """Parse `dumpsys power`, from PowerManagerService. A screen saver counts as on.

    Samsung prints `getWakefulnessLocked()` in place of `mWakefulness`.
    """
    match = re.search(r"^\s*(?:mWakefulness|getWakefulnessLocked\(\))=([A-Z]\w+)", text, re.MULTILINE)
    return match[1] in ("Awake", "Dreaming") if match else None


def parse_battery_saver(text: str) -> bool | None:
    """Parse `dumpsys power`, from BatterySavingStats (Android 9 on) or from PowerManagerService (Android 8)."""
    match = re.search(r"(?:Battery Saver is currently: |\bmLowPowerModeEnabled=)(\w+)", text)
    return match[1] in ("ON", "true") if match else None


def parse_thermal_status(text: str) -> int | None:
    """Parse `dumpsys thermalservice`, from ThermalManagerService (Android 10 on).

    A phone with no thermal HAL always says NONE, so its status counts as unknown.
    """
    match = re.search(r"^Thermal Status: ([0-6])\s*$", text, re.MULTILINE)
    no_sensors = "HAL Ready: false" in text and "IsStatusOverride: true" not in text
    return int(match[1]) if match and not no_sensors else None


def parse_temperatures(text: str) -> dict[str, float]:
    """Find the hottest sensor of each kind in `dumpsys thermalservice`, in °C.

    The list headed "Cached" is skipped, because it changes only when a threshold is crossed.
    """
    current = text.partition("Current temperatures from HAL:")[2]
    hottest: dict[str, float] = {}
    for value, code in re.findall(r"Temperature\{mValue=(-?\d+\.\d+(?:E-?\d+)?), mType=(\d{1,3}),", current):
        kind = TEMPERATURE_TYPES.get(int(code))
        if kind and -40 < float(value) < 200:  # HALs give absolute zero or the lowest float for "no reading"
            hottest[kind] = max(float(value), hottest.get(kind, -math.inf))
    return hottest


def parse_gpu_bytes(text: str, pid: int) -> int | None:
    """Sum a process's lines in `dumpsys gpu --gpumem`, from GpuMem.cpp (Android 12 on). Each GPU has one."""
    sizes = re.findall(rf"^Proc {pid} total: (\d+)", text, re.MULTILINE)
    return sum(map(int, sizes)) if sizes else None


def parse_adreno_resident_bytes(smaps: str) -> int | None:
    """Sum the resident bytes of Adreno's mappings in /proc/PID/smaps. None with another GPU."""
    sizes = re.findall(r" /dev/kgsl-3d0\s+(?:\w+: .*\n)*?Rss: +(\d+) kB", smaps)
    return sum(map(int, sizes)) * 1024 if sizes else None


def parse_cores(text: str) -> list[int] | None:
    """Parse the kernel's list of cores, as in 0-3,7."""
    ranges = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", text)
    return [core for first, last in ranges for core in range(int(first), int(last or first) + 1)] or None


def parse_log_lines(text: str) -> str:
    """Keep the log lines of `logcat`'s output, and drop its dividers and its own errors."""
    return "".join(f"{line[0].rstrip()}\n" for line in LOG_LINE.finditer(text))


def parse_crash(text: str, pid: int) -> list[str]:
    """Find the report of a process's crash in `logcat -b crash`.

    Most of it is written by debuggerd's own process, which is found by the line that names the one that died.
    """
    lines = LOG_LINE.findall(text)
    reporter = next((writer for writer, line in lines if line.startswith(f"pid: {pid}, tid: ")), None)
    return [line.rstrip() for writer, line in lines if writer in (reporter, str(pid)) and line.strip()]


def find_fallbacks(log: str) -> list[str]:
    return fallback_lines(LOG_LINE.sub(r"\2", log))
