"""The decode speed is free of guesses, and the speeds on real prompts stand beside it."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from mobilize import BadInputError
from mobilize.bundle.reader import QUIET_TOKENS
from mobilize.device import bench, compare, farm, load, model_card, read_results, write_report
from mobilize.device.benchmarking import pace, real_prompts
from mobilize.device.benchmarking.case import PASSAGE, Action
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.farms.budgets import apply_budgets
from mobilize.device.farms.suite import Suite
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.guessing.tree import NODES
from mobilize.progress import SILENT
from mobilize.runtime import Engine
from tests.conftest import SMOL
from tests.device.helpers import QUICK, QUICK_FLAGS
from tests.support import tokenizers
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.cli import mobilize

TOKENIZERS = {
    "plain": tokenizers.chatml,
    "a start token": lambda: tokenizers.chatml(adds_bos=True),
    "only bytes": lambda: tokenizers.byte_level([*map(tokenizers.control, ("<s>", "</s>", "<|im_end|>"))], 259, []),
    "SentencePiece": tokenizers.spaced,
}
RANDOM = {"do_sample": True, "temperature": 100, "top_k": 100, "suppress_tokens": list(range(260))}


def guessing_bundle(folder, generation=RANDOM, ctx="1k", **checkpoint):
    write_json(tiny_checkpoint(folder, **checkpoint) / "generation_config.json", generation)
    return export(folder, output=folder, ctx=ctx, draft="lookup", verify=False).path


@pytest.fixture(scope="module")
def sampling(tmp_path_factory):
    """A bundle that guesses, and whose replies never end or loop."""
    return guessing_bundle(tmp_path_factory.mktemp("sampling"))


@pytest.fixture(scope="module")
def timed_once(sampling):
    (result,) = bench(sampling, "local", **QUICK)
    return result


@pytest.fixture
def at_speeds(timed_once):
    """A real result, with these speeds on its prompts. None leaves a reply out."""

    def make(chat=(10, 20, 30), copy=(50, 50, 50), **changes):
        result = timed_once.model_copy(deep=True)
        for prompt, speed in zip(result.real_prompts, (*chat, *copy), strict=True):
            vars(prompt).update(decode_tokens=speed or 1, decode_s=1, left_out=None if speed else "looped", **changes)
        return result

    return make


def most_tokens_in_a_step(bundle, prompt, reply):
    runner, counts = GraphRunner(bundle), []
    runner.prefill(prompt[:-1])
    for token in (prompt[-1], *reply):
        runner.decode(token)
        counts.append(runner._cache["kv_cache_c_memo"].read((NODES + 3) * NODES, np.float32)[1 - NODES])
    return max(counts)


@pytest.mark.parametrize("name", [*TOKENIZERS, "SmolLM2"])
def test_the_timed_runs_have_their_exact_lengths_and_get_no_guesses(name, tmp_path):
    if name == "SmolLM2":
        path = export(SMOL, output=tmp_path, ctx="1k", draft="lookup", verify=False).path
    else:
        template = "{{ bos_token }}" * (name == "a start token") + tokenizers.CHATML
        text_only = {"suppress_tokens": list(range(130, 259))}
        path = guessing_bundle(tmp_path, text_only, template=template, tokenizer=TOKENIZERS[name]())
    lengths = [QUIET_TOKENS, 9, 10, 11, 19, 20, 256, 500]
    (result,) = bench(path, "local", **QUICK | {"prompts": lengths, "draft_prompts": 0})
    assert [run.prompt_tokens for run in result.runs] == lengths, result.error
    with load(path, "local") as engine:
        assert bool(engine.start_ids) == (name == "a start token")

        def prompt(length, passage):
            """As the worker's `make_prompt` and then the runtime make it."""
            _, count, _ = Action(name="run", prompt=length).step(engine.bundle)
            text = engine.detokenize(np.resize(engine.tokenize(passage), count).tolist())
            return [*engine.start_ids, *engine.tokenize(text)]

        prose = PASSAGE[PASSAGE.index("The") :]
        loop = engine.tokenize(prose)[:12] * 3
        for length in (QUIET_TOKENS, 256):
            assert most_tokens_in_a_step(engine.bundle, prompt(length, PASSAGE), loop) == 1
            assert most_tokens_in_a_step(engine.bundle, prompt(length, prose), loop) > 1


def test_a_prompt_too_short_to_stop_the_guesses_is_refused(sampling, tiny_bundle):
    short = QUICK | {"prompts": [QUIET_TOKENS - 1, 16]}
    with pytest.raises(BadInputError, match="can't be kept from guessing after a prompt of 7 tokens"):
        bench(sampling, "local", **short)
    assert bench(tiny_bundle, "local", **short)[0].status == "passed"


def test_replies_are_the_bundles_own_with_a_fixed_seed_and_their_times_leave_out_the_prefill(timed_once, sampling):
    asked = timed_once.real_prompts
    assert [(each.kind, each.decode_tokens) for each in asked] == [("chat", 128)] * 3 + [("copy", 128)] * 3
    with Engine(sampling) as engine:
        sampled, greedy = (
            "".join(chunk.text for chunk in engine.chat(**options).send(asked[4].prompt, max_tokens=128))
            for options in ({"seed": 0}, {"temperature": 0})
        )
    assert asked[4].text == sampled != greedy
    spans = [phase.end_s - phase.start_s for phase in timed_once.timeline.phases if phase.name == "real prompts"]
    assert all(span / 20 < each.decode_s < span for each, span in zip(asked, spans, strict=True))
    assert timed_once.real_speeds["copy"].decode_tps == pytest.approx(384 / sum(each.decode_s for each in asked[3:]))
    assert timed_once.warnings == []


def test_which_bundles_get_real_prompts(tiny_bundle):
    assert bench(tiny_bundle, "local", **QUICK)[0].real_prompts == []
    assert len(bench(tiny_bundle, "local", **QUICK, draft_prompts=2)[0].real_prompts) == 4
    assert [BenchSettings(quick=True).real_prompts(guesses) for guesses in (True, False)] == [1, 0]
    assert BenchSettings(draft_prompts=0).real_prompts(True) == 0
    assert Suite(bundles=["a"], override={"device": "b", "min_copy_tps": 1}).real_prompts(False) == 3


def test_a_reply_that_loops_or_does_not_fit_gives_no_speed_and_misses_its_budget(tmp_path):
    one_letter = {"suppress_tokens": [token for token in range(384) if token != 70]}
    bundle = guessing_bundle(tmp_path, one_letter, ctx=200)
    suite = write_suite(tmp_path, bundle, "draft_prompts = 1\n[budget]\nmin_chat_tps = 0.001\n")
    (result,) = farm(suite, ["local"], out=tmp_path / "out")
    assert ([each.left_out for each in result.real_prompts], result.real_speeds) == (["looped", "didn't fit"], {})
    assert "The chat speed leaves out 1 of 1 replies (looped)." in result.warnings
    assert result.failures == ["Chat decode is unknown; the budget is at least 0.001 tok/s."]


def test_a_reply_that_ends_within_a_few_tokens_gives_no_speed(tmp_path):
    stops = RANDOM | {"suppress_tokens": sorted({*range(384)} - {70, 71, 72}), "eos_token_id": 72}
    (result,) = bench(guessing_bundle(tmp_path, stops), "local", **QUICK, draft_prompts=1)
    assert [each.left_out for each in result.real_prompts] == ["too short"] * 2, result.error


def write_suite(folder, bundle, text):
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in {"bundles": [str(bundle)], **QUICK}.items())
    (folder / "suite.toml").write_text(settings + text)
    return folder / "suite.toml"


def test_a_budget_has_a_plain_bundle_timed_even_on_resuming(tmp_path):
    write_json(tiny_checkpoint(tmp_path / "model") / "generation_config.json", RANDOM)
    bundle = export(tmp_path / "model", output=tmp_path, ctx="1k", draft="none", verify=False).path

    def run(text):
        return farm(write_suite(tmp_path, bundle, text), ["local"], out=tmp_path / "out", resume=True)[0]

    assert run("").real_prompts == []
    judged = run("[budget]\nmin_chat_tps = 0.001\nmin_copy_tps = 1e9\n")
    assert [(each.name, each.missed) for each in judged.figures] == [("chat decode", False), ("copy decode", True)]
    assert run("[budget]\nmin_chat_tps = 0.001\n").real_prompts == judged.real_prompts
    with pytest.raises(BadInputError, match="need real prompts"):
        run("draft_prompts = 0\n[budget]\nmin_chat_tps = 1\n")


@pytest.mark.parametrize(
    ("chat", "figure", "verdict"),
    [
        ((9, 18, 27), "chat decode", "regression"),  # though the prompts differ by far more than that
        ((11, 22, 33), "chat decode", "improvement"),
        ((10, 19, 29), "chat decode", "unchanged"),
        ((11, 20, 20), "chat decode", "noise"),
        ((10, 20, None), "chat decode on shared prompts", "unchanged"),
        ((9, 18, None), "chat decode on shared prompts", "unchanged"),  # two prompts say little
        ((5, 10, None), "chat decode on shared prompts", "regression"),
    ],
)
def test_compare_and_a_baseline_set_each_prompt_against_itself(at_speeds, chat, figure, verdict):
    old, new = at_speeds(), at_speeds(chat)
    verdicts = {change.figure: change.verdict for change in compare([old], [new])[0].changes}
    assert (verdicts[figure], verdicts["copy decode"]) == (verdict, "unchanged")
    apply_budgets([new], Suite(bundles=["a"], budget={"baseline": "main"}), {Path("main"): [old]}, SILENT)
    assert {each.name: each.change for each in new.figures}[figure] == verdict
    assert new.status == ("failed" if verdict == "regression" else "passed")


def test_a_speed_that_was_throttled_or_that_one_run_lacks_is_not_judged(at_speeds):
    (hot,) = compare([at_speeds()], [at_speeds((5, 10, 15), throttled=True)])
    (lacking,) = compare([at_speeds()], [at_speeds(copy=[None] * 3)])
    assert [(each.regressed, each.is_whole) for each in (hot, lacking)] == [(False, False)] * 2
    assert "No copy prompt was timed in both runs, so that speed isn't compared." in lacking.notes


def test_every_report_has_the_speeds(at_speeds, sampling, tmp_path):
    result = at_speeds()
    page = write_report([result], tmp_path).read_text("utf-8")
    assert read_results(tmp_path)[0].real_speeds == result.real_speeds
    assert "20.0 tok/s on chat prompts" in page
    assert "50.0 tok/s, on 3 real prompts" in page
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines())
    assert (row["chat_tps"], row["copy_tps"]) == ("20.0", "50.0")
    for markdown in ((tmp_path / "summary.md").read_text("utf-8"), model_card(sampling, speeds=[result])):
        header, rule, cells = (line.split("|") for line in markdown[markdown.index("| Device") :].splitlines()[:3])
        shown = {title.strip(): cell.strip() for title, _, cell in zip(header, rule, cells, strict=True)}
        assert (shown["Chat tok/s"], shown["Copy tok/s"]) == ("20.0", "50.0")


def test_the_terminal_has_the_speeds(sampling, tmp_path):
    done = mobilize("bench", sampling, *QUICK_FLAGS, "--draft-prompts", 1, "--out", tmp_path)
    assert re.findall(r"(\w+) decode +[\d,.]+ tok/s, on 1 real prompt\n", done.stdout) == ["Chat", "Copy"]


def test_the_estimate_counts_the_real_prompts(sampling, monkeypatch):
    """Every token is made to take a second."""
    monkeypatch.setattr(pace.Pace, "expected", lambda self, prompt: pace.Timing(prompt, prompt, QUICK["decode"]))
    said = []
    monkeypatch.setattr(type(SILENT), "announce", lambda self, message: said.append(message))
    bench(sampling, "local", **QUICK)
    seconds = 3 * (2 * real_prompts.REPLY_TOKENS + sum(real_prompts.TYPICAL_PROMPT_TOKENS.values())) + 24
    assert said == [f"About {seconds / 60:.0f} min to go."]
