"""What Android does to a long job in a shell: it sleeps, restarts adbd, and runs out of memory."""

import os
import threading
import time
from contextlib import suppress

import psutil
import pytest

from mobilize import PlatformError
from mobilize.device import bench, clean, compare, connect, doctor, load
from mobilize.device.benchmarking.run import conclude
from mobilize.device.runner import job
from mobilize.device.runner.job import RunnerJob
from mobilize.device.targets import screen
from mobilize.progress import SILENT
from tests.device.helpers import QUICK, QUICK_FLAGS, in_background, started
from tests.rig import dumps
from tests.rig.phones import HOME, wait_until

OWNERS = {"screen_off_timeout": "1000"}
CHANGED = {"screen_off_timeout": "86400000", "stay_on_while_plugged_in": "15"}
GPU_MEMORY = 'for p in /proc/[0-9]*; do echo "Proc ${p#/proc/} total: 10000000"; done'


@pytest.fixture
def during_runs():
    """`during_runs(phone, act, numbers)` calls `act` in the middle of the timed runs of those numbers, from 1.

    The rig stops a worker at its next decode while a file /rig/hold exists; see `write` in bionic_shim.c. A thread
    keeps that file in place until the last of those runs. The first decode of each worker is its warm-up.
    """
    over, threads = threading.Event(), []

    def disturb(phone, act, numbers):
        warm, count = set(), 0
        while count < max(numbers) and not over.wait(0.02):
            with suppress(psutil.NoSuchProcess):
                for worker in [each for each in phone.runners("work") if each.status() == "stopped"]:
                    count += worker in warm
                    if worker in warm and count in numbers:
                        act()
                    warm.add(worker)
                    if count < max(numbers):
                        phone.write("/rig/hold", "")
                    worker.resume()

    def arrange(phone, act, numbers):
        phone.write("/rig/hold", "")
        threads.append(in_background(disturb, phone, act, numbers))

    yield arrange
    over.set()
    for thread in threads:
        thread.result()


@pytest.fixture
def quick_to_notice(monkeypatch):
    def hurry():
        monkeypatch.setattr(job, "STOP_S", 0)
        monkeypatch.setattr(job, "WATCHER_SILENCE_S", 2)

    return hurry


@pytest.mark.parametrize("plugged_in", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_screen_is_kept_on_and_the_settings_are_restored(tiny_bundle, rig, plugged_in):
    phone = rig.phone()
    phone.service("battery", dumps.battery(usb=plugged_in))
    if plugged_in:  # at the lock screen, the timeout doesn't count
        phone.write("/rig/dumpsys/power", dumps.POWER.replace("timeout / 1000", "0"))
    (result,) = bench(tiny_bundle, **QUICK, sustain=1.5, energy=0)
    assert set(result.timeline.series["power.screen_on"].values) == {1}
    assert (result.runs[0].screen_off, result.repeated, result.warnings) == (False, [], [])
    assert phone.settings() == OWNERS
    wait_until(lambda: len(phone.shell_processes()) == 1, "all but adbd to end")


def test_settings_that_a_killed_run_left_are_restored_by_the_next(tiny_bundle, rig, tmp_path):
    phone = rig.phone()
    with started("bench", tiny_bundle, "--out", tmp_path, *QUICK_FLAGS, "--sustain", "1h"):
        wait_until(lambda: phone.settings() == CHANGED, "the settings to change")
    with connect() as device:
        assert phone.settings() == OWNERS
        with load(tiny_bundle, device), load(tiny_bundle, device):  # the second mustn't save the first one's values
            assert phone.settings() == CHANGED
        clean(device)
        assert phone.settings() == OWNERS


def test_a_phone_that_is_abandoned_restores_its_settings_itself(rig, monkeypatch):
    monkeypatch.setattr(screen, "GUARD_PERIOD_S", 0.1)
    phone = rig.phone()
    with connect() as device:
        device.keep_awake()
        time.sleep(0.4)
        assert phone.settings() == CHANGED
        for file in (phone.path(HOME), *phone.path(HOME).rglob("*")):
            os.utime(file, (0, time.time() - 60 * (screen.ABANDONED_MINUTES + 2)))
        wait_until(lambda: phone.settings() == OWNERS, "the guard")


@pytest.mark.parametrize("reason", ["suspended", "screen off"])
def test_a_run_that_slept_is_left_out_and_made_again(tiny_bundle, rig, during_runs, reason):
    phone = rig.phone()
    during_runs(phone, {"suspended": lambda: phone.suspend(3600), "screen off": phone.press_power}[reason], {2})
    (result,) = bench(tiny_bundle, **QUICK | {"repeats": 3})  # an hour's sleep is no hang, either
    assert result.status == "passed", result.error
    assert [(repeat.what, repeat.reason) for repeat in result.repeated] == [("timed runs", reason)]
    assert [(run.prefill_s + run.decode_s < 600, run.screen_off) for run in result.runs] == [(True, False)] * 3
    assert result.runs[0].start_s < result.repeated[0].at_s < result.runs[1].start_s
    assert "left out and made again" in result.warnings[0]


@pytest.mark.slow
def test_a_phone_that_keeps_suspending_gives_no_speed(tiny_bundle, rig, during_runs):
    phone = rig.phone()
    during_runs(phone, lambda: phone.suspend(1), {1, 2, 3})
    (result,) = bench(tiny_bundle, **QUICK)
    assert "slept in 3 tries in a row" in result.error
    assert result.runs == []


def test_an_emulator_is_not_passed_off_as_a_phone(measured):
    emulated = measured.model_copy(deep=True)
    emulated.device.virtual = True
    assert "This is a virtual device" in " ".join(conclude(emulated).warnings)
    assert "virtual" not in " ".join(measured.warnings)


@pytest.mark.slow
def test_a_screen_that_cannot_be_kept_on_and_battery_saver_are_reported(tiny_bundle, rig, measured):
    phone = rig.phone()
    for name in ("settings", "input"):
        phone.program(name, "echo 'java.lang.SecurityException: Permission denial' >&2; exit 255")
    phone.write("/rig/saver", "")
    (result,) = bench(tiny_bundle, prompts=[32, "full"], decode=16, repeats=1, check=False)
    assert (result.status, result.runs[0].screen_off, result.device.battery.saver) == ("passed", True, True)
    assert "The screen was off in 2 of 2 runs" in result.warnings[1]
    assert "Battery Saver was on" in result.warnings[2]
    assert "The new run had Battery Saver on" in " ".join(compare([measured], [result])[0].notes)
    assert [found.level for found in doctor([phone.serial]) if found.topic == "battery"] == ["warning"]


def test_the_run_that_a_restart_of_adbd_kills_is_made_again(tiny_bundle, any_rig, during_runs, quick_to_notice):
    phone = any_rig.phone()

    def restart():
        phone.kill_adbd()
        assert phone.runners() == []
        phone.start_adbd()
        quick_to_notice()

    during_runs(phone, restart, {2})
    (result,) = bench(tiny_bundle, phone.serial, **QUICK | {"repeats": 3})
    assert (result.status, len(result.runs)) == ("passed", 3), result.error
    assert [repeat.reason for repeat in result.repeated] == ["runner vanished"]
    assert result.runs[0].start_s < result.repeated[0].at_s < result.runs[1].start_s
    assert phone.settings() == OWNERS


@pytest.mark.slow
def test_a_model_that_restarts_the_phone_is_not_tried_again(tiny_bundle, rig, during_runs, quick_to_notice):
    phone = rig.phone()

    def reboot():
        phone.kill_adbd()
        phone.program("cat", 'case $1 in *boot_id) echo another;; *) exec toybox cat "$@";; esac')
        phone.start_adbd()
        quick_to_notice()

    during_runs(phone, reboot, {1})
    (result,) = bench(tiny_bundle, **QUICK)
    assert result.error.startswith(f"{phone.serial} restarted during the timed runs")


def test_the_model_is_stopped_before_android_would_end_apps(tiny_bundle, rig):
    phone = rig.phone()
    phone.memory(total_kb=8_000_000, available_kb=196_000)
    running = in_background(bench, tiny_bundle, **QUICK, sustain="1h")
    wait_until(lambda: phone.events().count('"counts"') >= 3 or running.done(), "the model to run")
    phone.memory(total_kb=8_000_000, available_kb=195_000)
    (result,) = running.result(300)
    assert "the phone ran out of memory, before Android would end its apps" in result.error
    assert (len(result.runs), min(result.timeline.series["memory.available"].values)) == (1, 195_000 * 1024)


def test_weights_that_are_read_from_storage_over_and_over_are_out_of_memory_too(rig):
    phone = rig.phone()
    phone.memory(total_kb=10_000, available_kb=1_000_000)
    phone.write("/rig/weights", "w" * 4_000_000)
    with connect() as device, phone.path("/rig/weights").open() as weights:
        os.fsync(weights.fileno())
        runner = device.install(SILENT)
        with RunnerJob(runner, ["/system/bin/sh", "-c", "while :; do cat /rig/weights; done >/dev/null"], 60) as reader:
            waiting = in_background(reader.wait)
            time.sleep(0.5)
            assert not waiting.done()  # reading from the page cache is no fault
            wait_until(lambda: os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED) or waiting.done(), "it")
            with pytest.raises(PlatformError, match="kept reading the weights from storage"):
                waiting.result()


@pytest.mark.parametrize(("gpu", "twice"), [("mali", 10_000_000), ("adreno", 4_096_000), ("other", None)])
def test_gpu_memory_that_the_driver_counts_as_resident_is_counted_once(tiny_bundle, rig, gpu, twice):
    phone = rig.phone()
    phone.write("/rig/dumpsys/gpu", GPU_MEMORY)
    if gpu == "mali":
        phone.write("/dev/mali0", "")
    if gpu == "adreno":
        phone.write("/rig/kgsl", "7a00000000-7a10000000 rw-s 00010000 00:11 12  /dev/kgsl-3d0\nRss:   4000 kB\n")
        phone.program("grep", 'case $3 in */smaps) cat /rig/kgsl;; esac; exec toybox grep "$@"')
    (result,) = bench(tiny_bundle, **QUICK)
    memory = result.memory
    assert (memory.gpu_resident_bytes, memory.total_bytes) == (twice, memory.peak_bytes + 10_000_000 - (twice or 0))

    released = result.model_copy(deep=True)  # version 0.1.0 didn't record it, and that is no improvement
    released.memory.gpu_resident_bytes = None
    change = compare([released], [result])[0].changes[-1]
    assert (change.figure, change.old, change.new) == ("peak memory", memory.total_bytes, memory.total_bytes)


def test_malis_memory_is_counted_once_in_a_run_that_was_killed(tiny_bundle, rig, during_runs):
    phone = rig.phone()
    phone.write("/rig/dumpsys/gpu", GPU_MEMORY)
    phone.write("/dev/mali0", "")
    during_runs(phone, lambda: phone.runners("work")[0].kill(), {1})
    (result,) = bench(tiny_bundle, **QUICK)
    assert (result.status, result.memory.gpu_bytes) == ("error", 10_000_000)
    assert result.memory.total_bytes == result.memory.peak_bytes
