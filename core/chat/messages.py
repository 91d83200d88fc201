"""Messages and tools in OpenAI's form, checked and made ready for LiteRT-LM, which drops what it can't read."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mobilize.base.data_files import parse_json
from mobilize.errors import BadInputError

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_CALL = "The text of a tool call's `arguments`"
_BODIES = ("content", "tool_calls", "channels", "reasoning_content")


def for_runtime(message: str | Message) -> Message:
    """Checks one message, and returns it in the form that the runtime takes. A string is a user's message.

    A tool call's arguments, which OpenAI's form has as JSON text, are parsed. A tool's result becomes JSON text, as a
    workaround: given an object, the runtime would sort its keys.
    """
    fields = _checked({"role": "user", "content": message} if isinstance(message, str) else message)
    content = fields.get("content")
    parts = content if isinstance(content, list) else []
    typed = parts and all(isinstance(part, Mapping) and part.get("type") in ("text", "tool_response") for part in parts)
    if fields["role"] == "tool" and not isinstance(content, str) and not typed:
        fields["content"] = _as_json(content, allow_nan=True)
    elif any(isinstance(part, Mapping) and part.get("type") == "text" and part.get("text") is None for part in parts):
        raise BadInputError(f"A part of the type `text` needs its `text`: {content!r:.200}")
    if calls := fields.get("tool_calls"):
        try:
            fields["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": parse_json(arguments or "{}", _CALL)}}
                if isinstance(arguments := call["function"].get("arguments"), str)
                else call
                for call in calls
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise BadInputError(f"A tool call needs a `function` whose `arguments` are JSON: {calls!r:.200}") from error
    _as_json(fields)
    return fields


def read_history(history: Sequence[str | Message]) -> list[Message]:
    if isinstance(history, str | Mapping):
        raise BadInputError(f'A history is a list, as in [{{"role": "system", "content": "..."}}]: {history!r:.200}')
    return [for_runtime(message) for message in history]


def read_tools(tools: Sequence[Message]) -> list[Message]:
    for tool in (listed := list(tools or ())):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise BadInputError(
                f'Give a list of tools, each as {{"type": "function", "function": {{"name": ...}}}}: {tool!r:.200}'
            )
    _as_json(listed)
    return listed


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """JSON data with a function applied to each key, string and number."""
    if isinstance(value, Mapping):
        return {change(key): mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(item, change) for item in value]
    return change(value)


def with_parts_joined(message: Message, separator: str) -> Message:
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        return {**message, "content": separator.join(str(part["text"]) for part in parts)}
    return message


def _checked(message: object) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and isinstance(role := message.get("role"), str) and role.strip()):
        raise BadInputError(f"A message needs a `role`, such as {', '.join(_ROLES)}: {message!r:.200}")
    role = role.strip().lower() if role.strip().lower() in _ROLES else role
    if not any(key in message for key in _BODIES):
        raise BadInputError(f"A message needs its `content`: {message!r:.200}")
    if message.get("function_call"):
        raise BadInputError(f"`function_call` is the older form of a call. Give it in `tool_calls`: {message!r:.200}")
    return {**message, "role": role}


def _as_json(value: object, allow_nan: bool = False) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=allow_nan)
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.end].rpartition('"')[2]
        raise BadInputError(
            f"The message is not valid UTF-8, at {near!a}. It may be in another encoding, such as Latin-1. "
            "Convert it to UTF-8."
        ) from error
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInputError(f"A message or a tool must be made of what JSON can hold: {error}.") from error
    return text
