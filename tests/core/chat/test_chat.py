"""One chat everywhere: each test runs in this process, in the runner on this computer, and on a phone of the rig."""

import gc
import threading
import weakref

import pytest

from mobilize import BadInputError, PlatformError
from mobilize.chat.chat import require_threads
from mobilize.export import export
from mobilize.export.template.reference import TOOL_CALL
from mobilize.runtime import ContextFullError, Engine
from tests.support import tokenizers
from tests.support.actor import CALLS, FIRST, RESULTS, SPLIT, STORY, TOOLS, WRITTEN_CALLS, assistant, user
from tests.support.actor import THOUGHT as ACTORS_THOUGHT
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.replies import AppChat, collect
from tests.support.training import ANSWER, FOLLOW_UP, QUESTION, SECOND_ANSWER, SECOND_THOUGHT, THOUGHT, TOOL


@pytest.fixture(scope="module")
def thinker(trained_model, tmp_path_factory):
    """Thinks unless it is told not to."""
    return export(trained_model, output=tmp_path_factory.mktemp("thinker"), ctx=512, think=True, verify=False).path


def prompt_tokens(bundle, message, history=(), think=None):
    with Engine(bundle) as engine:
        return len(engine.start_ids + engine.tokenize(engine.chat(history, think=think).render(message)))


def test_thinking_is_set_by_the_request_or_else_the_chat_or_else_the_bundle(start, thinker):
    with start(thinker) as engine:
        assert collect(engine.chat().send(QUESTION)) == (THOUGHT, ANSWER, [])
        chat = engine.chat(think=False)
        assert collect(chat.send(QUESTION)) == ("", ANSWER, [])
        assert collect(chat.send({"role": "user", "content": FOLLOW_UP}, think=True))[:2] == (
            SECOND_THOUGHT,
            SECOND_ANSWER,
        )


def test_a_budget_caps_the_thought_and_0_leaves_none(start, thinker):
    with start(thinker) as engine:

        def reply(**options):
            return collect(engine.chat().send(QUESTION, max_tokens=60, **options))[:2]

        assert reply(budget=0) == reply(budget=0, think=True) == reply(budget=5, think=False) == ("", ANSWER)
        assert reply(budget=1)[0] == THOUGHT[0]
        assert reply(budget=-1) == reply(budget=100) == (THOUGHT, ANSWER)


def test_a_budget_of_0_cuts_a_thought_that_cannot_be_switched_off(start, trained_model, tmp_path):
    template = tmp_path / "always.jinja"
    template.write_text(
        "{%- set enable_thinking = true %}" + (trained_model / "chat_template.jinja").read_text("utf-8"), "utf-8"
    )
    with start(export(trained_model, output=tmp_path, ctx=128, chat_template=template, verify=False).path) as engine:
        assert collect(engine.chat().send(QUESTION, think=False))[0] == THOUGHT
        assert collect(engine.chat().send(QUESTION, budget=0, max_tokens=20))[0] == THOUGHT[0]


def test_a_history_is_continued(start, trained_bundle):
    history = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    with start(trained_bundle) as engine:
        assert collect(engine.chat(history).send(FOLLOW_UP))[1] == SECOND_ANSWER


@pytest.mark.parametrize(("cap", "backend"), [(64, "cpu"), (300, "cpu"), (64, "gpu"), (300, "gpu")])
def test_a_reply_runs_to_the_cap_and_then_says_that_it_is_full(start, talker, cap, backend):
    prompt = prompt_tokens(talker(cap, backend), "Hi")
    with start(talker(cap, backend)) as engine:
        chat, chunks = engine.chat(), []
        with pytest.raises(ContextFullError, match=f"context of {cap} tokens is full. .* or export with"):
            chunks += chat.send("Hi")
        assert (chat.token_count, len(chunks)) == (cap, cap - prompt)
        with pytest.raises(ContextFullError):
            list(chat.send("More"))
        assert collect(engine.chat().send("Hi", max_tokens=3))[1]


def test_a_prompt_may_end_just_below_the_cap_and_no_later(start, talker):
    with Engine(talker(300)) as engine, engine.chat() as chat:
        list(chat.send("Hi", max_tokens=3))
        room = 256 - chat.token_count - len(engine.tokenize(chat.render("")))
    with start(talker(300), context=256) as engine:
        chat = engine.chat()
        list(chat.send("Hi", max_tokens=3))
        assert len(list(chat.send("7" * (room - 3), max_tokens=2))) == 2
        assert chat.token_count == 255
        for length in (300, 3000):
            with pytest.raises(ContextFullError, match="or load the bundle with a larger"):
                list(engine.chat().send("7" * length))


def test_the_cap_cannot_be_raised_at_load(start, tiny_bundle):
    with pytest.raises(BadInputError, match="at most 1024 tokens. Export it again"), start(tiny_bundle, context=2048):
        pass


@pytest.mark.parametrize("how", ["close", "interrupt", "next message"])
def test_a_stopped_reply_stays_in_the_chat_and_the_chat_goes_on(start, talker, how):
    with start(talker(8192)) as engine:
        chat = engine.chat(temperature=0)
        reply = chat.send("Hi")
        said = next(reply).text + next(reply).text
        if how == "close":
            reply.close()
        elif how == "interrupt":
            with pytest.raises(KeyboardInterrupt):
                reply.throw(KeyboardInterrupt)
        second, count = collect(chat.send("Again", max_tokens=8)), chat.token_count
        if how == "next message":
            with pytest.raises(BadInputError, match="This reply was stopped"):
                next(reply)

        history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": said}]
        assert second == collect(engine.chat(history, temperature=0).send("Again", max_tokens=8))
    assert count == prompt_tokens(talker(8192), "Again", history) + 8


def test_a_thought_that_was_stopped_stays_in_the_chat(start, trained_bundle):
    with start(trained_bundle) as engine:
        chat = engine.chat()
        reply = chat.send(QUESTION, think=True)
        thought = "".join(next(reply).text for _ in range(4))
        reply.close()
        list(chat.send(FOLLOW_UP, max_tokens=1))
        count = chat.token_count

    def tokens_with(**channels):
        history = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "", "channels": channels}]
        return prompt_tokens(trained_bundle, FOLLOW_UP, history) + 1

    assert count == tokens_with(thought=thought) > tokens_with()


def test_closing_in_the_middle_of_a_reply_stops_it_and_says_so(start, talker):
    with start(talker(8192)) as engine:
        chat = engine.chat()
        first = chat.send("Hi")
        next(first)
        chat.close()
        with pytest.raises(BadInputError, match="This chat has ended"):
            next(chat.send("Hi"))
        second = engine.chat().send("Hi")
        next(second)
    for reply in (first, second):
        with pytest.raises(BadInputError, match="This reply was stopped"):
            next(reply)


def test_a_closed_chat_is_not_kept(start, tiny_bundle):
    with start(tiny_bundle) as engine:
        with engine.chat() as chat:
            list(chat.send("Hi", max_tokens=2))
        gone = weakref.ref(chat)
        del chat
        gc.collect()
        assert gone() is None


def test_a_seed_gives_the_same_text_everywhere(start, talker):
    def replies(engine):
        return [collect(engine.chat(temperature=2, seed=seed).send("Hi", max_tokens=12)) for seed in (0, 1, -1)]

    with Engine(talker(300)) as host, start(talker(300)) as engine:
        assert replies(engine) == replies(host)
        assert len({text for _, text, _ in replies(engine)}) == 3


def test_limits_that_the_runtime_would_misread_are_refused(start, tiny_bundle):
    with start(tiny_bundle) as engine:
        with pytest.raises(BadInputError, match="temperature is -1"):
            engine.chat(temperature=-1)
        with pytest.raises(BadInputError, match="temperature is inf"):
            engine.chat(temperature=float("inf"))
        chat = engine.chat()
        for limit in (0, -1, 2**32 + 2):
            with pytest.raises(BadInputError, match=f"`max_tokens` is {limit}"):
                next(chat.send("Hi", max_tokens=limit))
        assert chat.token_count == 0
    for options, cause in (({"context": -1}, "context is -1"), ({"threads": -2}, "`threads` is -2")):
        with pytest.raises(BadInputError, match=cause), start(tiny_bundle, **options):
            pass


def test_a_temperature_of_any_size_is_the_same_everywhere(start, smol_bundle):
    def replies(engine):
        return [collect(engine.chat(temperature=t, seed=1).send("Hi", max_tokens=60)) for t in (1e-9, 1000, 1e5)]

    with Engine(smol_bundle) as host, start(smol_bundle) as engine:
        assert (found := replies(engine)) == replies(host)
        assert found[0] not in found[1:]  # the two hot ones are both close to an even draw, and may agree


def test_a_message_that_does_not_fit_is_left_out_and_the_chat_goes_on(start, trained_bundle):
    with start(trained_bundle, context=256) as engine:
        chat = engine.chat()
        assert collect(chat.send(QUESTION))[1] == ANSWER
        for words in (400, 110):  # more than the cap, and more than is left of it
            with pytest.raises(ContextFullError, match="doesn't fit, and was left out"):
                list(chat.send("7 " * words))
        assert collect(chat.send(message=FOLLOW_UP))[1] == SECOND_ANSWER
        count = chat.token_count
        history = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
        with engine.chat(history) as clean:
            list(clean.send(FOLLOW_UP))
            assert clean.token_count == count


def test_a_message_that_the_template_refuses_gives_the_reason_and_is_left_out(start, trained_bundle):
    with start(trained_bundle) as engine:
        chat = engine.chat()
        with pytest.raises(PlatformError, match="takes only text"):
            list(chat.send({"role": "user", "content": [{"type": "file", "name": "x"}]}))
        assert collect(chat.send(QUESTION))[1] == ANSWER


def test_what_the_template_has_no_place_for_is_refused(start, tiny_model, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role in ['user', 'assistant'] or m.role == 'system' and loop.first %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    system, turn = {"role": "System", "content": "Be brief."}, ["Hi", {"role": "assistant", "content": "Hello"}]
    with start(export(tiny_model, output=tmp_path, ctx=256, chat_template=template, verify=False).path) as engine:
        for history, what in (
            ([{**system, "role": "developer"}], "role `developer`"),
            ([system, *turn, system], "role `system` after the first"),
        ):
            with pytest.raises(BadInputError, match=f"has no place for a message with the {what}"):
                engine.chat(history)
        with pytest.raises(BadInputError, match="has no place for a tool call"):
            engine.chat(["Hi", TOOL_CALL])
        with pytest.raises(BadInputError, match="has no place for tools"):
            engine.chat(tools=[TOOL])
        chat = engine.chat([system, *turn])
        assert "system\nBe brief." in chat.render("Hi")
        with pytest.raises(BadInputError, match="role `tool`"):
            next(chat.send({"role": "tool", "content": "42"}))
        with pytest.warns(UserWarning, match="has no thinking switch"):
            assert list(chat.send("Hi", think=True, max_tokens=8))
    with pytest.raises(BadInputError, match="This engine has been closed"):
        engine.chat()


def test_tools_are_called_and_their_results_are_seen(start, actor):
    with start(actor) as engine, engine.chat(tools=TOOLS) as chat:
        assert collect(chat.send("Weather?")) == ("", "", [("weather", call) for call in CALLS])
        whole, seen = chat.usage.reply_tokens, chat.token_count
        assert (whole, chat.usage.first_token_s > 0) == (len(engine.tokenize(WRITTEN_CALLS)) + 1, True)
        assert collect(chat.send(RESULTS))[1] == "Sun, then rain."
        assert chat.usage.reused_tokens == seen

        def reply(max_tokens):
            with engine.chat(tools=TOOLS) as cut:
                _, text, calls = collect(cut.send("Weather?", max_tokens=max_tokens))
            return text, len(calls), cut.usage.ending

        assert reply(30) == (engine.detokenize(engine.tokenize(WRITTEN_CALLS)[:30]), 0, "max_tokens")
        assert (reply(whole - 1), reply(whole)) == (("", 2, "max_tokens"), ("", 2, "complete"))


def test_a_reply_says_how_it_ended_and_counts_its_tokens(start, actor):
    with start(actor) as engine:
        prompt = 1 + len(engine.tokenize(engine.chat().render("One?")))
        whole, first_word = len(engine.tokenize(FIRST)) + 1, len(engine.tokenize("First"))

        def reply(**options):
            with engine.chat() as chat:
                text = collect(chat.send("One?", **options))[1]
            return text, chat.usage.ending, chat.usage.prompt_tokens, chat.usage.reply_tokens

        assert reply() == reply(max_tokens=whole) == (FIRST, "complete", prompt, whole)
        assert reply(max_tokens=whole - 1) == (FIRST, "max_tokens", prompt, whole - 1)
        assert reply(max_tokens=first_word) == ("First", "max_tokens", prompt, first_word)
        assert reply(stop=["nowhere", "t, "]) == ("Firs", "stop", prompt, len(engine.tokenize("First, é")) - 2)
        assert reply(stop=". and")[0] == FIRST
        with engine.chat() as chat:
            list(chat.send("Think?", think=True))
            assert chat.usage.thought_tokens == len(engine.tokenize(f"{ACTORS_THOUGHT}\n</think>"))
            assert 0 < chat.usage.first_token_s < chat.usage.total_s
        assert collect(engine.chat(template=False).send(STORY, stop="\n"))[1] == "there was a fox."


def test_a_character_that_takes_several_tokens_is_written_in_a_chat_and_in_an_app(start, actor):
    """The actor has only bytes for these."""
    with start(actor) as engine:
        assert collect(engine.chat().send("Comma?"))[1] == SPLIT
        with AppChat(engine) as app:
            assert collect(app.send("Comma?"))[1] == SPLIT


def test_a_repetition_penalty_is_the_checkpoints_unless_another_is_given(start, talker, tmp_path):
    folder = tiny_checkpoint(tmp_path)
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(260)), "repetition_penalty": 8})

    def reply(engine, **options):
        return [chunk.text for chunk in engine.chat().send("Hi", max_tokens=30, **options)]

    with Engine(talker(300)) as plain, start(export(folder, output=folder, ctx=300, verify=False).path) as engine:
        assert reply(engine, repetition_penalty=1) == reply(plain)
        assert reply(engine) == reply(plain, repetition_penalty=8)
        assert len(set(reply(plain))) < len(set(reply(engine))) == 30
        with pytest.raises(BadInputError, match="repetition penalty is 0.9"):
            reply(engine, repetition_penalty=0.9)


@pytest.mark.parametrize("tokenizer", [tokenizers.chatml, tokenizers.spaced])
def test_no_bytes_that_a_model_writes_make_a_reply_fail(tmp_path, tokenizer):
    with Engine(export(tiny_checkpoint(tmp_path, tokenizer=tokenizer()), output=tmp_path, verify=False).path) as engine:
        for seed in range(40):
            with engine.chat(temperature=100, top_k=400, seed=seed) as chat:
                for _ in range(2):
                    list(chat.send("Hi", max_tokens=200))


def test_another_thread_can_stop_a_reply(start, talker, monkeypatch):
    monkeypatch.delattr("mobilize.device.runner.engine._DeviceConversation.read_ahead")  # it lets a reply finish
    with start(talker(8192)) as engine, engine.chat() as chat:
        chunks, cancel = [], threading.Event()
        for chunk in chat.send("Hi", cancel=cancel):
            chunks.append(chunk)
            cancel.set()
        assert (len(chunks), chat.usage.ending) == (1, "cancelled")
        assert len(list(chat.send("Again", max_tokens=3))) == 3


def test_the_oldest_turns_are_dropped_only_if_asked_and_the_system_message_stays(start, talker):
    system = {"role": "system", "content": "Be brief."}
    with start(talker(300)) as engine:
        chat, said, dropped = engine.chat([system], temperature=0, drop_oldest=True), [], 0
        for number in range(7):
            question = f"{number}" * 40
            said += [user(question), assistant("".join(chunk.text for chunk in chat.send(question, max_tokens=4)))]
            dropped += chat.usage.dropped_messages
        assert dropped in (6, 8, 10)
        seen = chat.usage.prompt_tokens
        with pytest.raises(ContextFullError, match="doesn't fit"):
            list(chat.send("7" * 300))
        assert seen == len(engine.tokenize(engine.chat([system, *said[dropped:-2]]).render(said[-2])))
        with pytest.raises(ContextFullError, match="doesn't fit"):
            list(engine.chat([system, *said]).send("Hi"))


def test_threads_for_a_gpu_get_a_warning():
    with pytest.warns(UserWarning, match="`threads` has no effect on the GPU"):
        require_threads(2, "gpu")
