"""A program that was written against the release keeps working."""

import shutil
import tomllib
from importlib.metadata import version

import pytest

from mobilize.device import bench
from tests.release import surface
from tests.release.surface import BUNDLE, RELEASE, missing
from tests.support.cli import mobilize


def test_verbs_and_flags():
    assert missing("command_line", surface.command_line()) == []


def test_python_names_and_keywords():
    assert missing("python_names", surface.python_names()) == []


def test_what_the_export_stage_returns_and_prints(tiny_model, tmp_path):
    assert missing("export_stage", surface.export_stage(tiny_model, tmp_path)) == []


def test_what_the_device_stage_returns_and_prints(rig, tmp_path):
    assert missing("device_stage", surface.device_stage(rig.phone().serial, tmp_path)) == []


def test_pytest_fixtures_and_options(tmp_path):
    assert missing("pytest_plugin", surface.pytest_plugin(tmp_path)) == []


def test_a_keyword_that_disappears_or_becomes_required_is_noticed():
    released = set(surface.calls("f", lambda model, *, ctx=None: None))
    assert released <= set(surface.calls("f", lambda model, device=None, *, ctx=None, kv=None: None))
    assert released - set(surface.calls("f", lambda model, **settings: None)) == {"f(ctx=)"}
    assert released - set(surface.calls("f", lambda model, *, ctx: None)) == {"f(model)"}


def test_bench_takes_every_setting_as_a_keyword():
    settings = tomllib.loads((RELEASE / "settings/bench.toml").read_text("utf-8"))
    (result,) = bench(BUNDLE, "local", **settings | {"tasks": RELEASE / "settings" / settings["tasks"]})
    assert (result.status, result.setup.threads, result.setup.context) == ("passed", 1, 256)


@pytest.mark.parametrize(
    ("code", "command"),
    [
        (0, "inspect bundles/cpu-int8.litertlm --verbose"),
        (0, "--verbose compare bench bench"),
        (1, "plan MODEL --ram 1MB"),
        (1, "chat bundles/cpu-int8.litertlm -p " + "7" * 600),
        (2, "inspect absent.litertlm"),
        (2, "inspect bundles/cpu-int8.litertlm --no-such-flag"),
        (2, "export MODEL --ctx lots"),
        (2, "chat bundles/cpu-int8.litertlm --backend gpu -p Hi"),
        (2, "compare bench farm"),
        (3, "push bundles/cpu-int8.litertlm --device ABSENT"),
        (3, "farm settings/suite.toml --device ABSENT"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_exit_codes(tiny_model, tmp_path, code, command):
    stored = shutil.copytree(RELEASE, tmp_path / "stored")
    done = mobilize(*(tiny_model if word == "MODEL" else word for word in command.split()), cwd=stored)
    assert done.returncode == code, done.stderr
    assert "unexpected" not in done.stderr


def test_the_version_is_printed():
    assert mobilize("--version").stdout == f"mobilize {version('mobilize')}\n"
