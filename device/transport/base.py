"""The interface that every way of reaching a device implements."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    code: int
    data: bytes  # stdout and stderr together

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Transport(ABC):
    """Every operation may be repeated without harm, which is what lets a dropped link be retried."""

    def __init__(self, serial: str) -> None:
        self.serial = serial
        self.interrupted = threading.Event()  # Ctrl-C reaches only the main thread, which passes it on through this

    def pause(self, seconds: float) -> None:
        if self.interrupted.wait(seconds):
            raise KeyboardInterrupt

    @abstractmethod
    def run(self, command: Sequence[str]) -> Output:
        """Run a short command to its end."""

    @abstractmethod
    def start(self, command: Sequence[str], folder: str) -> None:
        """Start a command in a new folder, with its output in the files `out` and `log`. It outlives the link."""

    @abstractmethod
    def write(self, path: str, data: bytes | memoryview) -> None:
        """Write a file, and the folders above it."""

    @abstractmethod
    def read(self, path: str, offset: int = 0) -> bytes:
        """A file from `offset` on. One that doesn't exist is empty."""

    @abstractmethod
    def make_folder(self, path: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a folder and all in it, if it exists."""

    @abstractmethod
    def close(self) -> None: ...
