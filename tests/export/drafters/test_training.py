"""--draft train, on a tiny model that knows a few chats."""

import json

import numpy as np
import pytest
import torch

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError
from mobilize.export import export, plan
from mobilize.export.drafters.training import examples, fitting, worker
from mobilize.export.fidelity.guesses import Steps
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.guessing import trained
from mobilize.runtime import Engine
from tests.export.model.test_guessing import CAP, wander
from tests.export.model.test_logits import MODELS
from tests.support import training as known
from tests.support.checkpoints import tiny_checkpoint
from tests.support.notes import Notes

QUICK = {"ctx": CAP, "draft": "train", "draft_tokens": "2k", "verify": False}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def tokens_a_step(bundle, question):
    with Engine(bundle) as engine, engine.chat(think=True) as chat:
        prompt, stops = engine.start_ids + engine.tokenize(chat.render(question)), set(engine.stop_texts)
    (steps := Steps(GraphRunner(read_bundle(bundle)))).write(prompt, stops, 60)
    return len(steps.sizes) / np.count_nonzero(steps.sizes)


def test_a_head_learns_the_users_chats(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "PASSES", 30)
    reply = {"role": "assistant", "content": f"<think>\n{known.THOUGHT}\n</think>\n\n{known.ANSWER}"}
    row = json.dumps({"messages": [{"role": "user", "content": known.QUESTION}, reply]})
    (text := tmp_path / "chats.jsonl").write_text(f"{row}\n" * 40, "utf-8")
    done = export(
        trained_model, output=tmp_path / "trained.litertlm", draft_text=text, **QUICK | {"draft_tokens": "4k"}
    )
    lookup = export(trained_model, output=tmp_path / "lookup.litertlm", ctx=CAP, draft="lookup", verify=False)
    assert tokens_a_step(done.path, known.QUESTION) > 1.8 * tokens_a_step(lookup.path, known.QUESTION)
    assert (done.manifest.draft, done.manifest.training.text) == ("trained", "chats.jsonl")

    (predicted,) = plan(trained_model, ctx=[CAP], quant=["int8"], draft="train").rows
    (without,) = plan(trained_model, ctx=[CAP], quant=["int8"], draft="lookup").rows
    assert done.size - lookup.size == pytest.approx(predicted.bundle_bytes - without.bundle_bytes, rel=0.25)


@pytest.mark.parametrize(("name", "half"), [("tied, f16", True), ("LFM2", False), ("one key head, one layer", False)])
def test_it_changes_no_logits(tmp_path, monkeypatch, name, half):
    for module in (examples, fitting):
        monkeypatch.setattr(module, "has_fast_bfloat16", lambda device: half)
    folder = tiny_checkpoint(tmp_path / "model", **MODELS[name])
    paths = (export(folder, output=tmp_path, **options).path for options in ({"ctx": CAP, "verify": False}, QUICK))
    plain, guessing = (GraphRunner(read_bundle(path)) for path in paths)
    wander(plain, Steps(guessing), seed=0, rewind=128)


def test_the_graph_proposes_what_the_head_in_torch_does(tiny_model, tmp_path, monkeypatch):
    kept = []
    monkeypatch.setattr(worker, "Fitting", lambda *given: kept.append(fitting.Fitting(*given)) or kept[0])
    monkeypatch.setattr(trained.TrainedHead, "formats", property(lambda h: dict.fromkeys(h.linears.values(), "fp32")))
    monkeypatch.setattr("mobilize.export.model.guessing.ahead.FIRST_GUESS_COST", 0)
    monkeypatch.setattr("mobilize.export.model.guessing.ahead.GUESS_COST", 0)
    monkeypatch.setattr("mobilize.export.model.guessing.ahead.OPERATIONS_A_BYTE", 1e9)
    runner = GraphRunner(read_bundle(export(tiny_model, output=tmp_path, quant="fp32", **QUICK).path))
    monkeypatch.setattr(fitting, "DROPOUT", 0)
    (fit,), steps = kept, Steps(runner)
    steps.begin(list(range(20, 40)))
    steps.decode(50)
    for token in range(51, 60):
        taps = torch.from_numpy(runner.read_state(trained.STATES)[0, 0, :1])
        steps.decode(token)
        assert steps.sizes[-1] > 1
        state = fit.linear(taps, fit.head.linears["start"])
        _, scores = fit.head.turn(fit, state, fit._embeddings[token][None].float())
        assert runner.read_state("kv_cache_c_memo")[0, 0, -3, 1] == fit.listed[scores[0, :-1].argmax()]


def test_a_stopped_training_resumes_to_the_same_bundle_and_is_then_cached(tiny_model, tmp_path, cache, monkeypatch):
    class StopError(Exception):
        pass

    def stopping(function, after):
        calls = iter(range(after))

        def counted(*arguments):
            if next(calls, None) is None:
                raise StopError
            return function(*arguments)

        return counted

    monkeypatch.setattr(worker, "MAX_ROWS", 4)
    monkeypatch.setattr(worker, "SAVE_SECONDS", 0)
    whole = export(tiny_model, output=tmp_path, **QUICK).sha256
    monkeypatch.setenv("MOBILIZE_CACHE", str(cache / "other"))
    monkeypatch.setattr(examples.Recorder, "record", stopping(record := examples.Recorder.record, 2))
    with pytest.raises(StopError):
        export(tiny_model, output=tmp_path, **QUICK)
    monkeypatch.setattr(examples.Recorder, "record", stopping(record, 1))  # of three parts, one is missing
    monkeypatch.setattr(fitting.Fitting, "step", stopping(step := fitting.Fitting.step, 3))
    with pytest.raises(StopError):
        export(tiny_model, output=tmp_path, **QUICK)
    monkeypatch.setattr(fitting.Fitting, "step", step)
    assert export(tiny_model, output=tmp_path, progress=(notes := Notes()), **QUICK).sha256 == whole
    assert any("Resuming training after 3 of" in note for note in notes)

    monkeypatch.setattr(worker.Worker, "fit", None)
    export(tiny_model, output=tmp_path, **QUICK | {"quant": "fp16", "ctx": 256})
    assert [path.name for path in (cache / "other").rglob("*.safetensors")] == ["head.safetensors"]


def test_export_says_when_a_head_does_not_pay(tiny_model, tmp_path):
    done = export(tiny_model, output=tmp_path, progress=(notes := Notes()), **QUICK | {"verify": True})
    assert done.weights_check.guesses[0].tokens_a_step < 1.5
    assert any("This drafter doesn't pay" in note for note in notes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_tokens": "8k"}, "are for --draft train"),
        ({"draft": "train", "draft_tokens": 10}, "greater than or equal to 1024"),
        ({"draft": "train", "draft_text": "absent.txt"}, "absent.txt"),
        ({"draft": "train", "draft_text": "short.txt"}, "training needs at least 1024.*--draft-text"),
    ],
)
def test_bad_settings_are_refused(tiny_model, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(BadInputError, match=cause):
        export(tiny_model, output=tmp_path, **options)
