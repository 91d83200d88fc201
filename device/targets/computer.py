"""This computer, measured with the same runner as a phone."""

import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil

from mobilize.base.files import cache_dir, cache_root, replacing, require_space, sha256_file
from mobilize.base.native import RUNTIME_VERSION, library_path
from mobilize.bundle.reader import Bundle
from mobilize.caches.folder import WEIGHTS, empty, prune, remove_folder, size_of
from mobilize.caches.weights import WeightCache, is_useless
from mobilize.device.results.result import DeviceInfo, RuntimeInfo
from mobilize.device.runner.build import TARGETS, runner_binary
from mobilize.device.runner.job import Runner
from mobilize.device.targets.base import Device, PushedFile
from mobilize.device.transport.local import LOCAL, Local
from mobilize.errors import PlatformError
from mobilize.progress import Progress


class Computer(Device):
    def __init__(self, home: Path | None = None) -> None:
        self.transport = Local()
        self.home = str((home or cache_dir(LOCAL)).resolve())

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
        runtime = RuntimeInfo(name="LiteRT-LM", version=RUNTIME_VERSION, sha256=sha256_file(library))
        return Runner(self.transport, self.home, str(runner), str(library), runtime)

    def place(self, file: Path, sha256: str, progress: Progress, spare: int = 0, take_name: bool = False) -> PushedFile:
        """Give the file's own path. A link isn't resolved, because the runtime needs a name that ends in .litertlm."""
        return PushedFile(LOCAL, str(file.absolute()), file.stat().st_size, sha256, sent_bytes=0)

    def weight_cache(self, bundle: Bundle, placed: PushedFile, backend: str, context: int | None) -> WeightCache:
        """The weight cache that `mobilize.runtime.Engine` uses for this bundle too."""
        return WeightCache(bundle, library_path(), backend, context)

    def require_room(self, needed: int, what: str) -> None:
        if self.free_bytes() < needed:
            prune(cache_dir(WEIGHTS), needed, is_useless)
        require_space(Path(self.home), needed, what, "or set MOBILIZE_CACHE to a folder on another disk")

    def remove_files(self) -> int:
        """Remove the runner's folder and the idle weight caches. Calibrations stay. Returns the bytes freed."""
        freed = size_of(Path(self.home))
        self.runner = None
        remove_folder(Path(self.home))
        return freed + empty(cache_root() / WEIGHTS)

    def program(self, file: Path, progress: Progress, cores: Sequence[int] = ()) -> list[str]:
        """The command that runs a program in place. `cores` is unused: the runtime picks cores only on a phone."""
        return [str(file.resolve())]

    def free_bytes(self) -> int:
        Path(self.home).mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self.home).free

    def used_bytes(self) -> int:
        return size_of(Path(self.home)) + size_of(cache_root() / WEIGHTS)
