import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import junitparser
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mobilize import BadInputError, PlatformError
from mobilize.base.toml_files import read_toml
from mobilize.device import farm, read_results
from mobilize.device.benchmarking.settings import BenchSettings, parse_seconds
from mobilize.device.farms.suite import Suite
from mobilize.device.results.files import write_results
from mobilize.device.results.report.junit import render_junit
from mobilize.device.results.result import DeviceInfo, Setup
from tests.device.helpers import started
from tests.rig.phones import wait_until
from tests.support.cli import mobilize
from tests.support.needs import ROOT
from tests.support.notes import Notes

QUICK = "prompts = [16]\ndecode = 8\nrepeats = 1\ncheck = false\nreconnect = 0\n"
EXAMPLES = ROOT / "configs/farm"


@pytest.fixture
def suite(tiny_bundle, tmp_path):
    def write(text="", settings=QUICK):
        shutil.copy(tiny_bundle, tmp_path / "tiny.litertlm")
        (tmp_path / "suite.toml").write_text(f'bundles = ["tiny.litertlm"]\n{settings}{text}')
        return tmp_path / "suite.toml"

    return write


def outcomes(folder):
    """What a CI tool reads from junit.xml."""
    cases = [case for each in junitparser.JUnitXml.fromfile(str(folder / "junit.xml")) for case in each]
    return {(c.classname, c.name): type(c.result[0]).__name__ if c.result else "Passed" for c in cases}


def test_the_smallest_suite_runs_on_every_device(suite, rig, tmp_path):
    phones = rig.phone(), rig.phone()
    done = mobilize("farm", suite("[budget]\nmin_decode_tps = 0.001\n", settings=""), "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert outcomes(tmp_path / "out") == {(phone.serial, "tiny.litertlm (cpu)"): "Passed" for phone in phones}
    assert "2 passed" in (tmp_path / "out/report.html").read_text("utf-8")
    assert [read_results(run)[0].check.verdict for run in (tmp_path / "out/runs").iterdir()] == ["passed"] * 2


def test_a_missed_budget_fails_an_override_relaxes_it_and_other_backends_are_skipped(suite, rig, tmp_path):
    new, old, _ = rig.phone("Rig 9"), rig.phone("Rig-6a"), rig.phone("Other")
    text = 'devices = ["rig *"]\nbackends = ["cpu", "GPU"]\n[budget]\nmin_decode_tps = 1e9\n'
    text += '[[override]]\ndevice = "RIG 6*"\nmin_decode_tps = 0.001\n[[override]]\ndevice = "Pixle"\n'
    done = mobilize("farm", suite(text), "--out", tmp_path / "out")
    assert done.returncode == 1
    assert outcomes(tmp_path / "out") == {
        (new.serial, "tiny.litertlm (cpu)"): "Failure",
        (old.serial, "tiny.litertlm (cpu)"): "Passed",
        (new.serial, "tiny.litertlm (gpu)"): "Skipped",
        (old.serial, "tiny.litertlm (gpu)"): "Skipped",
    }
    assert "the budget is at least 1,000,000,000 tok/s (100% short)" in done.stderr
    assert "runs only on the CPU" in done.stderr
    assert "`Pixle` matches none" in done.stderr


def test_absent_and_lost_devices_are_errors_that_stop_no_other_and_resume_does_the_rest(suite, rig, tmp_path):
    steady, flaky, out = rig.phone(), rig.phone(), tmp_path / "out"
    # The second case on this phone waits where it makes its cache's folder, so that the test can cut it off there.
    wait = "if [ -e /rig/first ]; then touch /rig/waiting; sleep 600; fi; touch /rig/first"
    flaky.program("mkdir", f'case "$*" in *jobs/cache-*) {wait};; esac; exec toybox mkdir "$@"')
    chosen = [word for serial in (steady.serial, flaky.serial, "127.0.0.1:6002") for word in ("--device", serial)]
    with started("farm", suite("threads = [1, 2]\n"), "--out", out, *chosen) as process:
        wait_until((flaky.root / "rig/waiting").exists, "the second case")
        flaky.kill_adbd()
        process.communicate(timeout=300)
    assert process.returncode == 3
    assert list(outcomes(out).values()) == ["Passed", "Passed", "Passed", "Error", "Error", "Error"]
    first = read_results(out)
    assert first[3].error.startswith(f"Lost {flaky.serial}")
    assert first[4].error.startswith("Can't reach 127.0.0.1:6002")

    (flaky.root / "rig/bin/mkdir").unlink()
    flaky.start_adbd()
    steady.power_off()  # it has nothing left to do
    assert rig.phone(attach=False).serial == "127.0.0.1:6002"
    assert mobilize("farm", tmp_path / "suite.toml", "--out", out, "--resume").returncode == 0
    second = read_results(out)
    assert second[:3] == first[:3]
    assert [result.status for result in second] == ["passed"] * 6
    assert len(list(out.glob("logs/*.log"))) == len(list(out.glob("traces/*.pftrace"))) == 6


def test_resume_measures_a_changed_bundle_again_and_refuses_other_settings(suite, tmp_path):
    def run(path, resume=True):
        return farm(path, ["local"], out=tmp_path / "out", resume=resume)[0]

    first = run(suite())
    tightened = run(suite('[budget]\nmax_peak_memory = "1 MB"\n'))
    assert (tightened.runs, tightened.status) == (first.runs, "failed")
    assert run(suite(), resume=False).runs != first.runs
    with pytest.raises(BadInputError, match="measured with another `sustain`"):
        run(suite("sustain = 1\n"))
    with pytest.raises(BadInputError, match="measured with another `draft_prompts`"):
        run(suite("draft_prompts = 5\n"))
    with pytest.raises(BadInputError, match="measured with another `devices`"):
        run(suite('devices = ["local", "R5CT1"]\n'))
    path = suite()
    with (tmp_path / "tiny.litertlm").open("ab") as bundle:
        bundle.write(b"\0")
    assert run(path).model.sha256 != first.model.sha256


def test_resume_measures_again_what_another_runtime_measured(suite, tmp_path, monkeypatch):
    (first,) = farm(suite(), ["local"], out=tmp_path / "out")
    monkeypatch.setattr("mobilize.device.farms.run.RUNTIME_VERSION", "1.0.0")
    assert farm(suite(), ["local"], out=tmp_path / "out", resume=True)[0].runs != first.runs


def test_devices_run_at_once_and_ctrl_c_stops_them_all(suite, rig, tmp_path):
    phones = rig.phone(), rig.phone()
    farm(suite(), ["local"], out=tmp_path / "out")
    with started("farm", suite('sustain = "1h"\n'), "--out", tmp_path / "out") as process:
        wait_until(lambda: all(phone.events().count('"counts"') > 2 for phone in phones), "both to be running")
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=300)
    assert process.returncode == 130
    assert [phone.runners() for phone in phones] == [[], []]
    assert [file.name for file in (tmp_path / "out").iterdir() if file.is_file()] == ["farm.json"]  # no older verdict


def test_an_empty_rack_is_an_error(suite, rig, tmp_path):
    with pytest.raises(PlatformError, match="No Android device"):
        farm(suite(), out=tmp_path)
    (absent,) = farm(suite('devices = "Pixel 8*"\n'), out=tmp_path)
    assert "Pixel 8* is not attached" in absent.error
    late = rig.phone("Pixel 8 Pro")
    (found,) = farm(tmp_path / "suite.toml", out=tmp_path, resume=True)
    assert (found.device.serial, found.status) == (late.serial, "passed")


def test_a_phone_whose_tools_print_nonsense_costs_only_its_own_result(suite, rig, tmp_path):
    odd, _ = rig.phone(), rig.phone()
    odd.program("stat", "echo what")
    results = {result.device.serial: result.status for result in farm(suite(), out=tmp_path)}
    assert (results.pop(odd.serial), list(results.values())) == ("error", ["passed"])


def test_a_baseline_holds_a_run_to_an_earlier_one(suite, tmp_path):
    (result,) = farm(suite(), ["local"], out=tmp_path / "out")

    def against(baseline):
        write_results([baseline], tmp_path / "baseline")
        return farm(suite('[budget]\nbaseline = "baseline"\n'), ["local"], out=tmp_path / "out", resume=True)[0]

    same = against(result)
    assert same.status == "passed"
    assert same.warnings == ["Against the baseline: With under 3 repeats, only a change above 25% counts."]
    farm(
        suite("[budget]\ntolerance_percent = 1\n"),
        ["local"],
        out=tmp_path / "out",
        resume=True,
        progress=(notes := Notes()),
    )
    assert notes[0] == "`tolerance_percent` has no effect without a `baseline`."
    result.runs[0].decode_s /= 2
    assert re.search(r"decode at 16 tokens is .*, down 50% from", against(result).failures[0])
    result.setup.context = 512
    assert "Different context: 512 and 1024" in against(result).failures[0]
    result.setup.threads = 8
    assert "measured other bundles, backends or threads" in against(result).failures[0]
    with pytest.raises(BadInputError, match="holds the baseline, which this run would replace"):
        farm(tmp_path / "suite.toml", ["local"], out=tmp_path / "baseline")
    result.device.model = result.device.serial = "another"
    assert "no finished run to compare with" in against(result).warnings[0]
    write_results([same], tmp_path / "main")
    named = suite('[budget]\nbaseline = "nowhere"\n[[override]]\ndevice = "*"\nbaseline = "baseline"\n')
    (given,) = farm(named, ["local"], out=tmp_path / "out", resume=True, baseline=tmp_path / "main")
    assert {figure.change for figure in given.figures} == {"unchanged", None}


def test_the_verdict_is_saved_before_the_page_is_drawn(suite, tmp_path, monkeypatch):
    monkeypatch.setattr("mobilize.device.results.report.page.render_page", lambda *_: sys.exit(130))
    with pytest.raises(SystemExit):
        farm(suite(), ["local"], out=tmp_path / "out")
    assert list(outcomes(tmp_path / "out").values()) == ["Passed"]
    assert (tmp_path / "out/summary.md").read_text("utf-8").startswith("## mobilize: 1 passed")


def test_junit_stays_xml_whatever_a_device_says(measured):
    measured.error = measured.device.serial = 'a\x00\x1b<b>&"]]>\n😊'
    ((case,),) = junitparser.JUnitXml.fromstring(render_junit([measured]))
    assert case.result[0].text == 'a\ufffd\ufffd<b>&"]]>\n😊'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[budget]\nmin_decode_tsp = 1", "Did you mean `min_decode_tps`"),
        ("[budget]\nmax_peak_memory = 3", "with its unit"),
        ('[budget]\nmax_peak_memory = "3,5 GB"', "with its unit"),
        ("[budget]\nmin_decode_tps = nan", "min_decode_tps"),
        ('[budget]\nbaseline = "nowhere"', "Can't read"),
        ("[[override]]\nmin_decode_tps = 1", "`override.0.device` is missing"),
        ('backends = ["gpu"]', "runs only on the CPU"),
        ('[budget]\nmin_accuracy = "80%"', "`min_accuracy` needs tasks"),
        ("[budget]\nmin_accuracy = 80", 'such as "80%" or 0.8'),
        ("[budget]\nmin_accuracy = nan", 'such as "80%" or 0.8'),
        ("[budget]\nmin_accuracy = true", 'such as "80%" or 0.8'),
        ("[budget]\nmax_first_token_s = { 64 = 1 }", "names a prompt of 64, and tiny.litertlm is run at 16 tokens"),
        ('[[override]]\ndevice = "a"\nmin_decode_tps = { full = 1 }', "`min_decode_tps` names a prompt of full"),
        ("[budget]\nmax_first_token_s = { long = 1 }", "`budget.max_first_token_s` is .* such as 4k"),
        ("[budget]\nmin_decode_tps = { 16 = 0 }", "greater than 0"),
        ("[budget]\nmin_decode_tps = {}", "at least 1 item"),
        ("version = 2", "version"),
        ("sustain = true", "such as 90s, 5m or 1h"),
        ('device = "R5CT1"', "Did you mean `devices`"),
        ("min_decode_tps = 1", "It belongs in the table `budget`"),
        ("[budget]\nthreads = 2", "It belongs above the first table"),
        ('[[override]]\ndevice = "a"\nmax_lod_s = 1', "`override.0.max_lod_s`. Did you mean `max_load_s`"),
    ],
)
def test_a_bad_suite_is_refused_before_any_device(suite, tmp_path, text, message):
    with pytest.raises(BadInputError, match=message):
        farm(suite(text), ["absent"], out=tmp_path / "out")


def test_a_suite_saved_on_windows(tmp_path):
    clean = (EXAMPLES / "suite.toml").read_text()
    (tmp_path / "suite.toml").write_text(
        clean.replace('"full"', '"FULL"').replace("3 GB", "3gb"), "utf-8-sig", newline="\r\n"
    )
    read = read_toml(tmp_path / "suite.toml", Suite)
    assert read == read_toml(EXAMPLES / "suite.toml", Suite)
    setup = Setup(backend="cpu", threads=None, context=1024, prompts=[256, 956], decode_tokens=64)
    budget = read.budget_for(DeviceInfo(serial="X", model="Pixel 6a"), setup)
    assert budget.max_first_token_s == {256: 5, 956: 120}
    assert (budget.min_decode_tps, budget.max_peak_memory) == (5, 3_000_000_000)


@given(st.integers(0, 1000), st.sampled_from([("", 1), ("s", 1), (" M", 60), ("min", 60), ("h", 3600)]))
def test_durations(count, unit):
    assert parse_seconds(f"{count}{unit[0]}") == count * unit[1]


@given(st.integers(128, 1 << 20), st.integers(1, 100), st.integers(1, 100))
def test_every_fill_leaves_room_to_decode(context, percent, decode):
    lengths = BenchSettings(prompts=[f"{percent}%", "full"], decode=decode).prompt_lengths(context, "a")
    assert 2 <= lengths[0] <= max(2, context * percent / 100)
    assert context - 8 < lengths[-1] + decode < context


@pytest.fixture(scope="session")
def aws_package(wheel, tiny_bundle, tmp_path_factory):
    """A test package after the spec's install phase, which needs the package index and so runs outside the rig."""
    package = tmp_path_factory.mktemp("aws")
    for file in (wheel, tiny_bundle, EXAMPLES / "requirements.txt"):
        shutil.copy(file, package)
    (package / "suite.toml").write_text(f'bundles = ["{tiny_bundle.name}"]\nprompts = 16\nrepeats = 1\n')
    (package / "tools").mkdir()
    (package / "tools/devicefarm-cli").symlink_to(shutil.which("true"))
    run_phases(package, ["install"], PATH=f"{package / 'tools'}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    return package


def run_phases(package, phases, **variables):
    spec = yaml.safe_load((EXAMPLES / "aws-device-farm.yml").read_text())
    script = "\n".join(command for phase in phases for command in spec["phases"][phase]["commands"])
    environment = {**os.environ, "DEVICEFARM_TEST_PACKAGE_PATH": str(package), **variables}
    subprocess.run(["bash", "-ec", script], env=environment, cwd=package.parent, check=True, timeout=900)


@pytest.mark.slow
def test_the_aws_specs_commands_from_a_wheel_on_a_host_with_no_runtime(aws_package, rig, tmp_path):
    phone = rig.phone()
    phases = ["pre_test", "test", "post_test"]
    run_phases(aws_package, phases, DEVICEFARM_DEVICE_UDID=phone.serial, DEVICEFARM_LOG_DIR=str(tmp_path))
    assert list(outcomes(tmp_path / "mobilize").values()) == ["Passed"]
    assert "LiteRT-LM has no build for this computer" in read_results(tmp_path / "mobilize")[0].check.reason
    assert list(phone.path("/data/local/tmp").iterdir()) == []


def test_the_github_workflow_compares_a_pull_request_with_mains_results(suite, tmp_path):
    workflow = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())
    steps = {step.get("name") or step["uses"]: step for step in workflow["jobs"]["farm"]["steps"]}
    assert "pull_request" in workflow[True]  # YAML reads `on` as a boolean
    restored, saved = steps["Get main's results"]["with"], steps["actions/cache/save@v4"]["with"]
    assert restored["path"] == saved["path"] == "baseline"
    assert saved["key"].startswith(restored["restore-keys"].split()[-1])

    def job(event, *names):
        (summary := tmp_path / "summary").unlink(missing_ok=True)
        environment = {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_EVENT_NAME": event, "ANDROID_SERIAL": "local"}
        environment = os.environ | environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        run = [subprocess.run(["bash", "-ec", steps[name]["run"]], env=environment, cwd=tmp_path) for name in names]
        return [done.returncode for done in run], summary.read_text("utf-8")

    _, summary = job("pull_request", "Summarize")
    assert re.match(r"Nothing was compared.*\n\n## mobilize: the run left no results", summary)
    suite('[budget]\nmax_size = "10 kB"\n')
    codes, summary = job("push", "Measure", "Summarize", "Make these results the baseline")
    assert (codes, summary.startswith("## mobilize: 1 failed"), "baseline" in summary) == ([1, 0, 0], True, False)
    codes, summary = job("pull_request", "Measure", "Summarize")
    assert codes == [1, 0]
    assert re.search(r"missed.*bundle size.*at most 10.0 kB .* the same", summary)
