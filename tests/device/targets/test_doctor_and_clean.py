import json

from mobilize.device import bench, doctor
from tests.device.helpers import QUICK
from tests.rig import dumps
from tests.rig.links import LockedPhone
from tests.rig.phones import HOME
from tests.support.cli import mobilize


def test_clean_removes_our_files_and_only_ours(tiny_bundle, any_rig):
    phone = any_rig.phone()
    theirs = [phone.path(f"/data/local/tmp/{name}") for name in ("mobilize-notes.txt", tiny_bundle.name, "keep/file")]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("theirs")
        file.parent.chmod(0o777)
    bench(tiny_bundle, phone.serial, **QUICK)
    phone.path(f"{HOME}/link").symlink_to("/data/local/tmp/keep")
    done = mobilize("clean", "--device", phone.serial, "--json")
    assert json.loads(done.stdout)["freed_bytes"] > 20e6
    assert not phone.path(HOME).exists()
    assert [file.read_text() for file in theirs] == ["theirs"] * 3
    assert "Nothing to remove" in mobilize("clean", "--device", phone.serial).stdout


def test_doctor_starts_the_runner_on_each_phone(rig):
    phone = rig.phone()
    done = mobilize("doctor", "--json")
    assert done.returncode == 0, done.stdout
    found = {(each["device"], each["topic"]): each for each in json.loads(done.stdout)["findings"]}
    assert found[phone.serial, "runner"]["detail"] == "starts, and loads LiteRT-LM 0.20.1"
    assert found[phone.serial, "system"]["detail"] == "Android 14, API 34, x86_64"
    assert found["local", "runner"]["level"] == "ok"
    assert "Android Debug Bridge" in found["local", "adb"]["detail"]


def test_doctor_names_what_is_wrong_with_each(rig):
    tired, small, locked, foreign = rig.phone(disk="100m"), rig.phone(abi="x86"), LockedPhone(rig), rig.phone()
    rig.attach_locked(locked)
    tired.service("battery", dumps.battery(9, usb=False))
    tired.service("thermalservice", dumps.thermal(3))
    foreign.program("chmod", 'exec toybox chmod 644 "$2"')  # as where programs may not run
    worries = {(f.device, f.topic, f.level) for f in doctor() if f.level != "ok" and f.device != "local"}
    assert worries == {
        *((tired.serial, topic, "warning") for topic in ("storage", "battery", "heat")),
        (small.serial, "system", "error"),
        (locked.serial, "connection", "error"),
        (foreign.serial, "runner", "error"),
    }
    done = mobilize("doctor", "--device", small.serial)
    assert done.returncode == 3
    assert "needs arm64-v8a or x86_64" in done.stdout


def test_doctor_takes_one_name_in_any_case(rig):
    assert [found.topic for found in doctor("Local")].count("runner") == 1
