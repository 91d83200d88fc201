"""No command loses an earlier run or a user's file."""

import errno
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from mobilize import BadInputError
from mobilize.device import bench, compare, farm, prepare_test_lab, read_results, write_report
from mobilize.device.results.folder import holding
from mobilize.progress import SILENT, Progress
from tests.device.helpers import QUICK, QUICK_FLAGS, in_background, started
from tests.release.surface import RELEASES
from tests.rig.phones import wait_until
from tests.support.cli import mobilize
from tests.support.notes import Notes
from tests.support.pages import Page

SUITE = 'bundles = ["a.litertlm"]\nprompts = 16\ndecode = 8\nrepeats = 1\ncheck = false\n'
OUT = Path("out")


@pytest.fixture(autouse=True)
def workplace(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        shutil.copy(tiny_bundle, f"{name}.litertlm")
    Path("suite.toml").write_text(SUITE)


def contents(folder):
    """Each file of a run, under the name that it was written with."""
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {name.removesuffix(".old"): file.read_bytes() for name, file in files.items() if "earlier/" not in name}


def kept():
    return sorted(OUT.glob("earlier/*"))


def put(name, text="Mine."):
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    (OUT / name).write_text(text)


def run_bench(progress=SILENT):
    return bench("a.litertlm", "local", out=OUT, progress=progress, **QUICK)


def run_farm(progress=SILENT, resume=False):
    return farm("suite.toml", "local", out=OUT, resume=resume, progress=progress)


def prepare(progress=SILENT):
    with zipfile.ZipFile("app.apk", "w") as apk:
        apk.writestr("lib/arm64-v8a/libbenchmark_jni.so", "")
    return prepare_test_lab("suite.toml", lambda *_: Path("app.apk"), out=OUT, progress=progress)


class NoMeasuring(Progress):
    def task(self, label, *arguments):
        assert label != "cold load"
        return super().task(label, *arguments)


def test_a_second_bench_keeps_the_first_whole_and_says_where():
    first = run_bench()
    with (OUT / "summary.md").open("a") as summary:
        summary.write("My remarks.")
    before = contents(OUT)
    for name in ("notes.txt", "junit.xml", "logs/build.log"):
        put(name)
    done = mobilize("bench", "b.litertlm", "--device", "local", "--out", OUT, *QUICK_FLAGS)

    (earlier,) = kept()
    assert (done.returncode, f"kept in {earlier}" in done.stderr) == (0, True)
    assert contents(earlier) == before
    links = [link for link in Page((earlier / "report.html").read_text("utf-8")).links if link[0] != "#"]
    assert [(earlier / link).is_file() for link in links] == [True, True]
    assert read_results(earlier)[0].runs == first[0].runs
    assert [result.model.name for result in read_results(OUT)] == ["b.litertlm"]
    mine = {name for name, content in contents(OUT).items() if content == b"Mine."}
    assert mine == {"notes.txt", "junit.xml", "logs/build.log"}
    assert set(contents(OUT)) - mine == {name.replace("_a_", "_b_") for name in before}
    assert compare(earlier, OUT)[0].changes


@pytest.mark.parametrize("second", [run_bench, run_farm])
@pytest.mark.parametrize("first", [run_bench, run_farm])
def test_any_run_keeps_any_other(first, second):
    first()
    before = contents(OUT)
    (result,) = second()
    assert [contents(folder) for folder in kept()] == [before]
    assert read_results(OUT)[0].runs == result.runs
    assert list(OUT.rglob("junit.xml")) == [OUT / "junit.xml"] * (second is run_farm)


@pytest.mark.parametrize("stored", [path.parent for release in RELEASES for path in release.glob("*/result.json")])
def test_a_folder_that_a_release_wrote_is_kept_too(stored):
    shutil.copytree(stored, OUT)
    run_farm()
    assert [contents(folder) for folder in kept()] == [contents(stored)]


@pytest.mark.parametrize(
    ("write", "name"),
    [
        *((run_bench, name) for name in ("summary.md", "result.json", "results.csv", "report.html", "traces")),
        (run_bench, "logs/local_a_cpu.log"),
        *((run_farm, name) for name in ("summary.md", "junit.xml", "farm.json", "runs/local_a_cpu/result.json")),
        (lambda progress: run_farm(progress, resume=True), "summary.md"),
        (lambda _: write_report(read_results(RELEASES[0] / "bench"), OUT), "summary.md"),
        *((prepare, name) for name in ("plan.json", "benchmark.apk", "test-lab.yml")),
    ],
)
def test_a_users_file_is_refused_before_any_measuring(write, name):
    put(name)
    with pytest.raises(BadInputError, match=f"{name} is not a .* that mobilize .* Move it, or choose another --out"):
        write(NoMeasuring())
    assert (contents(OUT), kept()) == ({name: b"Mine."}, [])


def test_a_link_is_the_users_even_to_a_file_of_mobilize():
    OUT.mkdir()
    (OUT / "summary.md").symlink_to(RELEASES[0] / "bench/summary.md")
    with pytest.raises(BadInputError, match="not a file that mobilize wrote"):
        run_bench()


def test_a_users_file_that_appears_during_the_run_stays_and_so_do_the_results():
    class Meddling(Notes):
        def task(self, label, *arguments):
            if label == "cold load":
                put("result.json")
            return super().task(label, *arguments)

    (result,) = run_bench(progress=(notes := Meddling()))
    (saved,) = OUT.glob("result-*.json")
    assert ((OUT / "result.json").read_text(), read_results(saved)[0].runs) == ("Mine.", result.runs)
    assert str(saved) in notes[-1]


def test_writing_a_report_again_keeps_only_what_it_changes():
    run_farm()
    before = contents(OUT)
    write_report(read_results(OUT), OUT)
    assert (contents(OUT), (OUT / "earlier").exists()) == (before, False)
    put("summary.md", edited := before["summary.md"].decode() + "My remarks.")
    assert mobilize("report", OUT).returncode == 0
    assert contents(OUT) == before
    assert [contents(folder) for folder in kept()] == [before | {"summary.md": edited.encode()}]


def test_a_merged_report_keeps_the_run_that_was_there_and_its_logs():
    run_farm()
    before = contents(OUT)
    write_report([*read_results(OUT), *read_results(RELEASES[0] / "bench")], OUT)
    assert [contents(folder) for folder in kept()] == [before]
    assert "logs/local_a_cpu.log" in Page((OUT / "report.html").read_text("utf-8")).links
    assert not (OUT / "junit.xml").exists()  # it would lack a result


def test_resume_keeps_what_it_replaces_and_takes_nothing_from_an_earlier_run():
    run_farm()
    (second,) = run_farm()
    before = contents(OUT)
    assert (run_farm(resume=True)[0].runs, len(kept())) == (second.runs, 1)
    with Path("a.litertlm").open("ab") as bundle:
        bundle.write(b"\0")
    assert run_farm(resume=True)[0].runs != second.runs
    assert before in [contents(folder) for folder in kept()]


def test_files_for_test_lab_are_kept_and_leave_a_run_alone():
    run_bench()
    run = contents(OUT)
    with prepare().open("a") as arguments:
        arguments.write("  timeout: 10m\n")
    uploads = {name: content for name, content in contents(OUT).items() if name not in run}
    prepare()
    assert [contents(folder) for folder in kept()] == [uploads]
    assert run.items() < contents(OUT).items()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_stop_at_any_step_leaves_the_earlier_run_whole(monkeypatch, has_links):
    """Once stopped, no later change to a file takes effect, as in a process that was killed."""
    run_farm()
    before, new, left = contents(OUT), read_results(RELEASES[0] / "bench"), [0]
    shutil.move(OUT, "start")
    new[0].timeline.series = {}  # so there is no chart to draw

    def stopping(change):
        def changed(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise KeyboardInterrupt
            return change(*arguments, **options)

        return changed

    def no_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    for steps in range(200):
        shutil.copytree("start", OUT)
        with monkeypatch.context() as patch:
            patch.setattr(os, "link", os.link if has_links else no_link)
            for name in ("link", "unlink", "rename", "replace"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            left[0] = steps
            try:
                write_report(new, OUT)
                break
            except KeyboardInterrupt:
                pass
        assert before in [contents(folder) for folder in (OUT, *kept())], steps
        write_report(new, OUT)  # and what is left is in no later run's way
        shutil.rmtree(OUT)
    assert 2 * len(before) < steps < 199


def test_a_bench_that_is_killed_leaves_what_it_had_finished_beside_the_earlier_run():
    run_bench()
    before = contents(OUT)
    flags = ["--device", "local", "--out", OUT, *QUICK_FLAGS, "--threads", "1,2", "--sustain", "2s"]
    with started("bench", "b.litertlm", *flags):
        wait_until(lambda: list(OUT.glob("unfinished-*/result.json")), "the first result")
    (unfinished,) = OUT.glob("unfinished-*")
    assert [result.status for result in read_results(unfinished)] == ["passed", "error"]
    assert before.items() < contents(OUT).items()


def test_two_commands_in_one_folder_take_turns():
    results, notes = read_results(RELEASES[0] / "bench"), Notes()
    with holding(OUT, SILENT):
        waiting = in_background(write_report, results, OUT, progress=notes)
        wait_until(lambda: notes, "the second to wait")
        assert contents(OUT) == {}
    assert waiting.result(60).is_file()
