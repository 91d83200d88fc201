"""The app's part of the release. tests/android_demo opens each release's chat.json, since it has the JVM."""

import json

from mobilize.android_demo import build_app
from tests.android_demo.conftest import debian, tools  # noqa: F401
from tests.release import surface


def test_what_the_app_stage_returns_and_prints(rig, tmp_path):
    rig.phone().package_manager()
    assert surface.missing("app_stage", surface.app_stage(tmp_path)) == []


def test_the_files_in_an_app_folder_are_still_known_as_mobilizes_own(stored):
    """The APK is too large to store. A file that the manifest doesn't vouch for would be refused."""
    folder = stored / "app"
    (folder / "model.litertlm").write_bytes((stored / "bundles/cpu-int8.litertlm").read_bytes())
    newer = (stored / "bundles/cpu-f16.litertlm").rename(stored / "model.litertlm")
    built = build_app(newer, folder, name="Second")
    assert built.bundle.read_bytes() == newer.read_bytes()
    assert (folder / "README.txt").read_text("utf-8").startswith("Second:")
    assert json.loads((folder / "manifest.json").read_bytes())["app"]["name"] == "Second"
