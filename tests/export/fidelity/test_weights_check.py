"""Every export measures its weights."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from mobilize.bundle.reader import read_bundle
from mobilize.errors import CheckFailedError
from mobilize.export import export
from mobilize.export.architecture.families import read_shape
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.checkpoint.tensors import WeightTensor, read_tensors
from mobilize.export.fidelity.checkpoint_logits import CheckpointPass, Float16Pass
from mobilize.export.fidelity.scores import score_token
from mobilize.export.fidelity.verdict import remedy
from mobilize.export.fidelity.weights_check import FLOAT16_MAX
from mobilize.export.template.passages import SCORED_TOKENS, sample_passages
from mobilize.export.template.reference import Reference
from mobilize.export.weights.recipe import Recipe
from tests.export.model.test_logits import MODELS, PHI, long_rope
from tests.export.weights.calibration.helpers import edited_weights
from tests.support.checkpoints import tiny_checkpoint, tiny_minicpm5
from tests.support.cli import mobilize
from tests.support.originals import transformers_model


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_checkpoints_logits_are_transformers_own(tmp_path, name):
    folder, rng = tiny_checkpoint(tmp_path, **MODELS[name]), np.random.default_rng(0)
    passages = [rng.integers(384, size=size).tolist() for size in (40, 1, 9)]
    run = CheckpointPass(read_shape(read_json(folder / "config.json"), name), read_tensors(folder), passages)
    model = transformers_model(folder)
    for passage, states in zip(passages, run.final_states(), strict=True):
        np.testing.assert_allclose(run.logits(states), model(torch.tensor([passage])).logits[0], atol=1e-4)


@pytest.mark.parametrize("context", [32, 8192])
def test_the_passages_begin_differently_and_one_is_a_chat(tmp_path, context):
    reference = Reference.of_checkpoint(tiny_minicpm5(tmp_path))
    passages = sample_passages(reference, context)
    assert len({passage[0] for passage in passages}) == len(passages) == 5
    assert all(SCORED_TOKENS < len(passage) <= context for passage in passages)
    assert reference.tokenizer.decode(passages[-1]).startswith("<s><|im_start|>")


def test_it_needs_no_torch_and_changes_no_byte(tiny_model, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from mobilize.cli.main import main; main()"
    command = [sys.executable, "-c", code, "export", tiny_model, "-o", tmp_path, "--json"]
    document = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    check = document["weights_check"]
    assert (check["verdict"], check["tokens"], check["usual_kld"]) == ("good", 120, 0.003)
    assert 0 < check["kld"] < 0.003
    assert 0.8 < check["same_top_token"] <= 1
    unchecked = export(tiny_model, output=tmp_path, verify=False)
    assert (unchecked.sha256, unchecked.weights_check) == (document["sha256"], None)


def test_int4_without_calibration_is_called_so_and_told_what_it_would_gain(tiny_model, tmp_path):
    check = export(tiny_model, output=tmp_path, ctx=64, quant="int4", calibrate=False).weights_check
    assert check.verdict == "uncalibrated"
    assert "0.13 without calibration. Calibration removes about 65% of that" in check.detail
    assert "Export with --calibrate" in check.detail


def fragile(folder, outlier, confidence=1):
    """One channel of each norm's output is so large that the others vanish when it is rounded to int8."""
    with edited_weights(tiny_checkpoint(folder, dtype="F32")) as weights:
        for name, values in weights.items():
            if "norm" in name:
                values[0] = outlier
            elif values.shape[1] == 64 and not name.endswith(("o_proj.weight", "embed_tokens.weight")):
                values[:, 0] = 0
        weights["lm_head.weight"] *= confidence
    (recipe := folder / "plain.toml").write_text('format = "int8"\nrotation = 0')
    return folder, recipe


def test_a_degraded_model_gets_a_warning_whose_remedy_works(tmp_path):
    model, plain = fragile(tmp_path / "model", 200)
    result = mobilize("export", model, "--quant", plain, "-o", tmp_path)
    assert result.returncode == 0
    assert "Weights: degraded, with mean KLD 0." in result.stdout
    assert "warning: " in result.stderr
    assert "Remove `rotation = 0` from the recipe." in result.stderr
    assert export(model, output=tmp_path).weights_check.verdict == "good"


def test_a_wrecked_model_is_delivered_only_if_max_kld_allows_it(tmp_path):
    model, plain = fragile(tmp_path / "model", 1e4, confidence=4)
    options = {"quant": plain, "output": tmp_path / "a.litertlm", "ctx": 64}
    for limit in (None, 1.01):
        with pytest.raises(CheckFailedError, match="was not written. The model is wrecked.*higher --max-kld"):
            export(model, max_kld=limit, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert export(model, max_kld=50, **options).weights_check.verdict == "wrecked"


def test_max_kld_counts_what_longropes_long_factors_change_in_a_short_text(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", **PHI | long_rope(8, 512))
    with pytest.raises(CheckFailedError, match="--max-kld is 0.0001.*LongRoPE's long factors.*--ctx 512"):
        export(model, output=tmp_path, quant="fp32", ctx="1k", max_kld=1e-4)
    assert export(model, output=tmp_path, quant="fp32", ctx="1k").weights_check.kld < 1e-6


def test_activations_that_overflow_a_gpus_float16_are_refused(tmp_path):
    with edited_weights(model := tiny_checkpoint(tmp_path / "model", dtype="F32")) as weights:
        weights["model.layers.0.mlp.down_proj.weight"][3] *= 1e6
    options = {"backend": "gpu", "output": tmp_path, "ctx": 256}
    with pytest.raises(CheckFailedError, match="float16 ends at 65,504.*--activations fp32"):
        export(model, activations="fp16", **options)
    assert export(model, **options).manifest.activations == "fp32"


@pytest.mark.parametrize("columns", [256, 4096])
def test_the_estimate_of_float16_has_the_error_of_a_real_sum(columns):
    random = np.random.default_rng(1)
    x, rows = (random.standard_normal((count, columns), np.float32) for count in (8, 200))
    real = np.cumsum((x[:, None] * rows).astype(np.float16), -1)[..., -1]
    estimated = Float16Pass(None, {}, [[0]])._product(x, WeightTensor.of(rows))
    assert np.std(estimated - x @ rows.T) == pytest.approx(np.std(real - x @ rows.T), rel=0.15)


def test_float16_is_the_default_only_where_the_check_finds_it_safe(tmp_path):
    def chosen(name, factor, offset=0, **options):
        folder = tiny_checkpoint(tmp_path / f"{name}-{factor}", dtype="F32", attention_bias=True)
        with edited_weights(folder) as weights:
            weights[f"model.layers.0.{name}"] *= factor
            weights["model.layers.0.self_attn.o_proj.bias"] += offset
            weights["model.layers.1.self_attn.o_proj.bias"] -= offset
        done = export(folder, output=tmp_path, backend="gpu", ctx=256, **options)
        assert read_bundle(done.path).decoder.items["prefer_activation_type"] == done.manifest.activations
        return done.manifest.activations, done.manifest.kv

    assert chosen("mlp.down_proj.weight", 1) == ("fp16", "f16")
    assert chosen("mlp.down_proj.weight", 1, verify=False) == ("fp32", "f32")
    assert chosen("mlp.down_proj.weight", 10_000) == ("fp32", "f32")  # it fits, but with little room
    assert chosen("mlp.down_proj.weight", 1, offset=500) == ("fp32", "f32")  # it fits, but rounds the rest away
    assert chosen("mlp.down_proj.weight", 1, quant="fp32", max_kld=1e-9) == ("fp32", "f32")
    with pytest.raises(CheckFailedError, match="--max-kld is 1e-09.*--activations fp32"):
        chosen("mlp.down_proj.weight", 1, quant="fp32", max_kld=1e-9, activations="fp16")


def test_an_inputs_scale_counts_towards_what_float16_must_hold(tiny_model):
    shape = read_shape(json.loads((tiny_model / "config.json").read_bytes()), "tiny")
    tensors, down = read_tensors(tiny_model), shape.blocks[1].output.linears[0]
    runs = [
        CheckpointPass(shape, tensors, [[5, 6, 7]], {down.weight: np.full(down.columns, s, "f4")}) for s in (1, 1e6)
    ]
    plain, scaled = (run.final_states()[0] for run in runs)
    assert scaled == pytest.approx(plain, abs=1e-5)
    assert max(runs[0].largest) < FLOAT16_MAX < max(runs[1].largest)


def test_logits_that_are_no_numbers_are_infinitely_far_off():
    assert score_token(np.zeros(3, "f4"), np.array([0, np.nan, 0], "f4"), 0).kld == np.inf


@pytest.mark.parametrize(
    ("keys", "kv", "direct", "advice"),
    [
        ({"format": "int8"}, "f32", False, "Export with --quant fp32, for the CPU."),
        ({"format": "int8"}, "int8", True, "--calibrate to reduce the error, or with --kv f16."),
        ({"format": "int4", "calibrate": False}, "int8", True, "--calibrate to reduce the error."),
        ({"format": "int4", "calibrate": True}, "int8", True, "--quant int8."),
        ({"format": "int8", "calibrate": True}, "int8", True, "--quant fp16."),
        ({"format": "fp16"}, "int8", True, "--kv f32."),
    ],
)
def test_the_remedy_is_one_that_the_export_can_take(keys, kv, direct, advice):
    assert remedy(Recipe(**keys), kv, direct).endswith(advice)


def test_a_gpu_bundle_is_not_told_to_use_a_flag_of_the_cpu():
    assert remedy(Recipe(format="fp16"), "f16", True, "fp16") == "Export with --activations fp32."


@pytest.mark.slow
def test_smollm2_1_7b_is_good_by_default_and_refused_as_unrotated_int4(tmp_path):
    model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    check = export(model, output=tmp_path / "a.litertlm", ctx="1k").weights_check
    assert (check.verdict, check.kld < 0.006) == ("good", True)
    (plain := tmp_path / "plain.toml").write_text(
        'format = "int4"\nrotation = 0\nrules = [{ tensors = "*.embed_tokens", format = "int8" }]'
    )
    with pytest.raises(CheckFailedError, match="wrecked.*rotation = 0"):
        export(model, quant=plain, calibrate=False, output=tmp_path / "a.litertlm", ctx="1k")
