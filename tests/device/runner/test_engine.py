"""What is particular to a chat on a device. tests/core/chat/test_chat.py has what holds everywhere."""

from pathlib import Path
from unittest import mock

import psutil
import pytest

from mobilize import BadInputError, PlatformError
from mobilize.bundle.reader import read_bundle
from mobilize.chat.conversation import RefusedError
from mobilize.device import connect, load
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import RunnerJob
from mobilize.export import export
from mobilize.progress import SILENT
from mobilize.runtime import Engine
from tests.rig.links import Link
from tests.rig.phones import HOME
from tests.support.cli import mobilize
from tests.support.training import ANSWER, FOLLOW_UP, QUESTION, SECOND_ANSWER, SECOND_THOUGHT


def test_a_chat_on_the_phone_is_the_chat_on_this_computer(smol_bundle, rig):
    phone = rig.phone()
    history = [{"role": "system", "content": "Answer briefly."}]
    turns = ['What is the capital of France? Say "é 😊 你好" too.', "And of Italy?"]

    def converse(engine):
        chat = engine.chat(history, temperature=0)
        return [[chunk.text for chunk in chat.send(turn, max_tokens=16)] for turn in turns]

    with Engine(smol_bundle) as host, load(smol_bundle, phone.serial) as device:
        replies = converse(device)
        assert replies == converse(host)
        assert "Rome" in "".join(replies[1])

        chat = device.chat(temperature=0)
        story = chat.send("Count from 1 to 1000.")
        next(story)
        story.close()
        assert "Paris" in "".join(chunk.text for chunk in chat.send("What is the capital of France?", max_tokens=16))
    assert phone.runners() == []


@pytest.mark.parametrize("kv", ["f32", "f16", "int8"])
def test_the_android_library_has_the_operators_of_each_cache(trained_model, rig, tmp_path, kv):
    bundle = export(trained_model, output=tmp_path, ctx=512, kv=kv, verify=False).path
    done = mobilize("chat", bundle, "--device", rig.phone().serial, input=f"{QUESTION}\n{FOLLOW_UP}\n")
    assert done.stdout.splitlines() == [ANSWER, SECOND_ANSWER], done.stderr


def test_chat_with_the_device_flag(trained_bundle, any_rig):
    phone = any_rig.phone()
    lines = f"{QUESTION}\n/think\n{FOLLOW_UP}\n/new\n{QUESTION}\n"
    done = mobilize("chat", trained_bundle, "--device", phone.serial, "--temperature", "0", input=lines)
    assert done.stdout.splitlines() == [ANSWER, SECOND_ANSWER, ANSWER], done.stderr
    assert SECOND_THOUGHT in done.stderr
    assert phone.path(f"{HOME}/models/{trained_bundle.name}").exists()
    assert phone.runners() == []


def test_a_chat_that_another_has_replaced_does_not_talk_into_it(tiny_bundle):
    with load(tiny_bundle, "local") as engine, engine.chat() as first, engine.chat(temperature=0) as second:
        with pytest.raises(BadInputError, match="This chat has ended"):
            list(first.send("Hello"))
        assert list(second.send("Hello", max_tokens=8))


def test_a_gap_in_the_runners_record_is_an_error_and_not_a_shorter_reply(tiny_bundle):
    with connect("local") as device, RunnerJob(runner := device.install(SILENT), runner.worker(), 120) as job:
        engine = DeviceEngine(read_bundle(tiny_bundle), str(tiny_bundle), "cpu", None, None)
        engine.load(job, ":nocache")
        with Path(job.folder, "events").open("ab") as events:
            events.write(b'{"us":1,"kind":"chunk","te')
        with pytest.raises(PlatformError, match="has a gap"):
            list(engine.chat().send("Hi", max_tokens=8))


def test_a_bundle_that_the_runtime_refuses_gives_its_reason(tiny_bundle, tmp_path):
    broken = bytearray(tiny_bundle.read_bytes())
    offset = read_bundle(tiny_bundle).decoder.offset
    broken[offset : offset + 64] = bytes(64)
    (tmp_path / "broken.litertlm").write_bytes(broken.replace(b"1970-01-01", b"2026-01-01"))  # as another tool's
    with (
        pytest.raises(PlatformError, match=r"LiteRT-LM failed to load on local: \w+"),
        load(tmp_path / "broken.litertlm", "local"),
    ):
        pass


def test_a_dropped_link_is_an_error_for_that_reply_and_the_next_one_works(talker, any_rig):
    phone = any_rig.phone(attach=False)
    link = Link(any_rig, phone)
    with load(talker(8192), link.serial) as engine, engine.chat(temperature=0) as chat:
        with mock.patch("subprocess.Popen", side_effect=AssertionError("a reply starts no process")):
            expected = list(chat.send("Hi", max_tokens=8))
            reply = chat.send("More")
            next(reply)
        link.after = 0
        with pytest.raises(PlatformError, match=f"The link to {link.serial} dropped"):
            list(reply)
        assert len(list(chat.send("Again", max_tokens=3))) == 3

        phone.kill_adbd()  # between two replies, nothing is lost
        phone.start_adbd()
        assert list(engine.chat(temperature=0).send("Hi", max_tokens=8)) == expected
        assert len(phone.runners("work")) == 1
    assert phone.runners() == []


def test_a_model_that_is_killed_says_so_and_is_loaded_again(talker):
    with load(talker(8192), "local") as engine, engine.chat() as chat:
        reply = chat.send("Hi")
        next(reply)
        engine.job.read_events()
        psutil.Process(engine.job.pid).kill()
        with pytest.raises(PlatformError, match="most likely for running out of memory"):
            list(reply)
        assert len(list(chat.send("Again", max_tokens=3))) == 3


def test_a_first_token_after_a_shared_start_takes_few_round_trips(talker):
    system = [{"role": "system", "content": "Answer briefly and in plain words. " * 10}]
    with load(talker(8192), "local") as engine:
        list(engine.chat(system, temperature=0).send("Hi", max_tokens=2))
        with mock.patch.object(engine, "events", wraps=engine.events) as waits:
            reply = (chat := engine.chat(system, temperature=0)).send("More", max_tokens=2)
            next(reply)
        list(reply)
    assert chat.usage.reused_tokens > 50
    assert waits.call_count <= 8


def test_a_step_that_nobody_waited_for_gives_its_reason_at_the_next(tiny_bundle):
    with load(tiny_bundle, "local") as engine:
        engine.post("clone", 1, 2)
        with pytest.raises(RefusedError, match="failed to clone on local: the conversation was not opened"):
            engine.tokenize("Hi")
        tokens = engine.tokenize("Hello")
        engine.post("ping")
        engine.job.step("ping")  # as a benchmark does, past the engine
        assert engine.detokenize_each([tokens, [], tokens[:1]]) == ["Hello", "", engine.detokenize(tokens[:1])]
