"""GPU bundles over OpenCL, the path that phones take, through the runner and Google's Android library."""

import json

import numpy as np
import pytest
import torch

from mobilize.bundle import regex_parser
from mobilize.bundle.reader import read_bundle
from mobilize.device import bench, load
from mobilize.export import export, plan
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.weights import rotations
from tests.export.model.test_logits import MODELS, TOLERANCE
from tests.export.model.test_windows import WORDS
from tests.export.weights.calibration.helpers import edited_weights
from tests.support import training as known
from tests.support.checkpoints import TINY, tiny_checkpoint, tiny_minicpm5
from tests.support.opencl import count_work, forced_logits
from tests.support.originals import transformers_model
from tests.support.replies import collect

MAKERS = ("adreno", "mali")
SLOW = pytest.mark.slow
FAMILIES = ["Qwen2", "Qwen3", "Mistral with a window", "Granite 3", "Granite 4", "SmolLM3", "Gemma 3", "Phi-3"]
FAMILIES += ["Phi-4-mini", "MiniCPM4", "LFM2", "llama3"]
# The heads of real models: their family, and the counts of queries, keys and channels.
HEADS = {
    "MiniCPM5": ("untied, f32", 16, 2, 128),
    "SmolLM2-135M": ("untied, f32", 9, 3, 64),
    "Gemma 3 1B": ("Gemma 3", 4, 1, 256),
    "Phi-3": ("Phi-3", 32, 32, 96),
    "SmolLM2-360M": ("untied, f32", 15, 5, 64),
    "SmolLM2-1.7B": ("untied, f32", 32, 32, 64),
    "SmolLM3": ("SmolLM3", 16, 4, 128),
    "Granite 4": ("Granite 4", 16, 4, 64),
    "Gemma 3 4B": ("Gemma 3", 8, 4, 256),
    "Llama 3.2 3B": ("llama3", 24, 8, 128),
    "Qwen2.5 0.5B": ("Qwen2", 14, 2, 64),
    "Qwen2.5 1.5B": ("Qwen2", 12, 2, 128),
    "Qwen3": ("Qwen3", 16, 8, 128),
    "LFM2": ("LFM2", 32, 8, 64),
}
FOLLOWING = [70, 200, 81]
# The first wraps every ring. The second rewinds into it, and the third is decoded from position 0.
TEXTS = [(prompt, FOLLOWING) for prompt in (WORDS[:900], WORDS[:820] + "!", "Q")]


def on_both(names, quick):
    """Each name with each maker. Those in `quick` run in the default suite, each on one maker, in turn."""
    chosen = {name: MAKERS[index % 2] for index, name in enumerate(quick)}
    return [pytest.param(name, m, marks=() if chosen.get(name) == m else SLOW) for name in names for m in MAKERS]


@pytest.fixture
def phone(opencl, rig):
    return rig.phone(opencl=opencl)


def largest_error(phone, folder, texts=TEXTS, loaded=None, **options):
    options = {"quant": "fp32", "ctx": "1k", "activations": "fp32"} | options
    bundle = export(folder, output=folder, backend="gpu", verify=False, **options).path
    model, errors = transformers_model(folder), []
    for ids, logits in forced_logits(phone, bundle, TINY["vocab_size"], texts, **loaded or {}):
        with torch.no_grad():
            expected = model(torch.tensor([ids[:-1]])).logits[0, -len(logits) :].numpy()
        errors.append(abs(logits - expected).max())
    return np.max(errors)


@pytest.mark.parametrize(("name", "maker"), on_both(MODELS, FAMILIES))
def test_logits_match_transformers_past_a_window_and_across_a_rewind(phone, tmp_path, name, maker):
    phone.gpu.pose_as(maker)
    assert largest_error(phone, tiny_checkpoint(tmp_path, None, **MODELS[name])) < TOLERANCE


@pytest.mark.parametrize(("name", "maker"), on_both(HEADS, [*HEADS][:4]))
def test_every_shape_of_head(phone, tmp_path, name, maker):
    family, heads, kv_heads, size = HEADS[name]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size, "hidden_size": 4 * heads}
    phone.gpu.pose_as(maker)
    folder = tiny_checkpoint(tmp_path, None, **MODELS[family] | sizes)
    assert largest_error(phone, folder, [(WORDS[:300], FOLLOWING)]) < TOLERANCE


@pytest.mark.parametrize(("name", "maker"), on_both(["Gemma 3", "LFM2", "yarn", "untied, f32"], ["yarn"]))
def test_float16_holds_past_the_positions_that_it_can_count(phone, tmp_path, name, maker):
    phone.gpu.pose_as(maker)
    folder = tiny_checkpoint(tmp_path, None, **MODELS[name])
    assert largest_error(phone, folder, [(WORDS[:3500], FOLLOWING)], ctx="4k", activations="fp16") < 0.05


@pytest.mark.parametrize(("quant", "maker"), on_both(["int8", "int4", "int4-row"], ["int8", "int4"]))
def test_the_host_computes_the_logits_of_a_gpu_and_not_those_of_a_cpu(phone, tmp_path, quant, maker):
    phone.gpu.pose_as(maker)
    options = {"quant": quant, "calibrate": False, "ctx": 512, "activations": "fp32", "verify": False}
    bundle = export(tiny_checkpoint(tmp_path, None), output=tmp_path, backend="gpu", **options).path
    ((ids, logits),) = forced_logits(phone, bundle, TINY["vocab_size"], [(WORDS[:150], FOLLOWING)])

    def error(unrounded):
        runner = GraphRunner(read_bundle(bundle), unrounded=unrounded)
        runner.prefill(ids[: -len(logits) - 1])
        return abs(logits - [runner.decode(token) for token in ids[-len(logits) - 1 : -1]]).max()

    assert error(unrounded=True) < error(unrounded=False) / 20


@pytest.mark.parametrize("cap", [pytest.param(200, marks=SLOW), 203])
def test_an_app_may_lower_the_cap_to_any_number(phone, tmp_path, cap):
    folder = tiny_checkpoint(tmp_path, None)
    assert largest_error(phone, folder, [(WORDS[:150], FOLLOWING)], {"context": cap}) < TOLERANCE


@pytest.mark.parametrize("maker", MAKERS)
def test_a_layer_takes_few_launches_at_any_cap_and_plan_knows_its_memory(opencl, rig, tmp_path, maker):
    def work(layers, cap):
        sizes = {"num_hidden_layers": layers, "num_attention_heads": 8, "head_dim": 128, "hidden_size": 512}
        folder = tiny_checkpoint(tmp_path / str(layers), None, intermediate_size=2048, **sizes)
        bundle = export(folder, output=tmp_path, backend="gpu", ctx=cap, verify=False).path
        (row,) = plan(folder, backend="gpu", ctx=[cap], quant=["int8"]).rows
        return count_work(rig, opencl, bundle, maker), row

    (small, _), (large, planned) = work(2, "4k"), work(6, "8k")
    assert large.launches - small.launches <= 4 * 11
    assert large.written_bytes < 1_000_000 < planned.kv_bytes / 50
    assert planned.gpu_bytes == pytest.approx(large.held_bytes, rel=0.1)


def test_a_mali_launches_no_more_than_an_adreno_and_an_adreno_copies_one_table(opencl, rig, tmp_path, monkeypatch):
    monkeypatch.setattr(rotations, "LEAST_INT8_GAIN", 0)
    folder = tiny_checkpoint(tmp_path / "model", hidden_size=512, vocab_size=32768, tie_word_embeddings=False)
    bundle = export(folder, output=tmp_path, backend="gpu", ctx=512, verify=False).path
    adreno, mali = (count_work(rig, opencl, bundle, maker) for maker in ("adreno", "mali"))
    assert mali.launches == adreno.launches
    assert adreno.prefill_launches < 2 * adreno.launches
    assert round((adreno.kept_bytes - mali.kept_bytes) / (512 * 32768)) == 1


def test_plan_knows_the_memory_of_convolutions(opencl, rig, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", None, **MODELS["LFM2"] | {"hidden_size": 1024})
    options = {"backend": "gpu", "rewind": "all"}
    bundle = export(folder, output=tmp_path, ctx="8k", verify=False, **options).path
    (planned,) = plan(folder, ctx=["8k"], quant=["int8"], **options).rows
    assert planned.gpu_bytes == pytest.approx(count_work(rig, opencl, bundle, "adreno").held_bytes, rel=0.1)


def test_a_parser_of_tool_calls_does_not_cost_a_mali_its_safe_settings(opencl, rig, tmp_path, monkeypatch):
    folder = tiny_minicpm5(
        tmp_path / "model", template="1B/chat_template.jinja", hidden_size=512, intermediate_size=512
    )

    def waits_and_rounds():
        done = export(folder, output=tmp_path, backend="gpu", ctx=512, verify=False)
        assert done.manifest.tool_calls.parser == "runtime"
        work = count_work(rig, opencl, done.path, "mali")
        return work.waits, any("src_quantized" in source for source in work.sources)

    assert waits_and_rounds() == (True, False)
    # The parser that a CPU bundle declares.
    monkeypatch.setattr(regex_parser, "declare", lambda metadata, *_: metadata.llm_model_type.minicpm5.SetInParent())
    assert waits_and_rounds() == (False, True)


def test_bench_runs_on_the_gpu_and_its_answers_are_the_cpus(opencl, trained_model, phone, tmp_path):
    bundle = export(trained_model, output=tmp_path, ctx="1k", backend="gpu").path
    with load(bundle, phone.serial, backend="gpu") as engine:
        assert collect(engine.chat().send(known.QUESTION))[1] == known.ANSWER
    (result,) = bench(bundle, phone.serial, backends=["gpu"], prompts=[64], decode=8, repeats=1)
    assert (result.error, len(result.runs), len(phone.gpu.steps()) > 8) == (None, 1, True)


def test_only_inputs_with_large_weights_are_rotated(opencl, rig, tmp_path):
    def launches(outlier):
        folder = tiny_checkpoint(tmp_path / str(outlier), None, dtype="F32", hidden_size=256, intermediate_size=256)
        with edited_weights(folder) as weights:
            weights["model.layers.1.mlp.down_proj.weight"][77, 5] = outlier
        bundle = export(folder, output=folder, backend="gpu", ctx=512, verify=False).path
        return count_work(rig, opencl, bundle, "adreno").launches

    assert launches(30.0) == launches(0.1) + 3


def test_int4_rotates_what_follows_a_norm(opencl, rig, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", None, dtype="F32", hidden_size=256, intermediate_size=256)

    def launches(quant):
        (recipe := tmp_path / f"{quant}.toml").write_text(f'format = "{quant}"')
        options = {"backend": "gpu", "ctx": 512, "calibrate": False, "verify": False}
        bundle = export(folder, output=tmp_path / f"{quant}.litertlm", quant=str(recipe), **options).path
        return count_work(rig, opencl, bundle, "adreno").launches

    layers = json.loads((folder / "config.json").read_bytes())["num_hidden_layers"]
    assert launches("int4") >= launches("int8") + 2 * 3 * layers
