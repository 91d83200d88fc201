"""Calibrated exports from end to end, measured on the written graph."""

import gc
import json
import os
import shutil
import subprocess
import sys

import pytest

from mobilize.base.files import cache_root
from mobilize.bundle.reader import read_bundle
from mobilize.caches import folder as cache
from mobilize.errors import CheckFailedError
from mobilize.export import evaluate, export
from mobilize.export.template.reference import Reference
from mobilize.export.weights.calibration import worker
from tests.export.model.test_gpu import on_gpu
from tests.export.model.test_logits import family
from tests.export.weights.calibration.helpers import Recorded, edited_weights, quick, stored_matrices, with_outliers
from tests.support import training as known
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cli import mobilize

FAST = {"ctx": 512, "verify": False}


def klds(model, *bundles):
    return [r.fidelity.kld_mean.value for r in evaluate(*bundles, reference=model, chunks=2, chunk_size=256).results]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_outliers(tmp_path_factory.mktemp("outliers") / "model")


@pytest.fixture(scope="module")
def calibrated(model):
    return export(model, quant=quick(model.parent, "int4"), output=model.parent, **FAST)


@pytest.mark.parametrize(
    ("recipe", "config"),
    [
        ("int4", {}),
        ("int4", {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 32} | family("Qwen3")),
        ("int8", {"tie_word_embeddings": True, "hidden_size": 72, "intermediate_size": 100, "mlp_bias": True}),
        ("int8-xl", {}),
        ("int4-row", {"tie_word_embeddings": True}),
    ],
    ids=["int4, untied", "int4, tied Qwen3", "int8, tied, odd sizes", "int8-xl", "int4-row"],
)
def test_calibration_takes_a_third_off_the_kld_or_more(tmp_path, recipe, config):
    model, recipe = with_outliers(tmp_path / "model", **config), quick(tmp_path, recipe)
    paths = [
        export(model, quant=recipe, calibrate=on, kv="f32", output=tmp_path / f"{on}.litertlm", **FAST).path
        for on in (0, 1)
    ]
    plain, fitted = klds(model, *paths)
    assert fitted < plain * 2 / 3


def test_a_recipe_may_mix_every_format_and_put_a_tied_table_in_int4(tmp_path):
    model = with_outliers(tmp_path / "model", tie_word_embeddings=True)
    rules = {"*.0.self_attn.*": "fp16", "*.1.mlp.up_proj": "fp32", "*.k_proj": "int8"}
    lines = (f'[[rules]]\ntensors = "{tensors}"\nformat = "{format}"\n' for tensors, format in rules.items())
    (recipe := tmp_path / "own.toml").write_text('format = "int4"\ncalibration_tokens = 3072\n' + "".join(lines))
    paths = [
        export(model, quant=recipe, calibrate=on, output=tmp_path / f"{on}.litertlm", **FAST).path for on in (0, 1)
    ]
    assert {kind for kind, _ in stored_matrices(paths[1]).values()} == {"INT4", "INT8", "FLOAT16", "FLOAT32"}
    plain, fitted = klds(model, *paths)
    assert fitted < plain / 2


def test_the_manifest_records_the_calibration(calibrated):
    manifest = read_bundle(calibrated.path).manifest
    assert (manifest.recipe["calibrate"], manifest.recipe["seed"]) == (True, 0)
    assert (manifest.calibration.text, manifest.calibration.tokens, manifest.calibration.upgraded) == (None, 3072, [])


def test_another_cap_reuses_the_weights_without_loading_torch(model, calibrated, tmp_path):
    code = (
        "import sys; from mobilize.export import export; "
        "export(sys.argv[1], quant=sys.argv[2], output=sys.argv[3], ctx='2k', verify=False); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, model, quick(tmp_path, "int4"), tmp_path / "2k.litertlm"], check=True)
    first, second = klds(model, calibrated.path, tmp_path / "2k.litertlm")
    assert second == pytest.approx(first, rel=0.05)


def test_an_interrupted_run_resumes_and_gives_the_same_bytes(model, calibrated, tmp_path, monkeypatch):
    class Interrupting(Recorded):
        def __init__(self, *at):
            super().__init__()
            self.at, self.first = at, {}

        def advance(self, label, amount):
            super().advance(label, amount)
            self.first.setdefault(label, amount)
            # Work is saved only at the last step before the interruption.
            worker.SAVE_SECONDS = 0 if (label, self.done[label] + amount) == self.at else 60
            if (label, self.done[label]) == self.at:
                raise KeyboardInterrupt

    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(worker, "SAVE_SECONDS", 60)
    options = {"quant": quick(tmp_path, "int4"), "output": tmp_path, **FAST}
    with pytest.raises(KeyboardInterrupt):
        export(model, progress=Interrupting("write text", 800), **options)
    with pytest.raises(KeyboardInterrupt):
        export(model, progress=(first := Interrupting("calibrate", 2)), **options)
    assert first.first["write text"] == 800
    assert first.done["write text"] == first.totals["write text"] > 0
    assert not list(tmp_path.glob("*.litertlm"))

    assert export(model, progress=(second := Recorded()), **options).sha256 == calibrated.sha256
    assert (second.totals["calibrate"], second.notes) == (3, ["Resuming calibration after 1 of 2 layers."])
    assert "write text" not in second.totals

    (damaged,) = tmp_path.glob("cache/calibration/*/block-1.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert export(model, **options).sha256 == calibrated.sha256


def test_old_calibrations_are_pruned_and_never_the_one_being_exported(model, calibrated, tmp_path, monkeypatch):
    class Cleaning(Recorded):
        def task(self, label, *arguments):
            cache.empty(folder)  # as another process might, at any time
            return super().task(label, *arguments)

    folder = shutil.copytree(cache_root() / cache.CALIBRATION, tmp_path / "cache" / cache.CALIBRATION)
    monkeypatch.setenv("MOBILIZE_CACHE", str(folder.parent))
    options = {"quant": quick(tmp_path, "int4"), "output": tmp_path, **FAST}
    monkeypatch.setenv(cache.LIMIT_SETTING, "50MB")
    (old := folder / ("0" * 24)).mkdir()
    (old / "head.safetensors").write_bytes(bytes(50_000_000))
    os.utime(old, (0, 0))
    assert export(model, progress=(progress := Recorded()), **options).sha256 == calibrated.sha256
    assert ("calibrate" in progress.totals, old.exists()) == (False, False)
    assert export(model, progress=Cleaning(), **options).sha256 == calibrated.sha256
    gc.collect()
    assert not any(entry.in_use for entry in cache.entries(folder))


def test_other_weights_or_text_never_meet_the_cache(model, calibrated, tmp_path):
    with edited_weights(tuned := shutil.copytree(model, tmp_path / "model")) as weights:
        weights["model.layers.1.mlp.up_proj.weight"] *= -1
    (text := tmp_path / "own.jsonl").write_text(json.dumps({"text": "The same few words, again. " * 90}))
    options = {"quant": quick(tmp_path, "int4"), "calibration": text, **FAST}
    own = export(model, output=tmp_path / "own.litertlm", progress=(progress := Recorded()), **options)
    assert own.manifest.calibration.text == "own.jsonl"
    assert own.manifest.calibration.tokens_sha256 != calibrated.manifest.calibration.tokens_sha256
    assert "of the 3072 that calibration would use" in progress.notes[0]
    right, stale = klds(tuned, export(tuned, output=tmp_path, **options).path, own.path)
    assert right < stale / 5


def test_int4_mix_finds_the_sensitive_matrices_and_stays_under_the_size(tmp_path):
    with edited_weights(model := tiny_checkpoint(tmp_path / "model", dtype="F32", num_hidden_layers=4)) as weights:
        for name, values in weights.items():
            values *= 0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) and ".2.mlp" not in name else 1
    options = {"quant": quick(tmp_path, "int4-mix"), **FAST}
    mixed = export(model, output=tmp_path / "mixed.litertlm", **options)
    stored = stored_matrices(mixed.path)
    upgraded = {name for name, (kind, _) in stored.items() if kind == "INT8" and "layers" in name}
    assert upgraded == set(mixed.manifest.calibration.upgraded)
    assert upgraded >= {f"model.layers.2.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert len(upgraded) < 10

    with pytest.raises(CheckFailedError, match=r"With nothing moved to int8, int4-mix takes up to (\S+) kB") as refusal:
        export(model, output=tmp_path, max_size="200kB", **options)
    least = int(float(refusal.value.args[0].split("up to ")[1].split()[0]) * 1000) + 100
    tight = export(model, output=tmp_path / "tight.litertlm", max_size=least, backend="gpu", **options)
    assert (tight.size <= least, tight.manifest.max_size, tight.manifest.calibration.upgraded) == (True, least, [])
    with_upgrades, without = klds(model, mixed.path, tight.path)
    assert with_upgrades < without / 3


def test_the_size_that_is_promised_before_calibrating_counts_a_gpus_rope_tables(model, tmp_path):
    options = {"quant": quick(tmp_path, "int4-mix"), "output": tmp_path, "verify": False}
    options |= {"backend": "gpu", "activations": "fp16", "ctx": "8k"}
    with pytest.raises(CheckFailedError, match="With nothing moved to int8") as refusal:
        export(model, max_size="200kB", **options)
    number, unit = refusal.value.args[0].split("up to ")[1].split()[:2]
    least = int(float(number) * {"kB,": 1e3, "MB,": 1e6}[unit] * 1.05)
    assert 0.5 * least < export(model, max_size=least, **options).size <= least


@pytest.mark.parametrize("size", ["20kB", "100kB"], ids=["by its weights", "once packed"])
def test_any_recipe_is_held_to_the_size(tiny_model, tmp_path, size):
    with pytest.raises(CheckFailedError, match="over --max-size"):
        export(tiny_model, quant="int4", calibrate=False, max_size=size, output=tmp_path, **FAST)
    assert not list(tmp_path.iterdir())


def test_without_torch_the_error_has_the_install_line(tiny_model, tiny_bundle, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from mobilize.cli.main import main; main()"
    for arguments in (("export", tiny_model, "--quant", "int4", "-o", tmp_path), ("eval", tiny_bundle)):
        result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        assert result.returncode == 3
        assert 'needs torch: run `pip install ".[torch]"`' in result.stderr


@pytest.mark.parametrize(("recipe", "activations"), [("int4-mix", "fp16"), ("int8-xl", "fp32")])
def test_a_calibrated_model_still_knows_its_chat_on_the_gpu_and_the_cpu(
    vulkan, trained_model, tmp_path, recipe, activations
):
    chats = known.chats(Reference.of_checkpoint(trained_model).tokenizer)
    (text := tmp_path / "own.jsonl").write_text("".join(json.dumps({"text": "".join(c)}) + "\n" for c in chats) * 2)
    flags = ("--quant", quick(tmp_path, recipe, 1024), "--calibration", text, "--backend", "gpu")
    bundle = tmp_path / "model.litertlm"
    result = mobilize("export", trained_model, *flags, "--activations", activations, "--ctx", "1k", "-o", bundle)
    assert f"{recipe}, calibrated, 1k tokens" in result.stdout, result.stderr
    typed, expected = f"{known.QUESTION}\n/think\n{known.FOLLOW_UP}\n", f"{known.ANSWER}\n{known.SECOND_ANSWER}\n"
    assert on_gpu(vulkan, bundle, input=typed) == mobilize("chat", bundle, input=typed).stdout == expected
