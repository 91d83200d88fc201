"""What can go wrong while a model runs, each on the real adbd."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from mobilize import PlatformError
from mobilize.device import bench, connect, read_results
from mobilize.device.benchmarking import answer_check, recorder
from mobilize.device.benchmarking.case import Action, Case, Job
from mobilize.device.benchmarking.jobs import reader_of
from mobilize.device.benchmarking.timekeeper import Timekeeper
from mobilize.device.runner import job
from tests.device.helpers import QUICK, QUICK_FLAGS, in_background, started
from tests.rig.links import Link
from tests.rig.phones import HOME, wait_until

ENDLESS = {**QUICK, "sustain": "1h"}


def wait_for_runs(phone, count=4):
    """Until the warm-up, the one timed run and some of the sustained ones are over."""
    wait_until(lambda: phone.events().count('"counts"') >= count, "the model to run")


def test_a_runner_that_is_killed_is_likely_out_of_memory_and_its_trace_is_kept(tiny_bundle, rig, tmp_path):
    phone = rig.phone()
    with started("bench", tiny_bundle, "--out", tmp_path, *QUICK_FLAGS, "--sustain", "1h") as process:
        wait_for_runs(phone)
        (worker,) = phone.runners("work")
        assert Path(f"/proc/{worker.pid}/oom_score_adj").read_text() == "1000\n"  # the kernel would choose it too
        worker.kill()
        _, stderr = process.communicate(timeout=300)
    assert process.returncode == 3
    assert "was killed, most likely for running out of memory" in stderr
    (result,) = read_results(tmp_path)
    assert (result.status, len(result.runs)) == ("error", 1)
    assert result.memory.peak_bytes > 1e6
    assert result.timeline.series["memory.resident"].times_s[-1] > result.runs[0].start_s
    assert len(list(tmp_path.glob("traces/*.pftrace"))) == 1


def test_a_crash_comes_with_its_backtrace_and_is_not_called_out_of_memory(tiny_bundle, rig):
    phone = rig.phone()
    running = in_background(bench, tiny_bundle, **ENDLESS)
    wait_for_runs(phone)
    (worker,) = phone.runners("work")
    pid = int(re.search(r'"pid":(\d+)', phone.events())[1])
    line = "{} {} 01-01 12:00:00.000 {:5} 1 E OpenCL  : {}\n".format
    now = int(time.time())
    with phone.path("/rig/log.main").open("a") as log:
        log.write(line(now, pid, pid, "only in logcat") + line(now, 1, 1, "another process's"))
        log.write(line(now - 3600, pid, pid, "an earlier process's"))
    worker.send_signal(signal.SIGSEGV)
    (result,) = running.result(300)
    assert "crashed with signal 11" in result.error
    assert result.error.endswith("\n  #00 pc 0000000000001234  /system/lib64/shim.so (report_crash+4)")
    assert (result.crash[0][:15], result.crash[3]) == ("Fatal signal 11", "backtrace:")
    assert "E OpenCL  : only in logcat" in result.log
    assert "process's" not in result.log
    assert len(result.sustained.runs) >= 2  # those before the crash


def test_a_runner_that_hangs_is_stopped(tiny_bundle, rig):
    phone = rig.phone()
    running = in_background(bench, tiny_bundle, **ENDLESS, timeout=8)
    wait_for_runs(phone)
    phone.runners("work")[0].suspend()
    assert "hung: it made no progress for 8 s" in running.result(300)[0].error
    wait_until(lambda: not phone.runners(), "the runner to end")


def test_a_watcher_that_vanishes_takes_the_worker_with_it(tiny_bundle, rig, monkeypatch):
    monkeypatch.setattr(job, "STOP_S", 0)
    monkeypatch.setattr(recorder, "ATTEMPTS", 1)
    phone = rig.phone()
    running = in_background(bench, tiny_bundle, **ENDLESS)
    wait_for_runs(phone)
    phone.runners("watch")[0].kill()
    monkeypatch.setattr(job, "WATCHER_SILENCE_S", 1)
    assert "The runner vanished" in running.result(300)[0].error
    assert phone.runners() == []


def test_a_link_that_drops_and_returns_loses_nothing(tiny_bundle, any_rig):
    phone = any_rig.phone(attach=False)
    link = Link(any_rig, phone)
    running = in_background(bench, tiny_bundle, link.serial, **QUICK, sustain=3)
    wait_for_runs(phone, 2)
    link.after = link.sent
    (result,) = running.result(300)
    assert (result.status, result.repeated, link.failed) == ("passed", [], True), result.error
    assert result.sustained.seconds >= 3


def test_a_phone_that_never_returns_keeps_what_was_measured(tiny_bundle, any_rig):
    phone = any_rig.phone()
    with connect(phone.serial, reconnect_s=0.5) as device:
        running = in_background(bench, tiny_bundle, device, **ENDLESS)
        wait_for_runs(phone)
        phone.power_off()
        (result,) = running.result(300)
    assert result.error.startswith(f"Lost {phone.serial}")
    assert len(result.runs) == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "cancelled"])
def test_stopping_leaves_nothing_on_the_phone(tiny_bundle, any_rig, tmp_path, stop):
    phone = any_rig.phone()
    with started("bench", tiny_bundle, "-s", phone.serial, "-o", tmp_path, *QUICK_FLAGS, "--sustain", "1h") as process:
        wait_for_runs(phone)
        os.killpg(process.pid, stop)
        _, stderr = process.communicate(timeout=300)
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert phone.runners() == []
    assert list(phone.path(f"{HOME}/jobs").iterdir()) == []


def test_a_chat_that_is_cancelled_leaves_nothing_on_the_phone(tiny_bundle, rig):
    phone = rig.phone()
    with started("chat", tiny_bundle, "--device", phone.serial) as process:
        assert any("/new starts over" in line for line in process.stderr)
        process.terminate()
        assert process.wait(300) == 130
    assert phone.runners() == []


def test_an_interruption_reaches_the_hosts_reference_run(tiny_bundle, rig, tmp_path, monkeypatch):
    phone, ask, finished = rig.phone(), answer_check.ask, []

    def interrupt_and_answer(*arguments):
        device.transport.interrupted.set()
        finished.append(ask(*arguments))
        return finished[-1]

    monkeypatch.setattr(answer_check, "ask", interrupt_and_answer)
    monkeypatch.setattr(answer_check, "cache_dir", lambda name: tmp_path)  # where no answers are kept yet
    with connect(phone.serial) as device, pytest.raises(KeyboardInterrupt):
        bench(tiny_bundle, device, **QUICK | {"check": True})
    assert finished == []


def test_the_next_run_ends_what_a_killed_host_left(tiny_bundle, rig, tmp_path):
    phone = rig.phone()
    with started("bench", tiny_bundle, "--out", tmp_path, *QUICK_FLAGS, "--sustain", "1h"):
        wait_for_runs(phone)
    assert len(phone.runners()) == 2
    with connect():
        wait_until(lambda: not phone.runners(), "the old runner to end")


def test_a_run_that_decodes_too_little_is_an_error_not_a_speed(tiny_bundle, rig, monkeypatch):
    """The context really does run out: the prompt leaves room for fewer tokens than were asked for."""
    monkeypatch.setattr("mobilize.device.benchmarking.settings.SLACK_TOKENS", -30)
    rig.phone()
    (result,) = bench(tiny_bundle, prompts=["full"], decode=40, repeats=1, check=False)
    assert "decoded 10 of the 40 tokens asked for" in result.error
    assert result.speeds == []


def test_a_run_with_no_tokens_at_all(measured):
    run = Action(name="run", prompt=16)
    case = Case(model=measured.model, setup=measured.setup, jobs=[Job(name="timed runs", actions=[run])])
    reader = reader_of(case.jobs[0], case, Timekeeper(measured, [], accepts_screen_off=False))
    events = [{"kind": "step", "text": "generate"}, {"kind": "prefill"}, {"kind": "decode"}]
    events += [{"kind": "decoded", "text": ""}, {"kind": "counts", "prompt": 16, "decoded": 0}, {"kind": "done"}]
    with pytest.raises(PlatformError, match="decoded 0 of the 16 tokens"):
        reader.read(run, [event | {"us": us} for us, event in enumerate(events)])
