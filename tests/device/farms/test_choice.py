"""Choosing what to ship: the rules on results with set figures, and whole runs on the rig."""

import json
import shutil

import pytest
from junitparser import JUnitXml

from mobilize.device import choose, compare, farm, read_results, write_report
from mobilize.device.benchmarking.accuracy import planned
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.farms.screening import clear_misses
from mobilize.device.farms.suite import Suite
from mobilize.device.results.result import Accuracy, Energy, Spread, TaskReply, exit_code
from mobilize.errors import BadInputError
from mobilize.progress import SILENT
from tests.device.helpers import QUICK
from tests.support.cli import mobilize
from tests.support.training import ANSWER, QUESTION


@pytest.fixture
def candidate(measured, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"prompt": "Hi", "answer": 1}')
    _, tasks = planned(BenchSettings(tasks=tmp_path / "t.jsonl"), [], SILENT)

    def make(name, correct=None, seconds=1.0, gigabytes=1.0, tps=10, serial="A"):
        """`correct` says which of 100 tasks it gets right."""
        result = measured.model_copy(deep=True)
        result.device = result.device.model_copy(
            update={"serial": serial, "model": f"Phone {serial}", "ram_bytes": 8 * 10**9}
        )
        result.model = result.model.model_copy(update={"name": name, "sha256": name * 64, "predicted_peak_bytes": None})
        result.memory.peak_bytes, result.warnings = int(gigabytes * 1e9), []
        for run in result.runs:
            run.decode_s, run.prefill_s = run.decode_tokens / tps, run.prompt_tokens / 100
        if correct is not None:
            result.setup.tasks = tasks.model_copy()
            replies = [
                TaskReply(
                    line=n, outcome="correct" if n in correct else "wrong", text="", seconds=seconds * (1 + n % 7)
                )
                for n in range(100)
            ]
            result.accuracy = Accuracy(replies=replies)
        return result

    return make


@pytest.fixture
def chosen(tmp_path):
    def run(results, text=""):
        (tmp_path / "suite.toml").write_text(f'bundles = ["a"]\ndecode = 16\nprompts = [32]\ntasks = "t.jsonl"\n{text}')
        choose(results, tmp_path / "suite.toml")
        return [
            (each.model.name, each.standing.verdict) for each in sorted(results, key=lambda each: each.standing.rank)
        ]

    return run


def test_accuracy_comes_first_and_the_runner_up_shows_its_trade(candidate, chosen):
    results = [candidate("b", range(70), 0.5, 0.5), candidate("a", range(85), 2), candidate("c", range(40), 0.1)]
    assert chosen(results) == [("a", "ship"), ("b", "runner-up"), ("c", "within budget")]
    assert (
        results[1].standing.reason
        == "All 3 candidates are within the budgets. Of those, this is the most accurate (85%)."
    )
    assert results[0].standing.reason == (
        "It is better in speed (1.98 s a task against 7.90 s a task) and memory (500.0 MB against 1.00 GB), "
        "but worse in accuracy (70% against 85%)."
    )
    assert chosen(results, 'goal = "Speed"')[0] == ("c", "ship")
    assert chosen(results, 'goal = ["speed"]\n[budget]\nmin_accuracy = "60%"')[0] == ("b", "ship")
    assert chosen(results, '[budget]\nmax_task_s = { p50 = "8s", max = "13s" }')[0] == ("b", "ship")


def test_differences_within_noise_are_ties(candidate, chosen):
    results = [
        candidate("a", range(84), 1),
        candidate("b", range(10, 90), 0.5),
        candidate("c", range(10, 90), 0.51, 0.5),
    ]
    assert chosen(results) == [("c", "ship"), ("b", "runner-up"), ("a", "within budget")]
    assert "They tie in accuracy, within noise. The best 2 tie in speed, within noise." in results[2].standing.reason


def test_with_no_tasks_it_says_that_it_chose_by_speed_alone(candidate):
    results = [candidate("a"), candidate("b", tps=20)]
    assert choose(results)["A"] is results[1]
    assert "nothing says how well they answer" in results[1].standing.reason


def test_a_phone_without_a_choice_names_the_budget_and_the_distance(candidate, chosen, tmp_path):
    results = [
        candidate("a", range(90), tps=5),
        candidate("b", range(60), tps=9),
        candidate("a", range(90), tps=20, serial="B"),
    ]
    chosen(results, "[budget]\nmin_decode_tps = { 32 = 10 }")
    write_report(results, tmp_path / "out", junit=True)
    assert exit_code(results) == 1
    assert (
        "The closest is b (cpu). Decode at 32 tokens is 9.00 tok/s; the budget is at least 10 tok/s (10% short)."
        in (tmp_path / "out/summary.md").read_text("utf-8")
    )
    junit = JUnitXml.fromfile(str(tmp_path / "out/junit.xml"))
    assert (junit.tests, junit.failures) == (2, 1)
    assert not (tmp_path / "out/catalog.json").exists()


def test_what_the_library_would_not_load_is_never_chosen(candidate, chosen):
    results = [candidate("a", range(90), gigabytes=4.1), candidate("b", range(60))]
    assert chosen(results) == [("b", "ship"), ("a", "ruled out")]
    assert results[0].standing.reason.startswith("Predicted memory in an app is 4.10 GB; the budget is at most 4.00")


def test_a_crash_rules_one_out_but_a_lost_link_leaves_no_choice(candidate, chosen):
    results = [candidate("a", range(90)), candidate("b", range(60))]
    results[0].error, results[0].model_failed = "It crashed.", True
    assert (chosen(results)[0], exit_code(results)) == (("b", "ship"), 0)
    results[0].model_failed = False
    assert (chosen(results)[0], exit_code(results)) == (("a", "not measured"), 3)
    for result in results:
        result.error, result.model_failed = "It crashed.", True
    assert (chosen(results)[0], exit_code(results)) == (("a", "ruled out"), 3)


def test_without_a_suite_the_goal_of_the_last_choice_stays(candidate, chosen):
    results = [candidate("a", range(90), 2), candidate("b", range(60))]
    chosen(results, 'goal = "speed"')
    assert choose(results)["A"] is results[1]
    results[0].standing.goal = ["size"]
    with pytest.raises(BadInputError, match="different goals"):
        choose(results)


def test_a_budget_for_what_was_never_measured_is_refused(candidate, chosen):
    results = [candidate("a", range(90))]
    results[0].real_prompts = []
    for reply in results[0].accuracy.replies:
        reply.seconds = None
    for budget, cause in {"min_chat_tps = 1": "on real prompts", 'max_task_s = "1m"': "each task's time"}.items():
        with pytest.raises(BadInputError, match=cause):
            chosen(results, f"[budget]\n{budget}")


def test_a_loss_that_heat_explains_is_a_tie(candidate):
    results = [candidate("a", gigabytes=0.5), candidate("b", tps=20)]
    for run in results[0].runs:
        run.throttled = True
    assert choose(results)["A"] is results[0]


@pytest.mark.parametrize(("gigabytes", "shipped"), [(8, ["a", "a"]), (16, ["a", "b"])])
def test_phones_of_one_model_get_what_the_catalog_can_give_them(candidate, gigabytes, shipped, tmp_path):
    size = gigabytes * 0.3
    results = [candidate("a", tps=20), candidate("b", gigabytes=size)]
    results += [candidate("a", serial="B"), candidate("b", tps=20, gigabytes=size, serial="B")]
    for result in results:
        result.device.model, result.model.predicted_peak_bytes = "Pixel", 10**8
        result.device.ram_bytes = (gigabytes if result.device.serial == "B" else 8) * 10**9
    assert [each.model.name for each in choose(results).values()] == shipped
    write_report(results, tmp_path / "out")
    entries = json.loads((tmp_path / "out/catalog.json").read_text())["bundles"]
    assert (entries[0]["url"], entries[-1]["ram_bytes"]) == (shipped[1], 10**9)


def test_a_goal_that_was_not_measured_or_unlike_tasks_give_no_choice(candidate, chosen):
    results = [candidate("a", range(90)), candidate("b", range(60))]
    assert chosen(results, 'goal = "energy"')[0] == ("a", "not measured")
    assert "Unplug it" in results[0].standing.reason
    results[0].setup.tasks.max_tokens += 1
    with pytest.raises(BadInputError, match="not given the same tasks"):
        choose(results)
    with pytest.raises(BadInputError, match="not measured with the same tasks"):
        chosen(results)
    results[0].setup.prompts = [16]
    with pytest.raises(BadInputError, match="not measured at a prompt of 32"):
        chosen(results)


def test_one_unknown_energy_leaves_the_choice_open(candidate, chosen):
    results = [candidate("a", range(90)), candidate("b", range(90))]
    results[0].energy = Energy(source="rails", prompt=256, prefill_j=Spread.of([1]), token_j=Spread.of([1]))
    for text in ('goal = "energy"', "[budget]\nmax_token_j = 2"):
        assert chosen(results, text) == [("b", "not measured"), ("a", "within budget")]


def test_tasks_that_do_not_fit_make_no_candidate_look_fast(candidate, chosen):
    short, long = candidate("a", range(90), 1.2), candidate("b", range(90), 1)
    for unfit, slow in zip(short.accuracy.replies[-6:], long.accuracy.replies[-6:], strict=True):
        unfit.seconds, slow.seconds = None, 60
    assert chosen([short, long])[0] == ("b", "ship")
    assert chosen([short, long], '[budget]\nmax_task_s = "61s"') == [("b", "ship"), ("a", "ruled out")]


def test_what_fails_on_one_phone_is_not_shipped_to_another_of_its_model(candidate, chosen):
    results = [candidate(name, range(n), serial=serial) for serial in "AB" for name, n in (("a", 90), ("b", 60))]
    for result in results:
        result.device.model = "Pixel"
    results[0].memory.peak_bytes = 3 * 10**9
    assert chosen(results, '[budget]\nmax_peak_memory = "2 GB"')[:2] == [("b", "ship"), ("b", "ship")]


def test_one_slow_run_drops_nothing(candidate):
    result, suite = candidate("a"), Suite(bundles=["a"], decode=16, budget={"min_decode_tps": 9.5})
    del result.runs[2:]
    result.runs[0].decode_s *= 5
    assert clear_misses(result, suite) == []
    result.runs[1].decode_s *= 2
    assert [figure.name for figure in clear_misses(result, suite)] == ["decode at 32"]


def write_suite(folder, bundles, text="", **more):
    (folder / "tasks.jsonl").write_text(3 * (json.dumps({"prompt": QUESTION, "answer": ANSWER}) + "\n"))
    settings = QUICK | {"bundles": list(map(str, bundles)), "tasks": "tasks.jsonl", "tasks_think": False}
    settings |= {"tasks_max_tokens": 40, "tasks_temperature": 0, **more}
    (folder / "suite.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()) + text
    )
    return folder / "suite.toml"


def test_a_farm_chooses_for_each_phone_and_a_report_chooses_again(tiny_bundle, trained_bundle, rig, tmp_path):
    rig.phone("Pixel 6"), rig.phone("Pixel 9")
    good = shutil.copy(trained_bundle, tmp_path / "good one.litertlm")
    suite, out = write_suite(tmp_path, [tiny_bundle, good], '[budget]\nmin_accuracy = "50%"'), tmp_path / "out"
    done = mobilize("farm", suite, "--choose", "--out", out)
    assert (done.returncode, done.stdout.count("Ship good one.litertlm (cpu)")) == (0, 2), done.stderr
    (entry,) = json.loads((out / "catalog.json").read_text())["bundles"]
    assert (entry["url"], entry["phones"], entry["size_bytes"]) == (
        "good%20one.litertlm",
        ["Pixel 6", "Pixel 9"],
        good.stat().st_size,
    )
    page = (out / "report.html").read_text("utf-8")
    assert page.index("Ship good one.litertlm (cpu) for each of 2 phones") < page.index("Accuracy against speed")

    write_suite(tmp_path, [tiny_bundle, good], '[budget]\nmin_accuracy = "50%"\nmax_task_s = "0.01ms"')
    done = mobilize("report", out, "--choose", "--suite", suite)
    assert (done.returncode, done.stderr.count("No candidate is within the budgets")) == (1, 2), done.stderr
    assert not (out / "catalog.json").exists()
    assert (len(list(out.glob("earlier/*/catalog.json"))), JUnitXml.fromfile(str(out / "junit.xml")).failures) == (1, 2)


def test_hopeless_candidates_are_dropped_early_and_measured_once_a_budget_allows_them(trained_bundle, rig, tmp_path):
    phone = rig.phone()

    def run(budget):
        suite = write_suite(tmp_path, [trained_bundle], f"[budget]\n{budget}", prompts=[16, "full"], repeats=3)
        return farm(suite, phone.serial, out=tmp_path / "out", resume=True, choose=True)[0]

    large = run('max_size = "20 kB"')
    assert (large.dropped, large.timeline.phases, large.standing.verdict) == (True, [], "ruled out")
    slow = run("min_decode_tps = { full = 1e9 }")
    assert (slow.dropped, [each.prompt for each in slow.runs], slow.accuracy) == (True, [16, 16], None)
    assert slow.standing.reason.startswith("Decode at 16 tokens is")
    assert phone.runners() == []
    write_suite(tmp_path, [trained_bundle])
    assert choose(saved := read_results(tmp_path / "out"), tmp_path / "suite.toml") == {phone.serial: None}
    assert saved[0].standing.verdict == "not measured"
    assert (whole := run("min_decode_tps = 0.001")).standing.verdict == "ship"
    assert compare([whole], [slow])[0].regressed
