"""`python dev.py phone` on the rig. Robolectric runs the benchmark's app, and a script stands in for the screen."""

import re

import pytest
from huggingface_hub import snapshot_download

from mobilize.device import push
from tests.android_demo.benchmark.test_through_adb import joined, rig_phone
from tests.device.helpers import QUICK_FLAGS, gguf_like
from tests.real_phone import __main__ as check
from tests.rig.phones import HOME
from tests.support.needs import ROOT

UIAUTOMATOR = """view() { echo "<node resource-id='mobilize.chat.check:id/$1' text='$2' enabled='$3' bounds='$4'/>"; }
grep -q '^text ' /rig/typed && ready=true || ready=false
{
  echo '<hierarchy>'
  view input '' true '[0,800][400,900]'
  view action '' $ready '[360,900][400,940]'
  grep -q '^tap 380 920' /rig/typed && view answer Paris true '[0,0][9,9]' && view copy '' true '[0,9][9,18]'
  echo '</hierarchy>'
} > $2"""


def test_the_views_that_it_looks_for_are_the_apps():
    layouts = "".join(file.read_text("utf-8") for file in ROOT.glob("android_demo/app/src/main/res/layout/*.xml"))
    assert set(re.findall(r"@\+id/(\w+)", layouts)) >= {"input", "action", "copy", "problem", "answer", "stats"}


@pytest.fixture(scope="module")
def smol_model():
    return snapshot_download(check.MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])


@pytest.mark.slow
@pytest.mark.parametrize("has_gpu", [True, False])
def test_it_runs_every_step_goes_on_after_a_failure_and_leaves_nothing(
    phone, debian, opencl, smol_model, rig, tmp_path, monkeypatch, has_gpu
):
    monkeypatch.setattr(check, "BENCH", [flag for flag in QUICK_FLAGS if flag != "--no-check"])
    device = rig_phone(rig, opencl=opencl if has_gpu else None)
    device.program("uiautomator", UIAUTOMATOR)
    device.program("input", f'echo "$*" >> /rig/typed\n{device.path("/rig/bin/input").read_text()}')
    kept = [] if has_gpu else [push(gguf_like(tmp_path / "mine.gguf", 1000), device.serial).path]
    with joined(phone, device):
        code = check.main(["--model", str(smol_model), "--out", str(tmp_path / "report.md")])
    report = (tmp_path / "report.md").read_text("utf-8")
    outcomes = dict(re.findall(r"^## (.*): (\w+)$", report, re.MULTILINE))
    failed = [name for name, outcome in outcomes.items() if outcome != "passed"]
    assert (len(outcomes), code, failed) == (
        (12, 0, []) if has_gpu else (12, 1, ["chat on the gpu", "bench on the gpu"])
    ), report
    assert not re.search(rf"{device.port}\b.*RIG|RIG{device.port}|127\.0\.0\.1", report)
    assert "text What%s" in device.path("/rig/typed").read_text()
    assert f"pm uninstall {check.PACKAGE}" in device.path("/rig/calls").read_text()
    left = [file for file in device.path("/data/local/tmp").rglob("*") if file.is_file() and file.stat().st_size > 999]
    assert [file for file in left if file.parent != device.path(f"{HOME}/bin")] == list(map(device.path, kept))
