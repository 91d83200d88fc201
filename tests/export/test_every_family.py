"""Each family through the whole of export. `model/test_logits.py` has their exact logits."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from mobilize.base.toml_files import presets
from mobilize.bundle.reader import read_bundle
from mobilize.export import evaluate, export, plan
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.weights.rotations import LEAST_INT8_GAIN
from tests.export.model.test_logits import GEMMA, MODELS, PHI, TOLERANCE, largest_error, long_rope
from tests.export.weights.calibration.helpers import Recorded, quick
from tests.support import tokenizers
from tests.support.checkpoints import TINY, tiny_checkpoint

FAMILIES = ["Granite 3", "Granite 4", "SmolLM3", "Gemma 3", "Phi-4-mini", "MiniCPM4", "LFM2"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_export_passes_its_checks_and_plan_has_every_recipe(tmp_path, name):
    folder = tiny_checkpoint(tmp_path, **MODELS[name])
    done = export(folder, output=tmp_path, ctx="1k", progress=(progress := Recorded()))
    assert (done.manifest.engine, done.weights_check.verdict) == ("direct", "good")
    assert not [note for note in progress.notes if "config.json" in note]
    assert [check.name for check in done.checks if check.outcome != "passed"] == ["tools"]
    assert {row.recipe for row in plan(folder, ctx=["1k"]).rows} == presets("recipes").keys()


@pytest.mark.parametrize(
    "name", [name if name == "LFM2" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_calibration_brings_int4_closer_on_both_backends(tmp_path, name):
    folder = tiny_checkpoint(tmp_path / "model", **MODELS[name])
    exports = [
        {"quant": "int4", "calibrate": False},
        {"quant": quick(tmp_path, "int4")},
        {"quant": quick(tmp_path, "int4"), "backend": "gpu"},
        {"quant": quick(tmp_path, "int4-mix")},
        {"quant": "int8-xl"},
        {"quant": quick(tmp_path, "int8"), "calibrate": True},
        {"quant": quick(tmp_path, "int8"), "calibrate": True, "backend": "gpu"},
    ]
    bundles = [
        export(folder, output=tmp_path / f"{index}.litertlm", ctx=512, verify=False, **options).path
        for index, options in enumerate(exports)
    ]
    results = evaluate(*bundles, reference=folder, chunks=4, chunk_size=128).results
    plain, calibrated, on_gpu, mixed, xl, int8, int8_on_gpu = (result.fidelity.kld_mean.value for result in results)
    assert xl < mixed < calibrated < plain
    assert on_gpu < min(plain, 1.3 * calibrated)  # it rotates fewer inputs
    assert int8_on_gpu < LEAST_INT8_GAIN * int8  # it rounds none, but drops each rotation that gains less


def test_a_family_that_transformers_lacks_is_evaluated_without_its_code(tmp_path):
    folder = tiny_checkpoint(tmp_path, **MODELS["MiniCPM4"])
    for name in ("configuration_minicpm.py", "modeling_minicpm.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    bundles = [export(folder, output=tmp_path, ctx=512, quant=quant, verify=False).path for quant in ("fp32", "int8")]
    exact, rounded = evaluate(*bundles, reference=folder, chunks=1, chunk_size=64).results
    assert exact.fidelity.kld_mean.value < 1e-8 < rounded.fidelity.kld_mean.value
    assert not (tmp_path / "ran").exists()


def test_a_cap_past_longropes_first_length_takes_the_long_factors_and_says_so(tmp_path):
    folder, progress = tiny_checkpoint(tmp_path, **PHI | long_rope(8, 256)), Recorded()
    assert largest_error(folder, [(400, 3)], ctx=512, progress=progress) < TOLERANCE
    assert "--ctx 256 avoids that" in progress.notes.pop()
    assert largest_error(folder, [(200, 3)], ctx=256, progress=progress) < TOLERANCE
    assert progress.notes == []


@pytest.mark.parametrize("names", ["published", "transformers 5"])
def test_the_text_half_of_a_gemma_that_sees_is_exported_alone(tmp_path, names):
    text = {key: value for key, value in TINY.items() if isinstance(value, int)} | GEMMA | {"initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision)).eval()
    model.save_pretrained(tmp_path, save_original_format=names == "published")
    weights = load_file(tmp_path / "model.safetensors")
    assert ("language_model.model.norm.weight" in weights) == (names == "published")
    tokenizers.save_tokenizer(tmp_path, tokenizers.chatml(), tokenizers.CHATML)
    done = export(tmp_path, output=tmp_path, ctx=512, quant="fp32", progress=(progress := Recorded()))
    assert [note for note in progress.notes if "takes no images" in note]
    runner, tokens = GraphRunner(read_bundle(done.path)), list(range(10, 60))
    runner.prefill(tokens[:-1])
    with torch.no_grad():
        np.testing.assert_allclose(runner.decode(tokens[-1]), model(torch.tensor([tokens])).logits[0, -1], atol=1e-3)
    assert evaluate(done.path, reference=tmp_path, chunks=1, chunk_size=32).results[0].fidelity.kld_mean.value < 1e-8


def test_rewind_for_a_model_without_windows_gets_a_note(tiny_model, tmp_path):
    done = export(tiny_model, output=tmp_path, ctx=512, rewind=64, verify=False, progress=(progress := Recorded()))
    assert done.manifest.rewind is None
    assert progress.notes == ["--rewind has no effect, since every layer of this model keeps all its tokens."]
