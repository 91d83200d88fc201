"""Every call to the `adb` program. It honours ADB_SERVER_SOCKET, so remote servers work as they do elsewhere."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mobilize.device.transport.android import CHANNEL_STALL_S, AndroidTransport, LinkError, is_address
from mobilize.device.transport.base import Channel
from mobilize.device.transport.pipes import PipeChannel
from mobilize.errors import BadInputError, PlatformError

SETTING = "MOBILIZE_ADB"
SERVER_TIMEOUT_S = 30.0  # the first call starts the server
SLOWEST_BYTES_PER_S = 250_000  # poor Wi-Fi; anything slower is a stall


@dataclass(frozen=True)
class AttachedDevice:
    """A device as `mobilize devices` lists it. It can be used when its state is "device"."""

    serial: str
    state: str
    model: str | None = None


def find_adb() -> str | None:
    """Find the adb program: MOBILIZE_ADB, else on PATH, else in the Android SDK. None means to use adb-shell."""
    if setting := os.environ.get(SETTING):
        if setting.lower() != "none" and not shutil.which(setting):
            raise BadInputError(f"{SETTING} is {setting}, which is not a program. Give adb's path, or `none`.")
        return None if setting.lower() == "none" else shutil.which(setting)
    sdk = os.environ.get("ANDROID_HOME")
    return shutil.which("adb") or (shutil.which("adb", path=Path(sdk, "platform-tools")) if sdk else None)


def _environment() -> dict[str, str]:
    return {**os.environ, "ADB_COMPRESSION": "0"}  # weights don't compress, and trying costs time


def call(adb: str, *arguments: str, timeout_s: float = SERVER_TIMEOUT_S) -> bytes:
    try:
        done = subprocess.run(
            [adb, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
            env=_environment(),
            start_new_session=True,  # so that Ctrl-C reaches mobilize and not adb
        )
    except subprocess.TimeoutExpired as error:
        raise LinkError(f"adb gave no answer in {timeout_s:.0f} s") from error
    if done.returncode:
        # Only the last line is kept, since an earlier one can say "1 file pushed" even when the push failed.
        raise LinkError((done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2][:400])
    return done.stdout


def parse_devices(listing: str) -> list[AttachedDevice]:
    """Read `adb devices -l`. Serials from mDNS can hold spaces, and so does the state "no permissions"."""
    states = "device|offline|unauthorized|authorizing|connecting|no permissions|bootloader|recovery|sideload|rescue"
    found = []
    for line in listing.splitlines():
        if match := re.fullmatch(rf"(\S.*?)\s+({states}|detached|host|unknown)(\s.*)?", line):
            model = re.search(r"\smodel:(\S+)", match[3] or "")
            found.append(AttachedDevice(match[1], match[2], model[1].replace("_", " ") if model else None))
    return found


def attached(adb: str) -> list[AttachedDevice]:
    try:
        return parse_devices(call(adb, "devices", "-l").decode(errors="replace"))
    except LinkError as error:
        raise PlatformError(
            f"`{adb} devices` failed: {error}\nCheck ADB_SERVER_SOCKET if it is set, or try `adb kill-server`."
        ) from error


class Adb(AndroidTransport):
    def __init__(self, adb: str, serial: str, reconnect_s: float) -> None:
        super().__init__(serial, reconnect_s)
        self._adb = adb

    def _execute(self, script: str, timeout_s: float) -> bytes:
        return call(self._adb, "-s", self.serial, "exec-out", script, timeout_s=timeout_s)

    def _open_channel(self, script: str) -> Channel:
        """Open the channel with `adb shell -T`, which has no terminal. `exec-out` wouldn't pass on the input.

        The adb server holds back a small write until TCP has acknowledged the last one, which takes 40 ms unless some
        data goes the other way. So each read is answered with a NUL, which the worker drops.
        """
        command = [self._adb, "-s", self.serial, "shell", "-T", script]
        return PipeChannel(command, CHANNEL_STALL_S, b"\0", stderr=subprocess.DEVNULL, env=_environment())

    def _send(self, path: str, data: bytes | memoryview) -> None:
        with tempfile.TemporaryDirectory(prefix="mobilize-") as folder:
            file = Path(folder, "piece")
            file.write_bytes(data)
            timeout_s = SERVER_TIMEOUT_S + len(data) / SLOWEST_BYTES_PER_S
            call(self._adb, "-s", self.serial, "push", str(file), path, timeout_s=timeout_s)

    @contextmanager
    def sending(self, source: Path, path: str) -> Iterator[Callable[[], bool]]:
        """Push a file in the background while the block lasts. Yields a function that tells if it is running."""
        command = [self._adb, "-s", self.serial, "push", str(source.resolve()), path]
        nowhere = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=nowhere, stdout=nowhere, stderr=nowhere, env=_environment(), start_new_session=True
        ) as process:
            try:
                yield lambda: process.poll() is None
            finally:
                process.kill()

    def _reconnect(self) -> None:
        """Connect to a network device again, after dropping adb's stale entry. A USB device returns by itself."""
        if is_address(self.serial):
            if any(device.serial == self.serial for device in attached(self._adb)):
                call(self._adb, "disconnect", self.serial)
            call(self._adb, "connect", self.serial)

    def close(self) -> None:
        """Do nothing, since the adb server owns the connection."""
