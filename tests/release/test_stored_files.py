"""What users stored with a release opens whole. Each release wrote the files in its folder, through pin.py."""

import json
import shutil
from functools import partial

import pytest
from junitparser import JUnitXml

from mobilize.base.native import RUNTIME_VERSION
from mobilize.describe import describe
from mobilize.device import compare, farm, load, read_results, read_test_lab, write_report
from mobilize.export import check, evaluate, export, plan
from mobilize.runtime import Engine
from tests.release.surface import (
    ANSWER,
    FOLLOW_UP,
    GREET,
    GREETING,
    NUMBER,
    ORDER,
    QUESTION,
    RELEASES,
    SECOND_ANSWER,
    TOOLS,
)
from tests.support.cli import mobilize
from tests.support.replies import collect

V0_2 = RELEASES[1]


def of_every_release(pattern):
    """Runs a test with each stored file that matches, as `path`."""
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(V0_2.parent)))


def bundles(release):
    return sorted(release.glob("bundles/*.litertlm"))


def read_json(path):
    return json.loads(path.read_bytes())


def shaped_like(released, now):
    """`now` without the keys that later versions have added."""
    if isinstance(released, dict):
        return {key: shaped_like(value, now[key]) for key, value in released.items()}
    if isinstance(released, list):
        return [shaped_like(*pair) for pair in zip(released, now, strict=True)]
    return now


def two_turns(engine):
    with engine.chat(temperature=0) as chat:
        return ["".join(chunk.text for chunk in chat.send(text, max_tokens=32)) for text in (QUESTION, FOLLOW_UP)]


@of_every_release("bundles/*.litertlm")
def test_a_bundle_is_described_as_it_was_and_answers(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    released = read_json(path.with_suffix(".json"))
    assert shaped_like(released, describe(path.name)) == released
    with Engine(path) as engine:
        assert two_turns(engine) == [ANSWER, SECOND_ANSWER]


@pytest.mark.parametrize("path", bundles(V0_2), ids=lambda path: path.stem)
def test_a_bundle_writes_the_characters_that_it_suppresses_and_its_calls_are_read(path):
    with Engine(path) as engine:
        assert engine.bundle.metadata.suppress_tokens.ids
        assert collect(engine.chat(temperature=0).send(GREET, max_tokens=32))[1] == GREETING
        assert collect(engine.chat(temperature=0, tools=TOOLS).send(ORDER))[2] == [("find", {"id": NUMBER})]


@pytest.mark.parametrize("start", [Engine, partial(load, device="local")], ids=["host", "runner"])
def test_a_bundle_with_the_runtimes_drafter_runs_as_a_plain_one(start, tmp_path, monkeypatch):
    """That drafter would give several tokens in a chunk, pass a limit, refuse to rewind, and add a weight cache."""
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path))

    def replies(name):
        with start(V0_2 / f"bundles/{name}.litertlm") as engine:
            for question, limit in [(ORDER, 64), *((ORDER, limit) for limit in range(1, 64, 7)), (QUESTION, 1)]:
                with engine.chat(temperature=0, tools=TOOLS) as chat:
                    chunks = list(chat.send(question, max_tokens=limit))
                    yield chunks, chat.usage.ending, chat.usage.reply_tokens, chat.usage.reused_tokens, chat.token_count

    drafted = list(replies("cpu-drafted"))
    assert len(list(tmp_path.rglob("*.xnnpack_cache"))) == 1
    assert drafted == list(replies("cpu-int8"))
    assert all(reused for *_, reused, _ in drafted[1:])


def test_every_bundle_answers_on_a_phone(rig, release):
    serial = rig.phone().serial
    for path in bundles(release):
        with load(path, serial) as engine:
            assert two_turns(engine) == [ANSWER, SECOND_ANSWER], path


@of_every_release("bundles/gpu-*.litertlm")
def test_a_gpu_bundle_runs_on_the_gpu(path, vulkan):
    done = mobilize("chat", path, "--backend", "gpu", "-p", QUESTION, env=vulkan)
    assert (done.returncode, done.stdout) == (0, f"{ANSWER}\n"), done.stderr


@pytest.mark.parametrize("name", ["cpu-int8", "gpu-fp16"])
def test_a_bundle_passes_its_checks(release, name):
    outcomes = {result.name: result.outcome for result in check(release / f"bundles/{name}.litertlm")}
    assert "failed" not in outcomes.values()
    assert {outcomes[name] for name in ("loads", "tokenizer", "first prompt", "history", "two turns")} == {"passed"}


def test_every_bundle_is_scored_against_its_checkpoint(release, tmp_path):
    (tmp_path / "text.txt").write_text(f"{QUESTION} {ANSWER} {FOLLOW_UP} {SECOND_ANSWER} " * 4, "utf-8")
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": QUESTION, "answer": "Paris"}))
    options = {"text": tmp_path / "text.txt", "tasks": tmp_path / "tasks.jsonl", "chunks": 1, "chunk_size": 64}
    evaluation = evaluate(*bundles(release), reference=release / "checkpoint", max_tokens=32, **options)
    for result in evaluation.results:
        assert result.fidelity.kld_mean.value < (0.5 if result.calibrated else 0.02), result.path
        assert result.tasks.correct == 1
        assert result.calibrated == ("calibrated" in str(result.path))


@of_every_release("*/result.json")
def test_results_are_read_and_written_again_with_nothing_lost(path, tmp_path):
    page = write_report(read_results(path.parent), tmp_path)
    released = read_json(path)
    assert shaped_like(released, read_json(tmp_path / "result.json")) == released
    assert released["results"][0]["model"]["name"] in page.read_text("utf-8")
    assert len(list(tmp_path.glob("traces/*.pftrace"))) == len(released["results"])


def test_results_are_merged_into_one_report(release, tmp_path):
    done = mobilize("report", release / "bench", release / "farm/result.json", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert [result.device.kind for result in read_results(tmp_path)] == ["android", "host", "host"]


def test_a_result_serves_as_a_baseline(release, tmp_path):
    (slower,) = read_results(release / "bench")
    assert not compare(release / "bench", [slower])[0].regressed
    for run in slower.runs:
        run.decode_s *= 100
    write_report([slower], tmp_path)
    assert mobilize("compare", release / "bench", tmp_path).returncode == 1


def test_what_test_lab_returned_gives_the_result_that_it_gave(tmp_path):
    write_report(read_test_lab(V0_2 / "test-lab", V0_2 / "settings/lab.toml"), tmp_path)
    released = read_json(V0_2 / "in-app/result.json")
    assert (released["results"][0]["setup"]["process"], released["results"][0]["accuracy"]["correct"]) == ("app", 2)
    assert shaped_like(released, read_json(tmp_path / "result.json")) == released


def test_a_farm_resumes_and_measures_only_what_is_missing(stored, monkeypatch):
    first, second = read_results(stored / "farm")
    monkeypatch.setattr("mobilize.device.farms.run.RUNTIME_VERSION", first.runtime.version)
    (unfinished,) = stored.glob("farm/runs/*cpu-f16*")
    shutil.rmtree(unfinished)
    kept, measured = farm(stored / "settings/suite.toml", out=stored / "farm", resume=True)
    assert (kept.started, kept.runs) == (first.started, first.runs)
    assert (measured.model.sha256, measured.setup) == (second.model.sha256, second.setup)
    assert measured.started > second.started
    assert (kept.status, measured.status) == ("passed", "passed")
    assert JUnitXml.fromfile(str(stored / "farm/junit.xml")).tests == 2


def test_a_farm_of_another_runtime_is_measured_again_and_kept(stored):
    before = read_results(stored / "farm")
    after = farm(stored / "settings/suite.toml", out=stored / "farm", resume=True)
    assert [result.runtime.version for result in after] == [RUNTIME_VERSION] * 2
    (earlier,) = stored.glob("farm/earlier/*")
    assert read_results(earlier) == before


def test_a_suites_budgets_overrides_and_baseline_are_applied(stored):
    shutil.copytree(stored / "farm", stored / "baseline")
    done = mobilize("farm", "settings/budgets.toml", "--out", "farm", "--resume", "--json", cwd=stored)
    assert done.returncode == 1, done.stderr
    for result in json.loads(done.stdout)["results"]:
        assert sum("the budget is" in failure for failure in result["failures"]) == 6, result["failures"]
        assert "Against the baseline: With under 3 repeats, only a change above 25% counts." in result["warnings"]
        assert any("The runtimes differ" in warning for warning in result["warnings"])


def test_an_export_config_and_a_recipe(stored):
    done = export(config=stored / "settings/export.toml")
    manifest = describe(done.path)["manifest"]
    assert done.path.resolve() == (stored / "exported.litertlm").resolve()
    assert (manifest["context"], manifest["kv"], manifest["max_size"], manifest["max_kld"]) == (512, "f16", 5e6, 50)
    released = describe(stored / "bundles/cpu-int4-calibrated.litertlm")["manifest"]["recipe"]
    assert (manifest["recipe"]["name"], manifest["recipe"]["rules"]) == ("mine", released["rules"])
    assert manifest["calibration"]["text"] == "text.txt"


def test_an_export_config_with_a_drafter_and_a_shortlist(tmp_path):
    done = mobilize("export", "--config", V0_2 / "settings/export-drafted.toml", "-o", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("`shortlist`") == 1
    exported = json.loads(done.stdout)
    assert (exported["manifest"]["draft"], exported["manifest"]["recipe"]["rotation"]) == ("lookup", 32)
    assert "shortlist" not in exported["manifest"]["recipe"]
    with Engine(exported["path"]) as engine:
        assert two_turns(engine) == [ANSWER, SECOND_ANSWER]


def test_a_bundle_with_a_shortlist_gets_advice_when_it_misses_max_kld(tmp_path):
    (tmp_path / "text.txt").write_text(f"{QUESTION} {ANSWER} {FOLLOW_UP} {SECOND_ANSWER} " * 4, "utf-8")
    flags = ["--reference", V0_2 / "checkpoint", "--text", tmp_path / "text.txt", "--chunks", 1, "--chunk-size", 64]
    done = mobilize("eval", V0_2 / "bundles/cpu-shortlist.litertlm", *flags, "--max-kld", 0)
    assert done.returncode == 1, done.stderr
    assert "Export with --calibrate" in " ".join(done.stderr.split())


def test_a_gpu_export_config(stored):
    manifest = describe(export(config=stored / "settings/export-gpu.toml", output=stored).path)["manifest"]
    assert (manifest["backend"], manifest["activations"], manifest["context"]) == ("gpu", "fp16", 8192)


def test_every_released_preset_is_still_a_name(stored):
    recipes = ["fp16", "fp32", "int4", "int8", "int8-xl"]
    assert sorted(row.recipe for row in plan(stored / "checkpoint", ctx=[512], quant=recipes).rows) == recipes
