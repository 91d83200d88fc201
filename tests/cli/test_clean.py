"""`mobilize clean` on this computer."""

import json
import shutil

import pytest

from mobilize import PlatformError
from mobilize.caches.folder import Claim
from mobilize.device import clean
from mobilize.runtime import Engine
from tests.support.cli import mobilize


@pytest.fixture
def root(tiny_bundle, tmp_path, monkeypatch):
    """A cache folder with a weight cache, a calibration and a file of the user's."""
    monkeypatch.setenv("MOBILIZE_CACHE", str(root := tmp_path / "cache"))
    Engine(tiny_bundle).close()
    with Claim(root / "calibration" / ("a" * 24)) as claim:
        (claim.path / "head.safetensors").write_bytes(bytes(5000))
    (root / "weights/mine.txt").write_text("mine")
    return root


def listed():
    return json.loads(mobilize("clean", "--list", "--json").stdout)["entries"]


def test_it_lists_the_cache_and_empties_all_that_is_not_in_use(root, tiny_bundle, tmp_path):
    weights, calibration = listed()
    assert (weights["kind"], weights["bundle"], weights["in_use"]) == ("weights", str(tiny_bundle), False)
    assert (calibration["kind"], calibration["size_bytes"]) == ("calibration", 5000)
    assert str(tiny_bundle) in mobilize("clean", "--cache", "--list").stdout
    with Engine(shutil.copy(tiny_bundle, tmp_path)):
        done = json.loads(mobilize("clean", "--cache", "--json").stdout)
        (kept,) = listed()
    assert (done["freed_bytes"], done["in_use_bytes"]) == (weights["size_bytes"] + 5000, kept["size_bytes"])
    assert (kept["in_use"], kept["bundle"]) == (True, str(tmp_path / tiny_bundle.name))
    assert mobilize("clean", "--cache").stdout.startswith("Freed 1")
    assert (listed(), (root / "weights/mine.txt").exists()) == ([], True)
    assert mobilize("clean", "--cache", "--device", "R5CT1").returncode == 2


def test_cleaning_the_device_local_removes_its_weight_caches_and_no_calibration(root):
    size = listed()[0]["size_bytes"]
    assert json.loads(mobilize("clean", "--device", "local", "--json").stdout)["freed_bytes"] == size
    assert [entry["kind"] for entry in listed()] == ["calibration"]


def test_what_cannot_be_deleted_is_not_reported_as_freed(root, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    (root / "local").mkdir()
    (root / "local/file").touch()
    monkeypatch.setattr("os.unlink", refuse)
    with pytest.raises(PlatformError, match="Can't remove all of .*local: Permission denied"):
        clean("local")
    monkeypatch.undo()
