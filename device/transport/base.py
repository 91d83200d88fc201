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


class Channel(ABC):
    """The standard input and output of a running command. It ends when the command or the link does."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Queue data without waiting. A failure shows at the next read."""

    @abstractmethod
    def read(self) -> bytes:
        """Wait for output. It is empty if the channel has ended, or if a phone's link has stalled."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """Runs commands and moves files on a device.

    Except on a channel, every operation can be repeated without harm, so it can be retried after a dropped link.
    """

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
    def open_channel(self, command: Sequence[str], folder: str) -> Channel:
        """Start a command in a new folder, with its errors in the file `log`. Its input ends when the link does."""

    @abstractmethod
    def write(self, path: str, data: bytes | memoryview) -> None:
        """Write a file, and the folders above it."""

    @abstractmethod
    def read(self, path: str, offset: int = 0) -> bytes:
        """Read a file from `offset` on. A file that doesn't exist reads as empty."""

    @abstractmethod
    def make_folder(self, path: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a folder and all in it, if it exists."""

    @abstractmethod
    def close(self) -> None: ...
