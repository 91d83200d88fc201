"""Finding a model."""

import os
import shutil
import sys

import pytest

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError
from mobilize.export import export
from mobilize.export.checkpoint.source import open_checkpoint
from mobilize.progress import SILENT
from tests.support.adapters import random_adapter
from tests.support.checkpoints import edit_json, tiny_checkpoint
from tests.support.cli import mobilize
from tests.support.hub import closed_port, serving  # noqa: F401

# ruff: noqa: F811

COMMIT = "c0ffee" + "0" * 34
PINNED = "f97400052a43d642bbc6e9975e2397e3ae6a6b52"
COMMITS = {"me/tiny": COMMIT, "me/gated": COMMIT, "me/lora": "ada" + "0" * 37, "openbmb/MiniCPM5-2B": PINNED}


@pytest.fixture
def hub(tmp_path):
    """Serves one checkpoint as me/tiny and as the default preset, and the folder `adapter` as me/lora.

    `hub.sent` lists the files that it gave out.
    """
    model = tiny_checkpoint(tmp_path / "served", shards=2)
    (model / "pytorch_model.bin").write_text("not needed")
    folders = {name: (commit, tmp_path / "adapter" if name == "me/lora" else model) for name, commit in COMMITS.items()}
    with serving(folders, tmp_path / "hf") as server:
        yield server


def test_a_hub_model_is_fetched_once_and_then_exports_offline(hub, closed_port, tmp_path):
    command = ("export", "me/tiny", "--revision", "v2", "--no-verify", "-o", tmp_path)
    online = mobilize(*command, env=hub.env)
    assert online.returncode == 0, online.stderr
    assert "download" in online.stderr
    assert len(hub.sent) == len(set(hub.sent))
    assert "pytorch_model.bin" not in hub.sent
    bundle = tmp_path / "tiny-int8-8k-cpu.litertlm"
    source, content = read_bundle(bundle).manifest.source, bundle.read_bytes()
    assert (source.model, source.revision, len(source.weights)) == ("me/tiny", COMMIT, 2)

    bundle.unlink()
    offline = mobilize(*command, env=hub.env | {"HF_ENDPOINT": closed_port})
    assert (offline.returncode, "downloaded earlier (commit c0ffee0)" in offline.stderr) == (0, True)
    assert "downloaded earlier" not in online.stderr
    assert bundle.read_bytes() == content


def test_an_adapter_on_the_hub_finds_its_base_and_needs_no_torch(hub, closed_port, tmp_path):
    adapter = random_adapter(tmp_path / "adapter", tmp_path / "served")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "served"))
    assert "which isn't here" in mobilize("plan", "me/lora", env=hub.env | {"HF_HOME": str(tmp_path / "other")}).stderr
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="me/tiny", revision="v2")
    assert "mobilize export me/lora" in mobilize("plan", "me/lora", "--ram", "8GB", env=hub.env).stdout
    assert not [name for name in hub.sent if name.startswith("model-")]

    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/sitecustomize.py").write_text("import sys; sys.modules['torch'] = sys.modules['peft'] = None")
    command = ("export", "me/lora", "--ctx", 64, "--no-verify")
    no_torch = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "hidden"), *sys.path])}
    for more in ({}, {"HF_ENDPOINT": closed_port}):
        assert (done := mobilize(*command, env=hub.env | no_torch | more, cwd=tmp_path)).returncode == 0, done.stderr
    source = read_bundle(bundle := tmp_path / "lora-int8-64-cpu.litertlm").manifest.source
    assert {source.model: source.revision, source.adapter.model: source.adapter.revision}.items() < COMMITS.items()
    done = mobilize("eval", bundle, "--chunks", 1, "--chunk-size", 64, "--max-kld", 0.005, env=hub.env)
    assert (done.returncode, "me/lora has a perplexity" in done.stdout) == (0, True), done.stderr


def test_a_repository_with_an_adapter_and_a_model_is_refused_until_it_is_told_which_is_the_base(hub, tmp_path):
    random_adapter(shutil.copytree(tmp_path / "served", tmp_path / "adapter"), tmp_path / "served")
    for verb in ("plan", "export"):
        refused = mobilize(verb, "me/lora", env=hub.env, cwd=tmp_path)
        assert (refused.returncode, "merged in already" in refused.stderr) == (2, True)
    assert not [name for name in hub.sent if name.startswith("model-")]
    advice = refused.stderr.partition("apply the adapter to it with ")[2].split()
    assert mobilize("plan", "me/lora", *advice, env=hub.env).returncode == 0
    command = ("export", "me/lora", *advice, "--ctx", 64, "--no-verify", "-o", "a.litertlm")
    assert mobilize(*command, env=hub.env, cwd=tmp_path).returncode == 0
    done = mobilize("eval", tmp_path / "a.litertlm", "--chunks", 1, "--chunk-size", 64, "--max-kld", 0.005, env=hub.env)
    assert done.returncode == 0, done.stderr


def test_a_head_that_only_the_download_shows_is_exported_and_counted(hub, tmp_path):
    untied = export(tmp_path / "served", output=tmp_path / "untied.litertlm", ctx=64, verify=False)
    edit_json(tmp_path / "served/config.json", tie_word_embeddings=True)
    done = mobilize("export", "me/tiny", "--ctx", 64, "--no-verify", "-o", "a.litertlm", env=hub.env, cwd=tmp_path)
    assert "both are used" in done.stderr
    ours, theirs = read_bundle(tmp_path / "a.litertlm"), read_bundle(untied.path)
    assert ours.read(ours.decoder) == theirs.read(theirs.decoder)
    assert ours.manifest.predicted_peak_bytes == untied.manifest.predicted_peak_bytes


def test_an_embedding_model_with_a_generators_class_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    (tmp_path / "served/modules.json").write_text("[]")
    for verb in ("plan", "export"):
        assert "embeddings aren't supported" in mobilize(verb, "me/tiny", env=hub.env, cwd=tmp_path).stderr
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


def test_no_model_means_the_2b_preset_at_its_pinned_revision(hub, tmp_path):
    result = mobilize("export", "--ctx", "8k", env=hub.env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    source = read_bundle(tmp_path / "minicpm5-2b-int8-8k-cpu.litertlm").manifest.source
    assert (source.model, source.revision) == ("openbmb/MiniCPM5-2B", PINNED)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["me/absent"], "no model me/absent on the hub"),
        (["me/gated"], "is gated. Accept its terms"),
        (["me/tiny", "--revision", "v9"], "no revision v9"),
        (["me/tiny", "--ctx", "16k"], "at most 8192 tokens"),
    ],
)
def test_refusals_come_before_any_weights_are_fetched(hub, tmp_path, arguments, cause):
    result = mobilize("export", *arguments, env=hub.env, cwd=tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


def test_a_hub_that_is_out_of_reach_is_the_hosts_fault(closed_port, tmp_path):
    result = mobilize("export", "me/tiny", env={"HF_ENDPOINT": closed_port, "HF_HOME": str(tmp_path)}, cwd=tmp_path)
    assert result.returncode == 3
    assert "Can't fetch me/tiny" in result.stderr


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("./no/such/folder", "There is no folder ./no/such/folder"),
        ("out/model", "There is no folder out/model in out.* write hf://out/model"),
        ("minicpm5-3b", "Did you mean `minicpm5-"),
        ("model.gguf", "GGUF"),
        ("config.json", "Give the checkpoint's folder"),
    ],
)
def test_what_is_no_model_at_all(tmp_path, monkeypatch, model, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "model.gguf").touch()
    (tmp_path / "config.json").touch()
    with pytest.raises(BadInputError, match=cause):
        open_checkpoint(model, None, SILENT)
