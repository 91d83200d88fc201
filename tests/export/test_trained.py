"""A model that really thinks, answers and calls a tool, from its checkpoint to an app's eyes."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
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


@pytest.fixture(scope="module")
def client(trained_bundle, tmp_path_factory):
    """The real OpenAI client, on Google's own server."""
    env = os.environ | {"HOME": str(tmp_path_factory.mktemp("home"))}
    subprocess.run([LITERT_LM, "import", trained_bundle, "trained"], env=env, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LITERT_LM, "serve", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=env) as server:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
            for _ in range(600):
                try:
                    client.models.list()
                    break
                except openai.APIConnectionError:
                    time.sleep(0.1)
            yield client
        finally:
            server.kill()


def test_the_openai_client_gets_standard_tool_calls(client):
    messages = [{"role": "user", "content": known.TOOL_QUESTION}]
    options = {"model": "trained", "tools": [known.TOOL], "max_completion_tokens": 80}
    choice = client.chat.completions.create(messages=messages, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "weather")
    assert json.loads(call.function.arguments) == {"city": known.CITY}

    streamed = client.chat.completions.create(messages=messages, stream=True, **options)
    (piece,) = [piece for chunk in streamed for piece in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads(piece.function.arguments) == {"city": known.CITY}

    for result, answer in known.TOOL_ANSWERS.items():
        turns = [
            choice.message.model_dump(exclude_none=True),
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
        assert client.chat.completions.create(messages=messages + turns, **options).choices[0].message.content == answer
