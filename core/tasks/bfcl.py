"""The single-turn tasks of the Berkeley Function Calling Leaderboard (Patil et al., 2025), judged by its rules.

A row has the question and the functions. The file of the same name in `possible_answer/` lists, for each argument of
each call, the *options* that are accepted. The option "" means that the argument may be left out.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from mobilize.base.data_files import read_rows
from mobilize.errors import BadInputError
from mobilize.tasks import source_text, values
from mobilize.tasks.checks import BROKEN_CALL, Call, Check, Context, Finding, Said, difference_in_calls, unless

Language = Literal["Python", "Java", "JavaScript"]

# BFCL's names of types, by JSON Schema's. Any other is a string.
_KINDS = {
    "integer": ("integer", "byte", "short", "long", "Bigint"),
    "number": ("float", "double", "number"),
    "boolean": ("boolean", "Boolean", "bool"),
    "array": ("array", "tuple", "list", "Array", "ArrayList", "Queue", "Stack"),
    "object": ("dict", "object", "HashMap", "Hashtable"),
}
_TYPES = {"integer": int, "number": float, "boolean": bool, "array": list, "object": dict, "string": str}
_IGNORED = re.compile(r"[ ,./_*^-]")  # in a text


class _Parameters(BaseModel, extra="allow"):
    properties: dict[str, dict[str, Any]] = {}
    required: list[str] = []


class _Function(BaseModel, extra="allow"):
    name: str
    description: str = ""
    parameters: _Parameters


class Row(BaseModel):
    id: str
    question: list[list[dict[str, Any]]] = Field(min_length=1, max_length=1)
    function: list[_Function]

    @property
    def language(self) -> Language:
        return "JavaScript" if "javascript" in self.id else "Java" if "java" in self.id else "Python"

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The functions in OpenAI's form."""
        tools = []
        for function in self.function:
            parameters = function.parameters.model_dump(exclude_unset=True)
            if self.language != "Python":
                parameters["properties"] = {
                    k: _as_source(v, self.language) for k, v in parameters["properties"].items()
                }
            tools.append(
                {"name": function.name, "description": function.description, "parameters": _schema(parameters)}
            )
        return [{"type": "function", "function": tool} for tool in tools]


class _Truth(BaseModel):
    id: str
    ground_truth: list[dict[str, dict[str, list[Any]]]]


def is_row(row: dict[str, Any]) -> bool:
    question = row.get("question")
    return "id" in row and isinstance(question, list) and all(isinstance(turn, list) for turn in question)


def is_single_turn(row: dict[str, Any]) -> bool:
    return len(row["question"]) == 1 and "function" in row


def _kind(node: Any) -> str:
    name = node.get("type") if isinstance(node, dict) else None
    return next((kind for kind, names in _KINDS.items() if name in names), "string")


def _schema(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    schema = node | {"type": _kind(node)}
    if isinstance(node.get("properties"), dict):
        schema["properties"] = {key: _schema(each) for key, each in node["properties"].items()}
    return schema | ({"items": _schema(node["items"])} if "items" in node else {})


def _as_source(node: dict[str, Any], language: Language) -> dict[str, Any]:
    """A parameter whose value is to be written as source code."""
    kind = "any type" if node.get("type") == "any" else f"the type {node.get('type')}"
    kind += f", with items of the type {node['items'].get('type')}" if isinstance(node.get("items"), dict) else ""
    kind += f", with the keys {', '.join(node['properties'])}" if node.get("properties") else ""
    is_text = node.get("type") in ("String", "char")
    manner = "Write it without quotes." if is_text else f"Write it as {language} source of {kind}."
    return {"type": "string", "description": f"{node.get('description', '')} {manner}"}


class Truths:
    """The accepted calls for the rows of one file."""

    def __init__(self, questions: Path) -> None:
        self._path = questions.parent / "possible_answer" / questions.name

    @cached_property
    def _by_id(self) -> dict[str, _Truth]:
        if not self._path.is_file():
            raise BadInputError(f"BFCL keeps this file's answers in {self._path}, which is missing. Copy it there too")
        return {truth.id: truth for _, truth in read_rows(self._path, _Truth)}

    def check(self, row: Row) -> "Relevance | Accepted":
        if "relevance" in row.id:
            return Relevance(wants_call="irrelevance" not in row.id)
        if row.id not in self._by_id:
            raise BadInputError(f"{self._path} has no answer for `{row.id}`. Take both files from one version of BFCL")
        calls = [Call(*call) for each in self._by_id[row.id].ground_truth for call in each.items()]
        functions = {function.name: function.parameters for function in row.function}
        if unknown := next((call.name for call in calls if call.name not in functions), None):
            raise BadInputError(f"its answer in {self._path} calls `{unknown}`, which it lacks. Use matching files")
        return Accepted(
            calls=calls, parameters={call.name: functions[call.name] for call in calls}, language=row.language
        )


class Relevance(Check, frozen=True):
    """The reply calls some tool, or none."""

    NEEDS_WHOLE_REPLY: ClassVar[bool] = False

    kind: Literal["bfcl relevance"] = "bfcl relevance"
    wants_call: bool

    def judge(self, said: Said, context: Context) -> Finding:
        if said.has_broken_call:
            return unless(BROKEN_CALL)
        if bool(said.calls) == self.wants_call:
            return unless(None)
        return unless(f"Unexpected call: {said.calls[0]}." if said.calls else "It called no tool.")


class Accepted(Check, frozen=True):
    NEEDS_WHOLE_REPLY: ClassVar[bool] = False

    kind: Literal["bfcl"] = "bfcl"
    calls: list[Call]  # with each argument's options
    parameters: dict[str, _Parameters]
    language: Language

    def judge(self, said: Said, context: Context) -> Finding:
        if said.has_broken_call:
            return unless(BROKEN_CALL)
        return unless(difference_in_calls(self.calls, said.calls, self._difference))

    def _difference(self, expected: Call, given: Call) -> str | None:
        declared = self.parameters[expected.name]
        for key in dict.fromkeys([*expected.arguments, *given.arguments, *declared.required]):
            options = expected.arguments.get(key, [])
            if key not in given.arguments:
                fits = "" in options and key not in declared.required
            else:
                fits = key in declared.properties and self._fits(
                    given.arguments[key], options, declared.properties[key]
                )
            if not fits:
                wanted = values.either([option for option in options if option != ""]) or "nothing"
                got = values.shown(given.arguments[key]) if key in given.arguments else "nothing"
                return f"{expected.name}.{key}: expected {wanted}, and got {got}."
        return None

    def _fits(self, value: Any, options: list[Any], node: dict[str, Any]) -> bool:
        declared = _TYPES[_kind(node)]
        items = node.get("items") if declared is list else None
        if self.language != "Python":
            if not isinstance(value, str):
                return False
            value = source_text.value_of(
                value, str(node.get("type")), items and items.get("type"), self.language == "Java"
            )
        elif declared is float and type(value) is int and abs(value) < 1e300:
            value = float(value)
        if not _has_type(value, declared, options):
            return False
        # Options of another type than the declared one, such as a variable's name for a list, are compared as they are.
        if _type_among(options) not in (None, declared):
            return value in options
        if items and not any(_items_have_type(value, _TYPES[_kind(items)], option) for option in options):
            return False
        if declared is dict:
            return any(_table_fits(value, option) for option in options)
        if items and _kind(items) == "object":
            return any(len(value) == len(option) and all(map(_table_fits, value, option)) for option in options)
        if declared is list:
            return any(list(map(_plain, value)) == list(map(_plain, option)) for option in options if _is_list(option))
        return _plain(value) in map(_plain, options)


def _is_list(option: Any) -> bool:
    return isinstance(option, list) or option == ""  # an argument that may be left out may also be empty


def _type_among(options: list[Any]) -> type | None:
    return next((type(option) for option in options if option != ""), None)


def _has_type(value: Any, declared: type, options: list[Any]) -> bool:
    return type(value) in (declared, _type_among(options))


def _items_have_type(value: list[Any], declared: type, option: Any) -> bool:
    return not isinstance(option, list) or all(_has_type(item, declared, option) for item in value)


def _table_fits(table: Any, option: Any) -> bool:
    """An option for a table has options for each of its keys."""
    if not (isinstance(table, dict) and isinstance(option, dict) and table.keys() <= option.keys()):
        return False
    listed = {key: each if isinstance(each, list) else [each] for key, each in option.items()}
    return all(_plain(table[key]) in map(_plain, each) if key in table else "" in each for key, each in listed.items())


def _plain(value: Any) -> Any:
    return _IGNORED.sub("", value).lower().replace("'", '"') if isinstance(value, str) else value
