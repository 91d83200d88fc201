"""The torch model that calibration runs, and the text that it writes."""

from dataclasses import replace

import pytest
import torch

from mobilize.export.architecture.families import read_shape
from mobilize.export.template.reference import Reference
from mobilize.export.weights.calibration import sampling
from mobilize.export.weights.calibration.model import best_device
from mobilize.export.weights.calibration.script import Script, write_script
from tests.export.model.test_logits import MODELS
from tests.export.weights.calibration.helpers import original
from tests.support import training as known
from tests.support.checkpoints import TINY, tiny_checkpoint, tiny_minicpm5
from tests.support.originals import transformers_model


def written(folder, script, length, seed):
    model = original(folder)
    draft = sampling.Draft.blank(model, 2, length)
    return sampling.Writer(model).write(script, range(2), length, draft, seed, lambda amount: None)[0]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_equal_transformers_whole_and_a_token_at_a_time(tmp_path, name):
    model = original(tiny_checkpoint(tmp_path, **MODELS[name]))
    tokens = torch.randint(384, (2, 9), generator=torch.Generator().manual_seed(0))
    expected = transformers_model(tmp_path)(tokens).logits
    whole = stepped = model.embed(tokens)
    states = sampling.Draft.blank(model, 2, 9).states
    for index, spec in enumerate(model.shape.blocks):
        block = model.block(spec, *model.stacked(spec))
        steps = (replace(block, state=states.get(str(index)), position=i)(stepped[:, i : i + 1]) for i in range(9))
        whole, stepped = block(whole), torch.cat(list(steps), 1)
    for x in (whole, stepped):
        logits = model.final_norm(x) @ model.read(model.shape.head.linears[0].weight).T
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_an_accelerator_is_chosen_when_there_is_one(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert best_device().type == expected


def test_the_default_rows_cover_every_topic_with_thinking_on_and_off(tmp_path):
    (script,) = write_script(tiny_minicpm5(tmp_path), None, frozenset({1}))
    decode = Reference.of_checkpoint(tmp_path).tokenizer.decode
    openings = [decode(tokens) for tokens in script.openings[:32]]
    for ending in ("assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"):
        chats = "".join(text for text in openings if text.endswith(ending))
        assert all(topic in chats for topic in ("Write a", "$", "<tools>", "，"))
    assert sum("<|im_start|>" not in text for text in openings) >= 10
    assert all(text.startswith("<s>") for text in openings if "<|im_start|>" in text)
    assert all(decode(tokens).startswith("<|im_end|>\n<|im_start|>user\n") for tokens in script.follow_ups)


def test_a_model_without_a_template_continues_documents(tmp_path):
    (script,) = write_script(tiny_checkpoint(tmp_path, template=None), None, frozenset({1}))
    assert Reference.of_checkpoint(tmp_path).tokenizer.decode(script.openings[1]).startswith("LONDON")
    assert {tokens[0] for tokens in script.follow_ups} == {1}


@torch.no_grad()
def test_rows_hold_the_models_own_replies_and_go_on_after_them(trained_model, monkeypatch):
    monkeypatch.setattr(sampling, "TEMPERATURE", 0.1)
    reference = Reference.of_checkpoint(trained_model)
    prompts = [reference.render([{"role": "user", "content": known.QUESTION}], think=think) for think in (False, True)]
    follow_up = reference.encode("<|im_end|>\n<|im_start|>user\nNext")
    script = Script([*map(reference.encode, prompts)], [follow_up], frozenset(follow_up[:1]))
    rows = written(trained_model, script, 120, 0)
    plain, thinking = map(reference.tokenizer.decode, rows)
    assert plain.startswith(f"{prompts[0]}{known.ANSWER}<|im_end|>\n<|im_start|>user\nNext")
    assert thinking.startswith(f"{prompts[1]}{known.THOUGHT}\n</think>\n\n{known.ANSWER}<|im_end|>")


@torch.no_grad()
def test_the_seed_decides_the_text(tiny_model):
    script = Script([[5]], [[1]], frozenset({1}))
    first, again, other = (written(tiny_model, script, 12, seed) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert first[0].tolist() != first[1].tolist()


def test_a_model_with_a_large_cache_writes_fewer_rows_at_once():
    wide = {"num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
    assert sampling.batches(read_shape(TINY | wide, "wide"), 32, 384) == [range(15), range(15, 30), range(30, 32)]
