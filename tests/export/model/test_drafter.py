"""The drafter's graph and `verify`, each run alone. tests/core/chat/test_drafting.py has them in the runtime."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner, UnsupportedGraphError
from mobilize.export.model import drafter
from mobilize.export.model.drafter import GUESSES, NEVER, POINTS, WIDTHS
from mobilize.export.model.positions import TILE
from tests.export.model.test_logits import MODELS, TOLERANCE
from tests.export.model.test_windows import logits_of
from tests.support.checkpoints import tiny_checkpoint, write_json

NO_GUESS, STOP, SLOTS, CAP, SEARCHED = 1000, 7, 384, 300, 200


@pytest.fixture(scope="module")
def guesses_after(tmp_path_factory):
    path = tmp_path_factory.mktemp("drafter") / "drafter.tflite"
    with pytest.MonkeyPatch.context() as patch, path.open("wb") as file:
        patch.setattr(drafter, "SEARCHED", SEARCHED)
        drafter.drafter(0, NO_GUESS + 5, SLOTS, CAP, {STOP}, NO_GUESS).write(file, lambda _: None)
    run = Interpreter(str(path)).get_signature_runner()

    def guesses_after(tokens, stale=()):
        """As the runtime calls it. The last token is not in the history yet, and `stale` is what a rewind left."""
        history = np.zeros((1, 1, 1, SLOTS), np.float32)
        known = [*tokens[:-1], *stale][:SLOTS]
        history[..., : len(known)] = known
        fixed = {"kv_cache_c_0": history, "mask": history * 0, "input_pos": np.zeros(1, np.int32)}
        found, state = [tokens[-1]], np.full(GUESSES, len(tokens) - 2, np.float32)
        for _ in range(GUESSES):
            embedding = np.full(GUESSES, found[-1], np.int32).view(np.float32)
            outputs = run(activations=np.concatenate([embedding, state])[None, None], **fixed)
            found.append(int(outputs["logits"].argmax()))
            state = outputs["projected_activations"].ravel()
        return found[1:]

    return guesses_after


def expected_guesses(tokens):
    position = len(tokens) - 1
    first = max(0, position - SEARCHED)

    def score(place):
        lags = range(min(len(POINTS), place - first))
        return sum(POINTS[lag] for lag in lags if tokens[place - 1 - lag] == tokens[position - lag]), place

    points, place = max(map(score, range(first, position)))
    room = min(TILE - position % TILE, CAP - 1 - position)
    width = min(max(room, 1), max(width for width, least in WIDTHS.items() if points >= least))
    guesses = tokens[place:position][: width - 1]
    guesses = guesses[: guesses.index(STOP)] if STOP in guesses else guesses
    return guesses + [NO_GUESS] * (GUESSES - len(guesses))


@settings(max_examples=300)
@given(st.integers(len(POINTS) + 1, CAP), st.integers(0, 1 << 30))
def test_the_graph_guesses_as_plain_python_does(guesses_after, length, seed):
    random = np.random.default_rng(seed)
    tokens = np.resize(random.integers(30, size=random.integers(1, 60)), length + 20)
    tokens = np.where(random.random(len(tokens)) < 0.1, 999, tokens).tolist()
    assert guesses_after(tokens[:length], tokens[length:]) == expected_guesses(tokens[:length])


def test_a_longer_match_gets_more_guesses_and_none_passes_a_stop_token(guesses_after):
    passage = list(range(100, 130))
    counts = [sum(np.less(guesses_after([*passage, 1, *passage[10 - n : 10]]), NO_GUESS)) for n in range(1, 9)]
    assert counts == sorted(counts)
    assert set(counts) == {width - 1 for width in WIDTHS}
    assert guesses_after([*passage[:12], STOP, *passage[:10]])[:3] == [110, 111, NO_GUESS]


def verified(runner, tokens):
    """The logits after each token. The position moves past them all."""
    no_guess = read_bundle(runner.path).manifest.no_guess
    buffers = {name: runner._model.create_output_buffer_by_name("verify", name) for name in ("logits", "activations")}
    runner._inputs["verify"] = runner._model.get_input_tensor_details("verify")
    runner._run("verify", [*tokens, *[no_guess] * (GUESSES + 1 - len(tokens))], buffers)
    runner.position -= GUESSES + 1 - len(tokens)
    logits = buffers["logits"].read((GUESSES + 1) * 384, np.float32).reshape(-1, 384)
    assert (logits[:, no_guess] == NEVER).all()
    return np.delete(logits[: len(tokens)], no_guess, 1)


@pytest.mark.parametrize("name", ["8:1 grouped heads", "Gemma 3", "LFM2"])
def test_verify_matches_transformers_at_each_width_and_after_wrong_guesses(tmp_path, name):
    folder = tiny_checkpoint(tmp_path, dtype="F32", **MODELS[name])
    bundle = export(folder, output=tmp_path, ctx="1k", quant="fp32", draft="lookup", verify=False).path
    runner, tokens = GraphRunner(read_bundle(bundle)), np.random.default_rng(0).integers(150, size=800).tolist()
    whole = logits_of(folder, tokens)
    expected = np.delete(whole, read_bundle(bundle).manifest.no_guess, 1)
    runner.prefill(tokens[: 5 * TILE])
    for right, wrong in [(1, 0), (GUESSES + 1, 0), (1, GUESSES), (2, 0), (2, 1), (1, 0), (GUESSES, 0)]:
        at = runner.position
        actual = verified(runner, tokens[at : at + right] + [5] * wrong)[:right]
        np.testing.assert_allclose(actual, expected[at : at + right], atol=TOLERANCE)
        runner.position = at + right
    np.testing.assert_allclose(runner.decode(tokens[runner.position]), whole[runner.position - 1], atol=TOLERANCE)

    runner.prefill(tokens[runner.position : 6 * TILE - 1])
    with pytest.raises(UnsupportedGraphError):  # a step across a tile's edge would be written in the wrong slots
        verified(runner, [1, 2])


@pytest.mark.parametrize("quant", ["int8", "int4-row"])
def test_verify_and_decode_agree_with_integer_weights(tiny_model, tmp_path, quant):
    options = {"ctx": 512, "quant": quant, "calibrate": False, "verify": False}
    plain, drafted = (
        GraphRunner(read_bundle(export(tiny_model, output=tmp_path / f"{d}.litertlm", draft=d, **options).path))
        for d in (None, "lookup")
    )
    expected = np.array([*map(plain.decode, range(GUESSES + 1))])
    others = np.delete(expected, read_bundle(drafted.path).manifest.no_guess, 1)
    np.testing.assert_allclose(verified(drafted, range(GUESSES + 1)), others, atol=0.05 * expected.std())
    drafted.position = 0
    assert np.array_equal([*map(drafted.decode, range(GUESSES + 1))], expected)


def test_a_gpu_bundle_takes_no_drafter(tiny_model, tmp_path):
    with pytest.raises(BadInputError, match="--draft is for the CPU"):
        export(tiny_model, output=tmp_path, draft="lookup", backend="gpu")


def test_no_guess_is_a_token_that_no_reply_needs_and_the_runtime_does_not_suppress(tmp_path):
    options = {"output": tmp_path, "draft": "lookup", "ctx": 256, "verify": False}
    tokenizer = AutoTokenizer.from_pretrained(folder := tiny_checkpoint(tmp_path / "model"))
    write_json(folder / "generation_config.json", {"suppress_tokens": [tokenizer.convert_tokens_to_ids("\xff")]})
    assert tokenizer.convert_ids_to_tokens(export(folder, **options).manifest.no_guess) == "\xfe"
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(300))})
    with pytest.raises(BadInputError, match="--draft needs a token that no reply uses"):
        export(folder, **options)
