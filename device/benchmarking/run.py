"""`mobilize bench`: lists the cases (a model with a backend and a thread count), and runs each."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from mobilize.base.gpu_fallbacks import broken_kernel
from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.bundle.integrity import verified_sha256
from mobilize.bundle.locate import locate
from mobilize.bundle.reader import QUIET_TOKENS, Bundle, read_bundle
from mobilize.caches.weights_size import cache_bytes, largest_cache_bytes
from mobilize.device.benchmarking import accuracy
from mobilize.device.benchmarking.case import Case
from mobilize.device.benchmarking.in_app.run import AppBuilder, measure_in_app, require_phone
from mobilize.device.benchmarking.jobs import DroppedError, Planner, Screen, add_jobs
from mobilize.device.benchmarking.keywords import BenchKeywords
from mobilize.device.benchmarking.llama_bench import measure_gguf
from mobilize.device.benchmarking.meter import UnknownEnergyError, find_source
from mobilize.device.benchmarking.recorder import STAY_AWAKE, Recorder
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.benchmarking.shell import Shell
from mobilize.device.results.files import write_results
from mobilize.device.results.folder import REPORT, require_room
from mobilize.device.results.report import replace_report, tables
from mobilize.device.results.result import DeviceInfo, Energy, ModelInfo, Result, Setup
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import is_the_models_fault
from mobilize.device.targets.base import Device
from mobilize.device.targets.discovery import using
from mobilize.device.targets.models import is_gguf
from mobilize.device.targets.readings import find_fallbacks
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import SILENT, Progress

SHOWN_FRAMES = 4  # the lines of a backtrace that an error shows. The result has all of them.
DISTURBANCES = {
    "suspended": "the device was suspended",
    "screen off": "the screen went off",
    "app hidden": "the app left the screen",
    "runner vanished": "the runner vanished, as it does when adbd restarts",
}


@dataclass(frozen=True)
class BenchCase:
    path: Path
    bundle: Bundle | None  # None for a GGUF
    model: ModelInfo
    setup: Setup
    skipped: str | None
    tasks: accuracy.Tasks

    def without_jobs(self, energy: Energy | None = None) -> Case:
        """A new `Case`, to which one device's jobs can be added."""
        return Case(model=self.model, setup=self.setup, skipped=self.skipped, energy=energy)

    def blank_result(self, device: DeviceInfo, error: str | None = None) -> Result:
        return self.without_jobs().blank_result(device, error)


def bench(
    models: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    device: Device | str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | Path | None = None,
    in_app: AppBuilder | None = None,
    progress: Progress = SILENT,
    **settings: Unpack[BenchKeywords],
) -> list[Result]:
    """Push and measure bundles, and GGUFs beside them, on one device. With no phone attached, on this computer.

    `settings` are the flags of `mobilize bench`, such as `prompts=[256, "full"]`. There is a result for each model,
    backend and thread count. A run that can't finish has the status "error", and keeps what it had measured.
    With `out`, the results, traces and report are written there, even after an interruption. A run that is
    there already is kept under `earlier/`.
    With `in_app=mobilize.android_demo.benchmark_apk`, the model runs inside an app and not in a shell process.
    """
    chosen = BenchSettings.read(settings, config)
    named = [models] if isinstance(models, str | os.PathLike) else models
    cases = plan_cases(named, chosen, progress, in_app is not None)
    folder = None if out is None else Path(out)
    if folder:
        require_room(folder, REPORT)
    results: dict[int, Result] = {}
    unfinished = folder and folder / f"unfinished-{secrets.token_hex(4)}"  # in case this is killed before its report
    try:
        with using(device, progress, or_local=not in_app, reconnect_s=chosen.reconnect) as held:
            info = (require_phone(held) if in_app else held).describe()
            if folder:  # the names of logs and traces have the serial in them
                require_room(folder, REPORT, tables.file_stems([case.blank_result(info) for case in cases]))
            for number, index in enumerate(running_order(cases), 1):
                if len(cases) > 1 and not cases[index].skipped:
                    progress.announce(f"{number} of {len(cases)}: {cases[index].blank_result(info).name}")
                results[index] = run_case(cases[index], held, info, chosen, progress, results.values(), in_app)
                if unfinished:
                    write_results(_with_the_rest(results, cases, info), unfinished)
    finally:
        if folder and any(not result.skipped for result in results.values()):
            with progress.task("report"):
                replace_report(_with_the_rest(results, cases, info), folder, progress)
        if unfinished:
            shutil.rmtree(unfinished, ignore_errors=True)
    return [results[index] for index in sorted(results)]


def _with_the_rest(results: dict[int, Result], cases: Sequence[BenchCase], info: DeviceInfo) -> list[Result]:
    """A result for every case, with an error for each that hasn't been measured."""
    stopped = "The run was stopped before this was measured."
    return [results.get(index) or case.blank_result(info, stopped) for index, case in enumerate(cases)]


def running_order(cases: Sequence[BenchCase]) -> list[int]:
    """The cases' indexes in the order to run them. GGUFs come last, because they get the cores that a bundle ran on."""
    return sorted(range(len(cases)), key=lambda index: cases[index].model.is_gguf)


def plan_cases(
    models: Sequence[str | os.PathLike[str]],
    settings: BenchSettings,
    progress: Progress,
    in_app: bool = False,
    home: Path = Path(),
) -> list[BenchCase]:
    """Every case to run. Bad input is refused here, before a device is used. Relative paths start at `home`."""
    names = dict(locate(model, progress, home, or_gguf=True) for model in models)
    bundles = {path: None if is_gguf(path) else read_bundle(path) for path in names}
    if not bundles:
        raise BadInputError("There is no model to measure. Give a .litertlm file.")
    if None in bundles.values() and in_app:
        raise BadInputError("A GGUF can't be measured inside the app. Measure it in a run of its own.")
    if None in bundles.values() and not (settings.llama_bench and settings.llama_bench.is_file()):
        problem = f"{settings.llama_bench} is not a file" if settings.llama_bench else "A GGUF needs llama-bench"
        raise BadInputError(f"{problem}. Give --llama-bench the path of one that is built for the device.")
    for read in filter(None, bundles.values()):
        read.require_loadable_name()
    for note in _unused_settings(settings, list(bundles.values()), in_app):
        progress.note(note)
    first_context = next((bundle.context for bundle in bundles.values() if bundle), None)
    setups = {path: _setups(path, bundle, settings, first_context) for path, bundle in bundles.items()}
    tasks, task_setup = accuracy.planned(settings, filter(None, bundles.values()), progress)

    cases = []
    for path, bundle in bundles.items():
        sha256 = verified_sha256(bundle or path, progress)
        if bundle and in_app:
            accuracy.require_shown(bundle, tasks, progress)
        # The predicted peak holds only for the cap that the bundle was exported with.
        manifest = bundle.manifest if bundle and settings.ctx in (None, bundle.context) else None
        model = ModelInfo(
            name=os.fsencode(_name(names[path], names.values())).decode(errors="replace"),
            format="litertlm" if bundle else "gguf",
            size_bytes=path.stat().st_size,
            sha256=sha256,
            predicted_peak_bytes=getattr(manifest, "predicted_peak_bytes", None),
            cache_bytes=largest_cache_bytes(bundle) if bundle else None,
        )
        for setup, skipped in setups[path]:
            setup.process = "app" if in_app else "shell"
            setup.tasks = task_setup if bundle else None
            cases.append(BenchCase(path, bundle, model, setup, skipped, tasks))
    if all(case.skipped for case in cases):
        raise BadInputError(str(cases[0].skipped))
    return cases


def _unused_settings(settings: BenchSettings, bundles: Sequence[Bundle | None], in_app: bool) -> list[str]:
    gguf = None in bundles
    only_gguf = not any(bundles)
    unused = {
        "--think-budget needs --think": "think_budget" in settings.model_fields_set and not settings.think,
        "A setting for the tasks needs --tasks": not settings.tasks
        and any(key.startswith("tasks_") for key in settings.model_fields_set),
        "--tasks is not for GGUFs": settings.tasks and only_gguf,
        "--draft-prompts is not for GGUFs": settings.draft_prompts and only_gguf,
        "--threads is for the CPU": settings.threads and set(settings.backends) == {"gpu"},
        "--llama-bench is for GGUFs": settings.llama_bench and not gguf,
        "--sustain is not for GGUFs": settings.sustain and only_gguf,
        "--energy is not for GGUFs": settings.energy and only_gguf,
        "--think is not for GGUFs": settings.think and only_gguf,
        "--system-trace is not for GGUFs": settings.system_trace and only_gguf,
    }
    return [f"{reason}, so it has no effect here." for reason, applies in unused.items() if applies]


def _name(path: Path, paths: Iterable[Path]) -> str:
    """The file's name, with as many parent folders as it takes to make it unique."""
    own = path.absolute().parts
    others = [other.absolute().parts for other in paths if other != path]
    for depth in range(1, len(own) + 1):
        if all(other[-depth:] != own[-depth:] for other in others):
            return Path(*own[-depth:]).as_posix()
    raise BadInputError(f"{path} is given twice. Leave one out.")


def _setups(
    path: Path, bundle: Bundle | None, settings: BenchSettings, first_context: int | None
) -> list[tuple[Setup, str | None]]:
    """A model's setup for each backend and thread count, with the reason to skip it if there is one."""
    context = bundle.capped(settings.ctx) if bundle else settings.ctx or first_context
    prompts = settings.prompt_lengths(context, str(path))
    if bundle and bundle.guesses and prompts[0] < QUIET_TOKENS:
        raise BadInputError(
            f"{path} can't be kept from guessing after a prompt of {prompts[0]} tokens, so its decode speed would be "
            f"too high. Measure prompts of {QUIET_TOKENS} tokens or more."
        )
    declared = bundle.backends if bundle and "backend_constraint" in bundle.decoder.items else ("cpu",)
    setups = []
    for backend in dict.fromkeys(settings.backends or declared):
        skipped = f"{path.name} is a GGUF, which is measured on the CPU only." if backend != "cpu" else None
        if bundle:
            try:
                bundle.require_backend(backend)
                skipped = None
            except BadInputError as error:
                skipped = str(error)
        for threads in dict.fromkeys(settings.threads if settings.threads and backend == "cpu" else [None]):
            setup = Setup(
                backend=backend, threads=threads, context=context, prompts=prompts, decode_tokens=settings.decode
            )
            setups.append((setup, skipped))
    return setups


def run_case(
    case: BenchCase,
    device: Device,
    info: DeviceInfo,
    settings: BenchSettings,
    progress: Progress,
    earlier: Iterable[Result],
    in_app: AppBuilder | None = None,
    screen: Screen = lambda result: None,
) -> Result:
    """Run one case after the `earlier` ones on this device. A failure of the device is recorded, and is not raised."""
    result = case.blank_result(info)
    if case.skipped:
        return result
    result.warnings += left_out(settings, case.setup)
    try:
        device.keep_awake()
        result.device = device.describe()  # the battery level has changed since the last case
        screen(result)
        interrupted, is_host = device.transport.interrupted, info.kind == "host"
        meter = None
        if case.bundle and settings.measures_energy(on_phone=not is_host):
            try:
                meter = find_source(device, result.device, in_app is not None)
            except UnknownEnergyError as error:
                result.energy = Energy(unknown=str(error))
        planner = case.bundle and Planner(
            case.bundle, case.tasks, settings, progress, interrupted, is_host, meter, screen
        )
        if in_app and planner:
            return conclude(measure_in_app(in_app, case.without_jobs(result.energy), planner, result, device))
        runner = device.install(progress)
        spare = cache_bytes(case.bundle, case.setup.backend) if case.bundle else 0
        pushed = device.place(case.path, case.model.sha256, progress, spare)
        recorder = Recorder(device, runner, result, progress)
        if planner:
            result.runtime = runner.runtime
            setup = case.setup
            engine = DeviceEngine(planner.bundle, pushed.path, setup.backend, setup.threads, setup.context)
            with device.scratch_cache(planner.bundle, setup.backend) as cache:
                Shell(recorder, engine, cache, planner).measure(add_jobs(case.without_jobs(), planner))
        elif settings.llama_bench:
            cores = next((other.cores for other in earlier if other.cores and not other.model.is_gguf), [])
            measure_gguf(recorder, settings.llama_bench, pushed.path, settings, cores)
    except PlatformError as error:
        result.error = str(error)
        result.model_failed = is_the_models_fault(error)
    except DroppedError:
        result.dropped = True
    return conclude(result)


def left_out(settings: BenchSettings, setup: Setup) -> list[str]:
    """Warnings about what these settings don't measure."""
    if settings.quick and not settings.prompts and (setup.context or 0) > 2 * setup.prompts[-1]:
        return ["A quick run doesn't fill the context. A long chat is slower, and can take more memory."]
    return []


def conclude(result: Result) -> Result:
    """Add what follows from a whole result: the GPU's fallbacks, the top of a crash's backtrace, and the warnings."""
    if result.setup.backend == "gpu":
        result.fallbacks = find_fallbacks(result.log)
        if broken := broken_kernel(result.log):
            result.error = f"{result.device.serial} can't run {result.model.name}: {broken}."
            result.model_failed = True
    if result.error:
        frames = [line.strip() for line in result.crash if re.match(r"\s*(#\d+ pc |Abort message|Cause)", line)]
        result.error = "\n  ".join([result.error, *(frame[:300] for frame in frames[:SHOWN_FRAMES])])
    result.warnings += _warnings(result)
    return result


def _warnings(result: Result) -> list[str]:
    warnings = []
    if result.device.virtual:
        warnings.append("This is a virtual device, so its speeds say nothing about a phone's.")
    if result.fallbacks:
        warnings.append(f"Part of the GPU's work ran on the CPU. The runtime logged: {result.fallbacks[0]}")
    if result.lacks_gpu_memory:
        warnings.append("This phone doesn't report the model's GPU memory, so the peak leaves that out and is too low.")
    if throttled := sum(bool(run.throttled) for run in result.runs):
        warnings.append(f"{throttled} of {len(result.runs)} runs were throttled, so their speeds are low.")
    for what, reason in dict.fromkeys((repeat.what, repeat.reason) for repeat in result.repeated):
        warnings.append(f"During the {what}, {DISTURBANCES[reason]}. That measurement was left out and made again.")
    if dark := sum(bool(run.screen_off) for run in result.runs):
        warnings.append(
            f"The screen was off in {dark} of {len(result.runs)} runs, which can slow a phone. {STAY_AWAKE}"
        )
    if (saver := result.timeline.series.get("power.battery_saver")) and any(saver.values):
        warnings.append("Battery Saver was on, which slows a phone. Turn it off, or plug the phone in.")
    if result.check and result.check.verdict == "undecided":
        warnings.append(f"The answers were not checked. {result.check.reason}")
    if (share := tables.ram_share(result) or 0) > APP_RAM_SHARE:
        warnings.append(
            f"The peak of {tables.size(result.memory.total_bytes)} is {share:.0%} of this phone's RAM. An app can "
            f"count on about {APP_RAM_SHARE:.0%}, so Android may end one that runs this model."
        )
    if result.setup.context is None and not (result.error or result.dropped):
        warnings.append("The model states no cap, so memory was not measured with a full context. Give --ctx.")
    return warnings
