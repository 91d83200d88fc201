"""A file with each kind of task, for the bundle of actor.py, and what is found of each reply."""

import json

from mobilize.tasks.checks import BROKEN_CALL
from tests.support.actor import CALLS, TOOLS

SCORER = 'def is_short(reply, row):\n    return len(reply) <= row["most"] or (False, f"{len(reply)} characters")\n'
_CALLS = [{"name": "weather", "arguments": each} for each in CALLS]
_LATER = {"name": "weather", "arguments": CALLS[0] | {"days": 4}}
_ROWS = [
    ({"prompt": "Weather?", "tools": TOOLS, "calls": _CALLS[::-1]}, "correct"),
    ({"prompt": "Weather?", "tools": TOOLS, "calls": [_LATER, _CALLS[1]]}, "weather.days: expected 4, and got 3."),
    ({"prompt": "Three?", "tools": TOOLS, "calls": _CALLS}, BROKEN_CALL),
    ({"prompt": "Weather?", "answer": "No tools.", "match": "exact"}, "correct"),
    ({"prompt": "One?", "answer": "^First", "match": "regex"}, "correct"),
    ({"prompt": "One?", "answer": "second", "labels": ["first", "second"]}, "wrong"),
    ({"prompt": "One?", "response_format": {"const": {"a": 1}}, "answer": {"a": 1}, "match": "exact"}, "correct"),
    ({"prompt": "Weather?", "most": 9}, "correct"),
    ({"prompt": "Weather?", "most": 8}, "9 characters"),
]
FINDINGS = [finding for _, finding in _ROWS]


def write(folder):
    (folder / "score.py").write_text(SCORER)
    (folder / "tasks.jsonl").write_text("\n".join(json.dumps(row) for row, _ in _ROWS))
    return folder / "tasks.jsonl"
