"""Writes a release's files and listings with the code that is installed: `pytest tests/release/pin.py`.

Run it once, at the release's commit. The last of `surface.RELEASES` must be a new folder with only `settings/`.
The settings files are typed by hand, as a user's are, and use every key. Never write a released folder again.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mobilize.android_demo import build_app
from mobilize.describe import describe
from mobilize.device import farm, prepare_test_lab, read_test_lab, write_report
from mobilize.export import export
from tests.android_demo.benchmark.conftest import phone  # noqa: F401
from tests.android_demo.benchmark.suites import game_loop
from tests.android_demo.conftest import debian, tools  # noqa: F401
from tests.android_demo.test_app import app, calculate  # noqa: F401
from tests.release import surface
from tests.release.surface import ANSWER, BUNDLE, FOLLOW_UP, QUESTION, RELEASE, SECOND_ANSWER
from tests.support.call_formats import FAMILIES, hermes
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cli import mobilize

BUNDLES = {
    "cpu-int8": {},
    "cpu-f16": {"kv": "f16"},
    "cpu-f32": {"kv": "f32"},
    "cpu-int4-calibrated": {"quant": RELEASE / "settings/recipe.toml", "calibration": RELEASE / "settings/text.txt"},
    "cpu-drafted": {"draft": "lookup"},
    "gpu-fp32": {"backend": "gpu"},
    "gpu-fp16": {"backend": "gpu", "activations": "fp16"},
}
# The logs are left out because they hold this computer's paths, and the pages and traces for their size.
BULK = shutil.ignore_patterns("logs", "traces", "*.html")


def test_checkpoint():
    """A tiny model that knows three chats by heart, so that every processor gets the same replies from it."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "tie_word_embeddings": True}
    folder = tiny_checkpoint(RELEASE / "checkpoint", FAMILIES["Granite 4"].template, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(*texts, **options):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return tokenizer.apply_chat_template(messages, return_tensors="pt", **options)["input_ids"]

    call = hermes([("find", {"id": surface.NUMBER})])
    chats = [ids(QUESTION, ANSWER, FOLLOW_UP, SECOND_ANSWER), ids(surface.GREET, surface.GREETING)]
    chats.append(ids(surface.ORDER, call, tools=surface.TOOLS))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(900):
        optimizer.zero_grad()
        sum(model(chat, labels=chat).loss for chat in chats).backward()
        optimizer.step()
    model.to(torch.bfloat16).save_pretrained(folder)


def test_bundles(monkeypatch):
    (RELEASE / "bundles").mkdir()
    monkeypatch.chdir(RELEASE / "bundles")
    for name, options in BUNDLES.items():
        export(RELEASE / "checkpoint", output=f"{name}.litertlm", ctx=512, **options)
        Path(f"{name}.json").write_text(json.dumps(describe(f"{name}.litertlm"), indent=1) + "\n")


def test_results(rig, tmp_path):
    flags = ["--config", RELEASE / "settings/bench.toml", "--device", rig.phone().serial]
    assert mobilize("bench", BUNDLE, *flags, "--out", tmp_path / "bench").returncode == 0
    drafted = RELEASE / "bundles/cpu-drafted.litertlm"
    assert mobilize("bench", drafted, *flags, "--ctx", 512, "--out", tmp_path / "drafted").returncode == 0
    farm(RELEASE / "settings/suite.toml", out=tmp_path / "farm")
    for name in ("bench", "drafted", "farm"):
        shutil.copytree(tmp_path / name, RELEASE / name, ignore=BULK)


def test_in_app_results(phone, tmp_path):  # noqa: F811
    """What Test Lab returns, and the report from it. The record has the paths of this computer, so they are cut."""
    arguments = prepare_test_lab(RELEASE / "settings/lab.toml", lambda *_: phone.apk, out=tmp_path / "lab")
    with game_loop(phone, arguments, RELEASE / "test-lab") as record:
        pass
    text = record.read_text("utf-8")
    for folder in (phone.folder, RELEASE, Path(sys.prefix)):
        text = text.replace(str(folder).replace("/", "\\/"), "").replace(str(folder), "")
    record.write_text(text, "utf-8")
    write_report(read_test_lab(RELEASE / "test-lab", RELEASE / "settings/lab.toml"), tmp_path / "in-app")
    shutil.copytree(tmp_path / "in-app", RELEASE / "in-app", ignore=BULK)


def test_app_folder(tmp_path):
    build_app(shutil.copy(BUNDLE, tmp_path / "model.litertlm"), tmp_path / "app")
    shutil.copytree(tmp_path / "app", RELEASE / "app", ignore=shutil.ignore_patterns("*.apk", "*.litertlm"))


def test_saved_chat(app):  # noqa: F811
    app.check("ControllerTest.aChatWithThoughtsAndCallsGoesOnAfterARestart")
    shutil.copy(app.folder / "ControllerTest/chat.json", RELEASE)


def test_listings(tiny_model, rig, tmp_path_factory):
    device, folder = rig.phone(), tmp_path_factory.mktemp
    device.package_manager()
    listings = {
        "command_line": surface.command_line(),
        "python_names": surface.python_names(),
        "export_stage": surface.export_stage(tiny_model, folder("export")),
        "device_stage": surface.device_stage(device.serial, folder("device")),
        "app_stage": surface.app_stage(folder("app")),
        "pytest_plugin": surface.pytest_plugin(folder("plugin")),
    }
    (RELEASE / "surface").mkdir(exist_ok=True)
    for name, lines in listings.items():
        (RELEASE / f"surface/{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))), "utf-8")
