"""The real `openai` client against the actor, which answers only if every token of its prompt is right."""

import json
from dataclasses import replace

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from mobilize.bundle.reader import read_bundle
from mobilize.chat.reply import Chunk
from mobilize.runtime import Engine
from mobilize.server.answers import _trimmed
from mobilize.server.bodies import ChatBody
from mobilize.server.errors import ApiError
from mobilize.server.questions import chat_questions
from tests.support.actor import (
    CALLS,
    FIRST,
    FORCED,
    ILL_TYPED,
    PARAMETERS,
    RESULTS,
    RULES,
    STORY,
    STRICT_TOOLS,
    THOUGHT,
    TOOLS,
    WRITTEN_CALLS,
    assistant,
    user,
)


def ask(client, *messages, model="actor", **options):
    """The whole reply, once its stream has been seen to say the same. Both must fit the client's types."""
    messages = [user(each) if isinstance(each, str) else each for each in messages]
    create = client.chat.completions.with_raw_response.create
    whole = ChatCompletion.model_validate(create(model=model, messages=messages, **options).http_response.json())
    counted = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model=model, messages=messages, **counted, **options).parse()
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
        parts = [part for part in parts if part.index == choice.index]
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        for key in ("content", "reasoning_content"):
            assert "".join(getattr(p.delta, key, "") or "" for p in parts) == (getattr(choice.message, key, "") or "")
        streamed = [(call.index, call.function.to_dict()) for part in parts for call in part.delta.tool_calls or ()]
        assert streamed == [*enumerate(call.function.to_dict() for call in choice.message.tool_calls or ())]
    return whole


def said(reply):
    return reply.choices[0].message.content, reply.choices[0].finish_reason


def calls_of(reply):
    return [json.loads(call.function.arguments) for call in reply.choices[0].message.tool_calls or ()]


def test_the_model_is_listed_and_no_other_answers(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len, model.device, model.backend) == ("actor", 4096, "local", "cpu")
    assert client.models.retrieve("actor") == model
    for call in (lambda: client.models.retrieve("a/b"), lambda: ask(client, "One?", model="gpt-4o")):
        with pytest.raises(openai.NotFoundError, match="has the model `actor`"):
            call()


def test_usage_and_finish_reason_are_true(client, actor):
    with Engine(actor) as engine:
        prompt, whole = 1 + len(engine.tokenize(engine.chat().render("One?"))), len(engine.tokenize(FIRST)) + 1
    for options, expected in (
        ({}, (FIRST, "stop", whole)),
        ({"max_tokens": whole}, (FIRST, "stop", whole)),
        ({"max_completion_tokens": whole - 1}, (FIRST, "length", whole - 1)),
        ({"n": 2}, (FIRST, "stop", 2 * whole)),
    ):
        reply = ask(client, "One?", **options)
        assert (*said(reply), reply.usage.completion_tokens, reply.usage.prompt_tokens) == (*expected, prompt)
    assert said(ask(client, "One?", stop=["never", " Then"])) == (FIRST.partition(" Then")[0], "stop")
    timings = ask(client, "One?").timings
    assert 0 < timings["first_token_s"] < timings["total_s"]
    assert timings["decode_tps"] == pytest.approx((whole - 2) / (timings["total_s"] - timings["first_token_s"]), 0.1)
    assert ask(client, "One?", max_tokens=2).timings["decode_tps"] is None  # the two tokens arrive together


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_request_that_extends_the_last_reuses_its_cache(start, actor, rewinds):
    bundle = read_bundle(actor)
    client = start(Engine(bundle if rewinds else replace(bundle, manifest=None)))
    developer = {"role": "developer", "content": [{"type": "text", "text": RULES["content"]}]}
    first = client.chat.completions.create(model="actor", messages=[developer, user("One?")])
    second = client.chat.completions.create(
        model="actor", messages=[RULES, user("One?"), first.choices[0].message, user("More?")]
    )
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [
        0,
        first.usage.total_tokens,
    ]
    assert (said(first)[0], said(second)[0]) == (FIRST, "Third.")
    other = ask(client, RULES, "Two?")
    assert (said(other)[0], other.usage.prompt_tokens_details.cached_tokens > 1200) == ("Second.", rewinds)


def test_calls_have_typed_arguments_and_results_may_come_in_any_order(client):
    reply = ask(client, "Weather?", tools=TOOLS)
    assert (calls_of(reply), said(reply)) == (CALLS, (None, "tool_calls"))
    called = reply.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(called.tool_calls, ("sun", "rain"), strict=True)
    ]
    assert said(ask(client, "Weather?", called, *reversed(results), tools=TOOLS)) == ("Sun, then rain.", "stop")
    with pytest.raises(openai.BadRequestError, match="Each tool call needs one result"):
        ask(client, "Weather?", called, results[0], tools=TOOLS)


@pytest.mark.parametrize("ids", [({}, {}), ({"id": "a"}, {"id": "b"})])
def test_results_without_ids_get_the_names_of_their_own_calls(engine, ids):
    calls = [{"function": {"name": name, "arguments": "{}"}} | id_ for name, id_ in zip("fg", ids, strict=True)]

    def messages(results):
        body = ChatBody(messages=[user("Hi"), assistant("", tool_calls=calls), *results])
        return chat_questions(body, engine, drop_oldest=False)[0].messages

    assert [(each["name"], each["content"]) for each in messages(RESULTS)[2:]] == [("f", "sun"), ("g", "rain")]
    with pytest.raises(ApiError, match="Each tool call needs one result"):
        messages(RESULTS[:1])


def test_the_choice_of_tools_is_honoured(client):
    assert said(ask(client, "Weather?", tools=TOOLS, tool_choice="none"))[0] == "No tools."
    assert calls_of(ask(client, "Weather?", tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
        reply = ask(client, "Bonn?", tools=TOOLS, tool_choice=choice)
        assert (calls_of(reply), said(reply)) == ([{"city": "Bonn", "days": 2}], (None, "tool_calls"))
    assert calls_of(ask(client, "Weather?", tools=TOOLS, tool_choice="required")) == CALLS


def test_a_call_that_is_cut_short_is_text_unless_it_was_forced(client):
    cut = ask(client, "Weather?", tools=TOOLS, max_tokens=30)
    assert (calls_of(cut), said(cut)[1], len(said(cut)[0]) > 20) == ([], "length", True)
    assert WRITTEN_CALLS.startswith(said(cut)[0])
    forced = ask(client, "Bonn?", tools=TOOLS, tool_choice="required", max_tokens=30)
    assert (calls_of(forced), said(forced)) == ([], ("", "length"))


def test_a_call_whose_stop_token_is_the_last_allowed_is_whole(client):
    needed = ask(client, "Weather?", tools=TOOLS).usage.completion_tokens
    reply = ask(client, "Weather?", tools=TOOLS, max_tokens=needed)
    assert (calls_of(reply), said(reply)) == (CALLS, (None, "tool_calls"))


def test_with_tools_and_a_schema_the_reply_is_calls_or_fits_the_schema(client):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert calls_of(ask(client, "Weather?", **options)) == CALLS
    assert said(ask(client, "Bonn?", **options)) == (FORCED, "stop")


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}])
def test_a_call_of_the_wrong_types_is_text_beside_the_others(client, options):
    reply = ask(client, "Three?", tools=TOOLS, **options)
    assert (calls_of(reply), said(reply)[0]) == (CALLS, ILL_TYPED)


def test_parts_and_speakers_stay_apart(client):
    parts = [{"type": "text", "text": text} for text in ("What is 1", "2 plus 0?")]
    assert said(ask(client, user(parts)))[0] == "Parted."
    assert said(ask(client, user("One?") | {"name": "Ann"}, user("Two?") | {"name": "Bo"}))[0] == "Both."


def test_a_call_that_breaks_a_strict_tool_is_an_error(client):
    assert calls_of(ask(client, "Badly?", tools=TOOLS)) == [{"days": 2}]
    with pytest.raises(openai.UnprocessableEntityError, match="doesn't fit that strict tool"):
        ask(client, "Badly?", tools=STRICT_TOOLS)


def test_thinking(client):
    for switch in ({"reasoning_effort": "high"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}):
        reply = ask(client, "Think?", **switch)
        message = reply.choices[0].message
        assert (message.reasoning_content.strip(), message.content) == (THOUGHT, "Thought through.")
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    assert said(ask(client, "Think?", message, "More?", reasoning_effort="none"))[0] == "After thought."
    assert ask(client, "Think?", extra_body={"thinking_token_budget": 1}).choices[0].message.reasoning_content == "L"
    assert said(ask(client, "Think?", reasoning_effort="low", max_tokens=3)) == ("", "length")
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": PARAMETERS}}
    held = ask(client, "JSON?", reasoning_effort="medium", response_format=schema)
    assert json.loads(said(held)[0]) == {"city": "New York 北京", "days": 2}


def test_completions(client):
    def complete(**options):
        whole = Completion.model_validate(client.completions.create(model="actor", **options).to_dict())
        parts = [chunk.choices[0] for chunk in client.completions.create(model="actor", stream=True, **options)]
        assert "".join(part.text for part in parts) == "".join(choice.text for choice in whole.choices)
        return [(choice.text, choice.finish_reason) for choice in whole.choices], whole.usage

    assert complete(prompt=STORY, max_tokens=99)[0] == [(" there was a fox.\nIt ran.", "stop")]
    assert complete(prompt=STORY, stop="\n", echo=True)[0] == [(f"{STORY} there was a fox.", "stop")]
    choices, usage = complete(prompt=[STORY, STORY], n=2, max_tokens=2)
    assert (len(choices), {reason for _, reason in choices}, usage.completion_tokens) == (4, {"length"}, 8)
    assert usage.prompt_tokens == 2 * complete(prompt=STORY)[1].prompt_tokens


def test_sampling_and_the_cap(start, talker):
    client = start(Engine(talker(300)), name="actor")

    def text(**options):
        return said(client.chat.completions.create(model="actor", messages=[user("Hi")], max_tokens=24, **options))[0]

    greedy, seeded = text(temperature=0), [text(temperature=2, seed=seed) for seed in (0, 1, 2**40, 0)]
    assert (len({greedy, *seeded}), seeded[0]) == (4, seeded[-1])
    assert text(temperature=2, top_p=1e-4) == text(temperature=2, extra_body={"top_k": 1}) == greedy
    assert greedy not in (text(temperature=0, presence_penalty=-2), text(temperature=0, frequency_penalty=-2))
    assert len({c.message.content for c in ask(client, "Hi", temperature=2, seed=5, n=3, max_tokens=9).choices}) == 3
    full = ask(client, "Hi", temperature=0)
    assert (said(full)[1], full.usage.total_tokens) == ("length", 300)
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(model="actor", messages=[user("7" * 300)], stream=stream)
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="no channel for thoughts"):
        text(reasoning_effort="low")
    assert greedy != text(temperature=0, extra_body={"repetition_penalty": 5})
    offered = ask(client, "Hi", temperature=0, max_tokens=24, tools=TOOLS)
    assert (said(offered)[0], "no place for tools" in offered.warnings[0]) == (greedy, True)


def test_the_oldest_turns_are_dropped_if_the_server_was_told_to(start, talker):
    client = start(Engine(talker(300)), name="actor", drop_oldest=True)
    reply = ask(client, *[user("7" * 60), assistant("8" * 60)] * 3, "Hi", max_tokens=4, temperature=0)
    assert (reply.timings["dropped_messages"], reply.usage.completion_tokens) == (4, 4)


def test_a_real_model_fills_the_clients_own_types(start, smol_bundle):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)

    class Answer(pydantic.BaseModel):
        capital: Place

    client, options = start(Engine(smol_bundle)), {"model": "smol", "temperature": 0, "max_tokens": 40}
    messages = [user("What is the capital of France? Answer in JSON.")]
    parsed = client.chat.completions.parse(messages=messages, response_format=Answer, **options).choices[0].message
    assert parsed.parsed.capital.city == "Paris"
    reply = client.chat.completions.create(
        messages=[*messages, parsed, user("And of Italy?")], response_format={"type": "json_object"}, **options
    )
    assert "Rome" in str(json.loads(said(reply)[0]).values())


@given(st.lists(st.text("a\n ", min_size=1, max_size=3), max_size=6))
def test_only_line_breaks_beside_a_thought_or_a_call_are_trimmed(pieces):
    def text(before, after):
        chunks = _trimmed([*before, *(Chunk("text", piece) for piece in pieces), *after], spaced=False)
        return "".join(chunk.text for chunk in chunks if chunk.kind == "text")

    assert text([], []) == "".join(pieces)
    assert text([Chunk("thought", "x")], [Chunk("tool_call", "f")]) == "".join(pieces).strip("\n")
