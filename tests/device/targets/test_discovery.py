import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.device import connect, list_devices, push
from mobilize.device.transport import adb, direct
from mobilize.progress import Progress
from tests.device.helpers import QUICK_FLAGS
from tests.rig.links import Link, LockedPhone
from tests.rig.phones import wait_until
from tests.support.cli import mobilize


def test_devices_lists_each_with_its_state(rig):
    phone, locked = rig.phone("Pixel [b]6"), LockedPhone(rig)
    rig.attach_locked(locked)
    listed = json.loads(mobilize("devices", "--json").stdout)
    assert listed["schema"] == 1
    assert {d["serial"]: d["state"] for d in listed["devices"]} == {
        phone.serial: "device",
        locked.serial: "unauthorized",
    }
    table = mobilize("devices").stdout
    assert "accept the USB debugging prompt" in table
    assert "this computer" in table


def test_no_device_is_an_error_for_push(tiny_bundle, any_rig):
    done = mobilize("push", tiny_bundle)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.startswith("error: No Android device is attached.")


def test_with_no_phone_bench_measures_this_computer_and_says_so(tiny_bundle, rig, tmp_path):
    done = mobilize("bench", tiny_bundle, "--out", tmp_path, *QUICK_FLAGS)
    assert done.returncode == 0, done.stderr
    assert "No phone is attached, so this measures this computer" in done.stderr
    assert "on this computer: passed" in done.stdout
    assert "say nothing about a phone" in done.stdout


@pytest.mark.parametrize("how", ["flag", "environment"])
def test_a_named_device_that_is_absent_never_becomes_this_computer(tiny_bundle, rig, tmp_path, how):
    phone = rig.phone()
    flags, env = (["--device", "R5CT1"], {}) if how == "flag" else ([], {"ANDROID_SERIAL": "R5CT1"})
    done = mobilize("bench", tiny_bundle, "--out", tmp_path, *flags, env=env)
    assert done.returncode == 3
    assert f"R5CT1 is not attached (these are: {phone.serial})" in done.stderr
    assert not (tmp_path / "result.json").exists()


def test_an_address_where_nothing_listens(any_rig):
    with pytest.raises(PlatformError, match=r"Can't reach 127.0.0.1:6999: .*refused"), connect("127.0.0.1:6999"):
        pass


def test_the_only_device_is_unauthorized(tiny_bundle, rig, tmp_path):
    locked = LockedPhone(rig)
    rig.attach_locked(locked)
    done = mobilize("bench", tiny_bundle, "--out", tmp_path)
    assert done.returncode == 3
    assert f"{locked.serial} has not authorized this computer. Unlock it" in done.stderr


def test_unauthorized_without_adb(rig, monkeypatch):
    monkeypatch.setenv("MOBILIZE_ADB", "none")
    monkeypatch.setattr(direct, "AUTHORIZE_S", 0.2)
    with pytest.raises(PlatformError, match="has not authorized this computer"), connect(LockedPhone(rig).serial):
        pass
    assert (rig.folder / ".android/adbkey").stat().st_mode & 0o077 == 0


def test_two_devices_and_none_chosen(tiny_bundle, rig, tmp_path):
    first, second = rig.phone(), rig.phone()
    done = mobilize("bench", tiny_bundle, "--out", tmp_path)
    assert done.returncode == 2
    assert f"--device {first.serial}" in done.stderr
    assert f"--device {second.serial}" in done.stderr
    chosen = mobilize("push", tiny_bundle, "--json", env={"ANDROID_SERIAL": second.serial})
    assert json.loads(chosen.stdout)["serial"] == second.serial


def test_one_phone_under_two_serials_is_one_device_with_one_lock(rig):
    phone = rig.phone()
    alias = Link(rig, phone).serial
    rig.adb("connect", alias)
    wait_until(lambda: [device.state for device in list_devices()] == ["device"] * 2, "both serials")
    told, entered = threading.Event(), threading.Event()

    class Notes(Progress):
        def note(self, message):
            assert "Another mobilize run is using" in message
            told.set()

    def second_run():
        with connect(alias, progress=Notes()):
            entered.set()

    with ThreadPoolExecutor() as pool:
        with connect():  # no choice is needed
            waiting = pool.submit(second_run)
            assert told.wait(120)
            assert not entered.is_set()
        waiting.result(120)
    assert entered.is_set()


def test_an_address_is_connected_through_a_remote_adb_server(rig, monkeypatch):
    phone = rig.phone(attach=False)
    rig.start_server(5999)
    with monkeypatch.context() as patch:
        patch.setenv("ADB_SERVER_SOCKET", "tcp:127.0.0.1:5999")
        with connect(phone.serial) as device:
            assert device.describe().model == "Rig phone"
    assert list_devices() == []  # the default server never saw it


def test_adb_is_found_in_the_sdk(tmp_path, monkeypatch):
    program = tmp_path / "platform-tools/adb"
    program.parent.mkdir()
    program.touch(0o755)
    monkeypatch.delenv("MOBILIZE_ADB")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ANDROID_HOME", str(tmp_path))
    assert adb.find_adb() == str(program)
    monkeypatch.setenv("MOBILIZE_ADB", str(tmp_path / "nothing"))
    with pytest.raises(BadInputError, match="not a program"):
        adb.find_adb()


def test_code_that_holds_a_device_is_not_left_waiting_for_itself(tiny_bundle):
    class NoWaiting(Progress):
        def note(self, message):
            pytest.fail(message)

    with connect("local") as device:
        with pytest.raises(BadInputError, match="holds local already"):
            push(tiny_bundle, "local", progress=NoWaiting())
        assert push(tiny_bundle, device).serial == "local"
    assert push(tiny_bundle, "local", progress=NoWaiting()).serial == "local"
