"""The tokens that the model is fed in the real runtime, over whole chats, against transformers' prompts."""

import functools
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from mobilize.errors import PlatformError
from mobilize.export import export
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import Engine
from tests.android_demo.bundles import foreign
from tests.support import call_formats, tokenizers
from tests.support.checkpoints import MINICPM5_TEMPLATES, tiny_checkpoint, tiny_minicpm5
from tests.support.needs import shared_file
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import AppChat, collect

HARD_TEXT = "é ñ 😊 你好 1234567"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
SYSTEM = {"role": "system", "content": "你是助手。Be brief 🙂"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "天气 <now> & 'later' in \"Zürich\"\n☀",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}, "step": {"type": "number", "default": 1e-05, "minimum": 0}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    },
    {"type": "function", "function": {"name": "clock", "description": "The time", "parameters": {}}},
]


@dataclass
class Turn:
    """What is sent (as transformers gets it, and as the runtime does if that differs), and what the model writes."""

    messages: list
    answer: str = ""
    think: bool | None = None
    thought: str = ""
    calls: list = field(default_factory=list)
    sent: object = None

    def written(self):
        text = "\n".join(filter(None, [self.answer, call_formats.minicpm5(self.calls)]))
        return (f"{self.thought}\n</think>\n\n" if self.thought else "") + text

    def reply(self):
        calls = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in self.calls]
        return {"role": "assistant", "content": self.answer, "reasoning_content": self.thought, "tool_calls": calls}


def user(text):
    return [{"role": "user", "content": text}]


class Stage:
    def __init__(self, folder, end="<|im_end|>", think=False):
        self.folder, self.end, self.default = folder, end, think
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        (self.chat,) = read_chat_format(folder, None, think, SLOTS)

    def scripts(self, history, turns, tools, in_an_app=True):
        """For each turn, transformers' prompt and the reply. An app's conversation has two exceptions.

        With thinking off, the prompt ends in an empty think block. The 1B's template leaves that block out of later
        prompts, and the runtime has no cause to take it back. That template also keeps a thought until the user's next
        message, and the runtime drops it at the end of its reply.
        """
        messages, kept = list(history), {}
        later = [*user("One"), Turn([], "First.", thought="Pondering.").reply(), *user("Two")]
        drops = in_an_app and "Pondering." not in self.tokenizer.apply_chat_template(later, tokenize=False)
        for turn in turns:
            messages += turn.messages
            think = self.default if turn.think is None else turn.think
            prompt = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False, enable_thinking=think
            )
            pieces = (prompt + turn.written()).split(self.end)
            for index, piece in kept.items():
                assert pieces[index] in (piece, piece.replace(EMPTY_THOUGHT, ""))
                pieces[index] = piece
            if prompt.endswith(EMPTY_THOUGHT) and in_an_app:
                kept[len(pieces) - 1] = pieces[-1]
            yield self.tokenizer(self.end.join([*pieces, ""]), add_special_tokens=False)["input_ids"]
            messages.append(turn.reply() | ({"reasoning_content": ""} if drops else {}))

    def play(self, turns, history=(), tools=(), scripts=None, in_an_app=True):
        scripts = scripts or self.scripts(history, turns, list(tools), in_an_app)
        with Engine(puppet_bundle(self.folder / "puppet.litertlm", self.chat, *scripts)) as engine:
            start = functools.partial(AppChat, engine) if in_an_app else engine.chat
            with start(history, tools=tools) as chat:
                return [collect(chat.send(turn.sent or turn.messages[-1], think=turn.think)) for turn in turns]

    def check(self, turns, history=(), tools=()):
        """In the runtime's own conversation, and in mobilize's `Chat`."""
        expected = [(turn.thought, turn.answer, turn.calls) for turn in turns]
        assert self.play(turns, history, tools) == expected
        assert self.play(turns, history, tools, in_an_app=False) == expected


@pytest.fixture(scope="module", params=MINICPM5_TEMPLATES)
def minicpm5(request, tmp_path_factory):
    return Stage(tiny_minicpm5(tmp_path_factory.mktemp("minicpm5"), request.param))


def test_the_puppet_notices_one_wrong_token(minicpm5):
    turns = [Turn(user("Hello"), "Hi."), Turn(user("Again"), "Yes.")]
    first, second = minicpm5.scripts([], turns, [])
    del second[len(first)]  # the newline between the turns
    assert [text for _, text, _ in minicpm5.play(turns, scripts=[first, second])] == ["Hi.", ""]


@pytest.mark.parametrize("history", [[], [SYSTEM]], ids=["no system", "system"])
@pytest.mark.parametrize("switches", [(None,) * 3, (False,) * 3, (True,) * 3, (True, False, True), (False, True, None)])
def test_three_turns_with_thinking_switched_per_request(minicpm5, history, switches):
    texts = [(HARD_TEXT, "巴黎 is the capital 🇫🇷"), ("  And\nthen?\n", "One line.\nTwo lines."), ("谢谢", HARD_TEXT)]
    turns = [
        Turn(user(question), answer, think, f"思考 {index} 🤔\nmore" if think else "")
        for index, ((question, answer), think) in enumerate(zip(texts, switches, strict=True))
    ]
    minicpm5.check(turns, history)


def test_content_as_a_list_of_parts(minicpm5):
    parts = [{"type": "text", "text": "你好, "}, {"type": "text", "text": "world"}]
    minicpm5.check(
        [Turn(user("你好, \nworld"), "Hi.", sent={"role": "user", "content": parts}), Turn(user("Bye"), "Bye.")]
    )


def test_parts_are_joined_as_the_template_joins_them(tmp_path):
    content = "(message.content if message.content is string else message.content | map(attribute='text') | join(' '))"
    stage = Stage(tiny_checkpoint(tmp_path, tokenizers.CHATML.replace("message['content']", content)))
    parts = [{"type": "text", "text": "What is 1"}, {"type": "text", "text": "2 plus 0?"}]
    stage.check([Turn([{"role": "user", "content": parts}], "Apart.")])


def test_history_given_at_the_start_keeps_or_drops_thoughts_as_the_template_does(minicpm5):
    history = [
        *user("One"),
        {"role": "assistant", "content": "<think>\nInline.\n</think>\n\nFirst."},
        *user("Two"),
        {"role": "assistant", "content": "Second.", "reasoning_content": "Apart."},
    ]
    minicpm5.check([Turn(user("Three"), "Third."), Turn(user("Four"), "Fourth.")], history)


@pytest.mark.parametrize("history", [[], [SYSTEM], [{"role": "system", "content": "Before <tool_def_sep> after"}]])
@pytest.mark.parametrize("think", [False, True])
def test_a_tool_is_listed_called_and_answered(minicpm5, history, think):
    call = ("weather", {"city": "北京 <a & b>\nnorth", "note": "2"})
    thought = "Ask the tool." if think else ""
    turns = [
        Turn(user("天气?"), "", think, thought, [call]),
        Turn([{"role": "tool", "content": "晴 ☀"}], "Sunny.", think, thought),
        Turn(user("Thanks"), "Welcome.", think, thought),
    ]
    minicpm5.check(turns, history, TOOLS)


@pytest.mark.parametrize("result", ["plain", {"a": 1.5, "z": [None, True, "é"]}, [1, {"b": "二"}], [], 7, None])
def test_the_model_sees_a_tool_result_of_any_type(minicpm5, result):
    sent = {"role": "tool", "content": [{"type": "tool_response", "name": "clock", "response": result}]}
    turns = [
        Turn(user("Time?"), "Let me look.", calls=[("clock", {})]),
        Turn([{"role": "tool", "content": result}], "Noon.", sent=sent),
    ]
    minicpm5.check(turns, tools=TOOLS)


@pytest.mark.parametrize("think", [False, True])
def test_two_calls_in_one_reply_and_their_results_in_one_message(minicpm5, think):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
    parts = [{"type": "tool_response", "name": "weather", "response": text} for text in ("cold", "warm")]
    results = [{"role": "tool", "content": part["response"]} for part in parts]
    thought = "Hm." if think else ""
    turns = [
        Turn(user("Both?"), "Asking.", think, thought, calls),
        Turn(results, "Done.", think, thought, sent={"role": "tool", "content": parts}),
    ]
    turns.append(Turn(user("Good"), "Yes."))
    # After a thought the runtime feeds its own record of the reply again, and that holds one call of the two.
    minicpm5.check(turns[:1] if think else turns, tools=TOOLS)
    assert minicpm5.play(turns, tools=TOOLS, in_an_app=False)[-1] == ("", "Yes.", [])


def test_earlier_calls_with_arguments_that_are_not_strings(minicpm5):
    arguments = {"n": 2, "x": 0.5, "on": True, "no": None, "list": ["it's", 1], "map": {"k": "v"}}
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }
    minicpm5.check([Turn([{"role": "tool", "content": "ok"}], "Done.")], [*user("Go"), call], TOOLS)


@pytest.mark.parametrize("result", [{"z": 1, "a": "é"}, ["a", "b"], [{"a": 1}, "x"], [], 0])
def test_a_tool_result_given_as_the_content_itself(minicpm5, result):
    turns = [Turn(user("Time?"), calls=[("clock", {})]), Turn([{"role": "tool", "content": result}], "Noon.")]
    minicpm5.check(turns, tools=TOOLS)
    if isinstance(result, list):  # as an app would send it, without mobilize's own Chat in between
        with Engine(minicpm5.folder / "puppet.litertlm") as engine, AppChat(engine, user("Time?")) as app:
            prompt = app.conversation.render(turns[1].messages[0])
        assert f"<tool_response>\n{json.dumps(result)}\n</tool_response>" in prompt


def test_history_in_openais_form_with_arguments_as_text(minicpm5):
    def history(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [*user("Go"), {"role": "assistant", "content": None, "tool_calls": [call]}]

    turns = [Turn([{"role": "tool", "tool_call_id": "1", "content": "ok"}], "Done.")]
    scripts = list(minicpm5.scripts(history({"city": "Oslo"}), turns, TOOLS))
    assert minicpm5.play(turns, history('{"city": "Oslo"}'), TOOLS, scripts) == [("", "Done.", [])]


def test_thinking_can_be_the_default(minicpm5):
    stage = Stage(minicpm5.folder, think=True)
    stage.check([Turn(user("Hm?"), "So.", None, "Think first."), Turn(user("Quick"), "Now.", False)])


def test_a_fine_tune_with_an_edited_template(tmp_path):
    template = shared_file("minicpm5/1B/chat_template.jinja").read_text("utf-8")
    edited = template.replace(
        "message.role + '\\n' + content", "message.get('name', message.role) + ':\\n' + content.strip()"
    )
    edited = edited.replace("'<|im_start|>assistant\\n'", "'<|im_start|>assistant:\\n'")
    assert edited != template
    folder = tiny_checkpoint(tmp_path, edited.replace("\n", "\r\n"), tokenizers.minicpm5(base_size=1014))
    turns = [
        Turn([{"role": "user", "name": "Ana", "content": " Olá "}], "Oi.", True, "Hm."),
        Turn(user("Tchau"), "Até."),
    ]
    Stage(folder).check(turns)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        tokenizers.CHATML,
        "{{ bos_token }}" + tokenizers.CHATML,
        "<s>" + tokenizers.CHATML,
        tokenizers.CHATML.replace(
            "{{ '<|im_start|>' +", "{{ (bos_token if message.role == 'user' else '') + '<|im_start|>' +"
        ),
        tokenizers.CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
    ],
    ids=["no BOS", "prints BOS", "spells BOS", "BOS in every turn", "EOS at the end"],
)
def test_no_start_token_is_lost_or_doubled(tmp_path, template, adds_bos):
    stage = Stage(tiny_checkpoint(tmp_path, template, tokenizers.chatml(adds_bos)))
    stage.check([Turn(user("Hi"), "A line.\n\nAnother."), Turn(user("More"), HARD_TEXT)])


def sentencepiece_style(*controls):
    """As Llama 2's and Mistral's: a space before the very first word, and bytes for whatever has no token."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    model = models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens([*pieces[:2], *controls])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


SPACED_REPLY = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
PLAIN_ROLES = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}END\n{% endfor %}<|assistant|>\n"


class SpacedTurn(Turn):
    def written(self):
        return f" {self.answer}"


@pytest.mark.parametrize(
    ("template", "control", "end", "turn"),
    [
        (SPACED_REPLY, "[/INST]", "</s>", SpacedTurn),
        (PLAIN_ROLES.replace("END", "</s>"), "[unused]", "</s>", Turn),
        ("<s>" + PLAIN_ROLES.replace("END", "<|end|>"), AddedToken("<|end|>", rstrip=True), "<|end|>", Turn),
    ],
    ids=["a space before each reply", "roles in plain text", "a stop token that eats white space"],
)
def test_sentencepiece_style_chats(tmp_path, template, control, end, turn):
    folder = tiny_checkpoint(tmp_path, template + "{{ '' }}", sentencepiece_style(control))
    Stage(folder, end).check([turn(user("a b"), f"b a b {HARD_TEXT}"), turn(user("b"), "a a")])
    assert "failed" not in {check.outcome for check in export(folder, output=tmp_path, ctx=512).checks}


@pytest.fixture(scope="module", params=["byte fallback", "byte level"])
def speller(request, tmp_path_factory):
    tokenizer = sentencepiece_style("[/INST]") if request.param == "byte fallback" else tokenizers.chatml()
    return Stage(tiny_checkpoint(tmp_path_factory.mktemp("speller"), SPACED_REPLY, tokenizer), "</s>")


@settings(max_examples=60)
@given(st.text("ab \n\t7é你😊！❤️", max_size=12))
@example("你好！")  # longer than the run of tokens that the runtime decodes at a time
def test_any_reply_is_streamed_whole(speller, text):
    speller.check([SpacedTurn(user("a"), f"a{text}".strip())])


def test_a_template_that_moves_the_system_message_gives_the_right_prompt_or_says_why_not(tmp_path):
    template = SPACED_REPLY.replace("Q: ", "Q: {{ messages[0].content if loop.last and messages[0].role == 'system' }}")
    stage = Stage(tiny_checkpoint(tmp_path, template, sentencepiece_style("[/INST]")), "</s>")
    assert "moves the system message" in stage.chat.notes[0]
    assert "failed" not in {check.outcome for check in export(tmp_path, output=tmp_path, ctx=512).checks}
    turns = [SpacedTurn(user("a"), "b"), SpacedTurn(user("b"), "a")]
    stage.check(turns)
    stage.check(turns[1:], [SYSTEM, *turns[0].messages, turns[0].reply()])
    with pytest.raises(PlatformError, match="Start a new conversation, with the history"):
        stage.play(turns, [SYSTEM])
    assert [text for _, text, _ in stage.play(turns, [SYSTEM], in_an_app=False)] == ["b", "a"]


def test_a_thinking_switch_that_changes_the_start_of_the_prompt_is_reported(tmp_path):
    stage = Stage(tiny_checkpoint(tmp_path, "{{ '/think' if enable_thinking }}" + tokenizers.CHATML))
    assert "start a new conversation" in stage.chat.notes[0]


def test_json_tool_calls_and_a_think_block_on_the_last_reply(tmp_path):
    """Qwen3's habits: calls as JSON, and a template that alters a reply for as long as it is the last message."""
    template = (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson(indent=2) }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )

    class JsonTurn(Turn):
        def written(self):
            calls = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in self.calls)
            return self.answer + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)

    turns = [
        JsonTurn(user("Oslo?"), calls=[("weather", {"city": "Oslo", "step": 2})]),
        JsonTurn([{"role": "tool", "content": "cold"}], "Cold."),
        JsonTurn(user("Thanks"), "Welcome."),
    ]
    Stage(tiny_checkpoint(tmp_path, template)).check(turns, tools=TOOLS)


@pytest.mark.parametrize(
    "content",
    [
        "'' + m['content']",
        "m.content",
        "m.content | trim",
        "m.content[0].text",
        "m.content | map(attribute='text') | join",
    ],
)
def test_another_tools_template_gets_texts_or_parts_as_it_needs(tiny_bundle, tmp_path, content):
    template = "  {% for m in messages %}[{{ m.role }}:{{ CONTENT }}]{% endfor %}".replace("CONTENT", content)
    foreign(Path(shutil.copy(tiny_bundle, tmp_path)), tmp_path / "other.litertlm", jinja_prompt_template=template)
    history = [{"role": "system", "content": "S"}, *user("a"), {"role": "assistant", "content": "b"}]
    with Engine(tmp_path / "other.litertlm") as engine:
        assert engine.chat(history).render("c") == "[system:S][user:a][assistant:b][user:c]"
