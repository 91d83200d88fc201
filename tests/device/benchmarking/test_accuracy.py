import csv
import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from mobilize import BadInputError
from mobilize.device import bench, compare, farm, write_report
from mobilize.device.farms.suite import Budget
from mobilize.device.results.files import write_results
from mobilize.device.results.result import Accuracy, TaskReply, TaskSetup
from mobilize.export import evaluate, export
from mobilize.progress import Progress
from tests.device.helpers import QUICK
from tests.support.notes import Notes
from tests.support.training import ANSWER, QUESTION

MANNER = {"tasks_think": False, "tasks_max_tokens": 64, "tasks_temperature": 0}


def write_tasks(file, answers, **saved):
    file.write_text("".join(json.dumps({"prompt": QUESTION, "answer": each}) + "\n" for each in answers), **saved)
    return file


def test_a_suite_holds_the_devices_accuracy_to_its_budget_and_its_baseline(trained_bundle, tmp_path):
    def run(budget, answers, **saved):
        write_tasks(tmp_path / "tasks.jsonl", answers, **saved)
        settings = QUICK | MANNER | {"bundles": [str(trained_bundle)], "tasks": "tasks.jsonl"}
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        (tmp_path / "suite.toml").write_text("\n".join([*lines, "[budget]", budget]))
        baseline = tmp_path / "main" if (tmp_path / "main").exists() else None
        return farm(tmp_path / "suite.toml", "local", out=tmp_path / "out", resume=True, baseline=baseline)[0]

    first = run('min_accuracy = "80%"', [ANSWER, ANSWER, "Rome", ANSWER])
    (same,) = evaluate(
        trained_bundle, tasks=tmp_path / "tasks.jsonl", think=False, max_tokens=64, temperature=0
    ).results
    assert [(r.outcome, r.text) for r in first.accuracy.replies] == [(r.outcome, r.text) for r in same.tasks.replies]
    assert first.failures == ["Accuracy is 75%; the budget is at least 80% (5 points short)."]
    assert "| **missed** | **accuracy** | **75%** |" in (tmp_path / "out/summary.md").read_text("utf-8")
    assert "Tasks that it got wrong" in (tmp_path / "out/report.html").read_text("utf-8")
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["accuracy_percent"] == "75.0"

    (tmp_path / "main").mkdir()
    (tmp_path / "out/result.json").rename(tmp_path / "main/result.json")
    kept = run("min_accuracy = 0.75", [ANSWER, ANSWER, "Rome", ANSWER], encoding="utf-8-sig", newline="\r\n")
    assert (kept.status, kept.runs, kept.figures[-1].baseline, kept.figures[-1].change) == (
        "passed",
        first.runs,
        75,
        "unchanged",
    )
    other = run("min_accuracy = 1", [ANSWER])
    assert (other.accuracy.percent, other.figures[-1].baseline, other.figures[-1].missed) == (100, None, False)
    assert "accuracy isn't compared" in " ".join(other.warnings)


def test_tasks_go_on_from_the_one_that_a_restart_of_adbd_cut_off(trained_bundle, rig, tmp_path, monkeypatch):
    phone, answered = rig.phone(), []

    def restart_after_the_first(amount):
        answered.extend([1] * amount)
        if amount and len(answered) == 1:
            phone.kill_adbd()
            phone.start_adbd()

    class Restarting(Progress):
        @contextmanager
        def task(self, label, total=None, unit="steps"):
            yield restart_after_the_first if label == "tasks" else lambda amount: None

    monkeypatch.setattr("mobilize.device.runner.job.WATCHER_SILENCE_S", 3)
    tasks = write_tasks(tmp_path / "tasks.jsonl", [ANSWER, ANSWER, "Rome"])
    options = {"tasks": tasks, "think": True, "think_budget": 0.001, "progress": Restarting()}
    (result,) = bench(trained_bundle, phone.serial, **options, **QUICK, **MANNER)
    assert (result.error, len(answered), [repeat.what for repeat in result.repeated]) == (None, 3, ["tasks"])
    before = [phase.start_s < result.repeated[0].at_s for phase in result.timeline.phases if phase.name == "tasks"]
    assert before == [True, False, False]
    assert [reply.outcome for reply in result.accuracy.replies] == ["correct", "correct", "wrong"]


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("1" * 100, "0" * 5 + "1" * 95, "unchanged"),
        ("1" * 50, "0" * 5 + "1" * 45, "regression"),
        ("1" * 50 + "0" * 10, "0" * 15 + "1" * 45, "noise"),
        ("1111", "0011", "regression"),
        ("1" * 7 + "0" * 43, "0" * 6 + "1" * 5 + "0" * 39, "noise"),
        ("10", "00", "noise"),
        ("0000", "1111", "improvement"),
        ("00", "00", "unchanged"),
    ],
    ids=range(8),
)
def test_accuracy_changes_by_the_tasks_that_flipped(measured, old, new, verdict):
    def scored(marks):
        replies = [TaskReply(line=1, outcome="correct" if mark == "1" else "wrong", text="") for mark in marks]
        return [measured.model_copy(update={"accuracy": Accuracy(replies=replies)})]

    measured.setup.tasks = TaskSetup(sha256="", think=None, max_tokens=1, temperature=None)
    change = compare(scored(old), scored(new))[0].changes[-1]
    assert (change.figure, change.verdict) == ("accuracy", verdict)
    assert (change.percent < 0) == (new.count("1") < old.count("1"))


def test_unclear_replies_are_not_correct_and_every_report_counts_them(trained_bundle, tmp_path):
    tasks = write_tasks(tmp_path / "tasks.jsonl", [ANSWER, "é", "ñ", "Rome"])  # the reply has `é ñ`, side by side
    (result,) = bench(trained_bundle, "local", tasks=tasks, out=tmp_path, **QUICK, **MANNER)
    assert [reply.outcome for reply in result.accuracy.replies] == ["correct", "unclear", "unclear", "wrong"]
    assert "25% (2 unclear)" in (tmp_path / "summary.md").read_text("utf-8")
    assert "1 of 4 tasks (25%); 2 unclear" in (tmp_path / "report.html").read_text("utf-8")
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["unclear_tasks"] == "2"


def test_accuracy_by_earlier_rules_is_marked_measured_again_and_never_compared(trained_bundle, tmp_path):
    write_tasks(tmp_path / "tasks.jsonl", [ANSWER])
    settings = QUICK | MANNER | {"bundles": [str(trained_bundle)], "tasks": "tasks.jsonl"}
    (suite := tmp_path / "suite.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in settings.items()))
    (old,) = farm(suite, "local", out=tmp_path / "out")
    old.accuracy = Accuracy(replies=old.accuracy.replies)  # as it is read from a file that names no rules
    write_results([old], next(tmp_path.glob("out/runs/*")))
    write_report([old], tmp_path / "main")
    assert "100% (by earlier, looser scoring)" in (tmp_path / "main/summary.md").read_text("utf-8")

    (new,) = farm(suite, "local", out=tmp_path / "out", resume=True, baseline=tmp_path / "main")
    assert new.runs != old.runs
    assert "accuracy" not in [figure.name for figure in new.figures]
    assert "scored by different rules, so accuracy isn't compared" in " ".join(new.warnings)
    assert (compare([old], [old])[0].is_whole, compare([old], [new])[0].is_whole) == (True, False)


def test_a_share_is_read_exactly():
    assert [Budget(min_accuracy=each).min_accuracy for each in (0.55, "55%", " 55 % ", "0.55", 1)] == [55] * 4 + [100]


def test_bad_tasks_are_refused_before_any_device(tiny_bundle, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Hi"}\n')
    for name, message in (("tasks.jsonl", "answer"), ("absent.jsonl", "Can't read")):
        with pytest.raises(BadInputError, match=message):
            bench(tiny_bundle, "absent", tasks=tmp_path / name)
    with pytest.raises(BadInputError, match="too few"):
        bench(tiny_bundle, "absent", tasks_max_tokens=9, ctx=8, progress=(notes := Notes()))
    assert "needs --tasks" in notes[0]


def test_a_message_that_the_template_would_drop_is_never_scored(tiny_model, tmp_path):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template)
    deaf = export(tiny_model, output=tmp_path, ctx=256, chat_template=tmp_path / "chat.jinja", verify=False).path
    (tasks := tmp_path / "tasks.jsonl").write_text('{"system": "Be brief.", "prompt": "Hi", "answer": "x"}')
    with pytest.raises(BadInputError, match="line 1 can't be asked.* no place for"):
        bench(deaf, "absent", tasks=tasks, in_app=lambda *_: Path(), **QUICK)
    (result,) = bench(deaf, "local", tasks=tasks, **QUICK)
    assert (result.accuracy, len(result.runs), "line 1 can't be asked" in result.error) == (None, 1, True)
