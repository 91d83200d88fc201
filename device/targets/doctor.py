"""`mobilize doctor`: whether this computer and each phone are ready to run a model."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.base.units import format_bytes
from mobilize.device.runner.job import RunnerJob
from mobilize.device.targets.base import Device
from mobilize.device.targets.discovery import NO_ADB, connect, default_serials, sees_usb
from mobilize.device.targets.phone import Phone
from mobilize.device.targets.readings import THERMAL_STATUS
from mobilize.device.transport import adb
from mobilize.device.transport.local import LOCAL
from mobilize.errors import MobilizeError
from mobilize.progress import SILENT, Progress

# What an int8 model of a billion parameters needs: the bundle and its weight cache on disk, the weights in RAM.
LOW_SPACE_BYTES = 2_500_000_000
LOW_APP_RAM_BYTES = 1_500_000_000
LOW_BATTERY_PERCENT = 25  # where androidx.benchmark refuses to run, since phones slow their big cores

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    device: str
    topic: str
    level: Level
    detail: str


def doctor(serials: Sequence[str] = (), *, progress: Progress = SILENT) -> list[Finding]:
    """Check this computer, adb, and the devices named or else all that are attached."""
    named = [serials] if isinstance(serials, str) else serials
    serials = [LOCAL if serial.lower() == LOCAL else serial for serial in named]
    findings = [Finding(LOCAL, "python", "ok", platform.python_version())]
    # Phones can be measured from a computer that the runtime has no build for.
    findings += _examine(LOCAL, progress, "error" if LOCAL in serials else "warning")
    try:
        findings.append(_adb())
        if not (serials := [*filter(None, serials)] or default_serials()):
            findings.append(Finding(LOCAL, "phones", "warning", "None is attached, so `bench` uses this computer."))
    except MobilizeError as error:
        return [*findings, Finding(LOCAL, "adb", "error", str(error))]
    return findings + [found for serial in serials if serial != LOCAL for found in _examine(serial, progress, "error")]


def _adb() -> Finding:
    if program := adb.find_adb():
        version = adb.call(program, "version").decode(errors="replace").splitlines()[:2]
        return Finding(LOCAL, "adb", "ok", f"{program} ({', '.join(version)})")
    if sees_usb():
        return Finding(LOCAL, "adb", "ok", "No adb program; adb-shell reaches USB and HOST:PORT devices.")
    return Finding(LOCAL, "adb", "warning", NO_ADB)


def _examine(serial: str, progress: Progress, on_failure: Level) -> list[Finding]:
    findings: list[Finding] = []
    topic = "connection"

    def report(topic: str, detail: str, warn: object = False) -> None:
        findings.append(Finding(serial, topic, "warning" if warn else "ok", detail))

    try:
        with connect(serial, progress=progress, reconnect_s=0) as device:
            info = device.describe()
            report("model", ", ".join(filter(None, [info.manufacturer, info.model, info.soc])))
            topic = "system"
            if isinstance(device, Phone):
                device.require_supported()
            report(topic, f"{info.os}, {f'API {info.api_level}, ' if info.api_level else ''}{info.abi}")
            _resources(device, report)
            topic = "runner"
            runner = device.install(progress)
            with RunnerJob(runner, runner.worker(), timeout_s=120) as job:
                job.step("library", runner.library)
            report(topic, f"starts, and loads {runner.runtime.name} {runner.runtime.version}")
    except MobilizeError as error:
        findings.append(Finding(serial, topic, on_failure, str(error)))
    return findings


def _resources(device: Device, report: Callable[[str, str, object], None]) -> None:
    info = device.describe()
    free = device.free_bytes()
    ours = device.used_bytes()
    space = f"{format_bytes(free)} free, and mobilize's files take {format_bytes(ours)}"
    report("storage", f"{space}; a bundle needs twice its size, or three times in 16 bits", free < LOW_SPACE_BYTES)
    if info.ram_bytes and info.kind == "android":
        share = info.ram_bytes * APP_RAM_SHARE
        ram = f"{format_bytes(info.ram_bytes)}, of which an app can count on about {format_bytes(share)}"
        report("RAM", ram, share < LOW_APP_RAM_BYTES)
    elif info.ram_bytes:
        report("RAM", format_bytes(info.ram_bytes), False)
    if info.battery and info.battery.percent is not None:
        low = info.battery.percent < LOW_BATTERY_PERCENT
        state = f"{info.battery.percent}%, {'charging' if info.battery.charging else 'not charging'}"
        state += "; a low battery slows a phone" * low
        state += "; Battery Saver is on, which slows it" * bool(info.battery.saver)
        report("battery", state, low or info.battery.saver)
    if (status := device.conditions(None).thermal_status) is not None:
        report("heat", f"thermal status {THERMAL_STATUS[status]}", status)
