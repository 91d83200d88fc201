"""What is printed stays text, and the exit code is the command's own, wherever its output goes."""

import os
import shutil
import subprocess
import sys

import pytest

from mobilize.export.template.chat_format import read_chat_format
from mobilize.export.template.reference import Reference, user
from tests.device.helpers import QUICK_FLAGS
from tests.release.surface import BUNDLE, RELEASE
from tests.support.cli import mobilize
from tests.support.needs import small_disk, unavailable
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.training import ANSWER, QUESTION


def unread(*arguments, **options):
    """The exit code when nothing reads the output, as in `2>&1 | true`."""
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mobilize.cli", *map(str, arguments)]
    with os.fdopen(writer, "wb") as pipe:
        return subprocess.run(command, stdout=pipe, stderr=pipe, **options).returncode


def test_a_reader_that_has_gone_changes_no_exit_code(tmp_path):
    assert unread("compare", RELEASE / "bench", RELEASE / "bench") == 0
    assert unread("compare", RELEASE / "bench", RELEASE / "bench", "--json") == 0
    assert unread("compare", RELEASE / "bench", tmp_path) == 2
    assert unread("chat", BUNDLE, "-p", "Hi") == 0
    assert unread("bench", BUNDLE, "--device", "local", *QUICK_FLAGS, cwd=tmp_path) == 0
    assert (tmp_path / "results/report.html").exists()


def test_output_that_cannot_be_written_is_an_error():
    if not os.path.exists("/dev/full"):  # noqa: PTH110
        unavailable("this system has no /dev/full")
    done = mobilize("inspect", BUNDLE, "--json", under=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    assert (done.returncode, done.stderr) == (3, "error: The command's output: No space left on device.\n")


@pytest.mark.parametrize(("options", "cause"), [("size=64k", "free, and a report needs"), ("ro", "Read-only")])
def test_a_folder_that_cannot_take_the_results_is_named_before_anything_is_measured(tmp_path, options, cause):
    out = tmp_path / "out"
    done = mobilize("bench", BUNDLE, "--device", "local", "--out", out, under=small_disk(out, options))
    assert (done.returncode, str(out) in done.stderr, cause in done.stderr) == (3, True, True), done.stderr
    assert "cold load" not in done.stderr


def test_a_disk_that_fills_later_is_named(tmp_path):
    out, tasks = tmp_path / "out", tmp_path / "tasks.jsonl"
    tasks.write_text('{"prompt": "Hi", "answer": 1}')
    flags = ["--tasks", tasks, "--max-tokens", 2, "--chart", out / "chart.png"]
    done = mobilize("eval", BUNDLE, *flags, under=small_disk(out, "size=4k"))
    assert done.returncode == 3
    assert f"Can't write {out / 'chart.png'}: No space left on device. Free some space" in done.stderr


def test_escape_codes_in_a_reply_or_a_name_are_printed_as_text(tiny_model, tmp_path):
    (chat,), reference = read_chat_format(tiny_model, None, False, SLOTS), Reference.of_checkpoint(tiny_model)
    script = reference.encode(reference.render([user("Hi")]) + "a\x1b[2J\x1b]0;x\x07b\r\nc<|im_end|>")
    bundle = puppet_bundle(tmp_path / "\x1b[31m.litertlm", chat, script)
    assert mobilize("chat", bundle, "-p", "Hi").stdout == "a\ufffd[2J\ufffd]0;x\ufffdb\nc\n"
    for done in (mobilize("inspect", bundle), mobilize("chat", bundle, "--think")):
        assert "\ufffd[31m.litertlm" in done.stdout + done.stderr


def test_a_latin_1_byte_is_refused_in_a_message_and_harmless_in_a_file_name(tmp_path):
    if sys.platform != "linux":
        pytest.skip("only Linux has file names that aren't text")
    bundle = shutil.copy(BUNDLE, tmp_path / "caf\udce9.litertlm")
    for device in ((), ("--device", "local")):
        assert mobilize("chat", bundle, "-p", "Capital of France?", *device).stdout.startswith("Paris")
    piped = mobilize("chat", bundle, input="caf\udce9\n", errors="surrogateescape")
    for done in (mobilize("chat", bundle, "-p", "caf\udce9"), piped):
        assert (done.returncode, "not valid UTF-8, at 'caf\\udce9'" in done.stderr) == (2, True)
    model = shutil.copytree(RELEASE / "checkpoint", tmp_path / "mod\udce8le")
    done = mobilize("export", model, "--ctx", 256, "-o", "\udce9.litertlm", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_piped_input_may_start_with_a_byte_order_mark_and_is_never_dropped_in_silence():
    assert mobilize("chat", BUNDLE, input="\ufeff/exit\nCapital of France?\n").stdout == ""
    assert "Add `--file -`" in mobilize("chat", BUNDLE, "-p", "Summarise:", input="A text.").stderr
    reading, writing = os.pipe()
    assert "a pipe, which isn't read" in mobilize("chat", BUNDLE, "-p", "Hi", "--max-tokens", 1, stdin=reading).stderr
    os.close(writing)
    assert not mobilize("chat", BUNDLE, "-p", "Hi", "--max-tokens", 1, stdin=reading).stderr
    os.close(reading)


def test_piped_lines_may_end_in_any_way(trained_bundle):
    for ending in ("\r\n", "\r"):
        done = mobilize("chat", trained_bundle, input=ending.join([QUESTION, "/new", QUESTION]))
        assert done.stdout.splitlines() == [ANSWER, ANSWER]
