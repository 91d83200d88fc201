"""The app's benchmark mode as Test Lab starts it, and the reading of its record. No figure here is a phone's."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import junitparser
import pytest
import yaml

from mobilize import BadInputError
from mobilize.android_demo.builder import apk, jni
from mobilize.android_demo.builder.toolchain import find_toolchain, run
from mobilize.bundle.reader import DECODER, read_bundle
from mobilize.device import bench, compare, farm, prepare_test_lab, read_results, read_test_lab
from mobilize.device.benchmarking.in_app import run as in_app
from mobilize.device.benchmarking.in_app.record import RecordReader
from mobilize.device.farms.suite import Suite
from mobilize.device.results.files import write_results
from mobilize.export import export
from mobilize.export.bundle.pack import pack
from mobilize.export.template.chat_format import read_chat_format
from tests.android_demo.benchmark.desktop_phone import DesktopPhone, events
from tests.android_demo.benchmark.suites import OTHER, PIXEL, RECORD, SHORT, command, game_loop, short_loop, write_suite
from tests.android_demo.jvm import JAVA
from tests.device.benchmarking.test_real_prompts import guessing_bundle
from tests.device.helpers import QUICK, gguf_like
from tests.support import real_jobs
from tests.support.training import ANSWER, FOLLOW_UP, QUESTION

WHOLE = 'prompts = [128, "full"]\ndecode = 8\nrepeats = 2\nsustain = "1s"\nthink = true\nthink_budget = "0.2s"\n'


def reach(phone, record, job, kind):
    """Waits for an event of a job, and returns the job's process id."""

    def of_job():
        seen = events(record)
        starts = [at for at, event in enumerate(seen) if event == {"kind": "job", "index": job}]
        return seen[starts[-1] :] if starts else []

    phone.wait_for(lambda: any(event["kind"] == kind for event in of_job()), kind)
    return next(event["pid"] for event in of_job() if event["kind"] == "start")


@pytest.fixture(scope="module")
def lab(phone, tiny_bundle, tmp_path_factory):
    """A whole suite, from the command line. Its GPU case is skipped."""
    folder = tmp_path_factory.mktemp("lab")
    bundle = shutil.copy(tiny_bundle, folder / "it's: <my> 模型😊.litertlm")
    suite = folder / "suite.toml"
    suite.write_text(f"bundles = {json.dumps(bundle.name, ensure_ascii=False)}\nbackends = ['cpu', 'gpu']\n{WHOLE}")
    with mock.patch("mobilize.android_demo.benchmark_apk", return_value=phone.apk) as build:
        assert not command("farm", suite, "--test-lab", "--out", folder / "lab")
    assert build.call_args.args[0] == "arm64-v8a"
    with game_loop(phone, folder / "lab/test-lab.yml", folder / "returned"):
        pass
    return folder


@pytest.fixture
def returned(lab, tmp_path):
    return shutil.copytree(lab / "returned", tmp_path / "returned")


def stored(phone):
    return [file for file in (phone.folder / "private").rglob("*") if not file.is_dir() and file.suffix != ".lock"]


def test_the_app_measures_what_a_shell_does(lab, phone, tiny_bundle):
    result, skipped = read_test_lab(lab / "returned")
    assert (result.status, skipped.status) == ("passed", "skipped"), result.error
    assert result.name == f"it's: <my> 模型😊.litertlm (cpu, in an app) on Desktop ({PIXEL})"
    assert (result.device.api_level, result.device.ram_bytes) == (35, 8 << 30)
    assert result.device.battery.model_dump() == {"percent": 80, "charging": True, "saver": False}
    assert set(result.timeline.series["temperature.battery"].values) == {31.2}

    (shell,) = bench(tiny_bundle, "local", prompts=[128, "full"], decode=8, repeats=2, think=True, think_budget=0.2)
    only_in_app = {"check"}  # this computer's CPU is the reference, so the shell has no check
    assert {p.name for p in result.timeline.phases} - {p.name for p in shell.timeline.phases} == only_in_app
    assert [answer.prompt for answer in result.thinking.answers] == [answer.prompt for answer in shell.thinking.answers]
    assert [(r.prompt, r.prompt_tokens, r.decode_tokens, len(r.token_times_s)) for r in result.runs] == [
        (r.prompt, r.prompt_tokens, r.decode_tokens, len(r.token_times_s)) for r in shell.runs
    ]
    assert [probe.verdict for probe in result.check.probes] == ["passed"] * 3  # word for word, as it knows no facts
    assert result.cores == shell.cores
    assert [run.throttled for run in result.runs] == [False] * 4
    assert result.memory.peak_bytes > result.memory.anonymous_bytes > shell.memory.anonymous_bytes  # by a JVM
    assert result.memory.peak_bytes < 1.2 * (result.memory.anonymous_bytes + result.memory.file_backed_bytes)
    assert result.load.cold_s > 0
    assert len(result.load.warm_runs_s) == 3
    assert len(result.sustained.runs) > 1
    assert len(result.thinking.answers) == 5
    assert "LiteRT" in result.log or "litert" in result.log

    seen = events(lab / "returned" / PIXEL / RECORD)
    assert len({event["pid"] for event in seen if event["kind"] == "start"}) == 4  # a new process for each load
    assert stored(phone) == []  # the weight cache is gone

    (mixed,) = compare([shell], [result])
    assert (mixed.mismatches, mixed.changes) == (["One was measured inside an app and the other in a shell."], [])
    with pytest.raises(BadInputError, match="inside an app and the other in a shell"):
        compare([shell, shell], [result])
    assert {change.verdict for change in compare([result], [result])[0].changes} == {"unchanged"}


def test_the_app_times_the_replies_that_a_shell_does(phone, tmp_path):
    bundle = guessing_bundle(tmp_path / "model", ctx=300)
    more = "draft_prompts = 1\n[budget]\nmin_chat_tps = 0.001\nmin_copy_tps = 0.001\n"
    with short_loop(phone, [bundle], tmp_path, more):
        pass
    (result,) = read_test_lab(tmp_path / "returned", tmp_path / "suite.toml")
    (shell,) = bench(bundle, "local", **QUICK, draft_prompts=1)
    chat, copy = result.real_prompts
    assert (chat.text, chat.decode_tokens, chat.throttled) == (shell.real_prompts[0].text, 128, False)
    assert copy.left_out == shell.real_prompts[1].left_out == "didn't fit"
    assert [(each.name, each.missed) for each in result.figures] == [("chat decode", False), ("copy decode", True)]
    with pytest.raises(BadInputError, match="other settings"):
        read_test_lab(tmp_path / "returned", write_suite(tmp_path, [bundle], f"{SHORT}draft_prompts = 2"))


def test_the_time_left_is_estimated_once_the_first_short_run_has_ended(lab, tiny_bundle):
    reader, settings = RecordReader(PIXEL, None), Suite.read({}, lab / "suite.toml")
    bundle = read_bundle(tiny_bundle)
    for event in events(lab / "returned" / PIXEL / RECORD):
        reader.feed(json.dumps(event).encode())
        if said := in_app.estimate(reader, bundle, settings):
            break
    begun = reader.running.actions
    assert (event["kind"], [action.name for action, _ in begun]) == ("decoded", ["load", "warm-up", "run"])
    assert re.fullmatch(r"About \d+ s to go, and up to 5 s of thinking\.", said)
    _, first_run = begun[-1]
    first_run[-1]["us"] += 600e6  # as if decoding had taken ten minutes. Three runs are left, two of them longer.
    assert re.match(r"About 3\d min to go", in_app.estimate(reader, bundle, settings))


def test_what_is_uploaded(lab):
    arguments = yaml.safe_load((lab / "lab/test-lab.yml").read_bytes())["mobilize"]
    assert (arguments["type"], arguments["record-video"]) == ("game-loop", False)
    assert all(re.fullmatch(r"/data/local/tmp/[\w./]+", there, re.ASCII) for there in arguments["other-files"])
    tools = find_toolchain()
    run("verify", *tools.apksigner, "verify", arguments["app"])
    tree = run("dump", tools.aapt2, "dump", "xmltree", "--file", "AndroidManifest.xml", arguments["app"])
    assert not re.search("uses-permission|debuggable", tree)
    assert f'package="{in_app.PACKAGE}"' in tree
    assert re.search(r'ModelService.*\n.*exported\S*=false\n.*process\S*=":model"', tree)
    header = run("read", "readelf", "-hdl", "--dyn-syms", "-W", jni.benchmark_library("arm64-v8a"))
    assert "AArch64" in header
    assert set(re.findall(r"LOAD .* (0x\w+)$", header, re.MULTILINE)) == {"0x4000"}
    assert re.findall(r"NEEDED.*\[(.+)\]", header) == ["libc.so", "libdl.so"]
    natives = re.findall(r"native \S+ (\w+)\(", next(apk.SOURCES.parent.rglob("Worker.java")).read_text("utf-8"))
    exported = re.findall(r"GLOBAL +\w+ +\d+ (\w+)", header)
    assert set(exported) == {f"Java_mobilize_chat_benchmark_Worker_{name}" for name in natives}


def test_only_guarded_classes_need_more_than_android_8(phone, tools):
    java = Path(find_toolchain().javac).with_name("java")
    check = [java, "-cp", tools / "jars/*", next(JAVA.rglob("ApiCheck.java")), *tools.glob("other/*.signature")]
    report = subprocess.run([*check, phone.folder / "classes"], capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"(\w+)(?:\$\w+)?\.(?:class|java)\b", report)) == {"EdgeToEdge", "NewerAndroid"}, report


def test_the_report_checks_the_budgets_and_misses_no_device(lab, returned, capsys):
    suite = lab / "budgets.toml"
    suite.write_text((lab / "suite.toml").read_text() + "[budget]\nmin_decode_tps = 1e9\n")
    assert command("report", returned, "--suite", suite) == 1
    assert "the budget is at least 1,000,000,000 tok/s" in capsys.readouterr().err
    assert junitparser.JUnitXml.fromfile(str(returned / "report/junit.xml")).failures == 1
    assert "in an app" in (returned / "report/summary.md").read_text("utf-8")
    with (returned / "report/results.csv").open(encoding="utf-8-sig") as table:
        assert {row["process"] for row in csv.DictReader(table)} == {"app"}
    assert read_results(returned / "report")[0].setup.process == "app"

    suite.write_text(suite.read_text() + f"baseline = '{returned / 'report'}'")
    with pytest.raises(BadInputError, match="holds the baseline"):
        command("report", returned, "--suite", suite)

    (returned / OTHER).mkdir()
    assert command("report", returned) == 3
    said = capsys.readouterr().err
    assert f"Test Lab returned no measurements from {OTHER}" in said
    assert "No budget was checked" in said


def test_the_report_takes_a_baseline_from_the_working_folder(lab, returned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    earlier = read_test_lab(returned)
    earlier[0].memory.peak_bytes //= 2
    write_results(earlier, tmp_path / "main")
    assert command("report", returned, "--suite", lab / "suite.toml", "--baseline", "main") == 1
    assert "Against the baseline, peak memory is" in capsys.readouterr().err
    with pytest.raises(BadInputError, match="holds the baseline"):
        command("report", returned, "--suite", lab / "suite.toml", "--baseline", "main", "--out", "main")
    with pytest.raises(BadInputError, match="needs --suite"):
        command("report", "main", "--baseline", "main")
    with pytest.raises(BadInputError, match="needs the suite"):
        read_test_lab(returned, baseline="main")


def test_the_results_of_another_suite_are_refused(lab, tiny_bundle):
    (lab / "other.litertlm").write_bytes(tiny_bundle.read_bytes() + b"\0")
    for old, new, what in [
        ("repeats = 2", "repeats = 3", "settings"),
        ("128", "64", "settings"),
        ('".*lm"', '"other.litertlm"', "bundles"),
    ]:
        (lab / "changed.toml").write_text(re.sub(old, new, (lab / "suite.toml").read_text()))
        with pytest.raises(BadInputError, match=f"measured with other {what}"):
            read_test_lab(lab / "returned", lab / "changed.toml")


def test_two_runs_in_one_folder_are_refused(returned):
    record = shutil.copytree(returned / PIXEL, returned / OTHER) / RECORD
    assert [result.device.serial for result in read_test_lab(returned)] == [OTHER, OTHER, PIXEL, PIXEL]
    record.write_bytes(record.read_bytes().replace(b'"id":"', b'"id":"x'))
    with pytest.raises(BadInputError, match="more than one run"):
        read_test_lab(returned)


def test_a_record_that_is_cut_anywhere_never_passes(returned):
    record, runs = returned / PIXEL / RECORD, []
    whole = record.read_bytes()
    start, end = whole.index(b'{"kind":"case"'), whole.index(b'{"kind":"finished"')
    for size in [*range(start, end, (end - start) // 40), end + 5]:
        record.write_bytes(whole[:size])
        result = read_test_lab(returned)[0]
        assert "time ran out" in result.error
        runs.append(len(result.runs))
    assert runs == sorted(runs)
    assert (runs[0], runs[-1]) == (0, 4)  # what was measured is kept


@pytest.mark.parametrize(("verb", "status"), [("send", "passed"), ("generate", "error")])
def test_a_suspend_spoils_only_what_is_timed(returned, verb, status):
    """The second `send` is a question of the check, and the second `generate` is the first timed run."""
    record = returned / PIXEL / RECORD
    seen = events(record)
    step = [at for at, event in enumerate(seen) if (event["kind"], event.get("text")) == ("step", verb)][1]
    end = next(at for at in range(step, len(seen)) if seen[at]["kind"] == "decoded")
    for event in (event for event in seen[end:] if "slept_us" in event):
        event["slept_us"] += 60_000_000
    record.write_text("".join(f"{json.dumps(event)}\n" for event in seen))
    result = read_test_lab(returned)[0]
    assert (result.status, "slept" in (result.error or "")) == (status, status == "error")


def test_a_record_as_other_programs_save_it_gives_the_same_result(returned):
    record, before = returned / PIXEL / RECORD, read_test_lab(returned)[0]
    record.write_bytes(b"\xef\xbb\xbf" + record.read_bytes().replace(b"\n", b"\r\n\r\n").strip())
    assert read_test_lab(record)[0] == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"kind":"counts"', b'"kind":"coun', "damaged at line"),
        (b'{"kind":"action","index":2}\n', b"", "damaged at line"),
        (b'"kind":"exit"', b'"kind":"idle"', "damaged at line"),
        (b'"schema":2', b'"schema":3', "newer mobilize"),
    ],
)
def test_a_damaged_record_is_refused(returned, old, new, message):
    record = returned / PIXEL / RECORD
    record.write_bytes(record.read_bytes().replace(old, new, 1))
    with pytest.raises(BadInputError, match=f"results_scenario_1.json.*{message}"):
        read_test_lab(returned)


def test_a_job_is_made_again_if_the_app_leaves_the_screen_and_heat_is_marked(phone, tiny_bundle, tmp_path):
    phone.tell("heat", 2)
    try:
        with short_loop(phone, [tiny_bundle], tmp_path, 'cooldown = "0.5s"\nsustain = "2s"') as record:
            reach(phone, record, 1, "counts")
            phone.tell("cover")
    finally:
        phone.tell("heat", 0)
    (result,) = read_test_lab(record)
    assert result.status == "passed", result.error
    assert [(repeat.what, repeat.reason) for repeat in result.repeated] == [("timed runs", "app hidden")]
    assert [(run.throttled, run.start_s > result.repeated[0].at_s) for run in result.runs] == [(True, True)]
    assert len(result.load.warm_runs_s) == 1
    assert "still MODERATE after 0.5 s" in result.warnings[0]


def test_a_failure_ends_only_its_own_case(phone, tiny_bundle, tmp_path):
    with short_loop(phone, [tiny_bundle], tmp_path, 'threads = [1, 2, 3]\ntimeout = "4s"\nsustain = "60s"') as record:
        os.kill(reach(phone, record, 1, "counts"), signal.SIGKILL)
        phone.wait_for(lambda: sum(event["kind"] == "job" for event in events(record)) == 4, "the second case")
        os.kill(reach(phone, record, 1, "counts"), signal.SIGSTOP)
        phone.wait_for(lambda: sum(event["kind"] == "case" for event in events(record)) == 3, "the third case")
        phone.plan.unlink()  # as the next run of mobilize does
    killed, hung, stopped = read_test_lab(record)
    assert re.search(r"was killed, most likely for running out of memory; it had reached \d", killed.error)
    assert killed.load.cold_s
    assert "made no progress for 4 s" in hung.error
    assert "stopped by another run" in stopped.error
    assert stored(phone) == []


def test_the_app_scores_tasks_for_the_budget(phone, trained_bundle, tmp_path):
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    rows = [{"prompt": QUESTION, "answer": ANSWER}, {"prompt": QUESTION, "answer": "Rome"}]
    rows += [{"messages": turns, "prompt": FOLLOW_UP, "answer": "Tokyo"}, {"prompt": "7" * 5000, "answer": "7"}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    more = 'tasks = "tasks.jsonl"\ntasks_think = false\ntasks_temperature = 0\n[budget]\nmin_accuracy = 0.6\n'
    with short_loop(phone, [trained_bundle], tmp_path, more) as record:
        pass
    (result,) = read_test_lab(record, tmp_path / "suite.toml")
    assert [reply.outcome for reply in result.accuracy.replies] == ["correct", "wrong", "correct", "no answer"]
    assert result.failures == ["Accuracy is 50%; the budget is at least 60% (10 points short)."]
    assert "the first on line 4, filled the context" in result.warnings[0]
    (tmp_path / "tasks.jsonl").write_text(json.dumps(rows[0]))
    with pytest.raises(BadInputError, match="measured with other settings"):
        read_test_lab(record, tmp_path / "suite.toml")


def test_the_app_scores_each_kind_of_task_and_a_report_chooses_from_it(phone, actor, tmp_path):
    real_jobs.write(tmp_path)
    more = 'tasks = "tasks.jsonl"\ntasks_scorer = "score.py:is_short"\ntasks_think = false\n'
    with short_loop(phone, [actor], tmp_path, more) as record:
        pass
    (result,), (unjudged,) = read_test_lab(record, tmp_path / "suite.toml"), read_test_lab(record)
    assert [reply.difference or reply.outcome for reply in result.accuracy.replies] == real_jobs.FINDINGS
    assert all(reply.seconds > 0 for reply in result.accuracy.replies)
    assert (unjudged.accuracy, "give --suite" in " ".join(unjudged.warnings)) == (None, True)
    assert "on chargers" in result.energy.unknown
    assert not command("report", tmp_path / "returned", "--suite", tmp_path / "suite.toml", "--choose")
    assert json.loads((tmp_path / "returned/report/catalog.json").read_text())["bundles"][0]["url"] == actor.name


def test_a_reply_that_reaches_its_cap_is_unclear_in_the_app_too(phone, trained_bundle, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": QUESTION, "answer": "Paris"}))
    more = 'tasks = "tasks.jsonl"\ntasks_think = false\ntasks_temperature = 0\ntasks_max_tokens = 9\n'
    with short_loop(phone, [trained_bundle], tmp_path, more) as record:
        pass
    (result,) = read_test_lab(record, tmp_path / "suite.toml")
    assert [reply.outcome for reply in result.accuracy.replies] == ["unclear"]
    assert "reached --tasks-max-tokens" in result.warnings[0]


def test_a_thought_that_is_cut_off_is_no_answer_in_a_bundle_with_no_channel(
    phone, trained_model, trained_bundle, tmp_path
):
    source, (chat,) = read_bundle(trained_bundle), read_chat_format(trained_model, None, False, 1024)
    source.metadata.ClearField("channels")
    (tmp_path / "graph").write_bytes(source.read(source.decoder))
    chat, bundle = replace(chat, metadata=source.metadata.SerializeToString()), tmp_path / "plain.litertlm"
    pack(bundle, {DECODER: tmp_path / "graph"}, chat, source.manifest)
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": QUESTION, "answer": "France"}))
    more = 'tasks = "tasks.jsonl"\ntasks_think = true\ntasks_temperature = 0\ntasks_max_tokens = 7\nthink = true\n'
    with short_loop(phone, [bundle], tmp_path, more) as record:
        pass
    (result,), (shell,) = read_test_lab(record), farm(tmp_path / "suite.toml", "local", out=tmp_path / "shell")
    assert [reply.outcome for reply in result.accuracy.replies] == ["no answer"]
    assert [reply.outcome for reply in shell.accuracy.replies] == ["no answer"]
    assert all(answer.thought for each in (result, shell) for answer in each.thinking.answers)


def test_a_quick_suite_says_what_it_left_out(phone, tiny_bundle, tmp_path):
    suite = write_suite(tmp_path, [tiny_bundle], "quick = true\ndecode = 8\nrepeats = 1\ncheck = false")
    with game_loop(phone, prepare_test_lab(suite, lambda *_: phone.apk, out=tmp_path), tmp_path / "returned") as record:
        pass
    (result,) = read_test_lab(record, suite)
    assert [run.prompt for run in result.runs] == [256]
    assert "doesn't fill the context" in result.warnings[0]


def test_a_bundle_that_is_not_the_plans_is_not_measured(phone, tiny_bundle, tmp_path):
    bundles = [Path(shutil.copy(tiny_bundle, tmp_path / "a.litertlm"))]
    loop = short_loop(phone, bundles, tmp_path)
    with bundles[0].open("ab") as file:
        file.write(b"\0")
    with loop as record:
        pass
    assert "is not the bundle that the plan was written for" in read_test_lab(record)[0].error


def test_what_cannot_run_is_refused_before_a_build(tiny_bundle, tmp_path):
    def never(*_):
        raise AssertionError

    with pytest.raises(BadInputError, match="50 minutes"):
        prepare_test_lab(write_suite(tmp_path, [tiny_bundle], 'threads = [1, 2]\nsustain = "25m"'), never, out=tmp_path)
    with pytest.raises(BadInputError, match="A GGUF can't"):
        bench([tiny_bundle, gguf_like(tmp_path / "a.gguf", 100)], in_app=never)
    with pytest.raises(BadInputError, match="can't run on this computer"):
        bench(tiny_bundle, "local", in_app=never)
    (tmp_path / PIXEL).mkdir()
    with pytest.raises(BadInputError, match="holds no measurements"):
        read_test_lab(tmp_path)


@pytest.mark.slow
def test_a_real_model_on_the_cpu_and_a_tiny_one_on_the_gpu(
    tools, smol_bundle, tiny_model, vulkan, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOBILIZE_CACHE", str(shutil.copytree(tools / "cache", tmp_path / "cache")))
    (tmp_path / "phone").mkdir()
    phone = DesktopPhone(tools, tmp_path / "phone", vulkan)
    gpu = export(tiny_model, output=tmp_path / "gpu.litertlm", ctx="1k", backend="gpu").path
    suite = write_suite(tmp_path, [smol_bundle, gpu], "prompts = [256]\ndecode = 8\nrepeats = 1")
    try:
        with game_loop(phone, prepare_test_lab(suite, lambda *_: phone.apk, out=tmp_path), tmp_path / "returned"):
            pass
    finally:
        phone.power_off()
    smol, on_gpu, _ = read_test_lab(tmp_path / "returned", suite)
    assert (smol.status, smol.runs[0].prompt_tokens) == ("passed", 256), smol.error
    assert "Paris" in smol.check.probes[0].device
    assert (on_gpu.setup.backend, on_gpu.error) == ("gpu", None)
    assert on_gpu.memory.total_bytes == on_gpu.memory.peak_bytes + 300_000 * 1024
    assert "adapterType=CPU" in " ".join(on_gpu.fallbacks)  # the driver is software
