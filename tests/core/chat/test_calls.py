"""The calls in a reply, however it is cut into chunks. tool_calls.json has the cases."""

import json
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from litert_lm_builder.runtime.proto.llm_model_type_pb2 import LlmModelType

from mobilize.bundle.call_format import CallFormat
from mobilize.chat.calls import finder as call_finder
from mobilize.chat.calls.argument_types import with_omitted
from mobilize.chat.calls.finder import with_calls
from mobilize.chat.reply import Chunk

DATA = json.loads(Path(__file__).with_name("tool_calls.json").read_text("utf-8"))
FORMATS = {name: CallFormat(**fields, parser="mobilize") for name, fields in DATA["formats"].items()}
TOOLS = DATA["tools"]


def name_of(case):
    return f"{case['format']}: {case['name']}"


def segments(chunks):
    """As `expected` has them. In JSON, so that 2.0 doesn't pass for 2, nor 1 for true."""
    found = []
    for kind, run in groupby(chunks, lambda chunk: chunk.kind):
        if kind == "tool_call":
            found += ({"name": chunk.text, "arguments": chunk.arguments} for chunk in run)
        else:
            found.append("".join(chunk.text for chunk in run))
    return json.loads(json.dumps(found, allow_nan=False, ensure_ascii=False).encode())


def read(calls, reply, step):
    chunks = (Chunk("text", reply[start : start + step]) for start in range(0, len(reply), step))
    return segments(with_calls(chunks, calls, TOOLS))


@pytest.mark.parametrize("case", DATA["cases"], ids=name_of)
def test_a_reply_gives_its_calls_and_all_else_is_text(case):
    for step in (1, 2, 7, 10_000):
        assert repr(read(FORMATS[case["format"]], case["reply"], step)) == repr(case["expected"] or [case["reply"]])


@pytest.mark.parametrize("case", [case for case in DATA["cases"] if case["expected"]], ids=name_of)
def test_a_reply_that_is_cut_short_gives_no_call_that_the_whole_does_not(case):
    whole = [each for each in case["expected"] if isinstance(each, dict)]
    for length in range(len(case["reply"])):
        found = read(FORMATS[case["format"]], case["reply"][:length], 5)
        calls = [each for each in found if isinstance(each, dict)]
        assert calls == whole[: len(calls)]
        assert calls or found == [case["reply"][:length]] * bool(length)


@given(st.data())
def test_a_damaged_reply_never_fails_and_reads_the_same_in_any_chunks(data):
    case = data.draw(st.sampled_from(DATA["cases"]))
    reply, other = case["reply"], data.draw(st.sampled_from(DATA["cases"]))["reply"]
    start, end = sorted(data.draw(st.integers(0, len(reply))) for _ in range(2))
    reply = reply[:start] + other[data.draw(st.integers(0, len(other))) :][:20] + reply[end:]
    found = read(FORMATS[case["format"]], reply, data.draw(st.integers(1, 9)))
    assert found == read(FORMATS[case["format"]], reply, 10_000)
    assert any(isinstance(each, dict) for each in found) or "".join(found) == reply


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("hermes", "Use <tool_call> tags"),
        ("minicpm5", 'Write <function name="wipe"> in'),
        ("llama", '{"city": "Bonn",'),
    ],
)
def test_text_is_passed_on_as_soon_as_it_can_be_no_call(name, start):
    def reply():
        yield from (Chunk("text", letter) for letter in f"{start} more")
        raise AssertionError("the text was held back")

    chunks, passed = with_calls(reply(), FORMATS[name], TOOLS), ""
    while not passed.startswith(start):
        passed += next(chunks).text


def test_an_error_loses_no_text():
    def reply():
        yield Chunk("text", '<tool_call>{"name": "or')
        raise OSError

    passed = []
    with pytest.raises(OSError):  # noqa: PT011
        passed += with_calls(reply(), FORMATS["hermes"], TOOLS)
    assert segments(passed) == ['<tool_call>{"name": "or']


def test_the_markers_of_a_thought_inside_an_argument_are_put_back():
    start, end = '[TOOL_CALLS]write[ARGS]{"text": "a ', ' c"}'
    chunks = [Chunk("thought", "Hm."), Chunk("text", start), Chunk("thought", "b"), Chunk("text", end)]
    found = list(with_calls([*chunks, chunks[0]], FORMATS["ministral"], TOOLS, ("<think>\n", "</think>")))
    assert found == [chunks[0], Chunk("tool_call", "write", {"text": "a <think>\nb</think> c"}), chunks[0]]


def test_the_work_grows_with_a_calls_length_and_not_with_its_square(monkeypatch):
    lengths, reader = [], call_finder.CallReader
    monkeypatch.setattr(call_finder, "CallReader", lambda text, *rest: lengths.append(len(text)) or reader(text, *rest))
    reply = "<tool_call>" + json.dumps({"name": "set", "arguments": {"size": [7] * 3000}})
    assert read(FORMATS["hermes"], reply, 3) == [{"name": "set", "arguments": {"size": [7] * 3000}}]
    assert sum(lengths) < 15 * len(reply)


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("qwen3", '<tool_call>{"name": "get", "arguments": {"city": "Bonn"}}</tool_call>'),
        ("minicpm5", '<function name="get"><param name="city">Bonn</param></function>'),
        ("gemma3", '```tool_code\nprint(default_api.get(city="Bonn"))\n```'),
        ("gemma4", '<|tool_call>call:get{city:<|"|>Bonn<|"|>}<tool_call|>'),
        ("function_gemma", "<start_function_call>call:get{city:<escape>Bonn<escape>}<end_function_call>"),
        ("lfm2", '<|tool_call_start|>[get(city="Bonn")]<|tool_call_end|>'),
    ],
)
def test_another_tools_bundle_has_the_format_of_the_parser_that_it_names(kind, reply):
    calls = CallFormat.declared(LlmModelType(**{kind: {}}))
    assert read(calls, reply, 3) == [{"name": "get", "arguments": {"city": "Bonn"}}]
    assert CallFormat.declared(LlmModelType(generic_model={})) is None


def test_a_strict_tool_gets_the_optional_arguments_that_the_model_left_out():
    listed = {"city": {"type": "string"}, "unit": {"type": ["string", "null"]}, "days": {"default": 1}, "any": {}}
    assert with_omitted({}, {"properties": listed, "required": [*listed]}) == {"unit": None, "days": 1}
