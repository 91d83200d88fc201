"""What the rest of the stage needs from a device, be it a phone or this computer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from mobilize.device.result import DeviceInfo, RuntimeInfo
from mobilize.device.transport.base import Transport
from mobilize.progress import Progress


@dataclass(frozen=True)
class Tools:
    """Where the runner and the runtime are on a device."""

    runner: str
    library: str
    runtime: RuntimeInfo


@dataclass(frozen=True)
class Pushed:
    """A file on a device. Nothing was sent if it was there already, and less than all if a push was resumed."""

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
    """What only Android's services can tell."""

    thermal_status: int | None = None
    temperatures: dict[str, float] = field(default_factory=dict)
    gpu_bytes: int | None = None


class Device(ABC):
    """A phone or this computer, as `connect` gives it. Only `serial` and `describe` are public."""

    transport: Transport
    home: str  # every file of ours is under this folder
    tools: Tools | None = None  # once they are installed

    @property
    def serial(self) -> str:
        return self.transport.serial

    def cache_folder(self, name: str, sha256: str = "") -> str:
        """Where the runtime keeps the weight cache of one version of a bundle; with no hash, of all versions."""
        return f"{self.home}/cache/{name}/{sha256[:16]}".rstrip("/")

    @abstractmethod
    def describe(self) -> DeviceInfo:
        """The model, SoC, system, RAM and battery, as they are now."""

    @abstractmethod
    def identity(self) -> str:
        """The same for one device under two serials, as when it is on both USB and Wi-Fi."""

    @abstractmethod
    def install(self, progress: Progress) -> Tools:
        """Put the runner and the runtime in place, once."""

    @abstractmethod
    def place(self, file: Path, sha256: str, progress: Progress, spare: int = 0) -> Pushed:
        """Make a file readable on the device, with room for `spare` more bytes of weight cache."""

    @abstractmethod
    def program(self, file: Path, progress: Progress) -> list[str]:
        """Put a user's program and its libraries on the device, and give the command that starts it."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def used_bytes(self) -> int:
        """What our files take."""

    @abstractmethod
    def sensors(self) -> list[Sensor]: ...

    @abstractmethod
    def conditions(self, pid: int | None) -> Conditions: ...
