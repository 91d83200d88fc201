"""`--draft learned`: what is trained, what the graph makes of it, and the replies in the runtime."""

import tomllib
from importlib.resources import files

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from mobilize.bundle import read_bundle
from mobilize.errors import BadInputError
from mobilize.export import export, plan
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.drafter import GUESSES
from mobilize.export.weights.calibration import guesser_job, script, worker
from mobilize.export.weights.calibration.guesser_training import Trainer
from mobilize.export.weights.calibration.sampling import Rows
from mobilize.runtime import Engine
from tests.export.model.test_drafter import run_verify
from tests.export.model.test_logits import MODELS
from tests.export.weights.calibration.helpers import Interrupting, Recorded, edited_weights, original
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cli import mobilize
from tests.support.originals import transformers_model

LEARNED = {"ctx": 512, "draft": "learned", "draft_tokens": "8k", "verify": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers add little to the embedding, so each token all but decides the next."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("predictable"), dtype="F32", tie_word_embeddings=False)
    with edited_weights(folder) as weights:
        weights["model.embed_tokens.weight"] *= 1000
        weights["lm_head.weight"][96:] = 0  # it writes no broken UTF-8
    return folder


@pytest.fixture(scope="module")
def learned(model, tmp_path_factory):
    return export(model, output=tmp_path_factory.mktemp("learned"), quant="fp32", **LEARNED | {"draft_tokens": "32k"})


def test_a_reply_that_repeats_nothing_is_the_same_in_fewer_steps(learned):
    assert (learned.manifest.draft, learned.manifest.draft_training.tokens) == ("learned", 32768)
    assert learned.manifest.draft_training.accuracy > 0.5
    replies = []
    with Engine(learned.path) as engine:
        for draft in (False, True):
            with engine.chat(temperature=0, draft=draft) as chat:
                replies.append([[chunk.text for chunk in chat.send(text, max_tokens=11)] for text in ("Hi", "And?")])
    assert [*map("".join, replies[0])] == [*map("".join, replies[1])]
    assert len(replies[1][0]) < 0.8 * len(replies[0][0])


@pytest.mark.parametrize(("name", "quant"), [("Gemma 3", "fp32"), ("LFM2", "int8"), ("8:1 grouped heads", "int4-row")])
def test_verify_guesses_what_the_trained_network_does(tmp_path, monkeypatch, name, quant):
    """With a scaled embedding, one in the head's basis, and logits from a shortlist."""
    trainers, guesser = [], Trainer.guesser
    monkeypatch.setattr(Trainer, "guesser", lambda self: trainers.append(self) or guesser(self))
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    folder = tiny_checkpoint(tmp_path / "model", dtype="F32", **MODELS[name])
    (recipe := tmp_path / "recipe.toml").write_text('format = "int8"\nshortlist = 64\n')
    done = export(folder, output=tmp_path, quant=recipe if quant == "int4-row" else quant, **LEARNED)
    runner, tokens = GraphRunner(read_bundle(done.path)), np.random.default_rng(0).integers(150, size=60).tolist()
    chosen, guesses = [], []
    for width in (1, 2, 8, 4) * 4:
        outputs = run_verify(runner, tokens[runner.position : runner.position + width])
        chosen += outputs["logits"].read(8 * 384, np.float32).reshape(8, -1)[:width].argmax(1).tolist()
        guesses += outputs["activations"].read(8 * GUESSES, np.float32).reshape(8, -1)[:width, 1].tolist()
    with torch.no_grad():
        hidden = transformers_model(folder).model(torch.tensor([tokens])).last_hidden_state[0]
        (trainer,) = trainers
        scores = trainer._predict(torch.cat([hidden, trainer.model.embed(torch.tensor(chosen))], 1)) @ trainer.words.T
    guessed = scores[range(60), [trainer.tokens.tolist().index(guess) for guess in guesses]]
    assert ((scores.amax(1) - guessed) / scores.std(1)).max() < 0.3  # a token at random would be 3 below the best


def test_an_interrupted_training_resumes_and_then_serves_every_recipe(model, tmp_path, monkeypatch):
    whole = export(model, output=tmp_path / "whole.litertlm", **LEARNED)
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(worker, "SAVE_SECONDS", 60)
    for at in (("write text", 3200), ("train drafter", 20)):
        with pytest.raises(KeyboardInterrupt):
            export(model, output=tmp_path, progress=(first := Interrupting(*at)), **LEARNED)
    assert first.first["write text"] == 3200
    assert export(model, output=tmp_path, progress=(second := Recorded()), **LEARNED).sha256 == whole.sha256
    assert second.totals["train drafter"] == first.totals["train drafter"] - 20
    assert [path.stem for path in tmp_path.glob("cache/calibration/*/*.safetensors")] == ["guesser"]
    export(model, output=tmp_path, quant="fp16", progress=(third := Recorded()), **LEARNED | {"ctx": 256})
    assert "train drafter" not in third.totals


def test_plan_counts_the_guesser(model, learned, tmp_path):
    lookup = export(model, output=tmp_path, ctx=512, quant="fp32", draft="lookup", verify=False)
    without, with_it = (plan(model, ctx=[512], quant=["fp32"], draft=draft).rows[0] for draft in ("lookup", "learned"))
    assert with_it.bundle_bytes - without.bundle_bytes == pytest.approx(learned.size - lookup.size, abs=20_000)
    assert with_it.peak_bytes - without.peak_bytes == with_it.bundle_bytes - without.bundle_bytes > 60_000
    assert learned.manifest.predicted_peak_bytes == with_it.peak_bytes


def test_prompts_are_neither_trained_on_nor_scored(model):
    """They come round again and again, and would flatter the accuracy."""
    tokens, hidden = torch.randint(384, (20, 50)), torch.randn(20, 49, original(model).shape.hidden)
    own = torch.arange(50).expand(20, -1) >= 30
    trainer = Trainer(original(model), Rows(tokens, own), hidden, [], 0)
    assert set(torch.cat([trainer.examples, trainer.held_out])[:, 1].tolist()) == set(range(29, 48))
    assert trainer.examples[:, 0].max() <= trainer.held_out[:, 0].min()
    with pytest.raises(BadInputError, match=r"give only 38 tokens.*Raise --draft-tokens"):
        Trainer(original(model), Rows(tokens[:2], own[:2]), hidden[:2], [], 0)


def test_the_questions_differ_and_keep_clear_of_those_that_bench_times(model):
    questions = script.varied_questions(10_000, 0)
    assert len(set(questions)) == len(questions) > 2 * guesser_job.MOST_TOKENS // guesser_job.ROW_TOKENS
    timed = " ".join(tomllib.loads((files("mobilize.device.benchmarking") / "draft_prompts.toml").read_text())["chat"])
    groups = tomllib.loads(script.prompts_file("guesser_prompts.toml"))["groups"]
    assert [subject for group in groups for subject in group["subjects"] if subject.removesuffix("s") in timed] == []
    (written,) = script.write_script(model, None, frozenset({2}), questions[:3])
    openings = "".join(map(AutoTokenizer.from_pretrained(model).decode, written.openings))
    assert all(question in openings for question in questions[:3])
    assert "Constantinople" not in openings


def test_a_poor_guesser_is_named_with_its_remedy(tiny_model, tmp_path):
    flags = "--ctx", "512", "--draft", "Learned", "--draft-tokens", "2k", "--no-verify"
    done = mobilize("export", tiny_model, "-o", tmp_path, *flags)
    assert done.returncode == 0
    assert "may slow replies down. Raise --draft-tokens above 2048" in " ".join(done.stderr.split())
    assert "of its guesses are right on held-out text" in done.stdout
    assert "trained on 2048 tokens" in mobilize("inspect", *tmp_path.glob("*.litertlm")).stdout


def test_draft_tokens_need_a_learned_drafter(tiny_model, tmp_path):
    with pytest.raises(BadInputError, match="--draft-tokens is the text for --draft learned"):
        export(tiny_model, output=tmp_path, draft="lookup", draft_tokens="8k")
