"""What transformers makes of a chat: the reference that a bundle's prompts are derived from and checked against.

Use this in a child process. transformers renders templates in Jinja2's sandbox, and no checkpoint's code is run.
"""

import codecs
import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mobilize.bundle.reader import Bundle
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.chat_files import VOCABULARY, ChatFiles
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.template.tool_use import CALL_ID, TAG, Message, ToolUse, find_tool_use

SECTION_NAME = "mobilize.source_template"
BORROW_FILES = (
    "Give the model that it was trained from as --base, or copy that model's tokenizer.json, tokenizer_config.json, "
    "chat_template.jinja and generation_config.json beside the weights."
)

# Stand-ins for the text of a message. Templates leave them alone, and no real chat holds them.
QUESTION, ANSWER, FOLLOW_UP, THOUGHT = (f"mobilize{name}7c1e" for name in ("question", "answer", "followup", "thought"))

TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Today's weather <anywhere> & in 北京 ☀",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Such as Zürich"}},
            "required": ["city"],
        },
    },
}
TOOL_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": CALL_ID, "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
    ],
}
TOOL_RESULT: Message = {"role": "tool", "name": "get_weather", "tool_call_id": CALL_ID, "content": '{"sky": "晴"}'}
SYSTEM: Message = {"role": "system", "content": "Answer briefly. 请简短回答。"}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str, **fields: Any) -> Message:
    return {"role": "assistant", "content": text, **fields}


@dataclass(frozen=True)
class Reference:
    tokenizer: Any
    known_tool_use: ToolUse | None = None  # as stored in a bundle, so that it needn't be found by rendering

    @classmethod
    def of_checkpoint(cls, source: Path | ChatFiles, template: str | None = None) -> "Reference":
        from transformers import AutoTokenizer

        if template is not None and not template.strip():
            raise BadInputError("The file given with --chat-template is empty. Give a template, or leave the flag out.")
        if template is not None and re.match(r'\s*(\{\s*"|"chat_template"|"\{)', template):
            raise BadInputError(
                "The file given with --chat-template is JSON, whose quotes and escapes would end up in the prompt. "
                "Save the template itself as a .jinja file, and give that."
            )
        files = ChatFiles.of(source)
        if (folder := files.holder(*VOCABULARY)) is None:
            raise BadInputError(f"{files.name} has no tokenizer.json. {BORROW_FILES}")
        with tempfile.TemporaryDirectory() as copy:
            for name, path in files.for_transformers().items():
                if path.suffix == ".json" or not path.exists():
                    read_json(path)  # for an error that names the file
                # transformers can't read JSON that has a byte order mark, and would put a template's in the prompt.
                (target := Path(copy, name)).parent.mkdir(exist_ok=True)
                target.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            try:
                tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=False, local_files_only=True)
                tokenizer.backend_tokenizer  # noqa: B018
            except Exception as error:
                reason = str(error).strip().partition("\n")[0].replace(copy, str(folder))
                raise BadInputError(
                    f"The tokenizer in {folder} is damaged, or needs the checkpoint's own code, which mobilize never "
                    f"runs: {reason} Save it with save_pretrained, as a tokenizer.json that transformers reads alone."
                ) from error
        own = None if files.completion else files.json_template() or tokenizer.chat_template
        tokenizer.chat_template = template or own
        return cls(tokenizer)

    @classmethod
    def of_bundle(cls, bundle: Bundle, start: str, stop: str) -> "Reference | None":
        """Load a bundle's tokenizer and the template that it was made from. None for a SentencePiece bundle."""
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        if (text := bundle.tokenizer()) is None:
            return None
        template = bundle.metadata.jinja_prompt_template or None
        tokens = {"bos_token": start, "eos_token": stop}
        tool_use = ToolUse()
        if original := bundle.find("GenericBinaryData", SECTION_NAME):
            saved = json.loads(bundle.read(original))
            template, tokens = saved["template"], saved["tokens"]
            tool_use = ToolUse.model_validate(saved.get("tool_use", {}))
        tokens = {name: token for name, token in tokens.items() if token}
        fast = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(text), chat_template=template, **tokens)
        return cls(fast, tool_use)

    @property
    def special_tokens(self) -> dict[str, str]:
        """The tokens that a template can print by name, such as `bos_token`."""
        named = sorted(self.tokenizer.special_tokens_map.items())
        return {name: token for name, token in named if isinstance(token, str)}

    @cached_property
    def tool_use(self) -> ToolUse:
        def render(messages: Sequence[Message], variables: dict[str, Any]) -> str:
            with suppress(Exception):
                return self._apply(messages, variables)
            return ""

        tokens = self.tokenizer.get_added_vocab()
        use = self.known_tool_use or find_tool_use(render, str(self.tokenizer.chat_template), tokens)
        return use if use.stop in tokens else use.model_copy(update={"stop": ""})

    def save(self) -> bytes:
        """Serialize what `of_bundle` needs besides the tokenizer."""
        saved = {"schema": 1, "template": self.tokenizer.chat_template, "tokens": self.special_tokens}
        if self.tool_use.variable != "tools" or self.tool_use.writes_calls:
            saved["tool_use"] = self.tool_use.model_dump()
        return json.dumps(saved).encode()

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), think: bool | None = None) -> str:
        """The prompt for the reply to `messages`."""
        chat, variables = self.tool_use.arguments(messages, tools)
        return self._apply(chat, variables | ({} if think is None else {"enable_thinking": think}))

    def _apply(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        options = {"add_generation_prompt": True, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(list(messages), **options, **variables))

    def try_render(self, messages: Sequence[Message], tools: Sequence[Any] = (), think: bool | None = None) -> str:
        """As `render`, but empty where the template refuses such a chat, as some do a system message."""
        with suppress(Exception):
            return self.render(messages, tools, think)
        return ""

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def second_turn(self, history: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """The text after the first reply, in the prompt for a second reply."""
        chat = [*history, user(QUESTION), assistant(ANSWER), user(FOLLOW_UP)]
        return self.try_render(chat, tools).partition(ANSWER)[2]

    def part_separator(self) -> str:
        """What the template puts between two text parts of a message. A newline if it takes no parts."""
        parts = [{"type": "text", "text": text} for text in (QUESTION, FOLLOW_UP)]
        between = re.search(rf"{QUESTION}(\s*){FOLLOW_UP}", self.try_render([{"role": "user", "content": parts}]))
        return between[1] if between else "\n"

    def moves_system(self) -> bool:
        """Whether the template puts the system message in the last user turn, as Mistral's do."""
        return SYSTEM["content"] in self.second_turn([SYSTEM])

    def drops_thoughts(self, start: str, end: str) -> bool:
        """Whether the template leaves the thoughts of earlier turns out."""
        inline = assistant(f"{start}{THOUGHT}\n{end}\n\n{ANSWER}")
        return THOUGHT not in self.try_render([user(QUESTION), inline, user(FOLLOW_UP)])

    def thought_markers(self, has_switch: bool, without_thinking: str) -> tuple[str, str] | None:
        """Find what opens and closes a thought: in the template's source, or around a thought that it prints."""
        source = str(self.tokenizer.chat_template)
        opens = without_thinking.rstrip().endswith("<think>")
        if opens or "</think>" in source or (has_switch and len(self.encode("</think>")) == 1):
            return "<think>\n", "</think>"
        for end in re.findall(r"[<\[]/[\w:]*think\w*[>\]]", source, re.IGNORECASE):
            if (start := end.replace("/", "")) in source:
                return start, end
        chat = [user(QUESTION), assistant(ANSWER), user(FOLLOW_UP)]
        header = re.escape(self.try_render(chat).partition(QUESTION)[2].partition(ANSWER)[0])
        called = self.try_render([user(QUESTION), TOOL_CALL | {"reasoning_content": THOUGHT}, TOOL_RESULT], [TOOL])
        for text, thought in ((called, THOUGHT), (without_thinking, "")):
            if match := re.match(rf"{header}({TAG}[a-z]*?\n?){thought}\s*({TAG})", text.partition(QUESTION)[2]):
                return match[1], match[2]
        return None

    def end_of_turn(self) -> int | None:
        """The control token that the template ends a reply with."""
        after = self.second_turn([]).lstrip()
        tokens = {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}
        matches = [index for index, text in tokens.items() if text.strip() and after.startswith(text)]
        return max(matches, key=lambda index: len(tokens[index]), default=None)
