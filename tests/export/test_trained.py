"""A model that really thinks, answers and calls a tool, from its checkpoint to an app's eyes."""

import sys
from pathlib import Path

import litert_lm
import pytest

from mobilize.export import export
from mobilize.runtime import Engine
from tests.support import training as known
from tests.support.replies import collect

LITERT_LM = Path(sys.executable).with_name("litert-lm")


@pytest.fixture(scope="module")
def engine(trained_bundle):
    with Engine(trained_bundle) as engine:
        yield engine


@pytest.mark.parametrize("second", [None, False, True])
@pytest.mark.parametrize("first", [None, False, True])
def test_it_thinks_only_when_a_request_says_so(engine, first, second):
    with engine.chat() as chat:
        assert collect(chat.send(known.QUESTION, think=first)) == (known.THOUGHT if first else "", known.ANSWER, [])
        thought = known.SECOND_THOUGHT if second else ""
        assert collect(chat.send(known.FOLLOW_UP, think=second)) == (thought, known.SECOND_ANSWER, [])


@pytest.mark.parametrize(("for_the_chat", "for_the_request"), [(None, True), (True, None)])
def test_a_budget_ends_the_thought_and_the_answer_follows(engine, for_the_chat, for_the_request):
    with engine.chat(think=for_the_chat) as chat:
        reply = chat.send(known.QUESTION, think=for_the_request, budget=len(engine.tokenize("France,")), max_tokens=60)
        assert collect(reply) == ("France,", known.ANSWER, [])


@pytest.mark.parametrize("kv", ["f16", "f32"])
def test_a_wider_cache_holds_the_same_chat(trained_model, tmp_path, kv):
    with Engine(export(trained_model, output=tmp_path, ctx="1k", kv=kv).path) as engine:
        chat = engine.chat()
        assert collect(chat.send(known.QUESTION, think=True)) == (known.THOUGHT, known.ANSWER, [])
        assert collect(chat.send(known.FOLLOW_UP)) == ("", known.SECOND_ANSWER, [])


def test_no_character_is_broken_between_chunks(engine):
    with engine.chat() as chat:
        pieces = [chunk.text for chunk in chat.send(known.QUESTION)]
    assert len(pieces) > 10
    assert "".join(pieces) == known.ANSWER


@pytest.mark.parametrize(("result", "answer"), known.TOOL_ANSWERS.items())
def test_it_calls_the_tool_and_answers_from_the_result(engine, result, answer):
    with engine.chat(tools=[known.TOOL]) as chat:
        assert collect(chat.send(known.TOOL_QUESTION)) == ("", "", [("weather", {"city": known.CITY})])
        assert collect(chat.send({"role": "tool", "content": result}, max_tokens=40)) == ("", answer, [])


@pytest.mark.parametrize(("result", "answer"), known.TOOL_ANSWERS.items())
def test_googles_own_binding_runs_the_tool(trained_bundle, result, answer):
    class Weather(litert_lm.Tool):
        def get_tool_description(self):
            return known.TOOL

        def execute(self, param):
            calls.append(param)
            return result

    calls = []
    with (
        litert_lm.Engine(str(trained_bundle), cache_dir=":nocache") as engine,
        engine.create_conversation(tools=[Weather()]) as conversation,
    ):
        reply = conversation.send_message(known.TOOL_QUESTION, max_output_tokens=80)
    assert (calls, reply["content"][0]["text"].strip()) == ([{"city": known.CITY}], answer)
