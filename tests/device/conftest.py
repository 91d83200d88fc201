import shutil
import subprocess
import sys

import pytest

from mobilize.device import bench
from tests.rig.fixtures import any_rig, rig, rig_image  # noqa: F401
from tests.rig.phones import Rig
from tests.support.needs import ROOT


@pytest.fixture(autouse=True)
def no_real_phone(monkeypatch):
    """Outside the rig, a test must never find the adb server or a phone of whoever runs it."""
    monkeypatch.setenv("MOBILIZE_ADB", "none")
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)


@pytest.fixture(scope="session")
def measured_once(rig_image, tiny_bundle, tmp_path_factory):  # noqa: F811
    with Rig(rig_image, tmp_path_factory.mktemp("rig")) as rig_for_one_run:
        (result,) = bench(tiny_bundle, rig_for_one_run.phone().serial, prompts=[32, "full"], decode=16)
    assert result.status == "passed", result.error
    return result


@pytest.fixture
def measured(measured_once):
    """A real result from the rig, for a test to change as it likes."""
    return measured_once.model_copy(deep=True)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from what a clone holds, so with no binary to start from."""
    folder = tmp_path_factory.mktemp("wheel")
    listed = subprocess.run(
        ["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, capture_output=True, check=True
    )
    for name in listed.stdout.decode().split("\0"):
        if (ROOT / name).is_file():
            (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "clone" / name)
    assert not (folder / "clone/device/runner/bin").exists()
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", folder / "clone"]
    subprocess.run([*pip, "--wheel-dir", folder], check=True)
    return next(folder.glob("mobilize-*.whl"))
