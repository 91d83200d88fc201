"""An Android device."""

import math
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.base.native import RUNTIME_VERSION
from mobilize.base.units import format_bytes
from mobilize.bundle.reader import Bundle
from mobilize.caches.weights import variant
from mobilize.caches.weights_size import cache_bytes
from mobilize.device.results.result import DeviceInfo, RuntimeInfo
from mobilize.device.runner.build import runner_binary
from mobilize.device.runner.job import Runner
from mobilize.device.runner.library import SHA256, android_library
from mobilize.device.targets import readings, screen
from mobilize.device.targets.base import Conditions, Device, PushedFile, Sensor, SystemLog
from mobilize.device.targets.phone_caches import PhoneCache, PhoneCaches
from mobilize.device.targets.phone_files import BOOT_ID, HOME, holds
from mobilize.device.targets.phone_models import PhoneModels
from mobilize.device.targets.transfer import Transfer
from mobilize.device.transport.android import STORAGE, AndroidTransport
from mobilize.errors import PlatformError
from mobilize.progress import SILENT, Progress

MIN_API_LEVEL = 26  # Android 8, the first with sha256sum
MODELS = f"{HOME}/models"
CPU_FREQUENCIES = "/sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq"
BATTERY = "/sys/class/power_supply/battery"
POWER = "dumpsys power | grep -E 'Wakefulness|Battery Saver is|mLowPowerModeEnabled'"
MALI = "/dev/mali0"  # made by Arm's kernel driver


class Phone(Device):
    transport: AndroidTransport

    def __init__(self, transport: AndroidTransport) -> None:
        self.transport, self.home = transport, HOME
        self._caches = PhoneCaches(transport, f"{HOME}/cache")
        self._models = PhoneModels(transport, MODELS, f"{HOME}/versions", self._caches.forget)
        self._props = readings.parse_props(transport.check("getprop"))

    def describe(self) -> DeviceInfo:
        text = self.transport.shell(f"cat /proc/meminfo; dumpsys battery; {POWER}").text
        return readings.describe(self.serial, self._props, meminfo=text, battery=text)

    def identity(self) -> str:
        # Emulators and some cheap phones share a serial number, so the boot id tells them apart.
        boot = self.transport.shell(f"cat {BOOT_ID}")
        return f"{self._props.get('ro.serialno')} {self.serial if boot.code else boot.text.strip()}"

    def require_supported(self) -> str:
        """Return the phone's ABI. Raises if the runtime can't run on this phone."""
        info = readings.describe(self.serial, self._props, meminfo="", battery="")
        if info.abi not in SHA256:
            raise PlatformError(f"{info.name} is {info.abi}, and LiteRT-LM needs arm64-v8a or x86_64. Use another.")
        if (info.api_level or 0) < MIN_API_LEVEL:
            raise PlatformError(f"{info.name} runs {info.os}, and mobilize needs Android 8 or later. Use another.")
        return info.abi

    def _install(self, progress: Progress) -> Runner:
        abi = self.require_supported()
        library = android_library(abi, progress)
        runner = self.install_runner()
        pushed = self.push(library, SHA256[abi], f"{self.home}/bin/liblitert-lm.so", SILENT)
        runtime = RuntimeInfo(name="LiteRT-LM", version=RUNTIME_VERSION, sha256=SHA256[abi])
        return Runner(self.transport, self.home, runner, pushed, runtime)

    def install_runner(self) -> str:
        binary = runner_binary(f"android-{self.require_supported()}")
        return self.push(binary, sha256_file(binary), f"{self.home}/bin/mobilize-runner", SILENT)

    def place(self, file: Path, sha256: str, progress: Progress, spare: int = 0, take_name: bool = False) -> PushedFile:
        self.require_supported()
        send = partial(self._send, file, sha256, progress=progress, spare=spare)
        return self._models.place(file, sha256, take_name, progress, send)

    def remove_model(self, file: Path) -> None:
        self._models.remove(file, sha256_file(file))

    def weight_cache(self, bundle: Bundle, placed: PushedFile, backend: str, context: int | None) -> PhoneCache:
        assert self.runner is not None
        size = cache_bytes(bundle, backend)

        def make_room() -> None:
            self._caches.prune(adding=size)
            self.require_room(size, f"the weight cache of {bundle.path.name}")

        # An update of Android can bring another GPU driver.
        build = self.runner.runtime.sha256, self._props.get("ro.build.fingerprint")
        identity = f"{placed.sha256} {build} {variant(backend, context)}"
        return PhoneCache(self._caches, self.runner.program, placed.path, identity, size, make_room)

    def room_to_place(self, file: Path, sha256: str) -> int:
        """The free space that `place` needs, estimated from file sizes alone. `place` checks again by hash."""
        return 0 if self._models.seems_there(file, sha256) else self._transfer(file, sha256).room_bytes

    def _transfer(self, file: Path, sha256: str) -> Transfer:
        return Transfer(self.transport, file, sha256, f"{self.home}/incoming", self.install_runner)

    def program(self, file: Path, progress: Progress, cores: Sequence[int] = ()) -> list[str]:
        folder = f"{self.home}/programs"
        files = [file, *sorted(file.parent.glob("lib*.so*"))]
        with progress.task(file.name, len(files)) as advance:
            for each in files:
                self.push(each, sha256_file(each), f"{folder}/{each.name}", SILENT)
                advance(1)
        pinned = ["taskset", f"{sum(1 << core for core in cores):x}"] if cores else []
        return ["/system/bin/env", f"LD_LIBRARY_PATH={folder}", *pinned, f"{folder}/{file.name}"]

    def push(self, file: Path, sha256: str, target: str, progress: Progress) -> str:
        """Send a file to `target`, unless it is there. Returns `target`."""
        with progress.task("look for it"):
            is_there = holds(self.transport, target, file.stat().st_size, sha256)
        if not is_there:
            self._send(file, sha256, target, progress)
        return target

    def _send(self, file: Path, sha256: str, target: str, progress: Progress, spare: int = 0) -> int:
        transfer = self._transfer(file, sha256)
        needed = max(transfer.room_bytes, transfer.size - transfer.kept + spare)
        self.require_room(needed, file.name + " with its weight cache" * bool(spare))
        return transfer.finish(target, progress)

    def require_room(self, needed: int, what: str) -> None:
        if not needed:
            return
        caches = partial(self._caches.prune, adding=0)
        # Caches are deleted only if that frees enough, so they are tried again once old models are gone.
        for prune in (caches, self._models.prune, caches):
            if needed <= (free := self.free_bytes()):
                return
            prune(freeing=needed - free)
        if needed > (free := self.free_bytes()):
            ours = self.used_bytes()
            clean = f" (`mobilize clean --device {self.serial}` frees {format_bytes(ours)})" if ours > 1e6 else ""
            raise PlatformError(
                f"{self.serial} has {format_bytes(free)} free in {STORAGE}; {what} needs {format_bytes(needed)}.\n"
                f"Free {format_bytes(needed - free)}{clean}, or use a smaller bundle."
            )

    def free_bytes(self) -> int:
        return self.transport.free_bytes()

    def used_bytes(self) -> int:
        output = self.transport.shell(f"du -sk {self.home} 2>/dev/null").text.split()
        return int(output[0]) * 1024 if output else 0

    def sensors(self) -> list[Sensor]:
        """The sensors that this phone lets the shell read. The kernel gives µA and kHz, hence the scales."""
        wanted = f"{CPU_FREQUENCIES} {BATTERY}/current_now"
        readable = self.transport.shell(f"for f in {wanted}; do cat $f >/dev/null 2>&1 && echo $f; done").text.split()
        return [
            Sensor("battery.current", path, "mA", 1e-3)
            if path.startswith(BATTERY)
            else Sensor(f"frequency.{posixpath.basename(posixpath.dirname(path))}", path, "MHz", 1e-3)
            for path in readable
        ]

    def conditions(self, pid: int | None) -> Conditions:
        text = self.transport.shell(f"dumpsys thermalservice; {POWER}" + ("; dumpsys gpu --gpumem" if pid else "")).text
        return Conditions(
            thermal_status=readings.parse_thermal_status(text),
            temperatures=readings.parse_temperatures(text),
            gpu_bytes=readings.parse_gpu_bytes(text, pid) if pid else None,
            screen_on=readings.parse_screen_on(text),
            battery_saver=readings.parse_battery_saver(text),
        )

    def gpu_resident_bytes(self, pid: int, gpu_bytes: int) -> int | None:
        """How much of a process's GPU memory is also counted in its resident memory.

        Mali's driver adds every page that it allocates to the process's file-backed memory, in
        `kbasep_os_process_page_usage_update`. Adreno's adds the pages that the CPU has touched, as any mapping does.
        """
        if self.transport.shell(f"[ -e {MALI} ]").code == 0:
            return gpu_bytes
        mappings = self.transport.shell(f"grep -E '^([0-9a-f]+-|Rss:)' /proc/{pid}/smaps").text
        mapped = readings.parse_adreno_resident_bytes(mappings)
        return mapped and min(mapped, gpu_bytes)

    def system_log(self, pid: int, seconds: float) -> SystemLog:
        # Process ids are reused, so older lines are left out. Another process reports a crash, so the crash
        # buffer can't be filtered by id.
        logcat = f"logcat -d -v threadtime -T $(($(date +%s) - {math.ceil(seconds) + 1})).000"
        mark = "--------- crashes"
        output = self.transport.shell(f"{logcat} -b main --pid={pid}; echo {mark}; {logcat} -b crash")
        own, _, crashes = output.text.rpartition(mark)
        return SystemLog(readings.parse_log_lines(own), readings.parse_crash(crashes, pid))

    def keep_awake(self) -> None:
        screen.keep_on(self.transport, self.home)

    def let_sleep(self) -> None:
        with suppress(PlatformError):  # if the link is lost, the phone restores its settings by itself
            screen.restore(self.transport, self.home)
