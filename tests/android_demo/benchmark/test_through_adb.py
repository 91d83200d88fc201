"""`bench --in-app` and `farm --in-app`, through the rig's adbd. No figure here is a phone's."""

import re
import threading
from contextlib import contextmanager

from mobilize.android_demo import benchmark_apk
from mobilize.base.files import sha256_file
from mobilize.device import bench, farm, read_results
from mobilize.device.benchmarking.in_app import run as in_app
from mobilize.device.benchmarking.in_app.plan import PLAN_PATH
from tests.android_demo.benchmark.suites import SHORT, command, short_loop, write_suite
from tests.device.helpers import QUICK, QUICK_FLAGS, in_background
from tests.rig import power
from tests.rig.phones import HOME


def rig_phone(rig, **options):
    device = rig.phone(**options)
    device.package_manager()
    installed = device.path("/rig/bin/pm").read_text().replace("/data/app/$2-1/base.apk", "/rig/base.apk")
    device.write("/rig/bin/pm", installed, 0o755)
    return device


@contextmanager
def joined(phone, device):
    """When the rig's `am` is told to start the app, Robolectric does, with the rig's files."""
    calls, media = device.root / "rig/calls", device.root / f"sdcard/Android/media/{in_app.PACKAGE}"
    media.mkdir(parents=True, exist_ok=True)
    media.chmod(0o777)
    calls.unlink(missing_ok=True)
    phone.wait_for((phone.folder / "ready").exists, "Robolectric")
    (phone.folder / "sdcard/Android").unlink(missing_ok=True)
    (phone.folder / "sdcard/Android").symlink_to(media.parents[1])
    over = threading.Event()

    def follow():
        while not (
            started := calls.exists() and re.search(r"am start -S -n (\S+\.BenchmarkActivity)", calls.read_text())
        ):
            if over.wait(0.02):
                return
        plan = device.path(PLAN_PATH)
        assert plan.stat().st_mode & 0o004
        with phone.running(plan.read_text("utf-8"), {HOME: f"{device.root}{HOME}"}, "start", started[1]):
            pass

    following = in_background(follow)
    try:
        yield lambda: [call.split()[1] for call in calls.read_text().splitlines()]
    finally:
        over.set()
        following.result()


def test_bench_and_farm_install_it_start_it_and_pull_the_result(phone, rig, tiny_bundle, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(in_app, "POLL_S", 0.2)
    device = rig_phone(rig)
    with joined(phone, device) as calls:
        assert not command("bench", tiny_bundle, "--in-app", *QUICK_FLAGS, "--out", tmp_path / "results")
    printed, said = capsys.readouterr()
    assert len(re.findall(r"^About \d+ s to go\.$", said, re.MULTILINE)) == 1
    assert f"tiny.litertlm (cpu, in an app) on Rig phone ({device.serial}): passed" in printed
    assert "shell process" not in printed
    assert calls() == ["path", "uninstall", "install", "start", "force-stop", "clear"]
    assert sha256_file(device.path("/rig/base.apk")) == sha256_file(phone.apk)
    assert not device.path(PLAN_PATH).exists()
    (result,) = read_results(tmp_path / "results")
    assert [(run.prompt_tokens, run.decode_tokens) for run in result.runs] == [(16, 8)]

    suite = write_suite(tmp_path, [tiny_bundle], SHORT + "[budget]\nmax_peak_memory = '1 MB'")
    with joined(phone, device) as calls:
        (result,) = farm(suite, out=tmp_path / "farm", in_app=benchmark_apk)
    assert (result.setup.process, result.status) == ("app", "failed")
    assert "install" not in calls()


def test_an_app_that_stays_silent_and_an_old_record_are_errors(phone, rig, tiny_bundle, tmp_path, monkeypatch):
    with short_loop(phone, [tiny_bundle], tmp_path) as old_record:
        pass
    monkeypatch.setattr(in_app, "SILENCE_S", 0)
    monkeypatch.setattr(in_app, "POLL_S", 0)
    device, app = rig_phone(rig), lambda *_: tmp_path / "suite.toml"
    (result,) = bench(tiny_bundle, in_app=app, **QUICK)
    assert "wrote nothing" in result.error
    device.program("rm", 'case "$*" in *record.json*) ;; *) exec /system/bin/rm "$@";; esac')
    device.write(in_app.RECORD_PATH, old_record.read_text("utf-8"))
    (result,) = bench(tiny_bundle, in_app=app, **QUICK)
    assert "from another run" in result.error
    assert not result.runs


def test_the_app_is_metered_through_adb(phone, smol_bundle, rig, tmp_path, monkeypatch):
    monkeypatch.setattr(in_app, "POLL_S", 0.2)
    device = rig_phone(rig)
    record = device.root / in_app.RECORD_PATH.lstrip("/")
    with (
        joined(phone, device),
        power.meter(device, lambda: record.read_text("utf-8") if record.exists() else "", period_s=0.02),
    ):
        (result,) = bench(smol_bundle, in_app=benchmark_apk, energy="1.5s", **QUICK | {"prompts": 256, "decode": 32})
    assert (result.error, result.energy.unknown, round(result.energy.idle_w, 1)) == (None, None, power.IDLE_W)


def test_a_hopeless_candidate_is_stopped_in_the_app_too(phone, rig, trained_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(in_app, "POLL_S", 0.05)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Hi", "answer": "Hello"}\n' * 30)
    suite = write_suite(tmp_path, [trained_bundle], SHORT + "tasks = 'tasks.jsonl'\n[budget]\nmin_decode_tps = 1e9")
    with joined(phone, rig_phone(rig)):
        (result,) = farm(suite, out=tmp_path / "farm", in_app=benchmark_apk, choose=True)
    assert (result.dropped, result.error, result.accuracy, result.standing.verdict) == (True, None, None, "ruled out")
