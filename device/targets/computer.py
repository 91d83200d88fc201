"""This computer, measured with the same runner as a phone."""

import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import psutil

from mobilize.device.results.result import DeviceInfo, RuntimeInfo
from mobilize.device.runner.build import TARGETS, runner_binary
from mobilize.device.runner.job import Runner
from mobilize.device.targets.base import Device, PushedFile
from mobilize.device.transport.local import LOCAL, Local
from mobilize.errors import PlatformError
from mobilize.files import cache_dir, replacing, require_space, sha256_file
from mobilize.progress import Progress
from mobilize.runtime import library_path


class Computer(Device):
    def __init__(self, home: Path | None = None) -> None:
        self.transport, self.home = Local(), str((home or cache_dir(LOCAL)).resolve())

    def describe(self) -> DeviceInfo:
        return DeviceInfo(
            serial=LOCAL,
            kind="host",
            model=f"{psutil.cpu_count()} logical cores",
            os=platform.platform(terse=True).split("-with-")[0].removesuffix(f"-{platform.machine()}"),
            abi=platform.machine(),
            ram_bytes=psutil.virtual_memory().total,
        )

    def _install(self, progress: Progress) -> Runner:
        target = f"{platform.system()}-{platform.machine()}".lower()
        library = library_path()
        if target not in TARGETS:
            raise PlatformError(f"The runner is not built for this computer ({target}). Attach a phone.")
        # It is copied because a file from a wheel may have lost its executable bit.
        binary = runner_binary(target)
        runner = Path(self.home, "bin", f"mobilize-runner{binary.suffix}{'.exe' * target.startswith('windows')}")
        if not runner.exists():
            runner.parent.mkdir(parents=True, exist_ok=True)
            with replacing(runner) as partial:
                shutil.copyfile(binary, partial)
                partial.chmod(0o755)
        runtime = RuntimeInfo(name="LiteRT-LM", version=version("litert-lm-api"), sha256=sha256_file(library))
        return Runner(self.transport, self.home, str(runner), str(library), runtime)

    def place(self, file: Path, sha256: str, progress: Progress, spare: int = 0) -> PushedFile:
        """Nothing is copied: the file is used in place."""
        require_space(Path(self.home), spare, f"the weight cache of {file.name}", "or move MOBILIZE_CACHE")
        return PushedFile(LOCAL, str(file.resolve()), file.stat().st_size, sha256, sent_bytes=0)

    def program(self, file: Path, progress: Progress) -> list[str]:
        return [str(file.resolve())]

    def free_bytes(self) -> int:
        Path(self.home).mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self.home).free

    def used_bytes(self) -> int:
        return sum(file.stat().st_size for file in Path(self.home).rglob("*") if file.is_file())
