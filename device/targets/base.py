"""The interface of a device, which is a phone or this computer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from mobilize.bundle.reader import Bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.device.results.result import DeviceInfo
from mobilize.device.runner.job import Runner
from mobilize.device.transport.base import Transport
from mobilize.errors import PlatformError
from mobilize.progress import Progress


@dataclass(frozen=True)
class PushedFile:
    """A file on a device. `sent_bytes` is 0 if it was there already, and below the size if a push was resumed."""

    serial: str
    path: str
    size_bytes: int
    sha256: str
    sent_bytes: int


@dataclass(frozen=True)
class Sensor:
    """A file on the device that holds one number."""

    name: str
    path: str
    unit: str
    scale: float


@dataclass(frozen=True)
class Conditions:
    """Readings that come from Android's `dumpsys`."""

    thermal_status: int | None = None
    temperatures: dict[str, float] = field(default_factory=dict)
    gpu_bytes: int | None = None
    screen_on: bool | None = None
    battery_saver: bool | None = None


@dataclass(frozen=True)
class SystemLog:
    """What Android's log holds about one process."""

    text: str = ""
    crash: list[str] = field(default_factory=list)


class KeptCache(Protocol):
    def loading(self) -> AbstractContextManager[str]:
        """Yield the folder for the runtime, which must load the bundle inside the block."""


class Device(ABC):
    """A phone or this computer, as `connect` gives it. Only `serial` and `describe` are public."""

    transport: Transport
    home: str  # all of mobilize's files are under this folder
    runner: Runner | None = None  # once it is installed

    @property
    def serial(self) -> str:
        return self.transport.serial

    def install(self, progress: Progress) -> Runner:
        """Put the runner and the runtime in place, once, and check that the runner starts."""
        self.runner = self.runner or self._install(progress)
        output = self.transport.run([self.runner.program])
        if not output.text.startswith("usage: mobilize-runner"):
            raise PlatformError(
                f"The runner doesn't start on {self.serial} (code {output.code}): {output.text.strip()}\n"
                f"Programs must be allowed to run from {self.home}. Try another device."
            )
        return self.runner

    @abstractmethod
    def describe(self) -> DeviceInfo:
        """The model, SoC, system, RAM and battery, as they are now."""

    def identity(self) -> str:
        """A name that is the same under each of the device's serials, as when it is on both USB and Wi-Fi."""
        return self.serial

    @abstractmethod
    def _install(self, progress: Progress) -> Runner: ...

    @abstractmethod
    def place(self, file: Path, sha256: str, progress: Progress, spare: int = 0, take_name: bool = False) -> PushedFile:
        """Make a file readable on the device, sending it unless it is there.

        It is sent only if there is also room for `spare` bytes of weight cache. With `take_name`, it becomes the model
        that the sample app finds under the file's name.
        """

    @abstractmethod
    def weight_cache(
        self, bundle: Bundle, placed: PushedFile, backend: str, context: int | None
    ) -> AbstractContextManager[KeptCache]:
        """The weight cache that lasts from one chat to the next. The runner must be installed."""

    @contextmanager
    def scratch_cache(self, bundle: Bundle, backend: str) -> Iterator[str]:
        """Yield an empty folder for a weight cache, and delete it afterwards.

        It lies in `jobs/`, so if this run is killed, the next one deletes it.
        """
        self.require_room(cache_bytes(bundle, backend), f"the weight cache of {bundle.path.name}")
        self.transport.make_folder(folder := f"{self.home}/jobs/cache-{secrets.token_hex(6)}")
        try:
            yield folder
        finally:
            with suppress(PlatformError):
                self.transport.remove(folder)

    @abstractmethod
    def require_room(self, needed: int, what: str) -> None:
        """Raise unless `needed` bytes are free for `what`. Idle weight caches are deleted if that makes room."""

    def remove_files(self) -> int:
        """Remove all of mobilize's files. Returns the bytes freed."""
        self.let_sleep()
        freed = self.used_bytes()
        self.runner = None
        self.transport.remove(self.home)
        return freed

    @abstractmethod
    def program(self, file: Path, progress: Progress, cores: Sequence[int] = ()) -> list[str]:
        """Put a user's program and its libraries on the device, and return the command that starts it on `cores`."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def used_bytes(self) -> int:
        """The size of mobilize's files."""

    def sensors(self) -> list[Sensor]:
        return []

    def conditions(self, pid: int | None) -> Conditions:
        return Conditions()

    def gpu_resident_bytes(self, pid: int, gpu_bytes: int) -> int | None:
        """How much of a process's GPU memory is also counted in its resident memory."""
        return None

    def system_log(self, pid: int, seconds: float) -> SystemLog:
        """Read Android's log about a process that started no more than `seconds` ago."""
        return SystemLog()

    def keep_awake(self) -> None:  # noqa: B027
        """Turn the screen on, and keep it on until `let_sleep`. Calling it again does no harm."""

    def let_sleep(self) -> None:  # noqa: B027
        """Restore the settings that `keep_awake` changed, in this run or in one that was killed."""
