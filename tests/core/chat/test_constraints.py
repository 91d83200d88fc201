"""Replies that are held to a JSON Schema or a regular expression."""

import datetime
import enum
import json
import re
import uuid
from contextlib import nullcontext, suppress
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import example, given, reject
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mobilize import BadInputError, CheckFailedError
from mobilize.base.json_schema import read_schema
from mobilize.base.patterns import matches, pieces_of
from mobilize.bundle.reader import read_bundle
from mobilize.chat.constraints.constraint import Constraint
from mobilize.chat.constraints.grammar import _without
from mobilize.chat.workarounds.spelling import Spelling
from mobilize.export import export
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import Engine
from tests.support import tokenizers
from tests.support.actor import PARAMETERS, THOUGHT
from tests.support.checkpoints import tiny_checkpoint
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import collect

PATTERNS = [r"(New York|San José), \d{3}\n[a-f ]{2,4}", r"(?i)yes or no", r"[^\x00-\x60]{3}", "你好！❤️", " a b"]
PLACE = {"type": "object", "properties": {"größe in m": {"type": "boolean"}}, "required": ["größe in m"]}
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "full name": {"type": "string", "minLength": 2, "maxLength": 5},
            "city": {"enum": ["New York", "San José", "你好！", 7]},
            "age": {"type": "integer", "minimum": 18, "maximum": 99},
            "code": {"type": "string", "pattern": "^[A-Z]{2} [0-9]{2}$"},
            "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
        },
        "required": ["full name", "city", "age", "code", "places"],
        "$defs": {"place": PLACE},
    },
    {"anyOf": [{"const": {"a b": ["c d", 'e"\n']}}, {"type": "null"}]},
]


def require_held(engine, seeds):
    for seed in seeds:

        def reply(**constraint):
            with engine.chat(temperature=3, seed=seed) as chat:  # noqa: B023
                return "".join(chunk.text for chunk in chat.send("Hi", max_tokens=200, **constraint))

        for pattern in PATTERNS:
            assert re.fullmatch(pattern, reply(regex=pattern))
        for schema in SCHEMAS:
            jsonschema.validate(json.loads(reply(json_schema=schema)), schema)


def test_a_model_that_babbles_is_held_to_each_constraint(start, tiny_bundle):
    with start(tiny_bundle) as engine:
        require_held(engine, range(4))


def test_so_is_one_with_a_vocabulary_in_sentencepieces_spelling(tmp_path):
    folder = tiny_checkpoint(tmp_path, tokenizer=tokenizers.spaced())
    with Engine(export(folder, output=tmp_path, ctx=512, verify=False).path) as engine, engine.chat() as chat:
        assert re.fullmatch(r"New York, \d", collect(chat.send("Hi", regex=r"New York, \d"))[1])
        assert json.loads(collect(chat.send("Hi", json_schema={"const": {"a b": "c d"}}))[1]) == {"a b": "c d"}
        require_held(engine, range(2))


def test_a_real_model_fills_a_schema_with_sense(smol_bundle):
    schema = {"type": "object", "properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    with Engine(smol_bundle) as engine, engine.chat(temperature=0) as chat:
        reply = chat.send("What is the capital of France? Answer in JSON.", json_schema=schema, max_tokens=20)
        assert json.loads(collect(reply)[1]) == {"capital": "Paris"}


def test_a_thought_is_free_and_the_next_reply_too(start, actor):
    with start(actor) as engine:
        thought, text, _ = collect(engine.chat().send("JSON?", think=True, json_schema=PARAMETERS))
        assert (thought, json.loads(text)) == (THOUGHT, {"city": "New York 北京", "days": 2})
        assert collect(engine.chat().send("Weather?"))[1] == "No tools."


def test_a_constraint_that_cannot_be_used_is_refused_and_the_chat_goes_on(start, actor):
    with start(actor) as engine, engine.chat() as chat:
        for constraint, cause in (
            ({"regex": "(a"}, "can't be used: missing"),
            ({"regex": r"(a)\1"}, "back-references"),
            ({"regex": "a", "json_schema": {}}, "only one"),
            ({"json_schema": {"type": "text"}}, "not valid: at \\$.type"),
            ({"regex": "(?=a)a"}, "look-arounds"),
            ({"json_schema": {"type": "array", "minItems": 2, "maxItems": 1}}, "can't hold a reply"),
            ({"json_schema": {"$ref": "#/parts/x", "parts": {"x": {"maxItems": "3"}}}}, "is not valid"),
            ({"json_schema": {"pattern": "^(a{1000}){1000}$"}}, "more than 200,000"),
            ({"json_schema": {"$ref": "#/$defs/absent"}}, "no part at its `\\$ref`"),
        ):
            with pytest.raises(BadInputError, match=cause):
                list(chat.send("Weather?", **constraint))
        assert collect(chat.send("Weather?"))[1] == "No tools."


class Color(enum.StrEnum):
    RED = "red"
    BLUE = "dark blue"


class Tree(pydantic.BaseModel):
    kids: list["Tree"]


def of_pydantic(kind):
    return pydantic.create_model("Answer", v=(kind, ...)).model_json_schema()


def of_zod(value, **before):
    fields = {"properties": before | {"v": value}, "required": ["v"], "additionalProperties": False}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", **fields}


def matching(pattern):
    return Annotated[str, pydantic.Field(pattern=pattern)]


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ENFORCED, CHECKED = "enforced", "checked"
# A schema, a value of `v` that fits, one that doesn't, and what stops that one.
EMITTED = {
    "AnyUrl": (of_pydantic(pydantic.AnyUrl), "https://example.com/a?b=1", "see the site", ENFORCED),
    "a port": (of_pydantic(pydantic.AnyUrl), "http://localhost:18080/é?a[]=1", "http://a:65536", ENFORCED),
    "a password": (of_pydantic(pydantic.AnyUrl), "postgres://bob:pw@[::1]/shop", "postgres://", ENFORCED),
    "no host": (of_pydantic(pydantic.AnyUrl), "sms:+123", "123", ENFORCED),
    "an apostrophe": (of_zod({"type": "string", "format": "email"}), "sean.o'brien@bücher.de", "sean@home", ENFORCED),
    "an exponent": (of_pydantic(pydantic.NonNegativeFloat), 1e-05, -1.5, CHECKED),
    "two bounds": (of_zod({"type": "number", "minimum": 0, "exclusiveMaximum": 1}), 0.5, 1.5, ENFORCED),
    "64 bits": (of_zod({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}), 2**64 - 1, 2**64, CHECKED),
    "a long id": (of_zod({"enum": [1234567890123456789]}), 1234567890123456789, 7, CHECKED),
    "cents": (of_zod({"type": "number", "multipleOf": 0.01}), 19.99, 19.999, ENFORCED),
    "a tuple of any draft": (of_pydantic(list) | {"properties": {"v": {"items": [{"const": 1}]}}}, [1], [2], ENFORCED),
    "bytes": (of_pydantic(bytes), "a b", 1, ENFORCED),
    "set": (of_pydantic(set[int]), [1, 2], [1, 1], CHECKED),
    "dict of an enum": (of_pydantic(dict[Color, int]), {"dark blue": 1}, {"green": 1}, ENFORCED),
    "dict of a pattern": (of_pydantic(dict[matching(r"^\p{Lu}+$"), int]), {"ÄB": 1}, {"ab": 1}, ENFORCED),
    "letters": (of_pydantic(matching(r"^[\p{L} ]{2,9}$")), "José 李", "R2 D2", ENFORCED),
    "date": (of_pydantic(datetime.date), "2024-02-29", "2023-02-29", ENFORCED),
    "datetime": (of_pydantic(datetime.datetime), "2000-02-29T23:59:59Z", "2024-04-31T00:00:00Z", ENFORCED),
    "UUID": (of_pydantic(uuid.UUID), str(uuid.UUID(int=7)), "7", ENFORCED),
    "tuple": (of_pydantic(tuple[int, str]), [1, "a b"], ["a", 1], ENFORCED),
    "recursive": (of_pydantic(Tree), {"kids": [{"kids": []}]}, {"kids": [1]}, ENFORCED),
    "anything": (of_pydantic(list[Any]), [{"a b": ["<", None]}, 1.5], "a", ENFORCED),
    "literal": (of_pydantic(Literal["你好！", "❤️"]), "❤️", "你好", ENFORCED),
    "no real bound": (of_zod({"type": "array", "maxItems": 2**31 - 1, "minItems": 1}), [1], [], ENFORCED),
    "nor for text": (of_zod({"type": "string", "maxLength": 2**31 - 1, "minLength": 2}), "ab", "a", ENFORCED),
    "vast numbers": (of_zod({"type": "number", "minimum": 0, "maximum": 1.7e308}), 1.5, -1, CHECKED),
    "email": (of_zod({"type": "string", "format": "email", "pattern": EMAIL}), "a.b@c.de", "a..b@c.de", CHECKED),
    "startsWith": (of_zod({"type": "string", "format": "starts_with", "pattern": r"^a\/.*"}), "a/b", "b/", ENFORCED),
    "record": (
        of_zod({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}}),
        *({"a b": 1}, {"a": "b"}, ENFORCED),
    ),
    "optional": (of_zod({"anyOf": [{"not": {}}, {"type": "string"}]}), "a", 1, ENFORCED),
    "a $ref with a space": (
        of_zod({"$ref": "#/properties/first name"}, **{"first name": {"enum": ["A b"]}}),
        *("A b", "b", ENFORCED),
    ),
    "a condition": (of_zod({"type": "integer", "not": {"const": 7}}), 8, 7, CHECKED),
}


def scripted(folder, path, replies):
    """An engine whose model wants to answer each question with its reply."""
    tokenizer, (chat,) = AutoTokenizer.from_pretrained(folder), read_chat_format(folder, None, False, SLOTS)
    prompts = (f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in replies)
    scripts = tokenizer([prompt + reply for prompt, reply in zip(prompts, replies.values(), strict=True)])["input_ids"]
    return Engine(puppet_bundle(path / "puppet.litertlm", chat, *scripts))


@pytest.mark.parametrize(("schema", "good", "bad", "how"), EMITTED.values(), ids=EMITTED)
def test_what_pydantic_and_zod_emit_is_enforced_or_checked(tiny_model, tmp_path, schema, good, bad, how):
    texts = {name: json.dumps({"v": value}, ensure_ascii=False) for name, value in (("good", good), ("bad", bad))}
    with scripted(tiny_model, tmp_path, texts) as engine:
        assert collect(engine.chat().send("good", json_schema=schema, max_tokens=80))[1] == texts["good"]
        written = []
        with pytest.raises(CheckFailedError, match="broke its constraint") if how == CHECKED else nullcontext():
            written += engine.chat().send("bad", json_schema=schema, max_tokens=80)
        assert (collect(written)[1] == texts["bad"]) == (how == CHECKED)


@pytest.mark.parametrize("schema", [of_zod({"type": "string"}), {"type": "object"}, {}])
def test_a_stop_token_cannot_end_a_reply_inside_a_string(tiny_model, tmp_path, schema):
    with scripted(tiny_model, tmp_path, {"Hi": '{"v": "Hello!'}) as engine, engine.chat() as chat:
        assert collect(chat.send("Hi", json_schema=schema, max_tokens=16))[1].startswith('{"v": "Hello!')
        assert chat.usage.reply_tokens > len(engine.tokenize('{"v": "Hello!')) + 1


@given(st.text("<|ab>", min_size=1, max_size=4), st.text("<|ab>", max_size=8))
def test_the_pattern_that_rules_a_stop_text_out(stop, text):
    forbidden = stop[0] + stop[1:].partition(stop[0])[0]
    assert bool(re.fullmatch(_without(stop), text)) == (forbidden not in text)


def test_a_reply_that_is_cut_short_is_not_taken_for_a_broken_one(smol_bundle):
    schema = {"type": "object", "properties": {"价格元": {"type": "string", "minLength": 200}}, "required": ["价格元"]}
    with Engine(smol_bundle) as engine:
        for limit in range(8, 24):
            with engine.chat(temperature=0) as chat:
                list(chat.send("价格?", json_schema=schema, max_tokens=limit))
                assert chat.usage.ending == "max_tokens"


def test_a_long_minimum_length_is_reached(smol_bundle):
    schema = {"type": "string", "minLength": 200, "maxLength": 220}
    with Engine(smol_bundle) as engine, engine.chat(temperature=0) as chat:
        text = "".join(chunk.text for chunk in chat.send("Say yes.", json_schema=schema))
    assert 200 <= len(json.loads(text)) <= 220


@given(st.integers(0, 9999), st.integers(0, 13), st.integers(0, 32))
@example(1900, 2, 29)
@example(2000, 2, 29)
def test_a_date_is_one_that_the_calendar_has(year, month, day):
    text, is_real = f"{year:04}-{month:02}-{day:02}", False
    with suppress(ValueError):
        is_real = bool(datetime.date.fromisoformat(text))
    assert (Constraint.of({"format": "date"}, None).fault(json.dumps(text)) is None) == is_real


@pytest.mark.parametrize("pattern", ["^([A-Za-z]+ ?)*$", r"^(\w|[a-z]| )*$"])
def test_a_text_that_nearly_matches_does_not_take_for_ever(pattern):
    text = "Quarterly planning meeting with the international marketing department"
    of_key = {"patternProperties": {pattern: True}, "additionalProperties": False}
    for schema, form in (({"pattern": pattern}, '"{}"'), (of_key, '{{"{}": 1}}')):
        faults = [Constraint.of(schema, None).fault(form.format(text + end)) for end in ("", "!")]
        assert [fault is None for fault in faults] == [True, False]


ATOMS = ["a", "B", "é", ".", r"\d", r"\W", r"\.", "[^a-c]", r"[]\s-]", r"\x41", "(?:a|)", "(?i:b)", "(?P<n>7)", " "]


@given(
    st.sampled_from(["", "(?i)", "(?s)", "(?x)"]),
    st.lists(st.tuples(st.sampled_from(ATOMS), st.sampled_from(["", "*", "+?", "{,2}", "|"])), max_size=3),
    st.text("aAbBé7. \n]", max_size=3),
)
def test_a_pattern_that_is_written_out_matches_what_it_did(flags, atoms, text):
    pattern = flags + "".join(map("".join, atoms))
    try:
        expected = bool(re.fullmatch(pattern, text, re.ASCII))
    except re.error:
        reject()
    assert matches(pattern, text, whole=True) == expected


@pytest.fixture(scope="module")
def spelling(tiny_bundle):
    return Spelling(read_bundle(tiny_bundle))


@given(st.tuples(*[(st.integers(32, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr)] * 3), st.booleans())
def test_a_set_of_characters_keeps_its_members_in_the_spelling_of_bytes(spelling, characters, negated):
    probe, (low, high) = characters[0], sorted(characters[1:])
    pattern = f"[{'^' * negated}{re.escape(low)}-{re.escape(high)}]"
    spelled = re.sub(
        r"\\x\{(\w+)\}", lambda match: f"\\U{int(match[1], 16):08x}", spelling.pattern(pieces_of(pattern), True)
    )
    for character in (probe, low, high):
        assert bool(re.fullmatch(spelled, spelling.text(character))) == bool(re.fullmatch(pattern, character))


def test_a_schema_file_may_have_openais_wrapper_and_is_not_a_sample(tmp_path):
    file = tmp_path / "schema.json"
    for document in (PARAMETERS, {"type": "json_schema", "json_schema": {"name": "x", "schema": PARAMETERS}}):
        file.write_text(json.dumps(document, indent=2), "utf-8-sig", newline="\r\n")
        assert read_schema(file) == PARAMETERS
    for text, cause in (('{"city": "Bonn"}', "sample reply"), ("[]", "must be an object"), ("{\n,}", "line 2")):
        file.write_text(text)
        with pytest.raises(BadInputError, match=cause):
            read_schema(file)
