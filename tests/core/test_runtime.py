import pytest

from mobilize.errors import BadInputError
from mobilize.export import export
from mobilize.runtime import ContextFullError, Engine
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.replies import collect


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model that never ends a reply, and writes no half characters."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("talker"))
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(260))})
    return folder


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("cap", [64, 300])
def test_a_reply_runs_to_the_cap_and_then_says_that_it_is_full(talker, tmp_path, cap, backend):
    with Engine(export(talker, output=tmp_path, ctx=cap, backend=backend).path) as engine:
        chat, chunks = engine.chat(), []
        prompt = len(engine.tokenize(chat.render("Hi")))
        with pytest.raises(ContextFullError, match=f"context of {cap} tokens is full"):
            chunks += chat.send("Hi")
        assert (chat.token_count, len(chunks)) == (cap, cap - prompt)
        with pytest.raises(ContextFullError):
            list(chat.send("More"))
        assert collect(engine.chat().send("Hi", max_tokens=3))[1]


def test_a_prompt_may_end_just_below_the_cap_and_no_later(talker, tmp_path):
    with Engine(export(talker, output=tmp_path, ctx=256, verify=False).path) as engine:
        chat = engine.chat()
        list(chat.send("Hi", max_tokens=3))
        room = 256 - chat.token_count - len(engine.tokenize(chat.render("")))
        assert len(list(chat.send("7" * (room - 3), max_tokens=2))) == 2
        assert chat.token_count == 255
        for length in (300, 3000):
            with pytest.raises(ContextFullError):
                list(engine.chat().send("7" * length))


def test_leaving_a_reply_stops_the_model_and_the_chat_goes_on(talker, tmp_path):
    with Engine(export(talker, output=tmp_path, verify=False).path) as engine:
        chat = engine.chat()
        reply = chat.send("Hi")
        first = next(reply).text
        reply.close()
        assert f"Hi<|im_end|>\n<|im_start|>assistant\n{first}<|im_end|>\n" in chat.render("Again")
        assert collect(chat.send("Again", max_tokens=3))[1]


def test_the_cap_cannot_be_raised_at_load(tiny_bundle):
    with pytest.raises(BadInputError, match="at most 1024 tokens. Export it again with --ctx 2048"):
        Engine(tiny_bundle, context=2048)


def test_a_new_bundle_at_the_same_path_does_not_meet_the_old_weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    replies = []
    for seed in (0, 1):
        path = export(tiny_checkpoint(tmp_path / "model", seed=seed), output=tmp_path, ctx=64, verify=False).path
        with Engine(path) as engine:
            replies.append(collect(engine.chat().send("Hi", max_tokens=20)))
    assert replies[0] != replies[1]
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) == 1
