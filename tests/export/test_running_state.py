"""Layers with a running state, through the real litert-torch: Qwen3.5's gated delta net, and LFM2's convolution."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from mobilize.bundle.reader import read_bundle
from mobilize.chat.conversation import ChatSetup, Decoding, RefusedError
from mobilize.errors import BadInputError
from mobilize.export import evaluate, export
from mobilize.export.checkpoint.source import open_checkpoint
from mobilize.export.fidelity.original import OriginalModel
from mobilize.export.litert.interpreter import GraphRunner, UnsupportedGraphError
from mobilize.progress import SILENT
from mobilize.runtime import Engine
from tests.export.model.test_gpu import on_gpu
from tests.export.model.test_logits import MODELS
from tests.support import tokenizers
from tests.support.adapters import peft_logits, random_adapter
from tests.support.checkpoints import TINY, edit_json, tiny_checkpoint
from tests.support.notes import Notes

THINKING = "{{ ('<think>\n' if enable_thinking else '<think>\n\n</think>\n\n') if add_generation_prompt }}"
SHORT = {"chunks": 2, "chunk_size": 90}
OSLO, LIMA = ({"role": "user", "content": f"Tell me of {city}."} for city in ("Oslo", "Lima"))


def qwen35(folder, **changes):
    """In the form of the published models, which have a vision tower. Its pad token also ends a turn."""
    controls = map(tokenizers.control, ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"))
    tokenizer = tokenizers.byte_level([*controls], 1024, [])
    text = {key: value for key, value in TINY.items() if isinstance(value, int)} | {
        "vocab_size": tokenizer.get_vocab_size(),
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text | changes, vision_config=vision))
    model.model.language_model.layers[0].linear_attn.A_log.data[:] = torch.tensor([-7, -5, -3, 2])  # long memories too
    model.save_pretrained(folder)
    tokenizers.save_tokenizer(folder, tokenizer, tokenizers.CHATML + THINKING, pad_token="<|im_end|>")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return qwen35(tmp_path_factory.mktemp("qwen35"))


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    folder, notes = tmp_path_factory.mktemp("bundle"), Notes()
    return export(model, output=folder, ctx=512, quant="fp32", think=True, progress=notes), notes


def greedy(model, message, count=8):
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = AutoModelForCausalLM.from_pretrained(model).generate(ids, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(written[0, ids.shape[1] :])


def say(chat, message, think=False):
    return "".join(chunk.text for chunk in chat.send(message, think=think, max_tokens=8))


def test_what_litert_torch_would_get_wrong_is_refused(model, tmp_path):
    with pytest.raises(BadInputError, match="handles at most 8192 tokens"):
        export(model, output=tmp_path, ctx="16k")
    with pytest.raises(BadInputError, match="GPU backend aborts"):
        export(model, output=tmp_path, backend="gpu", quant="fp32")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0}
    edit_json(qwen35(tmp_path) / "config.json", **config)
    with pytest.raises(BadInputError, match="scales RoPE by `yarn`, and litert-torch would ignore that"):
        export(tmp_path, output=tmp_path)


def test_an_adapter_is_merged(model, tmp_path):
    adapter, tokens = random_adapter(tmp_path / "tuned", model, target_modules="all-linear"), [5, 9, 11]
    source = open_checkpoint(adapter, None, SILENT)
    with source.for_transformers(source.tensors(SILENT)) as merged:
        assert np.abs(OriginalModel(merged).logits(tokens, 3) - peft_logits(adapter, model, tokens)).max() < 1e-4


@pytest.mark.slow
def test_it_is_checked_evaluated_and_says_that_it_cannot_be_rewound(model, exported):
    done, notes = exported
    assert (done.manifest.engine, done.manifest.rewind) == ("litert-torch", 0)
    assert [check.name for check in done.checks if check.outcome != "passed"] == ["tools"]
    assert (done.weights_check.verdict, done.weights_check.kld < 1e-8) == ("good", True)
    assert evaluate(done.path, reference=model, **SHORT).results[0].fidelity.kld_mean.value < 1e-8
    for part in ("takes no images", "an app must start a new conversation"):
        assert sum(part in note for note in notes) == 1


@pytest.mark.slow
def test_the_logits_survive_padding_and_an_earlier_chat_and_a_rewind_fails(model, exported):
    runner, original = GraphRunner(read_bundle(exported[0].path)), OriginalModel(model)
    pad = AutoTokenizer.from_pretrained(model).pad_token_id
    for tokens in ([0, pad, *range(10, 170), 0, pad], [7, 9, 0], [8] * 200):  # the last has equal keys
        runner.position = 0
        runner.prefill(tokens[:5])
        runner.prefill(tokens[5:])
        found = [runner.decode(token) for token in (pad, 0, 5)]
        assert np.abs(found - original.logits([*tokens, pad, 0, 5], 3)).max() < 1e-3
    runner.position -= 1
    runner.prefill([1, 2, 3])
    with pytest.raises(UnsupportedGraphError, match="LiteRT says"):
        runner.decode(5)


@pytest.mark.slow
def test_chats_do_not_see_each_other(model, exported):
    with Engine(exported[0].path) as engine:
        first, second = engine.chat(temperature=0), engine.chat(temperature=0)
        assert [say(first, OSLO), say(second, LIMA)] == [greedy(model, OSLO), greedy(model, LIMA)]
        after_another = say(first, "More.")
        assert say(alone := engine.chat(temperature=0), OSLO) == greedy(model, OSLO)
        assert say(alone, "More.") == after_another


@pytest.mark.slow
def test_after_a_thought_mobilizes_chat_goes_on_and_the_runtimes_own_fails(exported):
    with Engine(exported[0].path) as engine:
        thought = say(chat := engine.chat(temperature=0), OSLO, think=True)
        history = [OSLO, {"role": "assistant", "content": "", "channels": {"thought": thought}}]
        assert say(chat, LIMA) == say(engine.chat(history, temperature=0), LIMA) != ""
        conversation = engine.converse(ChatSetup(engine.bundle.sampler(0)))
        for _ in range(2):  # the first thought is dropped by starting again from position 0
            list(conversation.send(OSLO, Decoding(think=True, max_tokens=8)))
        with pytest.raises(RefusedError):
            list(conversation.send(LIMA, Decoding(max_tokens=8)))
        conversation.close()


@pytest.mark.slow
def test_int8_on_the_gpu(vulkan, tmp_path):
    model = qwen35(tmp_path / "model")
    whole = Qwen3_5ForConditionalGeneration.from_pretrained(model)
    tokenizer, head = AutoTokenizer.from_pretrained(model), whole.lm_head.weight.data
    size = len(tokenizer)
    head[[i >= size or not tokenizer.decode([i]).encode().isalpha() for i in range(len(head))]] = 0
    for weight in (each.data for each in whole.parameters() if each.dim() > 1):  # so that int8 loses nothing
        step = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=1e-6) / 127
        weight.copy_((weight / step).round() * step)
    whole.save_pretrained(model)
    done = export(model, output=tmp_path, ctx=256, backend="gpu")
    assert done.weights_check.verdict == "good"
    printed = on_gpu(vulkan, done.path, "--max-tokens", 8, input=f"{OSLO['content']}\n/new\n{LIMA['content']}\n")
    assert printed.split() == [greedy(model, OSLO).strip(), greedy(model, LIMA).strip()]


@pytest.mark.slow
def test_a_convolution_is_guarded_too_and_litert_torchs_own_bundle_is_not(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", **MODELS["LFM2"])
    ours = export(model, output=tmp_path, ctx=256, quant="fp32", engine="litert-torch")
    assert (ours.manifest.rewind, read_bundle(ours.path).has_unguarded_state) == (0, False)
    options = ["--quantization_recipe=none", "--cache_length=256"]
    subprocess.run([sys.executable, "-m", "litert_torch.generative.export_hf", model, tmp_path, *options], check=True)
    theirs = tmp_path / "model.litertlm"
    for result in evaluate(ours.path, theirs, reference=model, chunks=3, chunk_size=8).results:
        assert result.fidelity.kld_mean.value < 1e-8
    with Engine(theirs) as engine:  # the runtime clears the state for each new conversation
        first, other, again = (say(engine.chat(temperature=0, template=False), text) for text in "aba")
    assert first == again != other
