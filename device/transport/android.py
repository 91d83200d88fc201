"""What the two ways of reaching adbd share: Android's shell, exit codes, and retries after a dropped link."""

import itertools
import logging
import re
import secrets
import shlex
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from mobilize.base.units import format_bytes
from mobilize.device.transport.base import Channel, Output, Transport
from mobilize.errors import PlatformError

STORAGE = "/data/local/tmp"  # the one place where the shell user may both write and execute
COMMAND_TIMEOUT_S = 60.0
PROBE_TIMEOUT_S = 10.0
CHANNEL_STALL_S = 20.0  # a worker that has a step reports ten times a second
RECONNECT_S = 60.0  # enough to plug a cable back in
ATTEMPTS = 5  # at one operation, if the link drops and comes back each time

log = logging.getLogger(__name__)
T = TypeVar("T")


class LinkError(PlatformError):
    """The link dropped or stalled."""


class DeviceLostError(PlatformError):
    """The link dropped and did not come back."""


def is_address(serial: str) -> bool:
    match = re.fullmatch(r"[\w.\[][\w.:\[\]-]*:(\d{1,5})", serial, re.ASCII)
    return match is not None and int(match[1]) < 65536


def unauthorized(serial: str) -> PlatformError:
    return PlatformError(
        f"{serial} has not authorized this computer. Unlock it and accept the “Allow USB debugging?” prompt; "
        "if none shows, revoke USB debugging authorizations in Developer options and plug it in again."
    )


class AndroidTransport(Transport):
    def __init__(self, serial: str, reconnect_s: float) -> None:
        super().__init__(serial)
        self._reconnect_s = reconnect_s
        self._recovering = threading.Lock()
        self._lost: DeviceLostError | None = None

    @abstractmethod
    def _execute(self, script: str, timeout_s: float) -> bytes:
        """Run a script with adbd's `exec:` service, which passes bytes unchanged and gives no exit code."""

    @abstractmethod
    def _send(self, path: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def _open_channel(self, script: str) -> Channel: ...

    def _reconnect(self) -> None:
        """Help a dropped link come back, where the next operation wouldn't open it by itself."""

    def shell(self, script: str, timeout_s: float = COMMAND_TIMEOUT_S) -> Output:
        log.debug("%s: %s", self.serial, script)
        return self._retrying(lambda: self._shell_once(script, timeout_s))

    def check(self, script: str, timeout_s: float = COMMAND_TIMEOUT_S) -> str:
        """Run a script and return its output. Raises if it fails."""
        output = self.shell(script, timeout_s)
        if output.code and "No space left" in output.text:
            raise self._full()
        if output.code:
            raise PlatformError(
                f"On {self.serial}, `{script}` ended with code {output.code}: {output.text.strip()}\n"
                f"`mobilize doctor --device {self.serial}` checks the device."
            )
        return output.text

    def free_bytes(self) -> int:
        blocks, block_size = self.check(f"stat -f -c '%a %S' {STORAGE}").split()
        return int(blocks) * int(block_size)  # multiplied here, because the shell's arithmetic is 32-bit

    def run(self, command: Sequence[str]) -> Output:
        return self.shell(shlex.join(command))

    def start(self, command: Sequence[str], folder: str) -> None:
        # adbd sends SIGHUP to background processes. `started` keeps a retry from starting a second copy.
        launch = f"trap '' HUP; if mkdir started; then {shlex.join(command)} </dev/null >out 2>log & fi"
        self.check(f"mkdir -p {shlex.quote(folder)} && cd {shlex.quote(folder)} && {{ {launch}; }}")

    def open_channel(self, command: Sequence[str], folder: str) -> Channel:
        self._lost = None  # try again: a chat can go on after the phone was given up as lost
        self.make_folder(folder)
        return self._open_channel(f"cd {shlex.quote(folder)} && trap '' HUP PIPE && exec {shlex.join(command)} 2>log")

    def write(self, path: str, data: bytes | memoryview) -> None:
        def send() -> None:
            try:
                self._send(path, data)
            except LinkError as error:  # neither client reliably tells a full disk from a dropped link
                self._recover(error)
                if self.free_bytes() < len(data):
                    raise self._full() from error
                raise

        self._retrying(send)

    def read(self, path: str, offset: int = 0, timeout_s: float = COMMAND_TIMEOUT_S) -> bytes:
        output = self.shell(f"tail -c +{offset + 1} {shlex.quote(path)}", timeout_s)
        return b"" if output.code else output.data

    def make_folder(self, path: str) -> None:
        self.check(f"mkdir -p {shlex.quote(path)}")

    def remove(self, path: str) -> None:
        self.check(f"rm -rf {shlex.quote(path)}")

    def _shell_once(self, script: str, timeout_s: float) -> Output:
        # The mark carries the exit code, and its absence shows that the output was cut short.
        mark = f"mobilize-{secrets.token_hex(8)}:"
        data = self._execute(f"( {script}\n) 2>&1; echo {mark}$?", timeout_s)
        output, found, code = data.rpartition(mark.encode())
        if not found or not code.endswith(b"\n"):
            raise LinkError(data[-200:].decode(errors="replace").strip() or "the connection closed")
        return Output(int(code), output)

    def _retrying(self, operation: Callable[[], T]) -> T:
        if self._lost:
            raise self._lost
        for _ in range(ATTEMPTS):
            try:
                return operation()
            except LinkError as error:
                log.debug("%s: %s", self.serial, error)
                self._recover(last := error)
        raise PlatformError(f"{self.serial} failed {ATTEMPTS} times in a row: {last}\nTry another cable or port.")

    def _recover(self, cause: LinkError) -> None:
        """Wait for a dropped link to come back. If it doesn't in time, this and every later operation raise."""
        deadline = time.monotonic() + self._reconnect_s
        with self._recovering:
            for attempt in itertools.count():
                try:
                    if self._lost:
                        raise self._lost
                    if attempt:
                        self._reconnect()
                    self._shell_once("true", PROBE_TIMEOUT_S)
                    return
                except LinkError:
                    if attempt and time.monotonic() > deadline:
                        self._lost = DeviceLostError(
                            f"Lost {self.serial} ({cause}), and it did not come back in {self._reconnect_s:g} s. "
                            "Check the cable or the network and run the command again; a push resumes."
                        )
                    self.pause(0.5 if attempt else 0)

    def _full(self) -> PlatformError:
        return PlatformError(
            f"{self.serial} ran out of space in {STORAGE}; {format_bytes(self.free_bytes())} is left. "
            "Free some and run the command again; a push resumes."
        )
