"""Finding devices, choosing one, and holding it so that no other run disturbs the figures."""

import hashlib
import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from filelock import FileLock, Timeout

from mobilize.base.files import cache_dir
from mobilize.device.targets.base import Device
from mobilize.device.targets.computer import Computer
from mobilize.device.targets.phone import Phone
from mobilize.device.transport import adb
from mobilize.device.transport.adb import AttachedDevice
from mobilize.device.transport.android import RECONNECT_S, AndroidTransport, LinkError, is_address, unauthorized
from mobilize.device.transport.local import LOCAL
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import SILENT, Progress

READY_WAIT_S = 5.0  # for a device that is still "connecting" or "authorizing"
NO_ADB = (
    "There is no adb program here, so mobilize sees only devices named as HOST:PORT. "
    "For USB, install Android's platform-tools, or mobilize's `usb` extra."
)

_holders: dict[str, int] = {}  # by a device's identity, the thread of this process that holds it


def list_devices() -> list[AttachedDevice]:
    """The Android devices that are attached, in any state."""
    if program := adb.find_adb():
        return adb.attached(program)
    from mobilize.device.transport import direct  # slow to import, and most hosts have adb

    return direct.attached_by_usb()


def sees_usb() -> bool:
    if adb.find_adb():
        return True
    from mobilize.device.transport import direct

    return direct.usb_supported()


def no_device(problem: str = "No Android device is attached") -> PlatformError:
    advice = "Plug in a phone with USB debugging on, and check `mobilize devices`." if sees_usb() else NO_ADB
    return PlatformError(f"{problem}. {advice}")


def distinct_devices() -> list[AttachedDevice]:
    """The attached devices, with one that is listed under two serials counted once."""
    devices = list_devices()
    distinct: dict[str, AttachedDevice] = {}
    for device in sorted(devices, key=lambda device: is_address(device.serial)):  # prefer USB to the network
        identity = device.serial
        if device.state == "device" and sum(other.model == device.model for other in devices) > 1:
            with suppress(PlatformError), closing(_open_android(device.serial, reconnect_s=0)) as transport:
                identity = Phone(transport).identity()
        distinct.setdefault(identity, device)
    return list(distinct.values())


def default_serials() -> list[str]:
    """The devices for a command that takes many and was given none: ANDROID_SERIAL, or else all that are attached."""
    return [serial] if (serial := os.environ.get("ANDROID_SERIAL")) else [d.serial for d in distinct_devices()]


def choose_serial(serial: str | None) -> str | None:
    """The serial given, else ANDROID_SERIAL, else the only device. None means that nothing is attached."""
    if serial := serial or os.environ.get("ANDROID_SERIAL"):
        return serial
    devices = distinct_devices()
    if len(devices) > 1:
        lines = "".join(f"\n  --device {device.serial}  ({device.model or device.state})" for device in devices)
        raise BadInputError(f"{len(devices)} devices are attached. Choose one, or set ANDROID_SERIAL:{lines}")
    return devices[0].serial if devices else None


def _open_android(serial: str, reconnect_s: float) -> AndroidTransport:
    program = adb.find_adb()
    if program is None:
        from mobilize.device.transport.direct import AdbShell

        if not is_address(serial):
            _require_ready(serial)
        transport = AdbShell(serial, reconnect_s)
        try:
            transport.open()
        except LinkError as error:
            raise _unreachable(serial, str(error)) from error
        return transport

    state = _state(serial)
    if is_address(serial) and state in (None, "offline"):
        try:
            if state:
                adb.call(program, "disconnect", serial)
            answer = adb.call(program, "connect", serial).decode(errors="replace")  # exits 0 even when it fails
        except LinkError as error:
            answer = str(error)
        if _state(serial) is None:
            raise _unreachable(serial, answer.strip())
    _require_ready(serial)
    return adb.Adb(program, serial, reconnect_s)


def _state(serial: str) -> str | None:
    return next((device.state for device in list_devices() if device.serial == serial), None)


def _unreachable(serial: str, why: str) -> PlatformError:
    return PlatformError(f"Can't reach {serial}: {why}. Check the address, and that the device has ADB over TCP on.")


def _require_ready(serial: str) -> None:
    deadline = time.monotonic() + READY_WAIT_S
    while (state := _state(serial)) in ("connecting", "authorizing", "offline") and time.monotonic() < deadline:
        time.sleep(0.2)
    if state is None:
        others = ", ".join(device.serial for device in list_devices())
        raise no_device(f"{serial} is not attached" + (f" (these are: {others})" if others else ""))
    if state in ("unauthorized", "authorizing"):
        raise unauthorized(serial)
    if state == "no permissions":
        raise PlatformError(f"This user may not open {serial}. Add a udev rule for it, or join the plugdev group.")
    if state != "device":
        raise PlatformError(f"{serial} is in the state “{state}”. Start Android on it, or plug it in again.")


@contextmanager
def connect(
    serial: str | None = None,
    *,
    progress: Progress = SILENT,
    reconnect_s: float = RECONNECT_S,
    interrupted: threading.Event | None = None,
) -> Iterator[Device]:
    """Hold one device: a serial, HOST:PORT or "local"; by default ANDROID_SERIAL, or the only one attached.

    It waits for any other run of this user's that holds the device. A dropped link gets `reconnect_s` to come back.
    Setting `interrupted` raises KeyboardInterrupt in the thread that works on the device.
    """
    if (serial := choose_serial(serial)) is None:
        raise no_device()
    with ExitStack() as stack:
        if serial.lower() == LOCAL:
            device: Device = Computer()
            stack.enter_context(closing(device.transport))
        else:
            device = Phone(stack.enter_context(closing(_open_android(serial, reconnect_s))))
        device.transport.interrupted = interrupted or device.transport.interrupted
        if _holders.get(identity := device.identity()) == threading.get_ident():
            raise BadInputError(
                f"This code holds {serial} already, and would wait for itself. "
                "Pass the device that `connect` or the `device` fixture gave."
            )
        lock = FileLock(cache_dir("locks") / hashlib.sha256(identity.encode()).hexdigest()[:16])
        for attempt in itertools.count():
            with suppress(Timeout):
                stack.enter_context(lock.acquire(blocking=False))
                break
            if attempt == 0:
                progress.note(f"Another mobilize run is using {serial}. Waiting for it to end.")
            device.transport.pause(0.2)
        _holders[identity] = threading.get_ident()
        stack.callback(_holders.pop, identity)
        # A run that was killed may have left a job running. Its watcher ends that job once the folder is gone.
        device.transport.remove(f"{device.home}/jobs")
        device.let_sleep()
        stack.callback(device.let_sleep)
        yield device


@contextmanager
def using(
    device: Device | str | None, progress: Progress, or_local: bool = False, reconnect_s: float = RECONNECT_S
) -> Iterator[Device]:
    """The device that a caller holds already, or a connection for the length of the block."""
    if isinstance(device, Device):
        yield device
        return
    serial = choose_serial(device)
    if serial is None and or_local:
        serial = LOCAL
        progress.note("No phone is attached, so this measures this computer." + ("" if sees_usb() else f" {NO_ADB}"))
    with connect(serial, progress=progress, reconnect_s=reconnect_s) as connected:
        yield connected
