"""`mobilize farm`: a suite on many devices at once. A failure on one device never stops the others."""

import json
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from mobilize.base.native import RUNTIME_VERSION
from mobilize.catalog import FILE as CATALOG
from mobilize.device.benchmarking.in_app.run import AppBuilder
from mobilize.device.benchmarking.run import BenchCase, run_case, running_order
from mobilize.device.farms.budgets import apply_budgets, plan_suite, read_baselines
from mobilize.device.farms.choice import rank
from mobilize.device.farms.screening import clear_misses, screen
from mobilize.device.farms.suite import Suite, matches
from mobilize.device.results.files import read_results, write_file, write_results
from mobilize.device.results.folder import (
    JUNIT,
    REPORT,
    STATE,
    earlier_results,
    files_of,
    holding,
    making_way,
    require_room,
    saved_result,
)
from mobilize.device.results.report import tables, write_attachments, write_files
from mobilize.device.results.result import DeviceInfo, Energy, Result
from mobilize.device.targets.discovery import connect, distinct_devices, no_device
from mobilize.device.transport.android import is_address
from mobilize.device.transport.local import LOCAL
from mobilize.errors import BadInputError, MobilizeError
from mobilize.progress import SILENT, Advance, Progress
from mobilize.tasks.answers import SCORING

STATE_SCHEMA = 1
FILES = (STATE, JUNIT, *REPORT)

log = logging.getLogger(__name__)


def farm(
    suite: str | os.PathLike[str],
    devices: Sequence[str] = (),
    *,
    out: str | os.PathLike[str],
    resume: bool = False,
    baseline: str | os.PathLike[str] | None = None,
    in_app: AppBuilder | None = None,
    choose: bool = False,
    progress: Progress = SILENT,
) -> list[Result]:
    """Run a suite, and write junit.xml, the report and each run's results to `out`.

    `devices` and `baseline` replace the suite's own. With `resume`, results that are in `out` already are not
    measured again. Whatever a run replaces there is kept under `earlier/`. `in_app` is as in `bench`.
    With `choose`, each result gets a `standing`, hopeless ones are dropped early, and catalog.json is written.
    """
    path, folder = Path(suite), Path(out)
    read = Suite.read({}, path)
    if baseline is not None:
        read = read.against(Path(baseline))
    baselines = read_baselines(read, path.parent if baseline is None else Path(), folder)
    cases = plan_suite(read, path.parent, progress, in_app is not None)
    files = [*FILES, *[CATALOG] * choose]
    require_room(folder, files)
    with holding(folder, progress):
        earlier = _earlier_devices(folder, read) if resume else []
        named = [devices] if isinstance(devices, str) else devices
        serials = _serials([*earlier, *named] or read.devices)
        run = _FarmRun(read, cases, serials, folder, progress, in_app, bool(earlier), choose)
        require_room(folder, files, run.stems.values())
        # The earlier report is removed even on resuming. If this run is cut short, CI must not find the old verdict.
        stale = files_of(folder, run.unmeasured) | {folder / name for name in (JUNIT, CATALOG, *REPORT)}
        stems = [*run.stems.values(), *tables.file_stems(earlier_results(folder))]
        with making_way(folder, stems, lambda file: bool(earlier) and file not in stale, progress):
            state = {"schema": STATE_SCHEMA, "devices": serials, "settings": _measured_with(read)}
            write_file(folder / STATE, json.dumps(state, indent=1).encode())
            results = run.run()
            apply_budgets(results, read, baselines, progress)
            if choose:
                rank(results, read.goal)
            with progress.task("report"):
                write_files(results, folder, progress, junit=True)
    return results


def _serials(wanted: Sequence[str]) -> list[str]:
    """Expand names and globs to serials. A name that matches nothing is kept, and reported as an absent device."""
    wanted = wanted or [serial for serial in [os.environ.get("ANDROID_SERIAL")] if serial]
    direct = [name.lower() == LOCAL or (is_address(name) and not set(name) & set("*?")) for name in wanted]
    attached = [] if wanted and all(direct) else distinct_devices()
    if not (wanted or attached):
        raise no_device()
    serials = [] if wanted else [device.serial for device in attached]
    for name, is_direct in zip(wanted, direct, strict=True):
        found = [] if is_direct else [d.serial for d in attached if matches(name, [d.serial, d.model])]
        serials += found or [LOCAL if name.lower() == LOCAL else name]
    return list(dict.fromkeys(serials))


def _measured_with(suite: Suite) -> dict[str, object]:
    """The settings that affect a run and that its results don't record. Budgets may change between runs."""
    keys = {"devices", "repeats", "sustain", "think", "think_budget", "check", "system_trace"}
    return suite.model_dump(mode="json", include=keys) | {"draft_prompts": suite.real_prompts(by_default=True)}


def _earlier_devices(folder: Path, suite: Suite) -> list[str]:
    """The devices of the run that is resumed, so that one that has been unplugged since is reported as absent."""
    file = folder / STATE
    if not file.exists():
        return []
    try:
        state = json.loads(file.read_bytes())
        now = _measured_with(suite)
        earlier = {"draft_prompts": now["draft_prompts"]} | state["settings"]  # version 0.1.0 had no such setting
        changed = [key for key, value in now.items() if earlier[key] != value]
        if state["schema"] == STATE_SCHEMA and not changed:
            return [str(serial) for serial in state["devices"]]
        problem = f"was measured with another `{changed[0]}`" if changed else "is from another version of mobilize"
    except (ValueError, KeyError, TypeError, RecursionError):
        problem = f"has a damaged {STATE}"
    raise BadInputError(f"The run in {folder} {problem}. Leave out --resume, or choose another --out.")


def _lacks_figures(result: Result, suite: Suite, guesses: bool) -> bool:
    """Whether a saved result lacks something that the suite needs now, as when a budget has been added."""
    energy = result.energy or Energy()
    return bool(
        (suite.real_prompts(guesses) and not result.real_prompts)
        or (suite.needs_energy and not energy.source)
        or (suite.limits("min_replies_per_percent") and not energy.battery_j)
        or result.lacks_task_times
    )


class _NotesOnly(Progress):
    """Passes on a device's notes and hides its progress bars, because a terminal shows one bar at a time."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def note(self, message: str) -> None:
        self._progress.note(message)


class _FarmRun:
    def __init__(
        self,
        settings: Suite,
        cases: list[BenchCase],
        serials: list[str],
        out: Path,
        progress: Progress,
        in_app: AppBuilder | None,
        resume: bool,
        choose: bool,
    ):
        self.settings, self.cases, self.serials, self.out, self.progress = settings, cases, serials, out, progress
        self.in_app = in_app
        self.choose = choose
        self.interrupted = threading.Event()
        slots = [(serial, index) for serial in serials for index in range(len(cases))]
        blanks = [cases[index].blank_result(DeviceInfo(serial=serial)) for serial, index in slots]
        self.stems = dict(zip(slots, tables.file_stems(blanks), strict=True))
        self.saved = {slot: result for slot in slots if resume and (result := self._saved_result(*slot))}
        self.unmeasured = [stem for slot, stem in self.stems.items() if slot not in self.saved]

    def run(self) -> list[Result]:
        with self.progress.task("farm", len(self.stems)) as advance, ThreadPoolExecutor(len(self.serials)) as pool:
            try:
                futures = [pool.submit(self._run_device, serial, advance) for serial in self.serials]
                while wait(futures, timeout=0.5).not_done:  # on Windows, Ctrl-C can't interrupt an endless wait
                    pass
            except BaseException:
                self.interrupted.set()
                raise
        return [result for future in futures for result in future.result()]

    def _run_device(self, serial: str, advance: Advance) -> list[Result]:
        results = {index: kept for (own, index), kept in self.saved.items() if own == serial}
        advance(len(results))
        info = next((kept.device for kept in results.values()), DeviceInfo(serial=serial))
        notes = _NotesOnly(self.progress)

        def finish(index: int, result: Result) -> None:
            results[index] = result
            write_attachments(result, self.out, self.stems[serial, index])
            write_results([result], saved_result(self.out, self.stems[serial, index]).parent)
            advance(1)

        if left := [index for index in running_order(self.cases) if index not in results]:
            try:
                reconnect_s = self.settings.reconnect
                with connect(serial, progress=notes, reconnect_s=reconnect_s, interrupted=self.interrupted) as device:
                    info = device.describe()
                    for index in left:
                        device.transport.pause(0)
                        case = self.cases[index]
                        earlier = results.values()
                        finish(
                            index,
                            run_case(case, device, info, self.settings, notes, earlier, self.in_app, self._screen),
                        )
            except Exception as error:  # even a bug that one phone triggers must not lose the others' results
                log.debug("%s", serial, exc_info=True)
                why = (
                    str(error) if isinstance(error, MobilizeError) else f"Unexpected {error!r}. --verbose shows where."
                )
                for index in set(left) - set(results):
                    finish(index, self.cases[index].blank_result(info, why))
        return [results[index] for index in sorted(results)]

    def _screen(self, result: Result) -> None:
        if self.choose and not result.model.is_gguf:
            screen(self.settings, result)

    def _saved_result(self, serial: str, index: int) -> Result | None:
        """The result that an earlier run saved for this device and case, if it finished and is still valid."""
        case = self.cases[index]
        with suppress(BadInputError):
            result = read_results(saved_result(self.out, self.stems[serial, index]))[0]
            scoring = result.accuracy.scoring if result.accuracy else SCORING
            runtime = result.runtime
            if runtime and runtime.name == "LiteRT-LM" and runtime.version != RUNTIME_VERSION:
                return None
            if result.dropped and not (self.choose and clear_misses(result, self.settings)):
                return None
            if case.bundle and not result.dropped and _lacks_figures(result, self.settings, case.bundle.guesses):
                return None
            if result.dropped and result.energy and result.energy.unknown and self.settings.needs_energy:
                return None
            result.model.cache_bytes = case.model.cache_bytes  # which early results lack
            if (result.model, result.setup, result.error, scoring) == (case.model, case.setup, None, SCORING):
                return result
        return None
