import itertools
import json
import shutil
import statistics

import pytest
from google.protobuf import text_format
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TraceConfig

from mobilize import BadInputError
from mobilize.base.files import sha256_file
from mobilize.device import bench, load, read_results
from mobilize.device.benchmarking.run import conclude, plan_cases
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.files import write_results
from mobilize.device.runner.library import SHA256
from mobilize.progress import SILENT, Progress
from tests.device.helpers import QUICK, QUICK_FLAGS
from tests.rig import dumps
from tests.rig.phones import HOME
from tests.support.cli import mobilize
from tests.support.notes import Notes


def test_export_push_bench_and_pull(tiny_bundle, any_rig, tmp_path):
    phone = any_rig.phone("Rig 9", attach=False)
    bundle = shutil.copy(tiny_bundle, tmp_path / "it's a `$tiny` one.litertlm")
    done = mobilize("bench", bundle, "--device", phone.serial, "--out", tmp_path / "out", "--repeats", "2")
    assert done.returncode == 0, done.stderr
    assert f"on Rig 9 ({phone.serial}): passed" in done.stdout
    assert "come from a shell process" in done.stdout

    document = json.loads((tmp_path / "out/result.json").read_text())
    (result,) = document["results"]
    assert document["schema"] == 1
    assert result["model"]["sha256"] == sha256_file(tiny_bundle)
    assert result["runtime"] == {"name": "LiteRT-LM", "version": "0.20.1", "sha256": SHA256["x86_64"]}
    assert sha256_file(phone.path(f"{HOME}/bin/liblitert-lm.so")) == SHA256["x86_64"]
    assert result["device"] | {"ram_bytes": None} == {
        "serial": phone.serial,
        "kind": "android",
        "model": "Rig 9",
        "manufacturer": "Debian",
        "soc": "Test Rig",
        "os": "Android 14",
        "api_level": 34,
        "abi": "x86_64",
        "ram_bytes": None,
        "battery": {"percent": 81, "charging": True, "saver": False},
        "virtual": False,
    }
    assert result["load"]["cold_s"] > 0
    assert result["load"]["warm_s"]["count"] == 2
    # The default is a short prompt and a nearly full context.
    assert [(run["prompt_tokens"], run["decode_tokens"]) for run in result["runs"]] == [(256, 64)] * 2 + [(956, 64)] * 2
    assert result["check"]["verdict"] == "passed"  # Google's Android library says what its Linux one says
    assert phone.runners() == []
    assert [
        file for name in ("jobs", "cache") for file in phone.path(f"{HOME}/{name}").rglob("*") if file.is_file()
    ] == []


def test_the_figures_follow_from_the_timestamps(measured):
    for speed in measured.speeds:
        runs = [run for run in measured.runs if run.prompt == speed.prompt]
        assert speed.decode_tps.median == statistics.median(16 / run.decode_s for run in runs)
        assert speed.prefill_tps.max == max(speed.prompt / run.prefill_s for run in runs)
    for run in measured.runs:
        assert run.token_times_s == sorted(run.token_times_s)
        assert run.prefill_s < run.first_token_s == pytest.approx(run.token_times_s[0] - run.start_s, abs=1e-5)
        assert run.token_times_s[-1] <= run.start_s + run.prefill_s + run.decode_s + 1e-5
        assert run.throttled is False


def test_memory_is_sampled_in_parts_and_unknown_is_not_zero(measured):
    memory, series = measured.memory, measured.timeline.series
    assert memory.anonymous_bytes > 1e6
    assert memory.file_backed_bytes > 1e6
    assert max(memory.anonymous_bytes, memory.file_backed_bytes) < memory.peak_bytes < 500e6
    assert memory.gpu_bytes is None
    assert series["battery.current"].values[0] == -412
    assert series["frequency.policy0"].values[0] == 1804.8
    assert (series["temperature.skin"].values[0], series["temperature.cpu"].values[0]) == (31.5, 47)
    for phase in measured.timeline.phases:
        assert series["memory.resident"].times_s[0] <= phase.end_s


def test_a_real_model_on_googles_android_library(smol_bundle, rig):
    rig.phone()
    (result,) = bench(smol_bundle, prompts=[64], decode=24, repeats=1)
    assert result.status == "passed", result.error
    assert [probe.verdict for probe in result.check.probes] == ["passed"] * 3
    assert all(probe.expected in probe.device for probe in result.check.probes)
    (run,) = result.runs
    assert (run.prompt_tokens, run.decode_tokens) == (64, 24)
    assert len(run.token_times_s) >= 20  # the runtime holds back a stop token or half a character
    assert result.memory.peak_bytes > 0.8 * smol_bundle.stat().st_size


def test_threads_and_bundles_each_get_a_result(tiny_bundle, tmp_path):
    other = shutil.copy(tiny_bundle, tmp_path / "other.litertlm")
    (tmp_path / "bench.toml").write_text('threads = [1, 2]\nrepeats = 9\nprompts = "50%"\ndecode = 8\n')
    flags = ["--device", "local", "--config", tmp_path / "bench.toml", "--repeats", "1", "--out", tmp_path, "--json"]
    done = mobilize("bench", tiny_bundle, other, *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "result.json").read_text())
    found = [(r.model.name, r.setup.threads, [run.prompt_tokens for run in r.runs]) for r in read_results(tmp_path)]
    assert found == [(name, n, [512]) for name, n in itertools.product([tiny_bundle.name, other.name], [1, 2])]


def test_bundles_of_one_name_are_told_apart(tiny_bundle, tmp_path):
    names = ["main/build/a.litertlm", "branch/build/a.litertlm", "old/a.litertlm", "old/b.litertlm"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(tiny_bundle)
    cases = plan_cases([tmp_path / name for name in names], BenchSettings(), SILENT)
    assert [case.model.name for case in cases] == [*names[:3], "b.litertlm"]


@pytest.mark.parametrize(("load_number", "kept"), [(1, ["passed"]), (2, ["passed", "error"])])
def test_ctrl_c_keeps_what_has_finished(tiny_bundle, measured, tmp_path, load_number, kept):
    loads = itertools.count(1)

    class Interrupting(Progress):
        def task(self, label, *arguments):
            if label == "cold load" and next(loads) == load_number:
                raise KeyboardInterrupt
            return super().task(label, *arguments)

    write_results([measured], tmp_path)
    with pytest.raises(KeyboardInterrupt):
        bench(tiny_bundle, "local", out=tmp_path, progress=Interrupting(), threads=[1, 2], **QUICK)
    results = read_results(tmp_path)
    assert [result.status for result in results] == kept
    assert results[0].device.kind == ("android" if load_number == 1 else "host")  # with nothing new, the old stays


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": ["1k"]}, "The longest prompt is 956"),
        ({"prompts": ["lots"]}, "such as 4k, a fill such as 50%, or `full`"),
        ({"decode": 1024}, "too few to decode 1024"),
        ({"ctx": "2k"}, "holds at most 1024 tokens"),
        ({"backends": ["gpu"]}, "runs only on the CPU"),
        ({"sustain": "5 fortnights"}, "such as 90s, 5m or 1h"),
        ({"repeat": 2}, "Did you mean `repeats`"),
    ],
)
def test_bad_settings_are_refused_before_a_device_is_looked_for(tiny_bundle, settings, message):
    with pytest.raises(BadInputError, match=message):
        bench(tiny_bundle, "absent", **settings)


def test_a_phone_that_the_runtime_cannot_run_on(tiny_bundle, rig, tmp_path):
    old, small = rig.phone(api_level=25), rig.phone(abi="armeabi-v7a")
    assert "needs Android 8 or later" in bench(tiny_bundle, old.serial, **QUICK)[0].error
    done = mobilize("bench", tiny_bundle, "--device", small.serial, "--out", tmp_path, *QUICK_FLAGS)
    assert done.returncode == 3
    assert "is armeabi-v7a, and LiteRT-LM needs arm64-v8a or x86_64" in done.stderr


def test_a_hot_phone_is_waited_for(tiny_bundle, rig):
    phone = rig.phone()
    phone.write("/rig/hot", dumps.thermal(status=2))
    phone.write("/rig/cool", dumps.thermal(status=0))
    phone.write(
        "/rig/dumpsys/thermalservice", "if mkdir /rig/asked 2>/dev/null; then cat /rig/hot; else cat /rig/cool; fi"
    )
    (result,) = bench(tiny_bundle, **QUICK)
    assert result.timeline.series["thermal.status"].values[:2] == [2, 0]
    assert ([run.throttled for run in result.runs], result.warnings) == ([False], [])


def test_the_wait_is_bounded_and_throttled_runs_are_marked(tiny_bundle, rig):
    rig.phone().service("thermalservice", dumps.thermal(status=1))
    (result,) = bench(tiny_bundle, **QUICK, cooldown=0.2, sustain=0.5)
    assert [run.throttled for run in result.runs] == [True]
    assert "still LIGHT after 0.2 s" in result.warnings[0]
    assert "1 of 1 runs were throttled" in result.warnings[1]
    held = result.sustained
    assert held.seconds >= 0.5
    assert all(run.throttled for run in held.runs)
    assert held.first_decode_tps == statistics.median(r.decode_tps for r in held.runs[: max(1, len(held.runs) // 4)])


def test_a_phone_that_tells_its_gpu_memory_and_not_its_heat(tiny_bundle, rig):
    phone = rig.phone()
    (phone.root / "rig/dumpsys/thermalservice").unlink()
    each = 'for p in /proc/[0-9]*; do echo "Proc ${p#/proc/} total: 900000000000"; done'
    phone.write("/rig/dumpsys/gpu", f'echo "Memory snapshot for GPU 0:"; {each}')
    (result,) = bench(tiny_bundle, **QUICK)
    assert (result.runs[0].throttled, result.speeds[0].throttled_runs) == (None, None)
    assert result.memory.gpu_bytes == 900e9
    assert result.memory.peak_bytes < 1e9
    assert "Android may end one that runs this model" in result.warnings[0]


@pytest.mark.parametrize(("backend", "gpu_bytes", "warned"), [("gpu", None, 1), ("gpu", 10**6, 0), ("cpu", None, 0)])
def test_a_peak_that_leaves_out_the_gpus_memory_gets_a_warning(measured, backend, gpu_bytes, warned):
    measured.setup.backend, measured.memory.gpu_bytes = backend, gpu_bytes
    assert sum("doesn't report the model's GPU memory" in each for each in conclude(measured).warnings) == warned


def test_the_phones_own_trace_is_pulled(tiny_bundle, rig, tmp_path):
    phone = rig.phone()
    (without,) = bench(tiny_bundle, **QUICK, system_trace=True)
    assert without.status == "passed"
    assert "No system trace" in without.warnings[0]

    # A stand-in that, like Perfetto, prints its id, goes to the background and finishes the file when told to end.
    (phone.root / "data/misc/perfetto-traces").mkdir(parents=True)
    (phone.root / "data/misc/perfetto-traces").chmod(0o777)
    phone.program("traced", "trap 'echo \"$1\" > $2; exit' TERM; while :; do sleep 0.1; done")
    phone.program("perfetto", "config=$(cat); trap '' HUP; traced \"$config\" $6 </dev/null >/dev/null 2>&1 & echo $!")
    (result,) = bench(tiny_bundle, **QUICK, system_trace=True, out=tmp_path)
    assert result.warnings == []
    (pulled,) = tmp_path.glob("traces/*.system.pftrace")
    config = text_format.Parse(pulled.read_text(), TraceConfig())
    assert "sched/sched_switch" in config.data_sources[0].config.ftrace_config.ftrace_events
    assert list(phone.path("/data/misc/perfetto-traces").iterdir()) == []
    bench(tiny_bundle, **QUICK, out=tmp_path)
    assert not pulled.exists()  # it would pass for this run's


def test_a_flag_that_has_no_effect_gets_a_note(tiny_bundle, tmp_path):
    notes, settings = Notes(), BenchSettings.read({"think_budget": "5s", "llama_bench": tmp_path})
    plan_cases([tiny_bundle], settings, notes)
    assert [note.split()[0] for note in notes] == ["--think-budget", "--llama-bench"]
    plan_cases([tiny_bundle], BenchSettings.read({"think_budget": "5s", "think": True, "threads": 2}), notes)
    assert len(notes) == 2


def test_a_link_to_a_file_with_no_extension_is_measured_and_checked(trained_bundle, rig, tmp_path):
    """As in the hub's cache."""
    (link := tmp_path / "model.litertlm").symlink_to(shutil.copy(trained_bundle, tmp_path / "0a1b2c"))
    assert bench(link, "local", **QUICK)[0].status == "passed"
    (result,) = bench(link, rig.phone().serial, **QUICK | {"check": True, "ctx": 768})
    assert (result.status, len(result.check.probes)) == ("passed", 3), result.check.reason
    with pytest.raises(BadInputError, match="only if its name ends in .litertlm"):
        bench(link.resolve(), "local", **QUICK)


def test_a_bench_has_a_cold_load_of_its_own_and_leaves_a_chats_cache(tiny_bundle, any_rig, tmp_path):
    phone, bundle = any_rig.phone(), shutil.copy(tiny_bundle, tmp_path / "caf\udce9.litertlm")
    with load(bundle, phone.serial):
        (kept,) = phone.path(HOME).rglob("*.xnnpack_cache")
    (result,) = bench(bundle, phone.serial, out=tmp_path / "out", **QUICK)
    assert (result.status, "weight cache build for" in result.log) == ("passed", True), result.error
    assert list(phone.path(HOME).rglob("*.xnnpack_cache")) == [kept]


def test_a_length_with_a_thousands_comma_is_refused(tmp_path):
    done = mobilize("bench", tmp_path / "absent.litertlm", "--prompt", "64,256", "--prompt", "4,096")
    assert (done.returncode, "--prompt 4,096 could be one length or two. Write --prompt 4096," in done.stderr) == (
        2,
        True,
    )
