"""/v1/responses, through the real `openai` client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from mobilize.server import recent_items
from tests.support.actor import CALLS, FIRST, RULES, THOUGHT, TOOLS, assistant, user

FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def ask(client, given, **options):
    """The whole response, once its stream has been seen to say the same. Both must fit the client's types."""
    options |= {"model": "actor", "input": given}
    whole = Response.model_validate(client.responses.with_raw_response.create(**options).http_response.json())
    events = [EVENT.validate_python(event.to_dict()) for event in client.responses.create(stream=True, **options)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [event.item for event in events if event.type.endswith("item.done")] == events[-1].response.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    return whole


def test_a_text_and_a_history_with_instructions(client):
    first = ask(client, "One?")
    assert (first.output_text, first.status) == (FIRST, "completed")
    counted = client.chat.completions.create(model="actor", messages=[user("One?")]).usage
    assert (first.usage.input_tokens, first.usage.total_tokens) == (counted.prompt_tokens, counted.total_tokens)
    for reply in (assistant(FIRST), *first.output):
        assert ask(client, [user("One?"), reply, user("More?")], instructions=RULES["content"]).output_text == "Third."


def test_a_reply_that_is_cut_short_is_incomplete(client):
    cut = ask(client, "One?", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.usage.output_tokens == 3


def test_calls_and_their_results(client):
    calls = ask(client, "Weather?", tools=FLAT_TOOLS).output
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", each) for each in CALLS]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ("sun", "rain"), strict=True)
    ]
    assert ask(client, [user("Weather?"), *calls, *results], tools=FLAT_TOOLS).output_text == "Sun, then rain."
    (forced,) = ask(client, "Bonn?", tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "weather"}).output
    assert json.loads(forced.arguments) == {"city": "Bonn", "days": 2}


def test_a_thought_is_an_item_that_can_be_sent_back_whole_or_by_its_id(client):
    response = ask(client, "Think?", reasoning={"effort": "high", "summary": "auto"})
    assert (response.output[0].content[0].text.strip(), response.output_text) == (THOUGHT, "Thought through.")
    for items in (response.output, [{"type": "item_reference", "id": item.id} for item in response.output]):
        assert ask(client, [user("Think?"), *items, user("More?")]).output_text == "After thought."


def test_only_the_latest_items_are_kept_and_none_against_the_clients_wish(client, monkeypatch):
    def refer_to(response):
        return ask(client, [user("One?"), {"type": "item_reference", "id": response.output[0].id}, user("More?")])

    unkept, old = ask(client, "One?", store=False), ask(client, "One?")
    refer_to(old)
    monkeypatch.setattr(recent_items, "MAX_CHARACTERS", 500)
    ask(client, "One?")
    for response in (unkept, old):
        with pytest.raises(openai.BadRequestError, match="keeps only the latest"):
            refer_to(response)


def test_the_clients_helpers_parse_json(client):
    class Trip(pydantic.BaseModel):
        city: str
        days: int

    options = {"model": "actor", "input": "JSON?", "text_format": Trip, "reasoning": {"effort": "high"}}
    with client.responses.stream(**options) as stream:
        streamed = stream.get_final_response().output_parsed
    assert streamed == client.responses.parse(**options).output_parsed == Trip(city="New York 北京", days=2)
