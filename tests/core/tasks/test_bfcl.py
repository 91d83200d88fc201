import copy
import json
import random

import pytest

from mobilize.errors import BadInputError
from mobilize.tasks.checks import Call, Said
from mobilize.tasks.source_text import value_of
from mobilize.tasks.task_file import read_tasks
from tests.support import bfcl


@pytest.mark.parametrize("category", bfcl.CATEGORIES)
def test_each_single_turn_file_is_read_whole_with_tools_in_json_schema(category):
    tasks, rows = read_tasks(bfcl.questions(category)), bfcl.rows(bfcl.questions(category))
    assert [task.chat for task in tasks.values()] == [row["question"][0] for row in rows]
    assert [len(task.tools) for task in tasks.values()] == [len(row["function"]) for row in rows]
    shown = json.dumps([task.tools for task in tasks.values()])
    assert not any(f'"type": "{name}"' in shown for name in ("dict", "float", "tuple", "any", "String"))


def test_a_file_of_several_turns_or_without_its_answers_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="line 1: .*several turns"):
        read_tasks(bfcl.questions("multi_turn_base"))
    (alone := tmp_path / "simple.json").write_bytes(bfcl.questions("simple_python").read_bytes())
    with pytest.raises(BadInputError, match="possible_answer.simple.json, which is missing"):
        read_tasks(alone)


def drawn(options, draw):
    """One of the accepted values. A table has options for each of its keys."""
    value = draw.choice([option for option in options if option != ""] or [""])
    if isinstance(value, dict):
        return {key: drawn(each, draw) if isinstance(each, list) else each for key, each in value.items()}
    return (
        [drawn([each], draw) if isinstance(each, dict) else each for each in value]
        if isinstance(value, list)
        else value
    )


def as_source(value, kind, category):
    def literal(each):
        return json.dumps(each)

    if category == "simple_java" and isinstance(value, list):
        items = ", ".join(map(literal, value))
        return f"new T[]{{{items}}}" if kind == "Array" else f"new ArrayList<>(Arrays.asList({items}))"
    if category == "simple_java" and isinstance(value, dict):
        puts = " ".join(f"put({literal(key)}, {literal(each)});" for key, each in value.items())
        return f"new HashMap<String, Object>() {{{{ {puts} }}}}"
    suffix = {"long": "L", "Bigint": "n", "float": "f" * (category == "simple_java")}.get(kind, "")
    return value if isinstance(value, str) else literal(value) + suffix


def spoiled(value, draw):
    match value:
        case bool():
            return draw.choice([not value, int(value), str(value)])
        case int() | float():
            return draw.choice([value + 1, float(value), int(value), str(value)])
        case str():
            return draw.choice([value.upper(), f"{value}.", f"{value}x", value.replace(" ", "_"), "", [value]])
        case [_, *_]:
            return draw.choice([value[::-1], value[1:], [spoiled(value[0], draw), *value[1:]], value[0]])
        case dict() if value:
            key = draw.choice(list(value))
            without = {other: each for other, each in value.items() if other != key}
            return draw.choice([without, value | {key: spoiled(value[key], draw)}, value | {"more": 1}])
    return None


@pytest.mark.parametrize("category", bfcl.WITH_ANSWERS)
def test_verdicts_are_those_of_bfcls_checker(category):
    draw, truths, file = random.Random(0), bfcl.truths(category), bfcl.questions(category)
    verdicts, disputed, refuses_its_own = [], [], set()
    for row, task in zip(bfcl.rows(file), read_tasks(file).values(), strict=True):
        declared = {function["name"]: function["parameters"]["properties"] for function in row["function"]}
        for attempt in range(6):
            calls = [
                Call(
                    name,
                    {key: drawn(options, draw) for key, options in arguments.items() if options != [""] and options},
                )
                for call in truths[row["id"]]
                for name, arguments in call.items()
            ]
            draw.shuffle(calls)
            if attempt > 1:
                calls[0] = Call(calls[0].name, spoiled(calls[0].arguments, draw) or {})
            if "java" in category:
                calls = [
                    Call(
                        name,
                        {k: as_source(v, declared[name].get(k, {}).get("type"), category) for k, v in given.items()},
                    )
                    for name, given in calls
                ]
            ours = task.checks[0].judge(Said("", calls), None).verdict == "correct"
            verdicts.append(bfcl.accepts(category, row, truths[row["id"]], copy.deepcopy(calls)))
            if attempt <= 1 and not verdicts[-1]:
                refuses_its_own.add(row["id"])
            disputed += [(row["id"], ours, calls)] * (ours != verdicts[-1])
    assert 0.25 < sum(verdicts) / len(verdicts) < 0.75
    assert [each for each in disputed if not each[1]] == []
    # BFCL can reject a right reply: it pairs calls off greedily, and misreads strings in Java's arrays.
    unexplained = [each for each in disputed if each[0] not in refuses_its_own]
    assert len(unexplained) <= len(verdicts) * 0.01 * ("parallel" in category), unexplained


@pytest.mark.parametrize(
    ("text", "kind", "item", "is_java", "value"),
    [
        ("42L", "long", None, True, 42),
        ("42", "long", None, True, "42"),
        ("new int[]{1, 2}", "Array", "integer", True, [1, 2]),
        ('new ArrayList<String>() {{ add("a, b"); add("c"); }}', "ArrayList", "String", True, ["a, b", "c"]),
        ('new HashMap<>() {{ put("a", 1.5f); }}', "HashMap", None, True, {"a": 1.5}),
        ("{a: [1, 'x:y'], 'b': {c: true}}", "dict", None, False, {"a": [1, "x:y"], "b": {"c": True}}),
        ("myList", "array", "String", False, "myList"),
    ],
)
def test_source_text(text, kind, item, is_java, value):
    assert value_of(text, kind, item, is_java) == value
