"""A channel to a program on this computer, which is the runner itself or `adb shell`."""

import queue
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mobilize.device.transport.base import Channel

# Keeps Ctrl-C from reaching a child on Windows, as `start_new_session` does elsewhere. mobilize stops it itself.
NEW_GROUP: int = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)


class PipeChannel(Channel):
    """Runs `command` with pipes for its input and output.

    Threads move the bytes, because Windows can't wait on a pipe with a timeout. A read gives up after `stall_s`.
    `receipt` is written to the command after each read.
    """

    def __init__(self, command: Sequence[str], stall_s: float | None, receipt: bytes = b"", **options: Any) -> None:
        self._receipt = receipt
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, start_new_session=True, creationflags=NEW_GROUP, **pipes, **options)
        self._stall_s = stall_s
        self._to_write = queue.SimpleQueue[bytes]()
        self._arrived = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._write_all, args=[self._process.stdin], daemon=True).start()
        threading.Thread(target=self._read_all, args=[self._process.stdout], daemon=True).start()

    def _write_all(self, pipe: Any) -> None:
        with suppress(OSError), pipe:
            while data := self._to_write.get():
                pipe.write(data)
                pipe.flush()

    def _read_all(self, pipe: Any) -> None:
        with pipe:
            while data := pipe.read1():
                if self._receipt:
                    self.write(self._receipt)
                self._arrived.put(data)
        self._arrived.put(b"")

    def write(self, data: bytes) -> None:
        self._to_write.put(data)

    def read(self) -> bytes:
        try:
            return self._arrived.get(timeout=self._stall_s)
        except queue.Empty:
            return b""

    def close(self) -> None:
        self._to_write.put(b"")
        self._process.kill()
        self._process.wait()
