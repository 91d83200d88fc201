import json

import pytest

from mobilize import BadInputError
from mobilize.base.json_schema import checker
from mobilize.chat.calls.tools import call_schema, read_tools_file
from mobilize.runtime import Engine
from tests.support.replies import collect

FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"days": {"type": "integer"}}}}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.mark.parametrize("document", [[TOOL], {"tools": [TOOL]}, [FUNCTION], TOOL, [{"type": "function", **FUNCTION}]])
def test_a_file_of_tools_in_each_usual_form(tmp_path, document):
    (tmp_path / "tools.json").write_text(json.dumps(document), "utf-8-sig")
    assert read_tools_file(tmp_path / "tools.json") == [TOOL]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "holds no tools"),
        ([TOOL, TOOL], "Two tools"),
        ([{"name": "f", "parameters": {"type": "int"}}], "tool `f`"),
        ([{"name": "f", "input_schema": FUNCTION["parameters"]}], "`input_schema`. Rename that key to `parameters`"),
        ([{"function": {"name": "f"}, "parameters": FUNCTION["parameters"]}], "`parameters` beside its `function`"),
    ],
)
def test_a_bad_file_of_tools_names_its_fault(tmp_path, document, cause):
    (tmp_path / "tools.json").write_text(json.dumps(document))
    with pytest.raises(BadInputError, match=f"tools.json.*{cause}"):
        read_tools_file(tmp_path / "tools.json")


def test_a_forced_call_is_held_to_one_tools_schema_with_its_references(tiny_bundle):
    place = {"type": "object", "properties": {"city": {"enum": ["Bonn"]}}, "required": ["city"]}
    parameters = {"$defs": {"Place": place}, "properties": {"to": {"$ref": "#/$defs/Place"}}, "required": ["to"]}
    tools = [{"function": {"name": "go", "parameters": parameters}}, {"function": {"name": "wait"}}]
    calls = [{"name": "go", "arguments": {"to": {"city": "Bonn"}}}, {"name": "wait", "arguments": {}}]
    assert [checker(call_schema(tools))(call) for call in calls] == [None, None]
    assert checker(call_schema(tools))({"name": "wait", "arguments": calls[0]["arguments"]})
    with Engine(tiny_bundle) as engine:
        for tool, call in zip(tools, calls, strict=True):
            assert json.loads(collect(engine.chat().send("Hi", json_schema=call_schema([tool])))[1]) == call
