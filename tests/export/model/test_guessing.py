"""Guessing inside `decode`, on the graph alone. tests/core/chat/test_guessing.py has it in the runtime."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError, CheckFailedError
from mobilize.export import export, plan
from mobilize.export.fidelity.guesses import Steps
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph
from mobilize.export.litert.interpreter import GraphRunner, UnsupportedGraphError
from mobilize.export.model import attention, state
from mobilize.export.model.guessing import lookup, tree
from mobilize.export.model.guessing.tree import DEPTH, NODES, NONE, Candidates, grow
from mobilize.export.model.positions import TILE
from tests.export.model.test_logits import MODELS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.needs import shared_file

CAP = 5 * TILE


def runners(folder, tmp_path, **options):
    """A plain graph, and one that guesses."""
    options = {"ctx": CAP, "calibrate": False, "verify": False} | options
    paths = (export(folder, output=tmp_path / f"{d}.litertlm", draft=d, **options).path for d in ("none", "lookup"))
    plain, guessing = (GraphRunner(read_bundle(path)) for path in paths)
    return plain, Steps(guessing)


def more_of(text, random, count):
    """Copies of earlier stretches of a text, with a few tokens changed, so that guesses are often right and branch."""
    new = list(text)
    while len(new) < len(text) + count:
        start = random.integers(len(new) + 1)
        new += [*new[start : start + random.integers(12)], *random.integers(20, 24, size=random.integers(3)).tolist()]
    return new[len(text) : len(text) + count]


def wander(plain, guessing, seed, rewind=CAP):
    """Decode, prefill, rewind and begin again at random, up to the cap. Every logit must be the plain graph's."""
    random, text, furthest = np.random.default_rng(seed), [], 0
    while len(text) < CAP:
        action = random.choice(["decode", "prefill", "rewind", "begin"], p=[0.6, 0.15, 0.24, 0.01])
        if action in ("rewind", "begin"):
            least = max(0, furthest - rewind, len(text) - random.choice([1, 2, 4, 40]))
            text = [] if action == "begin" else text[: min(least, len(text))]
            plain.position = guessing.runner.position = len(text)
        tokens = more_of(text, random, min(random.choice([1, 3, 12, 40]), CAP - len(text)))
        if action == "prefill":
            plain.prefill(tokens)
            guessing.runner.prefill(tokens)
        else:
            for token in tokens:
                assert np.array_equal(guessing.decode(token), plain.decode(token)), plain.position
        furthest = max(furthest if text else 0, len(text) + len(tokens))
        text += tokens


CASES = {
    "8:1 grouped heads": {},
    "no grouping, biases": {"quant": "int4"},
    "one key head, one layer": {"quant": "int4-row", "kv": "f16"},
    "Granite 4 without RoPE": {"quant": "fp32"},
    "Mistral with a window": {"rewind": "all"},
    "Gemma 3": {},
    "Phi-3": {"quant": "fp16"},
    "LFM2": {},
    "LFM2 with biases and longer filters": {"quant": "fp32"},
}


@pytest.mark.parametrize("name", CASES)
def test_every_logit_is_that_of_a_plain_graph(tmp_path, name):
    plain, guessing = runners(tiny_checkpoint(tmp_path, **MODELS[name]), tmp_path, **CASES[name])
    for seed in range(2):
        plain.position = guessing.runner.position = 0
        wander(plain, guessing, seed, rewind=TILE)
    assert set(guessing.sizes) == set(range(NODES + 1))
    assert guessing.sizes.count(0) > len(guessing.sizes) / 5
    assert guessing.displaced > 20


@pytest.mark.parametrize("name", ["8:1 grouped heads", "Mistral with a window"])
def test_also_where_a_loop_reads_the_older_tiles(tmp_path, monkeypatch, name):
    monkeypatch.setattr(attention, "MAX_TURN_SCORES", 2 * TILE * MODELS[name].get("num_attention_heads", 4))
    wander(*runners(tiny_checkpoint(tmp_path, **MODELS[name]), tmp_path), seed=2, rewind=TILE)


def test_a_hit_that_is_left_in_the_wrong_slot_is_noticed(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(state.State, "fetch", lambda self, distance: self.carried.written.update(_as_is(self.carried)))
    with pytest.raises(AssertionError):
        wander(*runners(tiny_model, tmp_path), seed=0)


def _as_is(carried):
    return {"kv_cache_k_0": carried["kv_cache_k_0"].untouched()}


def test_export_refuses_a_graph_whose_guesses_change_the_logits(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tree.TreeOrder, "ages", lambda self, rows, places: rows - places)
    with pytest.raises(CheckFailedError, match="logits of guessed tokens differ.*--draft none"):
        export(tiny_model, output=tmp_path, draft="lookup")
    assert not list(tmp_path.iterdir())


def test_a_rewind_past_a_ring_still_fails(tmp_path):
    _, guessing = runners(tiny_checkpoint(tmp_path, **MODELS["Gemma 3"]), tmp_path, rewind=32)
    guessing.begin(list(range(20, 50)) * 20)
    guessing.runner.position = 100
    with pytest.raises(UnsupportedGraphError):
        guessing.decode(30)


@pytest.fixture(scope="module")
def guessing(tiny_model, tmp_path_factory):
    return runners(tiny_model, tmp_path_factory.mktemp("guessing"))[1].runner


def sizes(runner, prompt, reply):
    (steps := Steps(runner)).begin(prompt)
    for token in reply:
        steps.decode(token)
    return steps.sizes


def test_a_step_is_as_large_as_its_match_is_long_and_ends_with_its_tile(guessing):
    passage = list(range(100, 140))
    widths = [sizes(guessing, [*passage, 7, *passage[10 - n : 9]], passage[9:10])[0] for n in range(1, 8)]
    assert (widths == sorted(widths), widths[-1]) == (True, NODES)
    assert sizes(guessing, passage, range(200, 204)) == [1] * 4
    prompt = [*passage, *range(200, 200 + TILE - 53), *passage[:10]]
    assert sizes(guessing, prompt, passage[10:22]) == [3, 0, 0, NODES, *[0] * DEPTH, NODES]


@pytest.mark.parametrize("start", [[5] * 8, [1, 2, *[5, 6] * 3]])
def test_a_text_that_begins_with_a_repeat_gets_no_guesses(guessing, start):
    assert set(sizes(guessing, start, [5, 6] * 20)) == {1}
    assert 0 in sizes(guessing, [*start[:-1], 7], [5, 6] * 20)


def test_lookup_searches_only_the_latest_tokens(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "SEARCHED", 100)
    runner, text = runners(tiny_model, tmp_path)[1].runner, list(range(20, 280))
    assert sizes(runner, [*text, *text[200:206]], text[206:214]) == [NODES, *[0] * DEPTH]
    assert sizes(runner, [*text, *text[100:106]], text[106:114]) == [1] * 8


CHAINS, COSTS = 3, 1 + 0.1 * np.arange(NODES)


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    g = Graph(file := ModelFile(), "grow")
    proposed = Candidates.along(g.input("chains", (CHAINS, 4)), g.input("chances", (CHAINS, 4)))
    g.publish(grow(g.input("token", (1,)), [proposed], g.constant(COSTS), g.input("room", (1,)))._asdict())
    with (path := tmp_path_factory.mktemp("grow") / "grow.tflite").open("wb") as opened:
        file.write(opened, lambda _: None)
    return Interpreter(str(path)).get_signature_runner()


@settings(max_examples=200)
@given(st.integers(0, 1 << 30), st.integers(1, 10))
def test_the_tree_is_the_one_that_plain_python_chooses(grown, seed, room):
    random = np.random.default_rng(seed)
    chains, chances = random.integers(2, size=(CHAINS, 4)) * 130_000, random.uniform(0, 0.9, (CHAINS, 4))
    wrong = {}
    for chain, along in zip(chains.tolist(), chances.cumprod(1), strict=True):
        for depth, chance in enumerate(along, 1):
            wrong[tuple(chain[:depth])] = wrong.get(tuple(chain[:depth]), 1) * (1 - chance)
    chance = {path: (1 - value) * 0.999 ** len(path) for path, value in wrong.items()}
    paths = sorted(chance, key=chance.get, reverse=True)[: min(DEPTH, room - 1)]
    paths = [(), *paths[: np.argmax(np.cumsum([1, *map(chance.get, paths)]) / COSTS[: len(paths) + 1])]]

    inputs = {"chains": chains, "chances": chances, "token": [9], "room": [room]}
    found = grown(**{name: np.array(value, np.float32) for name, value in inputs.items()})
    assert found["size"].item() == len(paths)
    assert found["tokens"][0, : len(paths)].tolist() == [9, *(path[-1] for path in paths[1:])]
    ages = [[len(row) - len(path) if row[: len(path)] == path else NONE for path in paths] for row in paths]
    assert found["ages"][: len(paths)].tolist() == [[*row, *[NONE] * (NODES - len(paths))] for row in ages]


def test_lookup_is_the_default_for_a_large_model_on_the_cpu(tiny_model, tmp_path):
    def peak(**options):
        return (
            plan(shared_file("minicpm5/1B/config.json").parent, ctx=["8k"], quant=["int8"], **options)
            .rows[0]
            .peak_bytes
        )

    assert peak(draft="none") < peak() == peak(draft="LOOKUP ") < 1.03 * peak(draft="none")
    assert peak(backend="gpu") == peak(backend="gpu", draft="none")
    assert not read_bundle(export(tiny_model, output=tmp_path, verify=False).path).guesses


def test_a_gpu_bundle_takes_no_guesses(tiny_model, tmp_path):
    with pytest.raises(BadInputError, match="--draft is for the CPU"):
        export(tiny_model, output=tmp_path, draft="lookup", backend="gpu")
