"""`mobilize app --install` over the rig's real adbd. `pm` and `am` are stand-ins, so no app runs here."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from mobilize import PlatformError, catalog
from mobilize.android_demo import build_app
from mobilize.android_demo.builder import apk, signing
from mobilize.base.files import sha256_file
from mobilize.device import connect, push
from mobilize.device.targets import transfer
from tests.rig.links import Link
from tests.rig.phones import HOME
from tests.support.cli import mobilize

PIECE = 1 << 20


def calls(phone):
    return [call for call in phone.path("/rig/calls").read_text().splitlines() if not call.startswith("pm path")]


def test_it_installs_places_the_bundle_for_the_app_and_starts_it(tiny_bundle, rig, tmp_path):
    phone = rig.phone()
    phone.package_manager()
    rig.adb("shell", f"umask 077; mkdir -p {HOME}/models")
    bundle = Path(shutil.copy(tiny_bundle, tmp_path / "it's $(my) 模型.litertlm"))
    done = mobilize("app", bundle, "--out", tmp_path / "out", "--install", "--package", "com.example.chat", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["app"]["abis"] == ["arm64-v8a", "x86_64"]  # the phone's is added
    assert result["installed"] == {"serial": phone.serial, "bundle": f"{HOME}/models/{bundle.name}"}
    assert calls(phone) == [
        f"pm install -r {HOME}/apps/com.example.chat.apk",
        "am start -S -n com.example.chat/mobilize.chat.ChatActivity",
    ]
    assert sha256_file(phone.path("/rig/base.apk")) == sha256_file(tmp_path / "out/com.example.chat.apk")
    assert not phone.path(f"{HOME}/apps").exists()
    placed = phone.path(result["installed"]["bundle"])
    assert placed.read_bytes() == bundle.read_bytes()
    assert placed.stat().st_mode & stat.S_IROTH  # An app is another user.
    assert all(folder.stat().st_mode & stat.S_IXOTH for folder in list(placed.parents)[:2])


@pytest.fixture
def small_apk(monkeypatch):
    """The test above installs a real build. The others are about the phone, so 100 kB of anything will do."""

    def assemble(app, tools, runtimes, work, progress):
        (work / "app.apk").write_bytes(bytes(100_000))
        return work / "app.apk"

    monkeypatch.setattr(apk, "assemble", assemble)
    monkeypatch.setattr(signing, "debug_key", lambda tools: None)
    monkeypatch.setattr(signing, "sign", lambda tools, key, file: "unsigned")


@pytest.fixture
def bundle(tiny_bundle, tmp_path, monkeypatch, small_apk):
    """Ten pieces long."""
    monkeypatch.setattr(transfer, "PIECE_BYTES", PIECE)
    os.truncate(shutil.copy(tiny_bundle, tmp_path), 10 * PIECE)
    monkeypatch.setattr(catalog, "largest_cache_bytes", lambda bundle: bundle.size)
    return tmp_path / tiny_bundle.name


def test_an_install_that_was_cut_off_resumes_and_only_then_starts(bundle, any_rig, tmp_path):
    phone = any_rig.phone(attach=False)
    phone.package_manager()
    link = Link(any_rig, phone, after=9 * PIECE, fault="unplug")
    with connect(link.serial, reconnect_s=0) as device, pytest.raises(PlatformError, match="a push resumes"):
        build_app(bundle, tmp_path / "out", install=True, device=device)
    assert [call[:2] for call in calls(phone)] == ["pm"]
    link.unplugged = False
    built = build_app(bundle, tmp_path / "out", install=True, device=link.serial)
    assert phone.path(built.bundle_on_phone).read_bytes() == bundle.read_bytes()
    assert link.sent < 14 * PIECE
    assert calls(phone)[-1].startswith("am start")


def test_space_for_the_weight_cache_is_checked_before_anything_is_sent(bundle, rig, tmp_path):
    phone = rig.phone(disk="16m")
    phone.package_manager()
    with pytest.raises(
        PlatformError, match="16.8 MB free .* the app with its bundle and its weight cache needs 23.3 MB"
    ):
        build_app(bundle, tmp_path / "out", install=True)
    assert not list(phone.path("/data/local/tmp").iterdir())
    assert not phone.path("/rig/base.apk").exists()


def test_an_update_leaves_the_bundle_untouched_and_needs_no_room_for_it(bundle, rig, tmp_path):
    phone = rig.phone(disk="16m")
    phone.package_manager("Warning: an old profile\nCompleted with warning(s)")
    placed = phone.path(push(bundle).path)
    before = placed.stat().st_mtime_ns
    with pytest.raises(PlatformError, match="needs 10.7 MB"):
        build_app(bundle, tmp_path / "out", install=True)
    rig.adb("shell", "touch /rig/base.apk")
    assert build_app(bundle, tmp_path / "out", install=True).serial == phone.serial
    assert placed.stat().st_mtime_ns == before


def test_an_embedded_bundle_is_not_pushed(bundle, rig, tmp_path):
    phone = rig.phone()
    phone.package_manager()
    assert build_app(bundle, tmp_path / "out", install=True, embed=True).bundle_on_phone is None
    assert not phone.path(f"{HOME}/models").exists()
    assert calls(phone)[-1].startswith("am start")


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("UPDATE_INCOMPATIBLE", "adb uninstall mobilize.chat"),
        ("USER_RESTRICTED", "Install via USB"),
        ("X", "adb install"),
    ],
)
def test_a_refusal_says_what_to_do_and_removes_nothing(bundle, rig, tmp_path, code, advice):
    phone = rig.phone()
    phone.package_manager(f"Failure [INSTALL_FAILED_{code}: Success is not {{likely}}]")
    with pytest.raises(PlatformError, match=f"refused mobilize.chat.apk: .*{code}.*\n.*{advice}"):
        build_app(bundle, tmp_path / "out", install=True)
    assert len(calls(phone)) == 1
    assert (tmp_path / "out/mobilize.chat.apk").exists()


def test_an_app_that_does_not_start_is_an_error(bundle, rig, tmp_path):
    phone = rig.phone()
    phone.package_manager()
    phone.program("pm", "echo Success")
    with pytest.raises(PlatformError, match="(?s)did not start: .*does not exist"):
        build_app(bundle, tmp_path / "out", install=True)


def test_a_phone_that_is_absent_or_too_old_is_found_before_the_build(tiny_bundle, rig, tmp_path):
    with pytest.raises(PlatformError, match="No Android device"):
        build_app(tiny_bundle, tmp_path / "out", install=True)
    rig.phone(api_level=25)
    with pytest.raises(PlatformError, match="Android 8 or later"):
        build_app(tiny_bundle, tmp_path / "out", install=True)
    assert not (tmp_path / "out").exists()
