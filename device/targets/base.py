"""The interface of a device, which is a phone or this computer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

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


class Device(ABC):
    """A phone or this computer, as `connect` gives it. Only `serial` and `describe` are public."""

    transport: Transport
    home: str  # all of mobilize's files are under this folder
    runner: Runner | None = None  # once it is installed

    @property
    def serial(self) -> str:
        return self.transport.serial

    def cache_folder(self, name: str, sha256: str = "") -> str:
        """Where the runtime keeps the weight cache of one version of a bundle; with no hash, of all versions."""
        return f"{self.home}/cache/{name}/{sha256[:16]}".rstrip("/")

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
        """The same for one device under two serials, as when it is on both USB and Wi-Fi."""
        return self.serial

    @abstractmethod
    def _install(self, progress: Progress) -> Runner: ...

    @abstractmethod
    def place(self, file: Path, sha256: str, progress: Progress, spare: int = 0) -> PushedFile:
        """Make a file readable on the device, with room for `spare` more bytes of weight cache."""

    @abstractmethod
    def program(self, file: Path, progress: Progress) -> list[str]:
        """Put a user's program and its libraries on the device, and return the command that starts it."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def used_bytes(self) -> int:
        """The size of mobilize's files."""

    def sensors(self) -> list[Sensor]:
        return []

    def conditions(self, pid: int | None) -> Conditions:
        return Conditions()
