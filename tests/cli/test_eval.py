"""`mobilize eval`, as a user runs it."""

import csv
import json
import shutil
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

from mobilize.export import evaluate, export
from mobilize.export.fidelity import report
from tests.support import training as known
from tests.support.cli import mobilize
from tests.support.notes import Notes

SHORT = ("--chunks", 2, "--chunk-size", 64)


def test_a_table_a_spreadsheet_a_chart_and_a_gate(tiny_model, tiny_bundle, tmp_path):
    shutil.copy(tiny_bundle, tmp_path / "=1+$a$.litertlm")
    export(tiny_model, quant="int4", calibrate=False, output=tmp_path / "small.litertlm", ctx=64, verify=False)
    files = ("--csv", "out.csv", "--chart", "out.SVG")
    bundles = ("=1+$a$.litertlm", "small.litertlm")
    result = mobilize("eval", *bundles, "--reference", tiny_model, *SHORT, *files, "--max-kld", 0.005, cwd=tmp_path)

    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(
        "error: The mean KLD of small.litertlm is above 0.005. Export with --calibrate"
    )
    assert "INFO" not in result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert lines[:2] == [["=1+$a$", "small"], ["recipe", "int8", "int4"]]
    assert ["--max-kld", "passed", "FAILED"] in lines
    assert "62 tokens scored, in 2 chunks of 64" in result.stdout

    first, second = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (first["path"], first["passed"], second["passed"]) == ("'=1+$a$.litertlm", "True", "False")
    assert f"{float(second['kld_mean']):.4f} ± {float(second['kld_mean_error']):.4f}" in result.stdout
    assert ElementTree.parse(tmp_path / "out.SVG").getroot().tag.endswith("svg")
    assert "=1+$a$" in (tmp_path / "out.SVG").read_text("utf-8")


def test_json_with_a_text_and_tasks(trained_model, trained_bundle, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": known.QUESTION, "answer": "Paris"}))
    (tmp_path / "text.txt").write_text("你好, world. " * 40, "utf-8")
    inputs = ("--reference", trained_model, "--text", "text.txt", "--tasks", "tasks.jsonl", "--think", "on")
    result = mobilize("eval", trained_bundle, *inputs, *SHORT, "--max-kld", 1, "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    (found,) = document["results"]
    assert (document["schema"], document["method"]["text"], found["passed"]) == (1, "text.txt", True)
    assert 0 < found["fidelity"]["kld_median"]["value"] < found["fidelity"]["kld_p99"]["value"]
    (reply,) = found["tasks"]["replies"]
    assert reply.pop("seconds") > 0
    assert reply == {"line": 1, "outcome": "correct", "thought": "finished", "text": known.ANSWER, "difference": None}


def test_tasks_alone_need_no_reference(trained_bundle, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": known.QUESTION, "answer": "Paris"}))
    result = mobilize("eval", trained_bundle, "--tasks", "tasks.jsonl", "--chart", "out.png", cwd=tmp_path)
    assert ["correct", "1", "of", "1"] in [line.split() for line in result.stdout.splitlines()], result.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["out.csv", "out.png", "out.svg", "out.pdf"])
def test_an_earlier_table_or_chart_is_kept(trained_bundle, tmp_path, name):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": known.QUESTION, "answer": "Paris"}))
    write, file = report.write_csv if name == "out.csv" else report.write_chart, tmp_path / name
    file.touch()
    write(evaluate(trained_bundle, tasks=tmp_path / "tasks.jsonl"), file)
    first = file.read_bytes()
    write(evaluate(trained_bundle, tasks=tmp_path / "tasks.jsonl", max_tokens=1), file, notes := Notes())
    (kept,) = tmp_path.glob(f"earlier/*/{name}")
    assert kept.read_bytes() == first != file.read_bytes()
    assert notes == [f"The earlier {file} is kept in {kept.parent}."]


@pytest.mark.parametrize(("flag", "name"), [("--csv", "mine.csv"), ("--chart", "mine.png")])
def test_a_users_table_or_chart_is_refused_before_any_work(tiny_bundle, tmp_path, flag, name):
    (tmp_path / "mine.csv").write_text("name,score\n")
    Figure().savefig(tmp_path / "mine.png")
    result = mobilize("eval", tiny_bundle, flag, name, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"{name} is not a file that mobilize wrote" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--chart", "out.gif"), "End it in .png, .svg, .pdf"),
        (("--csv", "absent/out.csv"), "a folder that exists"),
        (("--text", "own.txt", "--csv", "own.txt"), "would be overwritten"),
        (("absent.litertlm",), "Can't read absent.litertlm"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tiny_bundle, tmp_path, flags, message):
    result = mobilize("eval", tiny_bundle, *flags, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
