"""Talking to adbd with no adb program, through the adb-shell library: over TCP, or over USB with its extra."""

import io
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from adb_shell import adb_device, constants, exceptions
from adb_shell.adb_message import AdbMessage
from adb_shell.auth.keygen import keygen
from adb_shell.auth.sign_pythonrsa import PythonRSASigner
from adb_shell.transport.base_transport import BaseTransport
from filelock import FileLock

from mobilize.base.files import cache_dir
from mobilize.device.transport.adb import AttachedDevice
from mobilize.device.transport.android import CHANNEL_STALL_S, AndroidTransport, LinkError, is_address, unauthorized
from mobilize.device.transport.base import Channel
from mobilize.errors import PlatformError

STALL_S = 15.0  # of silence in a transfer
AUTHORIZE_S = 10.0  # to tap "Allow"

# The library's exceptions share no base class.
_FAULTS = (OSError, *(kind for kind in vars(exceptions).values() if isinstance(kind, type)))


def usb_supported() -> bool:
    return adb_device.UsbTransport is not None


def attached_by_usb() -> list[AttachedDevice]:
    found = []
    for device in adb_device.UsbTransport.find_all_adb_devices() if usb_supported() else ():
        try:
            found.append(AttachedDevice(device.serial_number, "device"))
        except Exception:  # libusb's own errors, which can't be named without the extra
            found.append(AttachedDevice("usb:" + "-".join(map(str, device.port_path)), "no permissions"))
    return found


class _Tcp(BaseTransport):  # type: ignore[misc]
    """Replaces the library's TCP transport, which loses the rest of a short write and spins on a closed socket."""

    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self._address = host.strip("[]"), int(port)
        self._socket = socket.socket()

    def connect(self, transport_timeout_s: float) -> None:
        self._socket.close()
        self._socket = socket.create_connection(self._address, transport_timeout_s)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self._socket.close()

    def bulk_read(self, numbytes: int, transport_timeout_s: float) -> bytes:
        self._socket.settimeout(transport_timeout_s)
        if not (data := self._socket.recv(numbytes)):
            raise ConnectionResetError("the device closed the connection")
        return data

    def bulk_write(self, data: bytes, transport_timeout_s: float) -> int:
        self._socket.settimeout(transport_timeout_s)
        self._socket.sendall(data)
        return len(data)


def _signer() -> Any:
    """The key that adb would use, so that a phone which trusts this computer doesn't ask again."""
    key = Path(os.environ.get("ANDROID_USER_HOME") or Path.home() / ".android", "adbkey")
    with FileLock(cache_dir("locks") / "adbkey"):
        if not key.exists():
            key.parent.mkdir(parents=True, exist_ok=True)
            key.touch(mode=0o600)
            keygen(str(key))
    return PythonRSASigner.FromRSAKeyPath(str(key))


class AdbShell(AndroidTransport):
    def __init__(self, serial: str, reconnect_s: float) -> None:
        super().__init__(serial, reconnect_s)
        self._device: Any = None
        self._busy = threading.Lock()

    def open(self) -> None:
        with self._connection():
            pass

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        with self._busy:
            asked: list[object] = []
            try:
                if self._device is None:
                    tcp = is_address(self.serial)
                    device = adb_device.AdbDevice(_Tcp(self.serial)) if tcp else adb_device.AdbDeviceUsb(self.serial)
                    self._device = device
                    device.connect([_signer()], STALL_S, AUTHORIZE_S, STALL_S, auth_callback=asked.append)
                    asked.clear()
                yield self._device
            except BaseException as error:
                self.close()  # after any exception, the stream may be in the middle of a packet
                if isinstance(error, _FAULTS):
                    raise unauthorized(self.serial) if asked else LinkError(str(error)) from error
                raise

    def _execute(self, script: str, timeout_s: float) -> bytes:
        with self._connection() as device:
            return bytes(device.exec_out(script, timeout_s, timeout_s, timeout_s, decode=False))

    def _open_channel(self, script: str) -> Channel:
        with self._connection() as device:
            stream = device._open(b"exec:" + script.encode(), CHANNEL_STALL_S, CHANNEL_STALL_S, None)
        return _StreamChannel(self, device, stream)

    def _send(self, path: str, data: bytes | memoryview) -> None:
        with self._connection() as device:
            device.push(io.BytesIO(data), path, transport_timeout_s=STALL_S, read_timeout_s=STALL_S)

    def close(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            device.close()


class _StreamChannel(Channel):
    """A channel over one of adb's streams, which shares its connection with other commands.

    It uses the library's private calls, since no public one writes to a stream. A thread does the transfers, because
    Ctrl-C in the middle of a packet would break the whole connection.
    """

    def __init__(self, link: AdbShell, device: Any, stream: Any) -> None:
        self._link, self._device, self._stream = link, device, stream
        self._thread = ThreadPoolExecutor(1)
        self._arrived = list[bytes]()
        self._open = True
        self._reading: Future[bytes] | None = None

    def write(self, data: bytes) -> None:
        self._thread.submit(self._transfer, lambda: self._write(data))

    def read(self) -> bytes:
        self._reading = self._reading or self._thread.submit(self._read)
        data, self._reading = self._reading.result(), None
        return data

    def close(self) -> None:
        self._thread.submit(self._transfer, lambda: self._send(constants.CLSE))
        self._thread.shutdown()

    def _transfer(self, action: Callable[[], object]) -> None:
        """Run `action` on the connection that the stream was opened on. A failure or a CLSE closes the channel."""
        was_open = self._open and self._link._device is self._device
        self._open = False
        if was_open:
            with suppress(PlatformError), self._link._connection() as device:
                self._open = device is self._device and action() != constants.CLSE

    def _send(self, command: bytes, data: bytes = b"") -> bytes:
        message = AdbMessage(command, self._stream.local_id, self._stream.remote_id, data)
        self._device._io_manager.send(message, self._stream)
        return command

    def _receive(self) -> bytes:
        command, data = self._device._read_until([constants.OKAY, constants.WRTE, constants.CLSE], self._stream)
        self._arrived += [data] if data else []
        return bytes(command)

    def _write(self, data: bytes) -> bytes:
        """Send data packet by packet, and return adbd's last answer. Output may come before each OKAY."""
        for start in range(0, len(data), size := self._device.max_chunk_size):
            answer = self._send(constants.WRTE, data[start : start + size])
            while answer == constants.WRTE:
                answer = self._receive()
            if answer == constants.CLSE:
                break
        return answer

    def _read(self) -> bytes:
        while self._open and not self._arrived:
            self._transfer(self._receive)
        data, self._arrived = b"".join(self._arrived), []
        return data
