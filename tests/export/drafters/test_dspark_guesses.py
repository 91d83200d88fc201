"""The graph's guesses against those of a DSpark in torch, on random weights."""

import importlib
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

from mobilize.bundle.reader import QUIET_TOKENS, read_bundle
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model import attention
from mobilize.export.model.guessing.ahead import MEMO
from mobilize.export.model.guessing.dspark import DSpark
from mobilize.export.model.guessing.tree import DEPTH, NODES, NONE
from mobilize.export.model.positions import TILE
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafters import (
    TINY_DSPARK,
    as_liquid,
    as_specforge,
    as_speculators,
    carried,
    random_weights,
    save_drafter,
    was_hit,
)
from tests.support.dspark import beside
from tests.support.originals import transformers_model

PROPOSED = "kv_cache_c_proposed"
VOCABULARY, HIDDEN = TINY_DSPARK["vocab_size"], TINY_DSPARK["hidden_size"]
LFM2 = {"architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2", "full_attn_idxs": [1], "block_multiple_of": 32}
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
# The model's config, the drafter's, its layout, and the tables that it carries.
CASES = {
    "OpenBMB": ({}, {}, dict, ()),
    "tables of its own": ({}, {"confidence_head_with_markov": False}, dict, ("embed_tokens", "lm_head")),
    "SpecForge, a short block, no confidence head": (
        {"tie_word_embeddings": True},
        {"block_size": 4, "enable_confidence_head": False, **WINDOW},
        as_specforge,
        (),
    ),
    "LiquidAI": (LFM2, {"block_size": 9, "rope_is_neox_style": False}, as_liquid, ()),
    "speculators, a shortened head": (
        {},
        {"sample_from_anchor": True, "draft_vocab_size": 100, "sliding_window_non_causal": True, **WINDOW},
        as_speculators,
        ("lm_head",),
    ),
    "speculators, with no guess from the first row": ({}, {"sample_from_anchor": False}, as_speculators, ()),
}


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    """Make the graph keep all that the drafter proposed, and read the cache in turns of one tile."""
    propose = DSpark.propose

    def propose_and_show(self, moment):
        candidates = propose(self, moment)
        both = moment.carried.g.concat(candidates, 1)
        moment.carried.read(PROPOSED, (1, 1, *both.shape))
        moment.carried[PROPOSED] = both.reshape(1, 1, *both.shape)
        return candidates

    monkeypatch.setattr(DSpark, "propose", propose_and_show)
    monkeypatch.setattr(attention, "MAX_TURN_SCORES", 1)


def proposed(runner):
    return {tuple(int(id) for id in row[:DEPTH] if id != NONE): row[DEPTH] for row in carried(runner, PROPOSED)}


@torch.no_grad()
def expected(drafter, model, ids):
    """The chance of each path that the drafter should propose after `ids`."""
    ids = torch.tensor(ids)
    (rows,) = drafter.rows(ids, drafter.states(model, ids)[0], torch.tensor([len(ids) - 1]))
    paths, path, chance, token = {}, (), 1, int(ids[-1])
    for row in rows[:DEPTH]:
        (best, second), choices = drafter.logits(row, token).softmax(-1).topk(2)
        if drafter.config["enable_confidence_head"]:
            sure = (best * drafter.confidence(row, token).sigmoid()).sqrt()
            best, second = sure, (1 - sure) * second / (1 - best)
        token, other = (choices + drafter.weights["d2t"][choices] if "d2t" in drafter.weights else choices).tolist()
        paths[*path, other] = chance * float(second)
        path, chance = (*path, token), chance * float(best)
        paths[path] = chance
    return paths


def wander(runner, plain, rng):
    """Prefill, follow guesses, miss and rewind. Yields the chat's ids at each miss, and checks all logits."""
    ids, followed = [], set()

    def decode(token):
        ids.append(int(token))
        assert np.array_equal(runner.decode(token), plain.decode(token))
        return was_hit(runner)

    for rewound, prefilled in [(0, 0), (0, 9), (4, 0), (0, 95), (7, 120), (130, 3), (0, 150), (1000, 20)]:
        del ids[max(0, len(ids) - rewound) :]
        more = rng.integers(VOCABULARY, size=prefilled).tolist()
        for each in (runner, plain):
            each.position = len(ids)
            each.prefill(more)
        ids += more
        for _ in range(4):
            # The graph makes no guesses at the end of a tile, nor before it can tell that the text isn't a quiet one.
            if not decode(rng.integers(VOCABULARY)) and len(ids) >= QUIET_TOKENS and len(ids) % TILE:
                yield ids
            for depth in range(1, 1 + rng.integers(4)):
                memo = carried(runner, MEMO)
                if len(children := np.flatnonzero(memo[:NODES, memo[NODES + 1].argmax()] == 2)):
                    node = rng.choice(children)
                    assert decode(memo[NODES, node])
                    followed.add("in place" if node == depth else "displaced")
    assert followed == {"in place", "displaced"}


def runners(folder, drafter, **options):
    bundles = (
        export(folder, output=folder / f"{index}.litertlm", draft=draft, ctx=512, verify=False, **options).path
        for index, draft in enumerate([drafter, "none"])
    )
    return [GraphRunner(read_bundle(bundle)) for bundle in bundles]


@pytest.mark.parametrize(("model_keys", "keys", "layout", "tables"), CASES.values(), ids=CASES)
def test_guesses_match_torch_after_prefills_hits_and_rewinds(tmp_path, model_keys, keys, layout, tables):
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4, **model_keys)
    config, rng = TINY_DSPARK | keys, np.random.default_rng(0)
    scored = config.get("draft_vocab_size", VOCABULARY)
    weights = random_weights(config)
    weights |= {f"{name}.weight": rng.standard_normal((scored, HIDDEN), np.float32) * 0.2 for name in tables}
    if scored < VOCABULARY:
        kept = np.sort(rng.choice(VOCABULARY, scored, replace=False))
        weights |= {"d2t": kept - np.arange(scored), "t2d": np.isin(np.arange(VOCABULARY), kept)}
    runner, plain = runners(folder, save_drafter(tmp_path / "drafter", layout(config), weights), quant="fp32")
    model = transformers_model(folder)
    drafter = beside(model, config, weights)
    for ids in wander(runner, plain, rng):
        assert proposed(runner) == pytest.approx(expected(drafter, model, ids), rel=2e-3, abs=1e-8)


@pytest.fixture
def specforge(tmp_path, monkeypatch):
    """SpecForge's DSpark module. Its package's own imports, which need a CUDA stack, are passed over."""
    folder = tmp_path / "specforge"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
    subprocess.run([*pip, "specforge==0.2.0"], check=True)
    package = ModuleType("specforge_draft")
    package.__path__ = [str(folder / "specforge/modeling/draft")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module("specforge_draft.dspark")


@pytest.mark.slow
@torch.no_grad()
def test_guesses_match_specforges_for_a_drafter_that_it_saved(tmp_path, specforge):
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)
    config = as_specforge(TINY_DSPARK | {"confidence_head_with_markov": False})
    for key in ("enable_confidence_head", "confidence_head_with_markov"):  # left to SpecForge's defaults
        del config["dflash_config"][key]
    config["dflash_config"]["confidence_head_alpha"] = 1.0
    theirs = specforge.DSparkDraftModel(Qwen3Config(**config)).eval()
    weights = random_weights(TINY_DSPARK | {"confidence_head_with_markov": False})
    theirs.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    theirs.save_pretrained(tmp_path / "drafter")
    runner, plain = runners(folder, tmp_path / "drafter", quant="fp32")
    model = transformers_model(folder)
    for ids in wander(runner, plain, np.random.default_rng(0)):
        states = model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[ids[-1], *[theirs.mask_token_id] * (theirs.block_size - 1)]])
        rows = theirs(
            torch.arange(len(ids) - 1 + theirs.block_size)[None],
            noise_embedding=model.model.embed_tokens(block),
            target_hidden=sys.modules["specforge_draft.dflash"].extract_context_feature(
                states, theirs.target_layer_ids
            ),
            is_causal=False,
        )
        (tokens,), (logits,) = theirs.markov_head.sample_block_tokens(
            model.lm_head(rows), first_prev_token_ids=block[:, 0], hidden_states=rows
        )
        sure = (logits.softmax(-1).amax(-1) * theirs.predict_confidence(rows)[0].sigmoid()).sqrt()
        assert proposed(runner)[tuple(tokens.tolist())] == pytest.approx(float(sure.prod()), rel=2e-3)


@pytest.mark.parametrize(("quant", "least"), [("int8", 0.7), ("fp16", 0.95)])
def test_rounding_keeps_most_first_guesses_and_all_the_models_logits(tmp_path, quant, least):
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)
    weights = random_weights(TINY_DSPARK)
    weights["norm.weight"] *= 10  # so that the layers decide the guess, more than the Markov head
    weights["confidence_head.proj.weight"] *= 0.1
    runner, plain = runners(folder, save_drafter(tmp_path / "drafter", weights=weights), quant=quant)
    model = transformers_model(folder)
    drafter = beside(model, TINY_DSPARK, weights)
    same = []
    for ids in wander(runner, plain, np.random.default_rng(0)):
        firsts = [path for path in expected(drafter, model, ids) if len(path) == 1]
        same.append(next(iter(proposed(runner))) in firsts)
    assert np.mean(same) >= least


def test_an_int8_cache_barely_changes_the_first_chance(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)
    runner, plain = runners(folder, save_drafter(tmp_path / "drafter"), quant="fp32", kv="int8")
    model = transformers_model(folder)
    drafter = beside(model, TINY_DSPARK, random_weights(TINY_DSPARK))
    for ids in wander(runner, plain, np.random.default_rng(0)):
        best = max(chance for path, chance in expected(drafter, model, ids).items() if len(path) == 1)
        assert max(proposed(runner).values()) == pytest.approx(best, rel=0.03)
