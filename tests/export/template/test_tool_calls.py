"""Each family's tool calls, written by a scripted model in the real runtime. The scripts are transformers' prompts."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mobilize.bundle.reader import read_bundle
from mobilize.chat.calls.finder import with_calls
from mobilize.chat.control_tokens import MARK
from mobilize.errors import MobilizeError
from mobilize.export import check, export
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import Chunk, Engine
from tests.support import tokenizers
from tests.support.call_formats import FAMILIES, Family, checkpoint_with
from tests.support.cli import mobilize
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import AppChat, collect

TYPES = {"city": "string", "code": "string", "days": "integer", "lat": "number", "wind": "boolean", "hours": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock", "description": "The time", "parameters": {}}},
]
ARGUMENTS = {
    "city": '北京 "a\\b"\n😊',
    "code": "007",
    "days": 9400111899223197428490,
    "hours": [6, 18],
    "lat": -1.5,
    "wind": True,
}
CALLS = [("weather", ARGUMENTS), ("clock", {})]
QUESTION, RESULT = {"role": "user", "content": "Weather?"}, {"role": "tool", "name": "weather", "content": "cold"}
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


class Scripted:
    def __init__(self, family, folder, on_gpu=False):
        self.family, self.folder = family, family.checkpoint(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        (self.chat,) = read_chat_format(folder, None, False, SLOTS, on_gpu=on_gpu)

    def engine(self, messages, reply):
        messages, variables = self.family.given(messages, TOOLS)
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
        script = self.tokenizer(f"{prompt}{reply}<|im_end|>")["input_ids"]
        return Engine(puppet_bundle(self.folder / "puppet.litertlm", self.chat, script))

    def reply(self, text):
        with self.engine([QUESTION], text) as engine:
            return collect(engine.chat(tools=TOOLS).send(QUESTION))[1:]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    scripted = Scripted(FAMILIES[request.param], tmp_path_factory.mktemp("model"))
    with Engine(puppet_bundle(scripted.folder / "idle.litertlm", scripted.chat, [0])) as scripted.idle:
        yield scripted


def test_a_call_is_structured_and_its_result_reaches_the_model(model):
    family = model.family
    calls = CALLS[: family.most_calls]
    structured = [{"id": "call00001", "function": {"name": name, "arguments": values}} for name, values in calls]
    called = {"role": "assistant", "content": "", "tool_calls": structured}
    written = called if family.prints else {"role": "assistant", "content": family.write(calls)}
    with model.engine([QUESTION, written, RESULT], "It is cold.") as engine:
        chat = engine.chat(tools=TOOLS)
        assert repr(collect(chat.send(QUESTION))) == repr(("", "", calls))  # 2.0 and 1 wouldn't do for 2 and True
        assert collect(chat.send(RESULT)) == ("", "It is cold.", [])
        assert collect(engine.chat([QUESTION, called], tools=TOOLS).send(RESULT)) == ("", "It is cold.", [])


def test_the_runtimes_parser_is_declared_or_export_says_that_an_app_must_parse(model):
    calls = model.chat.tool_calls
    assert (calls.syntax, calls.parser) == model.family.found
    with model.engine([QUESTION], "") as engine:
        assert engine.bundle.metadata.supports_function_calling == (calls.parser == "runtime")
    assert any("an app must do so itself" in note for note in model.chat.notes) == (calls.parser == "mobilize")


def test_an_answer_stays_text(model):
    for text in ('{"name": "Oslo", "parameters": {}}', "[weather(city=1)] <img src=a> <|tool <tool_"):
        assert model.reply(text) == (text, [])


def test_a_broken_call_is_text(model):
    text = model.family.write([("weather", {"city": "Oslo"})]).replace("city", '\n<("city')
    assert model.reply(text) == (text, [])


def test_an_app_gets_a_call_from_the_runtime_where_that_has_a_parser(model):
    text = model.family.write([("weather", {"city": "Oslo"})])
    with model.engine([QUESTION], text) as engine, AppChat(engine, tools=TOOLS) as app:
        reply = collect(app.send(QUESTION))[1:]
    assert reply == (("", [("weather", {"city": "Oslo"})]) if model.family.found[1] == "runtime" else (text, []))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gpu_bundle_is_generic_and_still_gives_calls(tmp_path, name):
    model = Scripted(FAMILIES[name], tmp_path, on_gpu=True)
    calls = [("weather", {"city": '北京 "a\\b"\n}', "code": "007", "hours": [6, 18]}), ("clock", {})]
    calls = calls[: model.family.most_calls]
    in_runtime = model.family.found in (("json", "runtime"), ("minicpm5", "runtime"))
    assert (model.chat.tool_calls.parser == "runtime") == in_runtime
    assert any("an app must do so itself" in note for note in model.chat.notes) != in_runtime
    with model.engine([QUESTION], text := model.family.write(calls)) as engine:
        assert engine.bundle.metadata.llm_model_type.WhichOneof("model_type") == "generic_model"
        assert collect(engine.chat(tools=TOOLS).send(QUESTION))[1:] == ("", calls)
        with AppChat(engine, tools=TOOLS) as app:
            assert collect(app.send(QUESTION))[1:] == (("", calls) if in_runtime else (text, []))


def test_a_gpu_bundles_parser_never_takes_an_argument_for_the_call(tmp_path):
    model = Scripted(FAMILIES["Granite 4"], tmp_path, on_gpu=True)
    text = '<tool_call>\n{"arguments": {"name": "clock"}, "name": "weather"}\n</tool_call>'
    refused = pytest.raises(MobilizeError, match="Failed to parse tool call")
    with model.engine([QUESTION], text) as engine, AppChat(engine, tools=TOOLS) as app, refused:
        collect(app.send(QUESTION))


PIECES = ["a", "7", " ", "\n", "é😊", *"\"'\\{}[]()<>&,", "true", "null", "</param>", "</parameter>", "</function>"]
PIECES += ["]]>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|tool_call_end|>", "<think>\n"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
VALUES = {
    "city": TEXTS,
    "days": st.integers() | st.just(9400111899223197428490),
    "lat": st.floats(allow_nan=False, allow_infinity=False),
    "wind": st.booleans(),
    "hours": st.lists(st.integers(0, 23) | TEXTS, max_size=2),
}


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({}, optional=VALUES), min_size=1, max_size=2), st.integers(1, 30))
def test_any_call_that_the_template_prints_is_read_back(model, arguments, step):
    """The bundle's own template prints it, in the runtime, and the manifest's format reads it."""
    calls = [("weather", each) for each in arguments[: model.family.most_calls]]
    called = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": n, "arguments": v}} for n, v in calls],
    }
    prompt = model.idle.chat([QUESTION, called], tools=TOOLS).render(RESULT)
    reply = prompt.partition("<|im_start|>assistant\n")[2].rpartition("<|im_end|>\n<|im_start|>")[0]
    reply = reply.rpartition("<|im_end|>\n<|im_start|>")[0].removeprefix(EMPTY_THOUGHT).replace(MARK, "")
    chunks = (Chunk("text", reply[start : start + step]) for start in range(0, len(reply), step))
    found = collect(with_calls(chunks, model.idle.bundle.call_format, TOOLS))
    assert json.dumps(found, sort_keys=True) == json.dumps(("", "", calls), sort_keys=True)


def test_a_format_that_nothing_parses_gets_a_note(tmp_path):
    model = Scripted(Family(None, None, "Run {{ c.name }} on {{ c.arguments.city }}"), tmp_path)
    assert (model.chat.tool_calls, ["come back as text" in note for note in model.chat.notes]) == (None, [True])


@pytest.mark.slow
def test_tools_under_another_variable_are_checked_by_export_and_inspect(tmp_path):
    done = export(FAMILIES["SmolLM3"].checkpoint(tmp_path / "model"), output=tmp_path, ctx=512)
    assert {each.outcome for each in (*done.checks, *check(done.path))} == {"passed"}
    assert "<tool_call> json </tool_call>" in mobilize("inspect", done.path).stdout


# Gemma 4's habits: other markers for a thought, and a result that stands inside the model's own turn.
GEMMA = (
    "<|turn>{{ tools | tojson if tools }}<turn|>\n{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ m.content }}<tool_response|>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}"
    "{{ m.content.split('<channel|>')[-1] }}{% for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}"
    '{{ "{" }}city:<|"|>{{ call.function.arguments.city }}<|"|>}<tool_call|>{% endfor %}'
    "{{ '<|tool_response>' if m.tool_calls else '<turn|>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
GEMMA_TOKENS = "<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|>"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return checkpoint_with(tmp_path_factory.mktemp("gemma"), GEMMA, *GEMMA_TOKENS.split(), '<|"|>')


def puppet(folder, *chats, tools=None):
    """Each chat is its messages, the thinking switch, and what the model then writes."""
    tokenizer, options = AutoTokenizer.from_pretrained(folder), {"add_generation_prompt": True, "tokenize": False}
    texts = (tokenizer.apply_chat_template(m, tools, enable_thinking=on, **options) + text for m, on, text in chats)
    (chat,) = read_chat_format(folder, None, False, SLOTS)
    return Engine(puppet_bundle(folder / "puppet.litertlm", chat, *tokenizer(list(texts))["input_ids"]))


def test_an_empty_thought_in_other_markers(gemma):
    done = export(gemma, output=gemma, ctx=512)
    assert {each.outcome for each in done.checks} == {"passed"}
    assert [(c.start, c.end) for c in read_bundle(done.path).metadata.channels] == [
        ("<|channel>thought\n", "<channel|>")
    ]
    with puppet(gemma, ([QUESTION], True, "<|channel>thought\nHm.<channel|>Cold.<turn|>")) as engine:
        assert collect(engine.chat().send(QUESTION, think=True)) == ("Hm.", "Cold.", [])


def test_a_call_that_does_not_end_the_turn(gemma):
    called = {"role": "assistant", "content": ""}
    called["tool_calls"] = [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    with puppet(gemma, ([QUESTION, called, RESULT], True, "Cold.<turn|>"), tools=TOOLS) as engine:
        chat = engine.chat(tools=TOOLS, think=True)
        assert collect(chat.send(QUESTION)) == ("", "", [("weather", {"city": "Oslo"})])
        assert collect(chat.send(RESULT)) == ("", "Cold.", [])


def test_a_chat_goes_on_after_a_reply_that_ended_in_its_thought(tmp_path):
    """Ministral's template refuses a reply with no text."""
    refusal = "{{ raise_exception('Empty') if '' in messages | map(attribute='content') | list }}"
    opening = "{{ '[THINK]' if add_generation_prompt }}{# [/THINK] #}"
    folder = checkpoint_with(tmp_path, refusal + tokenizers.CHATML + opening, "[THINK]", "[/THINK]")
    later = [QUESTION, {"role": "assistant", "content": " "}, QUESTION]
    with puppet(folder, ([QUESTION], None, "1 2 3 4"), (later, None, "[/THINK]Cold.<|im_end|>")) as engine:
        chat = engine.chat()
        assert collect(chat.send(QUESTION, max_tokens=3)) == ("1 2", "", [])
        assert collect(chat.send(QUESTION)) == ("", "Cold.", [])
