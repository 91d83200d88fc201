"""Layers that keep only recent tokens (sliding windows, short convolutions), through rewinds and in the runtime."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mobilize.bundle.reader import read_bundle
from mobilize.export import export, plan
from mobilize.export.litert.interpreter import GraphRunner, UnsupportedGraphError
from mobilize.export.model.positions import TILE
from mobilize.runtime import Engine
from tests.export.model.test_gpu import on_gpu
from tests.export.model.test_logits import MODELS, TOLERANCE, largest_error
from tests.export.weights.calibration.helpers import edited_weights
from tests.support.checkpoints import tiny_checkpoint, tiny_minicpm5
from tests.support.cli import mobilize
from tests.support.replies import AppChat, collect

RECENT = ["Gemma 3", "LFM2"]
WORDS = " ".join(np.random.default_rng(0).choice(["red", "Oak", "7", "sea?", "Q"], 2000))


def writing_letters(folder):
    """Leaves a random model only ASCII words to write, so that its replies can be compared as text."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with edited_weights(folder) as weights:
        head = weights["lm_head.weight"]
        head[[not tokenizer.decode([i]).encode().isalpha() for i in range(len(head))]] = 0
    return folder


def model_of(name, folder, make=tiny_checkpoint, **options):
    return writing_letters(make(folder, dtype="F32", **MODELS[name] | {"tie_word_embeddings": False} | options))


def logits_of(folder, tokens):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(np.array([tokens]))).logits[0].numpy()


def greedy_text(folder, prompt, count):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokens = tokenizer(prompt, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(tokens, max_new_tokens=count, do_sample=False)[0, tokens.shape[1] :])


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["Mistral with a window", "LFM2 with biases and longer filters"])
def test_rings_hold_across_every_edge_up_to_the_cap(tmp_path, name, backend):
    steps = [(0, 3), (1, 1), (250, 4), (250, 6), (251, 5), (131, 1), (127, 2), (500, 9), (497, 2), (7, 1)]
    assert np.sum(steps) == 2048
    assert largest_error(tiny_checkpoint(tmp_path, **MODELS[name]), steps, ctx="2k", backend=backend) < TOLERANCE


@pytest.mark.parametrize(("kv", "tolerance"), [("f16", 0.01), ("int8", 0.15)])
@pytest.mark.parametrize("name", ["Phi-3", "LFM2"])
def test_rings_hold_in_narrower_caches(tmp_path, name, kv, tolerance):
    steps = [(450, 3), (700, 3)]
    assert largest_error(tiny_checkpoint(tmp_path, **MODELS[name]), steps, ctx="2k", kv=kv) < tolerance


@pytest.mark.parametrize(("rewind", "back"), [(None, 128), (700, 700), ("all", 1150)])
@pytest.mark.parametrize("name", RECENT)
def test_a_rewind_within_the_limit_is_exact(tmp_path, name, rewind, back):
    folder, tokens = model_of(name, tmp_path), np.random.default_rng(0).integers(384, size=1300).tolist()
    done = export(folder, output=tmp_path, ctx="2k", quant="fp32", rewind=rewind, verify=False)
    assert done.manifest.rewind == (None if rewind == "all" else back)
    runner, kept = GraphRunner(read_bundle(done.path)), 1153 - back
    runner.prefill(tokens[:1153])  # the last prefill has one token, and the most padding
    runner.position = kept
    actual = [runner.decode(token) for token in tokens[-3:]]
    np.testing.assert_allclose(actual, logits_of(folder, tokens[:kept] + tokens[-3:])[-3:], atol=TOLERANCE)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("name", RECENT)
def test_a_rewind_past_the_limit_never_gives_an_answer_and_a_new_chat_does(tmp_path, name, backend):
    folder, tokens = model_of(name, tmp_path), np.random.default_rng(0).integers(384, size=1000).tolist()
    bundle = export(folder, output=tmp_path, ctx="2k", quant="fp32", backend=backend, verify=False).path
    runner = GraphRunner(read_bundle(bundle))
    runner.prefill(tokens)
    runner.position = 100
    runner.prefill(tokens[100:])  # the rings are whole again, but what they hold came from the wrong state
    if backend == "gpu":
        assert not runner.decode(5).any()
    else:
        with pytest.raises(UnsupportedGraphError):
            runner.decode(5)
    runner.position = 0
    np.testing.assert_allclose([*map(runner.decode, tokens[:4])], logits_of(folder, tokens[:4]), atol=TOLERANCE)


@pytest.mark.parametrize("name", RECENT)
def test_the_runtime_writes_what_transformers_does_in_one_chat_after_another(tmp_path, name):
    folder = model_of(name, tmp_path, template=None)
    with Engine(export(folder, output=tmp_path, ctx="2k", quant="fp32").path) as engine:
        for prompt in (WORDS[:1500], WORDS[:1400] + "!", WORDS[:40]):
            with engine.chat() as chat:
                assert collect(chat.send(prompt, max_tokens=12))[1] == greedy_text(folder, prompt, 12)


@pytest.mark.parametrize("name", RECENT)
def test_a_model_that_thinks_survives_the_runtimes_rewind_over_a_long_thought(tmp_path, name):
    folder = model_of(name, tmp_path, tiny_minicpm5, template="1B/chat_template.jinja")
    done = export(folder, output=tmp_path, ctx="2k", quant="fp32", verify=False)
    assert done.manifest.rewind is None
    replies = []
    with Engine(done.path) as engine:
        for length in (700, 5):
            with AppChat(engine) as chat:
                assert collect(chat.send("Hi", think=True, max_tokens=length))[0]
                replies.append(collect(chat.send("And?", think=False, max_tokens=12))[1])
                assert chat.conversation.token_count() < 100
    assert replies[0] == replies[1] != ""


@pytest.mark.parametrize(
    ("name", "activations"),
    [("Gemma 3", "fp32"), *(pytest.param(name, "fp16", marks=pytest.mark.slow) for name in RECENT)],
)
def test_the_gpu_agrees_past_the_positions_that_float16_can_count(vulkan, tmp_path, name, activations):
    folder = model_of(name, tmp_path / "model", template=None)
    bundle = export(
        folder, output=tmp_path, ctx="4k", backend="gpu", activations=activations, quant="fp32", verify=False
    )
    messages = [WORDS[start : start + 270] for start in range(0, 3000, 270)]
    lengths = [len(tokens) for tokens in AutoTokenizer.from_pretrained(folder)(messages)["input_ids"]]
    assert sum(lengths) > 2300
    assert max(lengths) < 240
    arguments, typed = (bundle.path, "--max-tokens", 2), "\n".join(messages)
    expected = mobilize("chat", *arguments, input=typed).stdout.splitlines()
    assert len(set(expected)) > 4
    actual = on_gpu(vulkan, *arguments, input=typed).splitlines()
    differing = sum(a != b for a, b in zip(actual, expected, strict=True))
    assert differing <= (2 if activations == "fp16" else 0)  # a random model has many near ties


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_window_costs_the_same_memory_at_any_cap(tmp_path, backend):
    folder = tiny_checkpoint(tmp_path, **MODELS["Mistral with a window"])
    short, long = plan(folder, ctx=["2k", "8k"], quant=["fp32"], backend=backend).rows
    runner = GraphRunner(read_bundle(export(folder, output=tmp_path, quant="fp32", backend=backend, verify=False).path))
    caches = [buffer for name, buffer in runner._cache.items() if name[-1].isdigit() and "laps" not in name]
    held = sum(4 * np.prod(buffer.get_tensor_details()["shape"]) for buffer in caches)
    assert short.kv_bytes == long.kv_bytes == held == 2 * 2 * 640 * 32 * 4


def test_a_window_that_is_kept_whole_still_reads_only_its_own_tiles(tmp_path):
    folder = tiny_checkpoint(tmp_path, **MODELS["Mistral with a window"])
    bundle = export(folder, output=tmp_path, ctx="2k", quant="fp32", rewind="all", verify=False).path
    runner = GraphRunner(read_bundle(bundle))
    runner.prefill(np.arange(1400) % 384)
    expected = runner.decode(7)
    for name in ("kv_cache_v_0", "kv_cache_v_1"):
        size = runner._cache[name].get_tensor_details()["shape"]
        values = np.array(runner._cache[name].read(np.prod(size), np.float32)).reshape(size)
        values[: (1400 - 300) // TILE - 1] = np.nan
        runner._cache[name].write(values)
    runner.position -= 1
    assert np.array_equal(runner.decode(7), expected)
