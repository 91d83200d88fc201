import json
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from mobilize import PlatformError
from mobilize.cli.chat import COMMANDS, _show, chat
from mobilize.export import export
from mobilize.runtime import Chunk, Engine
from tests.support import actor as script
from tests.support import training as known
from tests.support.cli import mobilize


def test_one_answer_and_nothing_else(trained_bundle):
    result = mobilize("chat", trained_bundle, "-p", known.QUESTION, env={"PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{known.ANSWER}\n", "")


def test_a_reader_that_goes_away_is_no_error_to_report(trained_bundle):
    command = [sys.executable, "-m", "mobilize.cli", "chat", trained_bundle, "-p", known.QUESTION]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_smollm2_knows_paris(smol_bundle):
    result = mobilize("chat", smol_bundle, "-p", "What is the capital of France?", "--max-tokens", 7)
    assert result.stdout == "The capital of France is Paris.\n"


def test_the_thought_is_dimmed_and_kept_out_of_the_answer(trained_bundle):
    result = mobilize(
        "chat", trained_bundle, "--think", "-p", known.QUESTION, env={"FORCE_COLOR": "1", "TERM": "xterm"}
    )
    assert result.stdout == f"{known.ANSWER}\n"
    assert result.stderr.startswith("\x1b[2m")
    assert result.stderr.replace("\x1b[2m", "").replace("\x1b[0m", "").strip() == known.THOUGHT


def test_commands_in_an_interactive_chat(trained_bundle):
    typed = [
        known.QUESTION,
        "",
        "/think",
        known.FOLLOW_UP,
        "/THINK",
        "/new",
        "/help",
        "/tmp",
        known.QUESTION,
        "/exit",
        known.FOLLOW_UP,
    ]
    result = mobilize("chat", trained_bundle, input="\r\n".join(typed))
    assert result.stdout.splitlines() == [known.ANSWER, known.SECOND_ANSWER, known.ANSWER]
    assert [line for line in result.stderr.splitlines()[1:] if line] == [
        "Thinking is on.",
        known.SECOND_THOUGHT,
        "Thinking is off.",
        "A new chat.",
        COMMANDS,
        f"/tmp is not a command, and wasn't sent. {COMMANDS}",
    ]


def test_a_bundle_that_thinks_by_default(trained_model, tmp_path):
    assert mobilize("export", trained_model, "--think", "on", "-o", tmp_path / "on.litertlm").returncode == 0
    default, off = (
        mobilize("chat", tmp_path / "on.litertlm", "-p", known.QUESTION, *flag) for flag in ([], ["--no-think"])
    )
    assert (default.stderr.strip(), off.stderr) == (known.THOUGHT, "")
    assert default.stdout == off.stdout == f"{known.ANSWER}\n"


def test_a_reply_that_ends_inside_its_thought_says_so(trained_bundle):
    result = mobilize("chat", trained_bundle, "--think", "--max-tokens", 3, "-p", known.QUESTION)
    assert (result.stdout, "no answer" in result.stderr) == ("", True)


def test_a_full_context_is_said_and_the_chat_goes_on(trained_model, tmp_path):
    bundle = export(trained_model, output=tmp_path, ctx=128, verify=False).path
    once = mobilize("chat", bundle, "-p", "7 " * 200)
    assert (once.returncode, "context of 128 tokens is full" in once.stderr) == (1, True)
    again = mobilize("chat", bundle, input=f"{'7 ' * 200}\n{known.QUESTION}\n")
    assert (again.returncode, again.stdout.strip(), "doesn't fit" in again.stderr) == (1, known.ANSWER, True)
    assert "1 of the piped messages got no whole answer" in again.stderr


def test_think_on_a_model_without_a_switch(tiny_bundle):
    result = mobilize("chat", tiny_bundle, "--think", "-p", "Hi")
    assert (result.returncode, "has no thinking switch" in result.stderr) == (2, True)


def test_an_empty_prompt_and_a_budget_for_no_thought_get_notes(trained_bundle):
    result = mobilize("chat", trained_bundle, "-p", " ", "--no-think", "--think-budget", 5, "--max-tokens", 1)
    assert result.stderr == "note: --think-budget has no effect with --no-think.\nnote: The prompt is empty.\n"


def test_the_user_gives_the_results_of_tools(actor, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(script.TOOLS), "utf-8-sig")
    result = mobilize("chat", actor, "--tools", tmp_path / "tools.json", input="Weather?\nsun\nrain\n")
    calls = [f"weather({json.dumps(arguments, ensure_ascii=False)})" for arguments in script.CALLS]
    assert result.stdout.splitlines() == [*calls, "Sun, then rain."]
    assert result.stderr.count("The next line is the result of weather.") == 2


def test_a_call_that_is_cut_short_gets_a_note(actor, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(script.TOOLS))
    result = mobilize("chat", actor, "--tools", tmp_path / "tools.json", "-p", "Weather?", "--max-tokens", 30)
    assert script.WRITTEN_CALLS.startswith(result.stdout.strip())
    assert (len(result.stdout) > 20, "A tool call that it cut is shown as text" in result.stderr) == (True, True)


def test_a_file_or_standard_input_is_one_message(actor, tmp_path):
    note, command = "A note\n\nof three lines\n", ["chat", actor, "-p", "Sum up."]
    (tmp_path / "note.txt").write_text(note, "utf-8-sig", newline="\r\n")
    assert mobilize(*command, "--file", tmp_path / "note.txt").stdout == "Summed.\n"
    assert mobilize(*command, "--file", "-", input=note).stdout == "Summed.\n"
    assert (
        mobilize("chat", actor, "-f", "-", input=f"\ufeffSum up.\n\n{note}".replace("\n", "\r\n")).stdout == "Summed.\n"
    )
    with (tmp_path / "note.txt").open() as waiting:
        unread = mobilize(*command, stdin=waiting)
    assert (unread.returncode, "Add `--file -`" in unread.stderr) == (2, True)


def test_a_call_has_a_line_of_its_own(capsys):
    call = Chunk("tool_call", "f", {"a": 1})
    _show(chunk for chunk in (Chunk("text", "Before."), call, Chunk("text", "\n"), call, Chunk("text", "\nAfter.")))
    assert capsys.readouterr().out.splitlines() == ["Before.", 'f({"a": 1})', 'f({"a": 1})', "After."]


@pytest.mark.parametrize("typed", [True, False])
def test_a_lost_reply_ends_a_piped_chat_and_not_a_typed_one(actor, monkeypatch, capsys, typed):
    def fail_once(*_):
        monkeypatch.delattr(Engine, "prepare")
        raise PlatformError("The link dropped.")

    def lines(_):
        monkeypatch.setattr(Engine, "prepare", fail_once, raising=False)
        yield from ("One?", "One?")

    monkeypatch.setattr("mobilize.cli.chat._lines", lines)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: typed))
    with nullcontext() if typed else pytest.raises(PlatformError):
        chat(str(actor))
    shown = capsys.readouterr()
    assert (script.FIRST in shown.out, "The link dropped." in shown.err) == (typed, typed)


def test_a_reply_that_is_held_to_a_schema_is_whole_or_the_command_fails(actor, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(script.PARAMETERS))
    command = ["chat", actor, "--json-schema", tmp_path / "schema.json", "--think", "-p", "JSON?"]
    assert json.loads(mobilize(*command).stdout) == {"city": "New York 北京", "days": 2}
    cut = mobilize(*command, "--max-tokens", 20)
    assert (cut.returncode, "Raise --max-tokens" in cut.stderr) == (1, True)
    both = mobilize(*command, "--regex", "a")
    assert (both.returncode, "only one of" in both.stderr) == (2, True)


def test_a_chat_on_the_gpu_shows_none_of_the_runtimes_log(talker, vulkan):
    result = mobilize("chat", talker(300, "gpu"), "--backend", "gpu", "-p", "Hi", "--max-tokens", 2, env=vulkan)
    assert (result.returncode, result.stderr) == (0, "")


def test_dropping_turns_gets_a_note(talker):
    result = mobilize("chat", talker(300), "--drop-oldest", "--max-tokens", 2, input=f"{'7' * 150}\n" * 2)
    assert (len(result.stdout.splitlines()), "The 2 oldest messages were dropped" in result.stderr) == (2, True)
