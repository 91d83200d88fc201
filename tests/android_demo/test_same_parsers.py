"""The library's readers of calls, patterns and schemas, held to Python's."""

import json
import re
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from litert_lm_builder.runtime.proto.llm_model_type_pb2 import LlmModelType

from mobilize import BadInputError
from mobilize.base.json_schema import FORMATS
from mobilize.bundle.call_format import PARSERS, CallFormat
from mobilize.chat.calls.finder import with_calls
from mobilize.chat.constraints.constraint import Constraint
from mobilize.chat.messages import for_runtime
from mobilize.chat.reply import Chunk
from mobilize.chat.workarounds.spelling import Spelling
from tests.android_demo.bundles import foreign
from tests.android_demo.test_same_chat import merged
from tests.core.chat.test_calls import DATA, TOOLS, name_of, segments
from tests.core.chat.test_constraints import ATOMS, EMITTED, PATTERNS, SCHEMAS

REFUSED = "refused"


@pytest.fixture(scope="module")
def java(desktop):
    with desktop.shell("mobilize.android.Shell") as shell:
        yield lambda verb, **fields: shell(verb=verb, **fields).get("value", REFUSED)


def in_python(function, *arguments):
    with suppress(BadInputError):
        return function(*arguments)
    return REFUSED


def pieces(reply, step):
    return [["text", reply[start : start + step]] for start in range(0, len(reply), step)]


def assert_same_calls(java, calls, chunks, tools=TOOLS, **source):
    expected = with_calls((Chunk(*each) for each in chunks), calls, tools, ("<think>\n", "</think>"))
    found = java("calls", tools=tools, chunks=chunks, **(source or {"format": calls.model_dump()}))
    assert repr([*merged(found)]) == repr([*merged([each.kind, each.text, each.arguments] for each in expected)])


@pytest.mark.parametrize("case", DATA["cases"], ids=name_of)
def test_each_case_of_a_call(java, case):
    for step in (1, 7, 10_000):
        found = java("calls", format=DATA["formats"][case["format"]], tools=TOOLS, chunks=pieces(case["reply"], step))
        assert repr(segments(Chunk(*each) for each in found)) == repr(case["expected"] or [case["reply"]])


@settings(max_examples=1500)
@given(st.data())
def test_a_damaged_call(java, data):
    case = data.draw(st.sampled_from(DATA["cases"]))
    reply, other = case["reply"], data.draw(st.sampled_from(DATA["cases"]))["reply"]
    start = data.draw(st.integers(0, len(reply)))
    reply = (
        reply[:start]
        + other[data.draw(st.integers(0, len(other))) :][:6]
        + reply[start + data.draw(st.integers(0, 6)) :]
    )
    chunks = pieces(reply, data.draw(st.integers(1, 9)))
    if chunks and data.draw(st.booleans()):
        data.draw(st.sampled_from(chunks))[0] = "thought"
    assert_same_calls(java, CallFormat(**DATA["formats"][case["format"]], parser="mobilize"), chunks)


@pytest.mark.parametrize("kind", PARSERS)
def test_the_parser_that_another_tools_bundle_names(java, tiny_bundle, tmp_path, kind):
    reply = (
        '<tool_call>{"name": "wipe"}</tool_call><function name="wipe"></function>```tool_code\nprint(wipe())\n```'
        "<|tool_call>call:wipe{}<tool_call|><start_function_call>call:wipe{}<end_function_call>"
        "<|tool_call_start|>[wipe()]<|tool_call_end|>(call:write{text:^a^}) ({'name': 'wipe'}) (wipe())"
    )
    (source := tmp_path / "tiny.litertlm").symlink_to(tiny_bundle)
    own = {"code_fence_start": "(", "code_fence_end": ")", "open_quote": "^"}
    known = LlmModelType.DESCRIPTOR.fields_by_name[kind].message_type.fields_by_name
    for fields in ({}, {key: value for key, value in own.items() if key in known}):
        foreign(source, tmp_path / "foreign.litertlm", llm_model_type={kind: fields})
        calls = CallFormat.declared(LlmModelType(**{kind: fields}))
        assert_same_calls(java, calls, pieces(reply, 3), bundle=str(tmp_path / "foreign.litertlm"))


NUMBERS = st.sampled_from([0, 1, -1, 2, 3, 1.0, 0.5, 0.01, 19.99, 1e-05, 2**53 + 1, 2**64, 1e300])
WORDS = st.sampled_from(["", "a", "a b", "é", "😊", "7", "null", "true", "2024-02-29", "a@b.de", "x/y~", "\n"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
TYPES = st.sampled_from(["object", "array", "string", "number", "integer", "boolean", "null"])
REGEXES = st.sampled_from(["^a", r"\d$", "^[a-z ]*$", "(?i)A", r"^(?!a)\w", r"(.)\1", r"\bb"])


def nested(inner):
    lists, counts = st.lists(inner, min_size=1, max_size=2), st.integers(0, 3)
    keywords = {
        "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
        "const": VALUES,
        "enum": st.lists(VALUES, min_size=1, max_size=3),
        "pattern": REGEXES,
        "format": st.sampled_from(["date", "email", "ipv6", "unknown"]),
        "multipleOf": st.sampled_from([2, 0.01, 0.5]),
        "uniqueItems": st.booleans(),
        "required": st.lists(WORDS, max_size=2, unique=True),
        "dependentRequired": st.dictionaries(WORDS, st.lists(WORDS, max_size=1), max_size=1),
        "patternProperties": st.dictionaries(REGEXES, inner, max_size=1),
        "$ref": st.just("#/$defs/a%20b"),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
        **{side + what: counts for side in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")},
        **dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(WORDS, inner, max_size=2)),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lists),
        **dict.fromkeys(
            ["items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"], inner
        ),
    }
    pairs = st.sampled_from(sorted(keywords)).flatmap(lambda key: st.tuples(st.just(key), keywords[key]))
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


PARTS = st.recursive(st.booleans() | st.fixed_dictionaries({"type": TYPES}), nested, max_leaves=4)
ANY_SCHEMA = nested(PARTS).map(lambda schema: schema | {"$defs": {"a b": {"type": ["string", "array"]}}})


def assert_same_grammars(java, byte_level, stop, schema=None, regex=None):
    spelling = Spelling(SimpleNamespace(tokenizer=str, metadata=SimpleNamespace(stop_tokens=[], channels=[])))
    spelling.byte_level = byte_level
    expected = in_python(lambda: [text for _, text in Constraint.of(schema, regex).grammars(spelling, stop)])
    assert java("grammars", byte_level=byte_level, text=stop, schema=schema, regex=regex) == (
        expected
        if regex or expected == REFUSED
        else [json.dumps(json.loads(each), ensure_ascii=False) for each in expected]
    )


def fits(schema, regex, text):
    return in_python(lambda: Constraint.of(schema, regex).fault(text) is None)


@pytest.mark.parametrize("name", EMITTED)
def test_what_pydantic_and_zod_emit(java, name):
    schema, good, bad, _ = EMITTED[name]
    for text in (json.dumps({"v": value}) for value in (good, bad)):
        assert java("fits", schema=schema, text=text) == fits(schema, None, text)
    if r"\\p" not in json.dumps(schema):  # whose members depend on the version of Unicode
        assert_same_grammars(java, True, "<|im_end|>", schema)


@settings(max_examples=500)
@given(ANY_SCHEMA | st.sampled_from(SCHEMAS), st.booleans(), st.sampled_from(["", "</s>", "<|a<b|>"]))
def test_the_grammars_of_any_schema(java, schema, byte_level, stop):
    assert_same_grammars(java, byte_level, stop, schema)


@settings(max_examples=700)
@given(ANY_SCHEMA, st.lists(VALUES, min_size=3, max_size=3))
def test_any_schema_allows_the_same_values(java, schema, values):
    for text in map(json.dumps, values):
        assert java("fits", schema=schema, text=text) == fits(schema, None, text)


@settings(max_examples=700)
@given(PARTS | ANY_SCHEMA, VALUES, st.booleans())
def test_any_schema_gives_an_argument_the_same_type(java, schema, value, quoted):
    parameters = {"properties": {"v": schema}, "$defs": {"a b": {"type": "integer"}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    written = f'<function name="f"><param name="v">{value}</param></function>'
    reply = json.dumps({"name": "f", "arguments": {"v": value}}) if quoted else written
    calls = CallFormat(syntax="json" if quoted else "minicpm5", start="", end="", parser="mobilize")
    assert_same_calls(java, calls, [["text", reply]], tools)


MORE_ATOMS = [r"[\d-x]", r"\u{1F60A}", "(", "[", "[z-a]", r"\q", "(?=a)", "^", "$", r"\b", r"\0", "(?-i:a)", "#", "{"]


@settings(max_examples=700)
@given(
    st.sampled_from(["", "(?i)", "(?s)", "(?x)", "(?m)"]),
    st.lists(
        st.tuples(st.sampled_from(ATOMS + MORE_ATOMS), st.sampled_from(["", "", "*", "+?", "{,2}", "|"])), max_size=3
    ),
    st.text("aAbBé7. \n]-😊", max_size=3),
)
def test_any_pattern(java, flags, atoms, text):
    pattern = flags + "".join(map("".join, atoms))
    if pattern and pattern.count("?P<") < 2 and not re.search(r"[$^b)( ][*+{]", pattern):
        assert java("fits", schema={"pattern": pattern}, text=json.dumps(text)) == fits(
            {"pattern": pattern}, None, json.dumps(text)
        )
        assert_same_grammars(java, True, "", regex=pattern)


def test_the_properties_of_unicode(java):
    texts = "Äb 李7", "äb 李7", "Äb a7", "Äb 李x"
    assert [java("fits", regex=r"\p{Lu}\w\s\p{Han}\P{L}", text=text) for text in texts] == [True, False, False, False]


@pytest.mark.parametrize("pattern", [*PATTERNS, *FORMATS.values()], ids=lambda pattern: pattern[:20])
def test_each_built_in_pattern(java, pattern):
    assert_same_grammars(java, True, "", regex=pattern)


@pytest.mark.parametrize(
    "schema",
    [[], {"type": "text"}, {"maxItems": "3"}, {"required": "a"}, {"properties": {"a": 1}}, {"unevaluatedItems": False}],
    ids=str,
)
def test_a_schema_that_cannot_be_checked_is_refused(java, schema):
    assert java("fits", schema=schema, text="1") == REFUSED


@given(st.recursive(VALUES | st.floats(allow_nan=False, allow_infinity=False).filter(bool) | st.text(), st.lists))
def test_json_is_written_as_a_template_prints_it(java, value):
    assert java("json", text=json.dumps(value)) == json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    "message",
    [
        {"role": " User", "content": [{"type": "text", "text": "a"}]},
        {"role": "tool", "content": {"b": 1.0, "a": ["é/", None]}},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
        {"role": "assistant", "tool_calls": [{"name": "f"}]},
        {"role": "assistant", "content": "", "function_call": {"name": "f"}},
        {"role": "user", "content": [{"type": "text"}]},
        {"role": "user"},
        {"content": "a"},
    ],
    ids=str,
)
def test_a_message_is_read_alike(java, message):
    assert java("message", text=json.dumps(message)) == in_python(partial(for_runtime, message))
