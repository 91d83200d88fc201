"""What the server refuses, each in OpenAI's form of an error."""

import json
import socket

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobilize import BadInputError, PlatformError
from mobilize.device import load
from mobilize.runtime import Engine
from mobilize.server import serve
from mobilize.server.bodies import ChatBody, CompletionBody
from mobilize.server.errors import ApiError
from mobilize.server.questions import chat_questions, completion_questions
from mobilize.server.recent_items import RecentItems
from mobilize.server.response_input import ResponseBody
from tests.support.actor import FIRST, TOOLS, user

ONE = {"model": "actor", "messages": [user("One?")]}
CHAT = "chat/completions"


def request(client, path=CHAT, method="POST", **options):
    return httpx.request(method, f"{client.base_url}{path}", trust_env=False, timeout=120, **options)


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["param"], error["message"]


def after_a_call(arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}
    return [user("Hi"), call, {"role": "tool", "content": "sun"}]


def schema(**keywords):
    return {"type": "json_schema", "json_schema": {"schema": keywords}}


@pytest.mark.parametrize(
    ("more", "param", "cause"),
    [
        ({"logprobs": True}, "logprobs", "not their probabilities"),
        ({"logit_bias": {"5": 1}}, "logit_bias", "can't honour"),
        ({"repetition_penalty": 0.5}, "repetition_penalty", "greater than or equal to 1"),
        ({"temprature": 1}, "temprature", "Did you mean `temperature`"),
        ({"functions": [{"name": "f"}]}, "functions", "Use `tools`"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
        ({"max_tokens": True}, "max_tokens", "valid integer"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
        ({"stop": ["a", ""]}, "stop[1]", "at least 1 character"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "function", "content": ""}]}, "messages[0]", "'function'"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content", "takes only text"),
        ({"messages": after_a_call('{"a": NaN}')}, None, "what JSON can hold"),
        ({"messages": after_a_call('{"a": 1e999}')}, None, "what JSON can hold"),
        ({"messages": after_a_call("[" * 600 + "]" * 600)}, None, "32 levels"),
        ({"messages": [user("a")] * 2049}, "messages", "at most 2048"),
        ({"chat_template_kwargs": {"date": "x"}}, "chat_template_kwargs.date", "can't honour"),
        ({"reasoning_effort": "none", "thinking_token_budget": 5}, "reasoning_effort", "disagree"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        ({"tools": TOOLS * 2}, None, "Two tools are named"),
        ({"tool_choice": "required"}, "tool_choice", "doesn't have"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a `json_schema`"),
        ({"response_format": schema(type="word")}, None, "is not valid"),
        ({"response_format": schema(**{"$ref": "#/none"}), "stream": True}, None, "has no part at"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(client, more, param, cause):
    status, named, message = refusal(request(client, json=ONE | more))
    assert (status, named, cause in message) == (400, param, True), message


@pytest.mark.parametrize(
    ("more", "param"),
    [({"prompt": [1, 2]}, "prompt"), ({"logprobs": 0}, "logprobs"), ({"suffix": "x"}, "suffix"), ({"n": 65}, "n")],
)
def test_so_it_is_for_a_completion(client, more, param):
    assert refusal(request(client, "completions", json={"prompt": ["a", "b"]} | more))[:2] == (400, param)


@pytest.mark.parametrize(
    ("more", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send the whole history"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "Set `store` to false"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content", "takes only text"),
        ({"tools": [{"type": "web_search", "name": "web"}]}, "tools[0].type", "'function'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs a `schema`"),
        ({"background": True}, "background", "can't honour"),
    ],
)
def test_and_for_a_response(client, more, param, cause):
    status, named, message = refusal(request(client, "responses", json={"input": "One?"} | more))
    assert (status, named, cause in message) == (400, param, True), message


def test_fields_that_cannot_change_a_reply_pass(client):
    more = {"store": True, "prompt_cache_key": "a", "safety_identifier": "b", "metadata": {"c": "d"}}
    message = user("One?") | {"name": "Ann", "provider_specific_fields": {"refusal": None}}
    assert request(client, json=more | {"messages": [message]}).json()["choices"][0]["message"]["content"] == FIRST


def test_an_earlier_call_may_have_an_empty_text_for_no_arguments(client):
    replies = [request(client, json={"messages": after_a_call(text)}).json() for text in ("", "{}")]
    assert replies[0]["usage"]["prompt_tokens"] == replies[1]["usage"]["prompt_tokens"]


def test_values_that_ask_for_nothing_pass(client):
    idle = {"logprobs": False, "logit_bias": {}, "store": False, "n": 1, "tools": [], "stop": None, "audio": None}
    content = b"\xef\xbb\xbf" + json.dumps(ONE | idle | {"temperature": 0, "user": "ann"}).encode()
    assert request(client, content=content).json()["choices"][0]["message"]["content"] == FIRST


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"a": "\xe9"}', 400, "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not valid JSON"),
        (b'{"n": 1, "n": 2}', 400, "given twice"),
        (b"[" * 100_000, 400, "32 levels"),
        (b" " * 2_000_001, 413, "2,000,000 bytes"),
        ([b" " * 1_000_000] * 3, 413, "2,000,000 bytes"),  # with no length given
    ],
    ids=range(8),
)
def test_a_bad_body(client, content, status, cause):
    found, _, message = refusal(request(client, content=content))
    assert (found, cause in message) == (status, True), message


@settings(max_examples=150)
@given(data=st.data())
def test_no_value_makes_a_request_fail_unexpectedly(engine, data):
    keys = st.sampled_from(["role", "content", "type", "function", "name", "tool_calls", "arguments", "schema", "$ref"])
    words = st.sampled_from(["", "user", "assistant", "tool", "text", "function", "required", "json_schema", "low"])
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | words,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    )
    kind, least = data.draw(
        st.sampled_from([(ChatBody, ONE), (CompletionBody, {"prompt": "a"}), (ResponseBody, {"input": "a"})])
    )
    more = data.draw(st.dictionaries(st.sampled_from([*kind.model_fields]), values, max_size=2))
    try:
        body = kind.read(json.dumps(least | more).encode())
        body = body.as_chat(RecentItems()) if kind is ResponseBody else body
        questions = completion_questions(body) if kind is CompletionBody else chat_questions(body, engine, False)
        status = 200 * bool(questions)
    except Exception as error:
        status = ApiError.of(error).status
    assert status in (200, 400)


def test_other_routes(client):
    assert refusal(request(client, "embeddings"))[0] == 404
    assert refusal(request(client, method="GET"))[0] == 405


def test_web_origins_and_other_hosts_names_are_refused(client):
    def status(**headers):
        return request(client, "models", "GET", headers=headers).status_code

    assert {status(host=name) for name in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000")} == {200}
    assert {status(host=name) for name in ("site.example", "localhost.site.example:80", "127.0.0.1.example")} == {403}
    assert {status(origin=origin) for origin in ("https://site.example", "null", "http://localhost:3000")} == {403}


def test_another_address_needs_a_key(actor, rig, monkeypatch):
    """In the rig's private network."""
    monkeypatch.delenv("MOBILIZE_API_KEY", raising=False)
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(BadInputError, match="Set MOBILIZE_API_KEY"), serve(load(actor, "local"), host=host):
            pass
    monkeypatch.setenv("MOBILIZE_API_KEY", "sesame\n")
    for host in ("0.0.0.0", "localhost"):
        with serve(Engine(actor), host=host, port=0) as url:
            client = openai.OpenAI(base_url=url.replace("0.0.0.0", "127.0.0.1"), api_key="sesame")
            assert client.chat.completions.create(**ONE).choices[0].message.content == FIRST
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="sesam").models.list()
            assert refusal(request(client, json=ONE))[0] == 401
            named = request(client, "models", "GET", headers={"host": "desk.example", "authorization": "bearer sesame"})
            assert named.status_code == (403 if host == "localhost" else 200)


def test_a_port_in_use_is_said_before_a_device_is_looked_for(actor):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(PlatformError, match="Give another --port"):
        serve(load(actor, "no such phone"), port=taken.getsockname()[1]).__enter__()
