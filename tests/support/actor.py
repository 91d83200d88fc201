"""A puppet with MiniCPM5's template that knows a few chats. It answers only if every token of its prompt is right."""

from transformers import AutoTokenizer

from mobilize.export.template.chat_format import read_chat_format
from tests.support.checkpoints import tiny_minicpm5
from tests.support.puppet import SLOTS, puppet_bundle


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


RULES = {"role": "system", "content": "".join(f"Rule {number}: é 你好. " for number in range(70))}  # about 1,300 tokens
OTHER_RULES = {"role": "system", "content": RULES["content"].replace("Rule 30", "Law 30")}
FIRST, THOUGHT = "First, é 😊 你好. Then the end.", "Let me see."
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}},
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALLS = [{"city": "10115", "days": 3, "metric": True}, {"city": "A<B & 北京", "days": 1}]
CALLED = assistant("", tool_calls=[{"function": {"name": "weather", "arguments": each}} for each in CALLS])
RESULTS = [{"role": "tool", "content": text} for text in ("sun", "rain")]
STRICT_TOOLS = [{"type": "function", "function": {"strict": True, **TOOLS[0]["function"]}}]
BAD_CALL = '<function name="weather"><param name="days">2</param></function>'
FORCED = '{"name": "weather", "arguments": {"city": "Bonn", "days": 2}}'
WRITTEN_CALLS = (
    '<function name="weather"><param name="city">10115</param><param name="days">3</param>'
    '<param name="metric">True</param></function>\n<function name="weather">'
    '<param name="city"><![CDATA[A<B & 北京]]></param><param name="days">1</param></function>'
)
ILL_TYPED = '<function name="weather"><param name="days">soon</param></function>'
SPLIT = "你好！欢迎光临？ ❤️"
STORY = "Once upon a time"

# The messages, the reply, and the template's options.
CHATS = [
    ([user("One?")], FIRST, {}),
    ([user("Think?")], f"{THOUGHT}\n</think>\n\nThought through.", {"enable_thinking": True}),
    ([user("Think?"), assistant("Thought through.", reasoning_content=THOUGHT), user("More?")], "After thought.", {}),
    ([user("JSON?")], f'{THOUGHT}\n</think>{{"city": "New York 北京", "days": 2}}', {"enable_thinking": True}),
    ([RULES, user("One?")], FIRST, {}),
    ([RULES, user("Two?")], "Second.", {}),
    ([RULES, user("One?"), assistant(FIRST), user("More?")], "Third.", {}),
    ([OTHER_RULES, user("One?")], "Other.", {}),
    ([user("Weather?")], WRITTEN_CALLS, {"tools": TOOLS}),
    ([user("Weather?")], "No tools.", {}),
    ([user("Weather?"), CALLED, *RESULTS], "Sun, then rain.", {"tools": TOOLS}),
    ([user("Comma?")], SPLIT, {}),
    ([user("Three?")], f"{WRITTEN_CALLS}\n{ILL_TYPED}", {"tools": TOOLS}),
    ([user("Bonn?")], FORCED, {"tools": TOOLS}),
    ([user("What is 1\n2 plus 0?")], "Parted.", {}),
    ([user("Sum up.\n\nA note\n\nof three lines")], "Summed.", {}),
    ([user("Ann: One?"), user("Bo: Two?")], "Both.", {}),
    ([user("Badly?")], BAD_CALL, {"tools": TOOLS}),
    ([user("Badly?")], BAD_CALL, {"tools": STRICT_TOOLS}),
]


def actor_bundle(folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_minicpm5(folder, "2B/chat_template.jinja"))
    common = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    texts = [(tokenizer.apply_chat_template(chat, **common | options), reply) for chat, reply, options in CHATS]
    scripts = [
        [token for text in (prompt, reply, "<|im_end|>") for token in tokenizer.encode(text, add_special_tokens=False)]
        for prompt, reply in [*texts, (f"<s>{STORY}", " there was a fox.\nIt ran.")]
    ]
    (chat,) = read_chat_format(folder, None, False, SLOTS)
    return puppet_bundle(folder / "actor.litertlm", chat, *scripts, babble=tokenizer.convert_tokens_to_ids("a"))
