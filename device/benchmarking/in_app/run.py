"""`mobilize bench --in-app`: installs the app, gives it a plan of one case, starts it, and follows its record."""

import posixpath
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.bundle.reader import Bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.device.benchmarking import energy
from mobilize.device.benchmarking.case import Case
from mobilize.device.benchmarking.in_app.plan import PLAN_PATH, Plan, make_plan, plan_for_app
from mobilize.device.benchmarking.in_app.record import RecordReader
from mobilize.device.benchmarking.jobs import DroppedError, Planner
from mobilize.device.benchmarking.pace import Pace, announcement
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.benchmarking.system_trace import system_trace
from mobilize.device.results.result import Result
from mobilize.device.targets import apps
from mobilize.device.targets.base import Device
from mobilize.device.targets.phone import Phone
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import Progress

AppBuilder = Callable[[str, Progress], Path]  # gives the benchmark's APK for an ABI

PACKAGE = "mobilize.chat.benchmark"
ACTIVITY = f"{PACKAGE}.BenchmarkActivity"
RECORD_PATH = f"/sdcard/Android/media/{PACKAGE}/record.json"
POLL_S = 2.0  # each poll starts a shell on the phone
SILENCE_S = 90.0  # the app writes at least every five seconds


def require_phone(device: Device) -> Phone:
    if not isinstance(device, Phone):
        raise BadInputError("An Android app can't run on this computer. Give a phone as --device, or drop --in-app.")
    return device


def measure_in_app(app: AppBuilder, case: Case, planner: Planner, blank: Result, device: Device) -> Result:
    """Measure a case. A failure after the app has started is the result's error, and is not raised."""
    bundle, settings, progress = planner.bundle, planner.settings, planner.progress
    phone = require_phone(device)
    link = phone.transport
    _install(phone, app(phone.require_supported(), progress), progress)
    spare = cache_bytes(bundle, blank.setup.backend)
    case.path = phone.place(bundle.path, blank.model.sha256, progress, spare).path
    plan = make_plan([plan_for_app(case, planner)], settings)
    reader = RecordReader(phone.serial, planner.tasks.scorer)
    error = ""
    is_dropped = False
    phone.require_room(spare, f"the weight cache of {bundle.path.name}")
    link.write(PLAN_PATH, plan.model_dump_json().encode())
    for file in (case.path, PLAN_PATH):
        apps.let_apps_read(phone, file)
    link.remove(RECORD_PATH)
    try:
        with (
            system_trace(phone, blank) if settings.system_trace else nullcontext(),
            energy.measuring(planner.meter, phone, lambda: reader.clock),
        ):
            apps.start(phone, PACKAGE, ACTIVITY)
            _follow(phone, reader, plan, planner)
    except PlatformError as failure:
        error = str(failure)
    except DroppedError:
        is_dropped = True
    finally:
        with suppress(PlatformError):  # on a lost phone, the app finishes and deletes its weight cache
            link.shell(f"am force-stop {PACKAGE}; pm clear {PACKAGE}; rm -rf {posixpath.dirname(PLAN_PATH)}")
    if not reader.plan or reader.plan.id != plan.id:
        raise PlatformError(error or str(reader.error))
    (result,) = reader.results(error or "The app ended before this was measured.")
    if is_dropped:
        result.error, result.dropped = None, True
    result.device, result.system_trace = blank.device, blank.system_trace
    result.runtime = plan.runtimes[phone.require_supported()]
    result.warnings[:0] = blank.warnings
    return result


def _install(phone: Phone, apk: Path, progress: Progress) -> None:
    sha256 = sha256_file(apk)
    there = phone.transport.shell(f'apk=$(pm path {PACKAGE}) && sha256sum < "${{apk#package:}}"')
    if not there.text.startswith(sha256):
        phone.transport.shell(f"pm uninstall {PACKAGE}")  # it may be another computer's, signed with another key
        phone.require_room(2 * apk.stat().st_size, "the app")
        apps.install(phone, PACKAGE, apk, sha256, progress)


def estimate(reader: RecordReader, bundle: Bundle, settings: BenchSettings) -> str | None:
    """Say how long the rest will take. None until the timed runs have gone far enough to tell."""
    running = reader.running
    if not (running and running.job.runs and (begun := running.actions[2:])):  # after the load and the warm-up
        return None
    pace = Pace.after_warm_up(running, running.job.runs, bundle)
    pace.take([event for action, events in begun if action.name == "run" for event in events])
    return announcement(pace, running, settings) if pace.can_announce else None


def _follow(phone: Phone, reader: RecordReader, plan: Plan, planner: Planner) -> None:
    """Feed the record to `reader` as it grows, and show each job as a task, until the app has ended."""
    progress = planner.progress
    offset = 0
    heard = time.monotonic()
    announced = False
    while not reader.ended:
        if reader.running:
            planner.screen(reader.running.result)
        with progress.task(doing := reader.doing):
            while not reader.ended and reader.doing == doing:
                phone.transport.pause(POLL_S)
                *lines, _ = phone.transport.read(RECORD_PATH, offset).split(b"\n")  # the last may still be arriving
                for line in lines:
                    reader.feed(line)
                    offset += len(line) + 1
                    heard = time.monotonic()
                    if reader.plan and reader.plan.id != plan.id:
                        raise PlatformError(f"The app's record on {phone.serial} is from another run. Run this again.")
                    if not announced and (message := estimate(reader, planner.bundle, planner.settings)):
                        progress.announce(message)
                        announced = True
                if time.monotonic() - heard > SILENCE_S:
                    raise PlatformError(_silence(phone.serial, started=bool(offset)))


def _silence(serial: str, started: bool) -> str:
    if started:
        return (
            f"The app on {serial} stopped without a word: it was closed, Android ended it for lack of memory, or the "
            "phone restarted."
        )
    return (
        f"The app on {serial} wrote nothing to {RECORD_PATH}. Unlock the phone as its first user, and allow any "
        "prompt on its screen."
    )
