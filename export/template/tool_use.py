"""How a chat template takes tools and how its model writes a call, found by rendering chats through it."""

import json
import re
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from mobilize.bundle.call_format import CallFormat

Message = dict[str, Any]
Render = Callable[[Sequence[Message], dict[str, Any]], str]  # takes messages and variables; "" if the template refuses

TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\])"  # such as <tool_call> or [TOOL_CALLS]
IN_SYSTEM_MESSAGE = "system.tools"
MAX_VARIABLES = 16
CALL_ID = "call00001"  # some templates insist on nine letters and digits

_NAME, _QUESTION, _ANSWER, _RESULT = (f"mobilize{name}4b2d" for name in ("tool", "question", "answer", "result"))
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}}]
_USER: Message = {"role": "user", "content": _QUESTION}

# A call of that tool in each syntax but JSON.
_BODIES = {
    "minicpm5": rf'<function name="{_NAME}">\s*<param name="city">.*?</function>',
    "xml": rf"<function={_NAME}>\s*<parameter=city>.*?</function>",
    "gemma": rf"call:{_NAME}\{{city:.*?\}}",
    "named": rf"{_NAME}(\[CALL_ID\]\w+)?\[ARGS\]\{{.*?\}}",
    "python": rf"\[?{_NAME}\(city=.*?\)\]?",
}
# For a template that never prints a call: the formats that a model's control tokens give away.
_BY_TOKENS = (
    CallFormat(syntax="python", start="<|tool_call_start|>", end="<|tool_call_end|>", parser="runtime"),
    CallFormat(syntax="json-list", start="<|tool_call|>", end="<|/tool_call|>", parser="runtime"),
    CallFormat(syntax="json-list", start="<|tool_call|>", end="", parser="mobilize"),
)
_HERMES = CallFormat(syntax="json", start="<tool_call>", end="</tool_call>", parser="runtime")


class ToolUse(BaseModel, frozen=True):
    """How a template takes tools. `arguments` applies this for transformers, and adapter.jinja for the runtime."""

    variable: str = "tools"  # the name under which the template reads the list of tools, or IN_SYSTEM_MESSAGE
    calls: CallFormat | None = None
    writes_calls: bool = False  # the template ignores `tool_calls`, so they go into the message's text
    needs_ids: bool = False
    stop: str = ""  # the token after a call, where that doesn't end the turn

    def arguments(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the variables to render with."""
        chat = [self._with_calls_as_text(m) if self.writes_calls and m.get("tool_calls") else m for m in messages]
        if tools and self.variable == IN_SYSTEM_MESSAGE:
            system = chat.pop(0) if chat[0]["role"] == "system" else {"role": "system", "content": ""}
            return [system | {"tools": _json([tool["function"] for tool in tools])}, *chat], {}
        return chat, {"tools": list(tools), self.variable: list(tools)} if tools else {}

    def _with_calls_as_text(self, message: Message) -> Message:
        assert self.calls is not None
        start, end = self.calls.start, self.calls.end
        text = message.get("content") or ""
        calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
        if self.calls.syntax == "json":
            text = "\n".join(filter(None, [text.rstrip("\n"), *(f"{start}\n{_json(call)}\n{end}" for call in calls)]))
        elif self.calls.syntax == "json-list":
            text += start + _json(calls) + end
        else:
            text += f"{start}[{', '.join(map(_python, calls))}]{end}"
        return message | {"content": text}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(call: dict[str, Any]) -> str:
    pairs = (f"{key}={_json(v) if isinstance(v, str) else repr(v)}" for key, v in call["arguments"].items())
    return f"{call['name']}({', '.join(pairs)})"


def find_tool_use(render: Render, template: str, tokens: Container[str]) -> ToolUse:
    """Find how a template takes tools and writes calls. `tokens` has the tokenizer's added tokens."""
    named = sorted(set(re.findall(r"\b\w*(?:tools|functions)\b", template)), key=lambda name: ("python" in name, name))
    for variable in dict.fromkeys(["tools", IN_SYSTEM_MESSAGE, *named[:MAX_VARIABLES]]):
        use = ToolUse(variable=variable)
        if _NAME in (listing := render(*use.arguments([_USER], _TOOLS))):
            break
    else:
        return ToolUse()

    def call_and_result(identified: bool) -> str:
        call = {"type": "function", "function": {"name": _NAME, "arguments": {"city": "Oslo"}}}
        result: Message = {"role": "tool", "name": _NAME, "content": _RESULT}
        if identified:
            call, result = call | {"id": CALL_ID}, result | {"tool_call_id": CALL_ID}
        chat = [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        return render(*use.arguments(chat, _TOOLS)).partition(_QUESTION)[2].partition(_RESULT)[0]

    if "Oslo" not in (turn := call_and_result(identified=True)):
        known = (calls for calls in _BY_TOKENS if calls.start in tokens and (calls.end in tokens or not calls.end))
        calls = _HERMES if re.search(r'<tool_call>\s*\{"name"', listing) else next(known, None)
        return use.model_copy(update={"calls": calls, "writes_calls": calls is not None})
    plain = render([_USER, {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _RESULT}], {})
    header, _, ending = plain.partition(_QUESTION)[2].partition(_RESULT)[0].partition(_ANSWER)
    calls, stop = _read_call(turn, header + "</think>", ending)
    return ToolUse(variable=variable, calls=calls, needs_ids=not call_and_result(identified=False), stop=stop)


def _read_call(turn: str, header: str, ending: str) -> tuple[CallFormat | None, str]:
    """Return the format of the call in `turn`, and any stop token. `header` and `ending` surround a plain reply."""
    if (found := _find_body(turn)) is None:
        return None, ""
    syntax, body, before, after = found
    opening, closing = re.search(rf"({TAG})\s*$", before), re.match(rf"\s*({TAG})({TAG})?", after)
    start = opening[1] if opening and opening[1] not in header else ""
    end = closing[1] if start and closing and closing[1] not in ending else ""
    ends_the_turn = re.match(rf"\s*({TAG})", ending)
    stop = closing[2] or "" if end and closing and ends_the_turn and ends_the_turn[1] not in after else ""
    if syntax == "minicpm5":
        return CallFormat(syntax=syntax, start="", end="", parser="runtime"), ""
    # The runtime needs both markers, and drops arguments that stand under the key `parameters`.
    if end and (syntax in ("python", "gemma") or (syntax.startswith("json") and '"arguments"' in body)):
        return CallFormat(syntax=syntax, start=start, end=end, parser="runtime"), stop
    is_bare = syntax in ("json", "python") and (opening or before.strip() in header)
    if start or is_bare:
        return CallFormat(syntax=syntax, start=start, end=end, parser="mobilize"), stop
    return None, ""


def _find_body(turn: str) -> tuple[str, str, str, str] | None:
    """The syntax of the call, its text, and the texts before and after it."""
    for syntax, pattern in _BODIES.items():
        if match := re.search(pattern, turn, re.DOTALL):
            return syntax, match[0], turn[: match.start()], turn[match.end() :]
    for opening in re.finditer(r"[\[{]", turn):
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(turn, opening.start())
            match value[0] if value and isinstance(value, list) else value:
                case {"name": name, "arguments": _} | {"name": name, "parameters": _} if name == _NAME:
                    syntax = "json-list" if isinstance(value, list) else "json"
                    return syntax, turn[opening.start() : stop], turn[: opening.start()], turn[stop:]
            return None
    return None
