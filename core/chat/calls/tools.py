"""Tools: reading a file of them, and the schema of a call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mobilize.base.data_files import parse_json, read_text
from mobilize.base.json_schema import require_schema
from mobilize.chat.messages import Message, read_tools
from mobilize.errors import BadInputError

_RESULT_KEYS = ("return", "outputSchema", "output_schema")  # they hold the schema of what a tool gives back


def read_tools_file(path: Path) -> list[Message]:
    """A list of tools in OpenAI's form. It may stand under `tools`, and a tool may be a bare function."""
    document = parse_json(read_text(path), str(path))
    listed = document.get("tools", [document]) if isinstance(document, dict) else document
    if not (isinstance(listed, list) and listed):
        raise BadInputError(f'{path} holds no tools. Write [{{"type": "function", "function": {{"name": ...}}}}].')
    try:
        return callable_tools(listed)
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from error


def callable_tools(listed: Sequence[Any]) -> list[Message]:
    tools = read_tools([_wrapped(tool) for tool in listed])
    require_callable(tools)
    return tools


def _wrapped(tool: Any) -> Any:
    if isinstance(tool, dict) and "name" in tool and "function" not in tool:
        return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    if isinstance(tool, dict) and "function" in tool and (strays := tool.keys() & {"description", "parameters"}):
        raise BadInputError(f"A tool has `{min(strays)}` beside its `function`. Move it inside.")
    return tool


def require_callable(tools: Sequence[Message]) -> None:
    names = set[str]()
    for function in (tool["function"] for tool in tools):
        if (name := function["name"]) in names:
            raise BadInputError(f"Two tools are named `{name}`. Rename one.")
        names.add(name)
        for key, value in function.items():  # such as Anthropic's `input_schema` and MCP's `inputSchema`
            if "parameters" not in function and key not in _RESULT_KEYS and isinstance(value, dict) and "type" in value:
                raise BadInputError(f"The tool `{name}` has a schema in `{key}`. Rename that key to `parameters`.")
        require_schema(function.get("parameters", {}), f"The schema of the tool `{name}`")


def parameters_of(name: str, tools: Sequence[Message]) -> dict[str, Any]:
    return next((tool["function"].get("parameters", {}) for tool in tools if tool["function"]["name"] == name), {})


def call_schema(tools: Sequence[Message]) -> dict[str, Any]:
    """The JSON Schema of a call to one of these tools, as its `name` and its `arguments`."""
    calls, definitions = [], {}
    for index, function in enumerate(tool["function"] for tool in tools):
        parameters = function.get("parameters") or {"additionalProperties": False}
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = {"type": "object"} | _moved(parameters, place)
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
        calls.append({"type": "object", "properties": properties, "required": [*properties]})
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """Rewrites a schema's `$ref`s so that it can stand at the JSON pointer `place` inside another schema."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {key: value for key, value in schema.items() if not (key in ("$id", "$schema") and isinstance(value, str))}
    if isinstance(target := kept.get("$ref"), str) and target.startswith("#"):
        kept["$ref"] = place + target[1:]
    return {key: _moved(value, place) for key, value in kept.items()}
