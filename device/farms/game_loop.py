"""A suite on Firebase Test Lab, as a Game Loop test: the files to upload, and the folder that comes back."""

import json
import os
import re
import threading
import zipfile
from importlib import resources
from pathlib import Path

from mobilize.base.outputs import begins_with, free_name, is_own, keeping, require_writable
from mobilize.device.benchmarking.in_app.plan import PLAN_PATH, Plan, make_plan, plan_for_app, unrecorded
from mobilize.device.benchmarking.in_app.record import DamagedRecordError, RecordReader
from mobilize.device.benchmarking.in_app.run import AppBuilder
from mobilize.device.benchmarking.jobs import Planner
from mobilize.device.benchmarking.run import conclude, left_out
from mobilize.device.farms.budgets import apply_budgets, plan_suite, read_baselines
from mobilize.device.farms.suite import Suite
from mobilize.device.results.files import write_file
from mobilize.device.results.folder import holding, make_output_folder
from mobilize.device.results.result import Energy, Result
from mobilize.device.targets.phone import MODELS
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress
from mobilize.tasks.scorer import Scorer

ABI = "arm64-v8a"
LIMIT_S = 45 * 60  # Test Lab ends a test after this long
MAX_RECORD_BYTES = 200_000_000  # 45 minutes take about 15 MB
ARGUMENTS = "test-lab.yml"
GROUP = "mobilize"
NO_METER = Energy(unknown="Test Lab's phones are on chargers, and give no link to their meters. Measure through adb.")
RECORDS = "results_scenario_1.json"
# Test Lab names a device's folder MODEL-VERSION-LOCALE-ORIENTATION, with a suffix for a rerun.
DEVICE_FOLDER = re.compile(r".+-\d+-\w+-(portrait|landscape|default)([-_]rerun_\d+)?")


def _is_the_app(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as apk:
            return any(name.endswith("/libbenchmark_jni.so") for name in apk.namelist())
    except zipfile.BadZipFile:
        return False


UPLOADS = {
    "benchmark.apk": _is_the_app,
    "plan.json": begins_with(rb'\{\s*"schema": ?\d+,\s*"id": ?"\w+",\s*"runtimes"'),
    ARGUMENTS: begins_with(rb"# Arguments for `gcloud .*`mobilize farm SUITE --test-lab`"),
}


def prepare_test_lab(
    suite: str | os.PathLike[str], app: AppBuilder, *, out: str | os.PathLike[str], progress: Progress = SILENT
) -> Path:
    """Write the app, the suite's plan and gcloud's arguments to `out`. Returns the file of arguments.

    `app` is `mobilize.android_demo.benchmark_apk`. Earlier ones of those files are kept under `earlier/`.
    """
    path, folder = Path(suite), Path(out)
    read = Suite.read({}, path)
    read_baselines(read, path.parent, folder)  # reports a missing baseline before the phones have run
    cases = plan_suite(read, path.parent, progress, in_app=True)
    if (seconds := read.sustain * sum(not case.skipped for case in cases)) >= LIMIT_S:
        raise BadInputError(
            f"The sustained runs of {path} take {seconds / 60:.0f} minutes, and Test Lab ends a test after "
            f"{LIMIT_S // 60}. Shorten `sustain`, or split the suite."
        )
    for key, instead in {"devices": "Give gcloud --device.", "system_trace": "It needs adb."}.items():
        if getattr(read, key):
            progress.note(f"`{key}` has no effect on Test Lab. {instead}")
    make_output_folder(folder)
    for name, sign in UPLOADS.items():
        require_writable(folder / name, sign, "--out")
    built = app(ABI, progress)
    bundles = {}
    planned = []
    for case in cases:
        planned.append(own := case.without_jobs(NO_METER if read.measures_energy(on_phone=True) else None))
        if case.bundle and not case.skipped:
            own.path = f"{MODELS}/{case.model.sha256[:16]}.litertlm"
            own.warnings = left_out(read, case.setup)
            plan_for_app(own, Planner(case.bundle, case.tasks, read, progress, threading.Event()))
            bundles[own.path] = case.path
    with holding(folder, progress):
        earlier = [folder / name for name, sign in UPLOADS.items() if is_own(folder / name, sign)]
        apk, plan, arguments = (free_name(folder / name, sign, progress) for name, sign in UPLOADS.items())
        with keeping(folder, earlier, progress):
            write_file(apk, built.read_bytes())
            write_file(plan, make_plan(planned, read).model_dump_json(indent=1).encode())
            write_file(arguments, _arguments(apk, {PLAN_PATH: plan} | bundles).encode())
    return arguments


def _arguments(apk: Path, files: dict[str, Path]) -> str:
    """Write gcloud's file of arguments. `files` has each file to upload, by its path on the phone."""
    lines = [
        f"  app: {_yaml(apk)}",
        "  other-files:",
        *(f"    {there}: {_yaml(here)}" for there, here in files.items()),
    ]
    fixed = resources.files("mobilize.configs").joinpath("farm/firebase-test-lab.yml").read_text("utf-8")
    return "\n".join([fixed.rstrip(), *lines, ""])


def _yaml(path: Path) -> str:
    """A path as a YAML string. It is made absolute, because gcloud may be run from another folder."""
    return '"' + re.sub(r"[^ !#-\[\]-~]", lambda char: f"\\U{ord(char[0]):08x}", str(path.absolute())) + '"'


def is_from_test_lab(path: Path) -> bool:
    return path.name == RECORDS or (path.is_dir() and not (path / "result.json").exists() and bool(_devices(path)))


def read_test_lab(
    folder: str | os.PathLike[str],
    suite: str | os.PathLike[str] | None = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    out: Path | None = None,
    progress: Progress = SILENT,
) -> list[Result]:
    """The results in a folder from Test Lab. With the `suite` that was run, they are checked against its budgets.

    A device that returned nothing, or that ran out of time, has results whose status is "error". `baseline`
    replaces the suite's own. `out` is where the caller will write the report, and is refused if it holds the baseline.
    """
    if baseline is not None and suite is None:
        raise BadInputError("A baseline needs the suite that was run. Give `suite` too.")
    folder = Path(folder)
    read = None if suite is None else Suite.read({}, Path(suite))
    scorer = Scorer(read.tasks_scorer) if read and read.tasks and read.tasks_scorer else None
    returned = [_read(serial, record, scorer) for serial, record in _devices(folder)]
    readers = [reader for reader, _ in returned]
    plans = {reader.plan.id: reader.plan for reader in readers if reader.plan}
    if not plans:
        why = next((f"{reader.serial}: {reader.error}" for reader in readers if reader.error), None)
        raise BadInputError(
            f"{folder} holds no measurements. {why or f'No device has left a {RECORDS}; its logcat may say why.'}"
        )
    if len(plans) > 1 or len({reader.serial for reader in readers}) < len(readers):
        raise BadInputError(f"{folder} holds more than one run of Test Lab. Download each to a folder of its own.")
    (plan,) = plans.values()
    results = []
    for reader, measured in returned:
        nothing = f"Test Lab returned no measurements from {reader.serial}. Its logcat may say why."
        results += measured or [case.blank_result(reader.device, reader.error or nothing) for case in plan.cases]
    for result in results:
        if not result.skipped:
            conclude(result)
    if suite is not None and read:
        _require_same(plan, read, Path(suite), folder, progress)
        read, home = (read, Path(suite).parent) if baseline is None else (read.against(Path(baseline)), Path())
        apply_budgets(results, read, read_baselines(read, home, out or folder), progress)
    return results


def _devices(path: Path) -> list[tuple[str, Path | None]]:
    """The name of each device's folder, and its record."""
    records = [path] if path.is_file() else sorted(path.rglob(RECORDS))
    homes = {record: record.absolute().parents[record.parent.name == "game_loop_results"] for record in records}
    named = (each.absolute() for each in path.rglob("*") if each.is_dir() and DEVICE_FOLDER.fullmatch(each.name))
    empty = [home for home in named if not any(record.absolute().is_relative_to(home) for record in records)]
    found = [*((home.name, record) for record, home in homes.items()), *((home.name, None) for home in empty)]
    return sorted(found, key=lambda device: device[0])


def _read(serial: str, record: Path | None, scorer: Scorer | None) -> tuple[RecordReader, list[Result]]:
    reader = RecordReader(os.fsencode(serial).decode(errors="replace"), scorer)
    if record is None:
        return reader, []
    try:
        if record.stat().st_size > MAX_RECORD_BYTES:
            raise BadInputError(f"{record} is larger than 200 MB, the limit for the app's record.")
        with record.open("rb") as lines:
            for line in lines:
                if line.strip() and (line.endswith(b"\n") or _is_whole(line)):
                    reader.feed(line)
        return reader, reader.results(
            "The app's record ends before this was measured: Test Lab's time ran out, or Android ended the app."
        )
    except OSError as error:
        raise BadInputError(f"Can't read {record}: {error.strerror}. Download it again.") from error
    except DamagedRecordError as error:
        raise BadInputError(f"Can't read {record}. {error}") from error


def _is_whole(last_line: bytes) -> bool:
    """Whether a last line without a newline is complete. Android may have ended the app in the middle of it."""
    try:
        return isinstance(json.loads(last_line), dict)
    except (ValueError, RecursionError):
        return False


def _require_same(plan: Plan, suite: Suite, path: Path, folder: Path, progress: Progress) -> None:
    """Refuse a suite whose bundles or settings aren't those of the plan. Its budgets may have changed."""
    cases = plan_suite(suite, path.parent, progress, in_app=True)
    now = unrecorded(suite)
    changed = {
        "bundles": {case.model.sha256 for case in cases} != {case.model.sha256 for case in plan.cases},
        "settings": [case.setup for case in cases] != [case.setup for case in plan.cases]
        or now | plan.settings != now,  # a plan of version 0.2.0 has fewer settings
    }
    if what := next((what for what, differs in changed.items() if differs), None):
        raise BadInputError(f"{folder} was measured with other {what} than those of {path}. Run the suite again.")
