import json
import random

import pytest

from mobilize import BadInputError
from mobilize.device import compare
from mobilize.device.results.files import write_results
from mobilize.device.results.result import AnswerCheck
from tests.support.cli import mobilize


@pytest.fixture
def run_with(measured):
    def make(rates=(20, 20.2, 19.8), throttled=False, **changes):
        result = measured.model_copy(deep=True, update=changes)
        first = result.runs[0]
        result.runs = [first.model_copy(update={"decode_s": 16 / rate, "throttled": throttled}) for rate in rates]
        return result

    return make


def decode_verdict(old, new, **options):
    (comparison,) = compare([old], [new], **options)
    return next(change.verdict for change in comparison.changes if change.figure == "decode at 32")


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ((18, 18.2, 17.8), "regression"),
        ((22, 22.2, 21.8), "improvement"),
        ((19.5, 19.4, 19.6), "unchanged"),  # apart, but within the tolerance
        ((17, 18, 20.1), "noise"),
        ((17,), "unchanged"),  # one run says little
        ((14,), "regression"),
    ],
)
def test_a_regression_is_told_from_noise(run_with, rates, verdict):
    assert decode_verdict(run_with(), run_with(rates)) == verdict


def test_the_tolerance_can_be_set(run_with):
    assert decode_verdict(run_with(), run_with((19.5, 19.4, 19.6)), tolerance_percent=1) == "regression"


def test_heat_explains_only_the_side_that_was_hot(run_with):
    assert decode_verdict(run_with(), run_with((15, 15, 15), throttled=True)) == "throttled"
    assert decode_verdict(run_with(throttled=True), run_with((15, 15, 15))) == "regression"


def test_false_alarms_and_misses_at_a_phones_noise(run_with):
    """Three runs a side, each with 3% of normal noise."""
    rng, old, new = random.Random(0), run_with(), run_with()

    def alarms(slowdown):
        count = 0
        for _ in range(300):
            for result, rate in ((old, 20), (new, 20 * (1 - slowdown))):
                for run in result.runs:
                    run.decode_s = 16 / (rate * rng.gauss(1, 0.03))
            count += decode_verdict(old, new) == "regression"
        return count / 300

    assert alarms(0) < 0.03
    assert alarms(0.15) > 0.97


def test_memory_wrong_answers_and_errors_are_regressions(run_with):
    larger = run_with()
    larger.memory.peak_bytes *= 2
    wrong = run_with(check=AnswerCheck(verdict="failed", reason="Wrong."))
    for new in (larger, wrong, run_with(error="Killed."), run_with(fallbacks=["Falling back to CPU"])):
        assert compare([run_with()], [new])[0].regressed
    assert not compare([run_with()], [run_with()])[0].regressed


@pytest.mark.parametrize(("field", "value"), [("context", 4096), ("prompts", [32, 512]), ("threads", 8)])
def test_different_caps_or_prompts_are_flagged_and_not_judged(run_with, tmp_path, field, value):
    new = run_with((5, 5, 5))
    setattr(new.setup, field, value)
    write_results([run_with()], tmp_path / "old")
    write_results([new], tmp_path / "new")
    done = mobilize("compare", tmp_path / "old", tmp_path / "new")
    assert done.returncode == 2
    assert "measured different things. Different " in done.stderr
    assert "regression" not in done.stdout


def test_exit_codes(run_with, tmp_path):
    write_results([run_with()], tmp_path / "old")
    write_results([run_with((10, 10, 10))], tmp_path / "new")
    worse = mobilize("compare", tmp_path / "old", tmp_path / "new")
    assert worse.returncode == 1
    assert "20.0 tok/s 10.0 tok/s -50.0% regression" in " ".join(worse.stdout.split())
    better = mobilize("compare", tmp_path / "new", tmp_path / "old", "--json")
    assert (better.returncode, json.loads(better.stdout)["regressed"]) == (0, False)


def test_results_pair_by_phone_then_by_model_of_phone(run_with):
    def on(serial, model, rate, bundle="a.litertlm"):
        result = run_with((rate,) * 3)
        result.device.serial, result.device.model, result.model.name = serial, model, bundle
        return result

    old = [on("1", "Pixel", 10), on("2", "Pixel", 20), on("3", "Galaxy", 30), on("4", "Moto", 40)]
    new = [on("2", "Pixel", 20), on("9", "Galaxy", 30, "renamed.litertlm"), on("8", "Nokia", 1)]
    pixel, galaxy, nokia, *dropped = compare(old, new)
    assert [each.changes[1].old for each in (pixel, galaxy)] == pytest.approx([20, 30])
    assert (nokia.changes, len(dropped)) == ([], 2)
    with pytest.raises(BadInputError, match="nothing to compare"):
        compare(old, [new[2]])


def test_what_could_not_be_judged_is_not_called_fine(run_with, tmp_path):
    gone = run_with()
    gone.setup.threads = 8
    write_results([run_with(), gone], tmp_path / "old")
    write_results([run_with((10, 10, 10), throttled=True)], tmp_path / "new")
    done = mobilize("compare", tmp_path / "old", tmp_path / "new")
    assert done.stdout.splitlines()[-1] == "No regression, but 2 of 2 results could not be judged."


@pytest.mark.parametrize("empty", [["old"], ["new"], ["old", "new"]])
def test_a_result_with_no_runs_does_not_pass(run_with, tmp_path, empty):
    for name in ("old", "new"):
        write_results([run_with(()) if name in empty else run_with()], tmp_path / name)
    done = mobilize("compare", tmp_path / "old", tmp_path / "new")
    assert (done.returncode, "No regression" in done.stdout) == (2, False)
    assert f"The {empty[0]} result has no runs, so nothing was compared" in done.stderr


def test_speeds_at_different_prompt_lengths_are_never_set_side_by_side(measured):
    new = measured.model_copy(update={"runs": [run for run in measured.runs if run.prompt != 32]})
    (comparison,) = compare([measured], [new])
    assert (comparison.changes, comparison.mismatches[0][:33]) == ([], "Different prompt lengths were run")


def test_answers_that_are_no_longer_checked_get_a_note(run_with):
    old = run_with(check=AnswerCheck(verdict="passed", reason=""))
    assert compare([old], [run_with(check=None)])[0].notes == ["The new run's answers were not checked."]


def test_runs_on_two_runtimes_are_compared_as_usual_and_named(run_with, tmp_path):
    old, new = run_with(), run_with((10, 10, 10))
    old.runtime.version, new.runtime.version = "1.0", "2.0"
    write_results([old], tmp_path / "old")
    write_results([new], tmp_path / "new")
    said = "The runtimes differ: the old run had LiteRT-LM 1.0, and the new one LiteRT-LM 2.0."
    done = mobilize("compare", tmp_path / "old", tmp_path / "new")
    assert (done.returncode, said in done.stdout) == (1, True)
    new.error = "It crashed."
    assert compare([old], [new])[0].notes == [said]
