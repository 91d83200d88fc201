"""The runner's build, how it ships, and Google's library for it."""

import json
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.device import connect
from mobilize.device.runner import build
from mobilize.device.runner.job import RunnerJob
from mobilize.device.runner.library import android_library
from mobilize.progress import SILENT
from tests.rig.phones import wait_until


def test_with_no_arguments_it_prints_its_usage(rig):
    for serial in ("local", rig.phone().serial):
        with connect(serial) as device:
            output = device.transport.run([device.install(SILENT).program])
        assert output.code == 2
        assert output.text.startswith("usage: mobilize-runner watch")


@pytest.mark.parametrize(("abi", "machine"), [("arm64-v8a", 183), ("x86_64", 62)])
def test_android_would_load_it(abi, machine):
    """Android takes only position-independent programs, and phones with 16 KB pages only aligned ones."""
    image = build.runner_binary(f"android-{abi}").read_bytes()
    assert struct.unpack_from("<HH", image, 16) == (3, machine)
    (first,), (count,) = struct.unpack_from("<Q", image, 32), struct.unpack_from("<H", image, 56)
    headers = [struct.unpack_from("<IIQQQQQQ", image, first + 56 * index) for index in range(count)]
    assert {header[7] for header in headers if header[0] == 1} == {16384}
    assert b"/system/bin/linker64\0" in image


def test_it_is_compiled_again_only_when_its_source_changes(tmp_path, monkeypatch):
    source = shutil.copytree(build.SOURCE, tmp_path / "runner", ignore=shutil.ignore_patterns("bin"))
    monkeypatch.setattr(build, "SOURCE", source)
    first = build.runner_binary("android-x86_64")
    written = first.stat().st_mtime_ns
    assert build.runner_binary("android-x86_64").stat().st_mtime_ns == written
    (source / "main.c").write_text((source / "main.c").read_text().replace("usage:", "USAGE:"))
    assert b"USAGE:" in build.runner_binary("android-x86_64").read_bytes()
    assert not first.exists()


def test_one_wheel_for_every_host_carries_every_runner(wheel, tmp_path):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/mobilize/device/results/report/page.html").exists()
    assert (tmp_path / "site/mobilize/configs/farm/aws-device-farm.yml").exists()
    assert "mobilize.device.pytest_plugin" in next(tmp_path.glob("site/*.dist-info/entry_points.txt")).read_text()

    # Without a compiler, each target is found under the name that its shipped source gives.
    find = (
        "import runpy, sys; sys.executable = None; build = runpy.run_path('mobilize/device/runner/build.py');"
        "print(*(build['runner_binary'](target).read_bytes()[:2].hex() for target in build['TARGETS']))"
    )
    found = subprocess.run([sys.executable, "-c", find], cwd=tmp_path / "site", capture_output=True, text=True)
    assert found.stdout.split() == ["7f45"] * 4 + ["cffa", "4d5a"], found.stderr  # ELF, Mach-O and PE


def test_a_step_that_is_still_arriving_is_not_run():
    with connect("local") as device:
        runner = device.install(SILENT)
        with RunnerJob(runner, runner.worker(), timeout_s=120) as job:
            step = b'library\tno "such"%0A\\ %C3%A9 library\n'

            def events():
                return [json.loads(line) for line in device.transport.read(f"{job.folder}/events").split(b"\n")[:-1]]

            device.transport.write(f"{job.folder}/0.step", step[:-1])
            idle = len(events()) + 1
            wait_until(lambda: any(event["kind"] == "idle" for event in events()[idle:]), "the worker to look")
            assert not any(event["kind"] == "step" for event in events())
            device.transport.write(f"{job.folder}/0.step", step)
            failed = wait_until(lambda: [event for event in events() if event["kind"] == "failed"], "the step")
    assert 'no "such"\n\\ é library' in failed[0]["text"]


def test_a_worker_whose_host_has_gone_gives_up():
    with connect("local") as device:
        runner = device.install(SILENT)
        with (
            RunnerJob(runner, runner.worker(idle_s=1), 120) as job,
            pytest.raises(PlatformError, match="no step came"),
        ):
            job.wait()


def test_with_no_network_the_library_comes_from_a_local_copy(rig, tmp_path, monkeypatch):
    genuine = android_library("x86_64").read_bytes()
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(PlatformError, match=r"(?s)pip download .*then set MOBILIZE_ANDROID_RUNTIME"):
        android_library("x86_64")

    monkeypatch.setenv("MOBILIZE_ANDROID_RUNTIME", str(tmp_path))
    wheel = tmp_path / "litert_lm_api-0.20.1-py3-none-android_23_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("litert_lm/liblitert-lm.so", genuine[:-1] + b"!")
    with pytest.raises(BadInputError, match="which is not litert_lm_api"):
        android_library("x86_64")
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("litert_lm/liblitert-lm.so", genuine)
    assert android_library("x86_64").read_bytes() == genuine
    wheel.unlink()
    assert android_library("x86_64").read_bytes() == genuine  # from the cache
