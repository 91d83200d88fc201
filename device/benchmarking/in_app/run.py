"""`mobilize bench --in-app`: installs the app, gives it a plan of one case, starts it, and follows its record."""

import posixpath
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.bundle.reader import Bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.device.benchmarking.accuracy import Tasks
from mobilize.device.benchmarking.in_app.plan import PLAN_PATH, Case, Plan, make_plan, plan_case
from mobilize.device.benchmarking.in_app.record import RecordReader
from mobilize.device.benchmarking.measurement import THINKING_PROMPTS
from mobilize.device.benchmarking.pace import Pace, Timing, announcement, attention_tokens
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


def measure_in_app(
    app: AppBuilder,
    bundle: Bundle,
    tasks: Tasks,
    blank: Result,
    device: Device,
    settings: BenchSettings,
    progress: Progress,
) -> Result:
    """A failure after the app has started is the result's error, with what was measured until then."""
    phone = require_phone(device)
    _install(phone, app(phone.require_supported(), progress), progress)
    link, spare = phone.transport, cache_bytes(bundle, blank.setup.backend)
    path = phone.place(bundle.path, blank.model.sha256, progress, spare).path
    case = plan_case(bundle, path, blank.model, blank.setup, tasks, settings, progress, link.interrupted)
    plan, reader, error = make_plan([case], settings), RecordReader(phone.serial), ""
    phone.require_room(spare, f"the weight cache of {bundle.path.name}")
    link.write(PLAN_PATH, plan.model_dump_json().encode())
    for file in (path, PLAN_PATH):
        apps.let_apps_read(phone, file)
    link.remove(RECORD_PATH)
    try:
        with system_trace(phone, blank) if settings.system_trace else nullcontext():
            apps.start(phone, PACKAGE, ACTIVITY)
            _follow(phone, reader, plan, progress, partial(_estimate, reader, case, bundle, settings))
    except PlatformError as failure:
        error = str(failure)
    finally:
        with suppress(PlatformError):  # on a lost phone, the app finishes and deletes its weight cache
            link.shell(f"am force-stop {PACKAGE}; pm clear {PACKAGE}; rm -rf {posixpath.dirname(PLAN_PATH)}")
    if not reader.plan or reader.plan.id != plan.id:
        raise PlatformError(error or str(reader.error))
    (result,) = reader.results(error or "The app ended before this was measured.")
    result.device, result.system_trace = blank.device, blank.system_trace
    result.runtime, result.warnings = plan.runtimes[phone.require_supported()], result.warnings + blank.warnings
    return result


def _install(phone: Phone, apk: Path, progress: Progress) -> None:
    sha256 = sha256_file(apk)
    there = phone.transport.shell(f'apk=$(pm path {PACKAGE}) && sha256sum < "${{apk#package:}}"')
    if not there.text.startswith(sha256):
        phone.transport.shell(f"pm uninstall {PACKAGE}")  # it may be another computer's, signed with another key
        phone.require_room(2 * apk.stat().st_size, "the app")
        apps.install(phone, PACKAGE, apk, sha256, progress)


def _estimate(reader: RecordReader, case: Case, bundle: Bundle, settings: BenchSettings) -> str | None:
    """How long the rest will take, once the timed runs have gone far enough to tell."""
    actions = reader.actions if reader.doing == "timed runs" else []
    if len(actions) < 3:
        return None
    (_, load), (warm_up, events), *runs = actions
    prompts = [prompt for prompt in case.setup.prompts for _ in range(settings.repeats)]
    pace = Pace(prompts, settings.decode, Timing.of(warm_up.prompt, events), attention_tokens(bundle))
    pace.take([event for action, events in runs if action.name == "run" for event in events])
    if not pace.can_announce:
        return None
    later_jobs = len(case.jobs) - 1 - [job.name for job in case.jobs].index("timed runs")
    loads_s = later_jobs * (load[-1]["us"] - load[0]["us"]) / 1e6
    return announcement(pace.seconds_left, loads_s, len(THINKING_PROMPTS), len(case.expected), settings)


def _follow(
    phone: Phone, reader: RecordReader, plan: Plan, progress: Progress, estimate: Callable[[], str | None]
) -> None:
    offset, heard, announced = 0, time.monotonic(), False
    while not reader.ended:
        with progress.task(doing := reader.doing):
            while not reader.ended and reader.doing == doing:
                phone.transport.pause(POLL_S)
                *lines, _ = phone.transport.read(RECORD_PATH, offset).split(b"\n")  # the last may still be arriving
                for line in lines:
                    reader.feed(line)
                    offset, heard = offset + len(line) + 1, time.monotonic()
                    if reader.plan and reader.plan.id != plan.id:
                        raise PlatformError(f"The app's record on {phone.serial} is from another run. Run this again.")
                    if not announced and (message := estimate()):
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
