import random
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from mobilize import PlatformError
from mobilize.device import connect
from mobilize.device.transport.adb import Adb, AttachedDevice, parse_devices
from mobilize.device.transport.android import COMMAND_TIMEOUT_S, DeviceLostError, is_address
from tests.rig.phones import HOME, wait_until


@pytest.fixture
def link(any_rig):
    with connect(any_rig.phone().serial) as device:
        yield device.transport


def test_commands_give_their_true_exit_codes_and_all_their_output(link):
    for code in (0, 1, 42, 255):
        output = link.shell(f"printf out; printf err >&2; exit {code}")
        assert (output.code, output.data) == (code, b"outerr")
    assert link.run(["no-such-program"]).code == 127
    with pytest.raises(PlatformError, match="ended with code 7: why"):
        link.check("echo why; exit 7")


def test_arguments_stay_text(link):
    words = ["a b", "it's", '"q"', "$HOME", "`id`", "a;b", "*", "é😊", "line\nbreak", "back\\slash"]
    assert link.run(["printf", "%s|", *words]).text == "".join(f"{word}|" for word in words)


def test_every_byte_survives_both_ways(link):
    data = bytes(range(256)) + b"\r\n\n\x1a" + random.Random(0).randbytes(3_000_000)
    link.write(f"{HOME}/new/folder/file", data)
    assert link.read(f"{HOME}/new/folder/file") == data
    assert link.read(f"{HOME}/new/folder/file", offset=2_999_999) == data[2_999_999:]
    assert link.read(f"{HOME}/absent") == b""


def test_a_start_that_is_repeated_runs_once(link):
    for _ in range(2):
        link.start(["sh", "-c", "sleep 0.3; echo ran >> ../count"], f"{HOME}/job")
    wait_until(lambda: link.read(f"{HOME}/count"), "the command, which has to outlive its shell")
    link.shell("sleep 0.5")
    assert link.read(f"{HOME}/count") == b"ran\n"


def test_a_link_that_goes_silent_in_a_run_is_given_no_longer_than_any_command(monkeypatch):
    limits = []

    def silent(command, timeout, **_):
        limits.append(timeout)
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(subprocess, "run", silent)
    with pytest.raises(DeviceLostError):
        Adb("adb", "R5CT1", reconnect_s=0).read("events")
    assert max(limits) == COMMAND_TIMEOUT_S


def test_the_rig_is_confined(rig):
    phone = rig.phone()
    (adbd,) = psutil.Process(phone.adbd.pid).children()
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert adbd.uids().real == 2000
    # Every socket that it holds is a TCP or a Unix one of this network, so none is vsock.
    held = {link for file in (Path(f"/proc/{adbd.pid}/fd")).iterdir() if "socket" in (link := str(file.readlink()))}
    tables = "".join(Path(f"/proc/thread-self/net/{name}").read_text() for name in ("tcp", "tcp6", "unix")).split()
    assert held
    assert all(name.removeprefix("socket:[").removesuffix("]") in tables for name in held)


def test_the_device_list_in_each_form_that_adb_prints():
    listing = (
        "* daemon not running; starting now at tcp:5037\r\n* daemon started successfully\r\n"
        "List of devices attached\r\n"
        "R5CT1                  device usb:1-4 product:a54x model:SM_A546B device:a54x transport_id:1\r\n"
        "adb-R5CT1-xYz (2)._adb-tls-connect._tcp device product:a54x model:SM_A546B device:a54x transport_id:4\r\n"
        "0A1B                   unauthorized usb:1-2 transport_id:2\r\n"
        "99AY                   no permissions (user in plugdev group; are your udev rules wrong?); see [x] usb:1-1\r\n"
        "10.0.0.7:5555          offline transport_id:3\r\n\r\n"
    )
    assert parse_devices(listing) == [
        AttachedDevice("R5CT1", "device", "SM A546B"),
        AttachedDevice("adb-R5CT1-xYz (2)._adb-tls-connect._tcp", "device", "SM A546B"),
        AttachedDevice("0A1B", "unauthorized"),
        AttachedDevice("99AY", "no permissions"),
        AttachedDevice("10.0.0.7:5555", "offline"),
    ]


def test_which_serials_are_addresses():
    assert all(map(is_address, ["10.0.0.7:5555", "rack-3.lab:7401", "[::1]:5555"]))
    assert not any(map(is_address, ["R5CT1", "emulator-5554", "usb:1-4", "host:99999", "-L:5037", ":5555"]))
