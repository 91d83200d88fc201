"""Tasks that are an app's jobs: calls, JSON, exact texts, patterns, labels and the user's own function."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.chat.reply import Chunk
from mobilize.device import bench
from mobilize.errors import BadInputError
from mobilize.export import evaluate
from mobilize.tasks.scorer import Scorer
from mobilize.tasks.scoring import Heard, context_of, judge
from mobilize.tasks.task_file import read_tasks
from mobilize.tasks.timing import percentile
from mobilize.tasks.values import Comparer, unpaired
from tests.device.helpers import QUICK
from tests.support import real_jobs
from tests.support.cli import mobilize

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "number", "default": 1},
        "unit": {"enum": ["c", "f"]},
        "stops": {"type": "array"},
        "tags": {"anyOf": [{"$ref": "#/$defs/tags"}, {"type": "null"}]},
    },
    "$defs": {"tags": {"type": "array", "uniqueItems": True}},
}
TOOLS = [{"name": "trip", "parameters": TRIP}, {"name": "ring"}]


def task_of(tmp_path, row):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Go", **row}))
    return read_tasks(tmp_path / "tasks.jsonl")[1]


def judged(tmp_path, row, text="", calls=(), **heard):
    chunks = [Chunk("text", text), *(Chunk("tool_call", *call) for call in calls)]
    checks = task_of(tmp_path, row).checks
    reply = judge(1, Heard(chunks, **heard), checks, context_of([checks], None), "<tool_call>")
    return reply.difference or reply.outcome


@pytest.mark.parametrize(
    ("expected", "got", "finding"),
    [
        ({"city": "New York", "days": 3}, {"days": 3.0, "city": " new  york"}, "correct"),
        ({"city": "Bonn", "days": 1}, {"city": "Bonn"}, "correct"),
        ({"city": "Bonn"}, {"city": "Bonn", "days": 1, "tags": None}, "correct"),
        ({"tags": ["a", "b"]}, {"tags": ["b", "a"]}, "correct"),
        ({"stops": {"$any_order": [1, {"$one_of": [1, 2]}]}}, {"stops": [2, 1]}, "correct"),
        ({"city": {"$regex": "^B\\w+$"}, "unit": {"$one_of": ["c", None]}}, {"city": "Bègles"}, "correct"),
        ({"city": "Bonn"}, {"city": "Bern"}, 'trip.city: expected "Bonn", and got "Bern".'),
        ({"city": "Bonn"}, {}, 'trip.city: expected "Bonn", and got nothing.'),
        ({}, {"days": 2}, "trip.days: expected 1, and got 2."),
        ({}, {"unit": "c"}, 'trip.unit: expected nothing, and got "c".'),
        ({"stops": [3]}, {"stops": ["3"]}, 'trip.stops[0]: expected 3, and got "3".'),
        ({"stops": [1]}, {"stops": [True]}, "trip.stops[0]: expected 1, and got true."),
        ({"stops": [1, 2]}, {"stops": [2, 1]}, "trip.stops[0]: expected 1, and got 2."),
        ({"stops": [{"at": 1}]}, {"stops": [{"at": 2}]}, "trip.stops[0].at: expected 1, and got 2."),
        ({"tags": ["a", "b"]}, {"tags": ["b"]}, 'trip.tags: "a" is missing.'),
        ({"unit": "c"}, {"unit": "C"}, "trip: the arguments don't fit the tool's schema"),
    ],
)
def test_arguments(tmp_path, expected, got, finding):
    row = {"tools": TOOLS, "calls": [{"name": "trip", "arguments": expected}]}
    assert judged(tmp_path, row, calls=[("trip", got)]).startswith(finding)


@pytest.mark.parametrize(
    ("expected", "text", "calls", "finding"),
    [
        (["ring", "trip"], "On it.", ["trip", "ring"], "correct"),
        (["ring", "ring"], "", ["ring"], "It didn't call ring({})."),
        (["ring"], "", ["ring", "ring"], "Unexpected call: ring({})."),
        (["ring"], "", ["trip"], "Expected a call to ring, and got trip({})."),
        ([], "Hello.", [], "correct"),
        ([], "", [], "no answer"),
        ([], "<tool_call>{oops", [], "It wrote a call that can't be read"),
    ],
)
def test_calls(tmp_path, expected, text, calls, finding):
    row = {
        "tools": TOOLS,
        "tool_calls": [{"type": "function", "function": {"name": n, "arguments": "{}"}} for n in expected],
    }
    assert judged(tmp_path, row, text, [(name, {}) for name in calls]).startswith(finding)


@pytest.mark.parametrize(
    ("row", "text", "finding"),
    [
        ({"answer": {"a": 1}}, 'Here:\n```json\n{"a": 1}\n```', "correct"),
        ({"answer": {"a": 1}}, "a is 1", "It is not valid JSON"),
        ({"answer": {"a": "x"}, "match": "Exact"}, '{"a": "X"}', 'a: expected "x", and got "X".'),
        ({"answer": ["a"], "response_format": {"type": "array"}}, '["a"]', "correct"),
        ({"answer": "#### 4", "match": "exact"}, " #### 4\n", "correct"),
        ({"answer": "Paris", "match": "exact"}, "Paris.", 'Expected exactly "Paris".'),
        ({"answer": r"^\w+ \d{5}$", "match": "regex"}, "北京 10115", "correct"),
        ({"answer": r"^\d{5}$", "match": "regex"}, "101150", "It has no match"),
        ({"answer": "refund", "labels": ["Refund", "no refund"]}, "**Refund**.", "correct"),
        ({"answer": "refund", "labels": ["refund", "no refund"]}, "No refund", "wrong"),
        ({"answer": "refund", "labels": ["refund", "shipping"]}, "It is about a refund.", "correct"),
        (
            {"answer": "refund", "labels": ["refund", "shipping"]},
            "A refund, I think, and also about shipping",
            "unclear",
        ),
        ({"answer": True, "labels": [True, False, "mixed"]}, "Mixed. Part of the claim is true.", "unclear"),
        ({"answer": "Paris", "tools": TOOLS}, "It is Paris.", "correct"),
    ],
)
def test_answers(tmp_path, row, text, finding):
    assert judged(tmp_path, row, text).startswith(finding)


def test_a_reply_that_is_cut_off_or_breaks_its_schema_is_not_correct(tmp_path):
    row = {"tools": TOOLS, "calls": {"name": "ring"}}
    assert judged(tmp_path, row, calls=[("ring", {})], cut="max_tokens") == "unclear"
    assert judged(tmp_path, {"answer": {"a": 1}}, '{"a": 1}', fault="It broke.") == "It broke."


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tools": TOOLS}, "`answer` is missing.*or the `calls`"),
        ({"calls": []}, "`answer` is missing"),
        ({"tools": TOOLS, "calls": [{"name": "trips"}]}, "not among its `tools`. Did you mean `trip`"),
        ({"tools": TOOLS, "calls": [{"name": "trip", "args": {}}]}, "unknown key `calls.0.args`"),
        ({"tools": TOOLS, "calls": [{"name": "trip", "arguments": {"days": "3"}}]}, "no reply could be right"),
        ({"tools": TOOLS, "calls": [{"name": "ring"}], "response_format": TRIP}, "can't make `calls`"),
        ({"response_format": TRIP, "answer": '{"city": "Bonn"}'}, "`answer` doesn't fit `response_format`"),
        ({"response_format": {"type": "json_object"}}, "`answer` is missing"),
        ({"answer": {"a": {"$one_of": 1}}}, "hold a list of values"),
        ({"answer": "(", "match": "regex"}, "can't be used"),
        ({"answer": "a", "mach": "regex"}, "Did you mean `match`"),
        ({"answer": "a", "lables": ["a", "b"]}, "Did you mean `labels`"),
        ({"answer": "c", "labels": ["a", "b"]}, "not among its `labels`"),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused(tmp_path, row, cause):
    with pytest.raises(BadInputError, match=f"line 1: .*{cause}"):
        task_of(tmp_path, row)


VALUES = st.recursive(
    st.booleans() | st.integers(-2, 2) | st.sampled_from(["a", "b", 0.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)


@given(VALUES, VALUES)
def test_plain_values_differ_unless_their_json_is_the_same(a, b):
    assert Comparer({}, exact=True).difference(a, a) is None
    is_same = json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)
    assert (Comparer({}, exact=True).difference(a, b) is None) == is_same


@given(st.lists(st.sets(st.integers(0, 4)), min_size=5, max_size=5))
def test_as_many_are_paired_as_in_the_best_order(accepted):
    missing, spare = unpaired(accepted, range(5), set.__contains__)
    most = max(sum(map(set.__contains__, accepted, order)) for order in itertools.permutations(range(5)))
    assert len(missing) == len(spare) == 5 - most


def test_a_percentile_is_a_time_that_this_share_of_tasks_kept_to():
    assert [percentile([None, *range(19, 0, -1)], each) for each in (1, 50, 95, 96)] == [1, 10, 19, None]


def test_every_kind_is_scored_alike_on_this_computer_and_on_a_phone(actor, rig, tmp_path):
    tasks = real_jobs.write(tmp_path)
    done = mobilize("eval", actor, "--tasks", tasks, "--scorer", tmp_path / "score.py:is_short", "--think", "off")
    assert "actor, line 2: weather.days: expected 4, and got 3." in done.stdout, done.stderr
    here = evaluate(actor, tasks=tasks, scorer=tmp_path / "score.py:is_short", think=False).results[0].tasks
    asking = {"tasks": tasks, "tasks_scorer": tmp_path / "score.py:is_short", "tasks_think": False}
    (there,) = bench(actor, rig.phone().serial, out=tmp_path / "out", **asking, **QUICK)
    for replies in (here.replies, there.accuracy.replies):
        assert [reply.difference or reply.outcome for reply in replies] == real_jobs.FINDINGS
        assert all(reply.seconds > 0 for reply in replies)
    assert "weather.days: expected 4, and got 3." in (tmp_path / "out/report.html").read_text("utf-8")


def test_the_users_function_judges_calls_too(tmp_path):
    (tmp_path / "score.py").write_text(
        "def f(reply, row):\n    return reply.calls == [{'name': 'ring', 'arguments': {}}]"
    )
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Go", "tools": TOOLS}))
    checks = read_tasks(tmp_path / "tasks.jsonl", has_scorer=True)[1].checks
    context = context_of([checks], Scorer(tmp_path / "score.py:f"))
    replies = [judge(1, Heard([Chunk("tool_call", name, {})]), checks, context) for name in ("ring", "trip")]
    assert [reply.outcome for reply in replies] == ["correct", "wrong"]


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("", "", "names no function"),
        ("", ":f", "has no function `f`"),
        ("import absent", ":f", r"can't be imported: ModuleNotFoundError.*line 1 of score.py"),
        ("def f(reply, row):\n    return row['x']", ":f", r"task on line 1, raised KeyError.*line 2 of score.py"),
        ("def f(reply, row):\n    return 0.2", ":f", "returned 0.2. Return True"),
    ],
)
def test_a_fault_in_the_users_function_is_named(actor, tmp_path, source, name, cause):
    (tmp_path / "score.py").write_text(source)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "One?"}')
    with pytest.raises(BadInputError, match=cause):
        evaluate(actor, tasks=tmp_path / "tasks.jsonl", scorer=f"{tmp_path}/score.py{name}", think=False)
