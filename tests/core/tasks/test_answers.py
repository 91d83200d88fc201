"""Judging a reply against a task's answers."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.tasks.answers import Labels, verdict

CASES = tomllib.loads(Path(__file__).with_name("task_replies.toml").read_text("utf-8"))["case"]
LABELS = ["refund", "shipping", "billing", "退款", "gift card"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_table_of_replies(case):
    answers = case["answer"] if isinstance(case["answer"], list) else [case["answer"]]
    labels = Labels([answers, *([other] for other in case.get("other", ()))])
    expected = {reply: outcome for outcome in ("correct", "wrong", "unclear") for reply in case.get(outcome, ())}
    assert {reply: verdict(reply, answers, case.get("question", ""), labels) for reply in expected} == expected


@given(st.integers(-(10**12), 10**12), st.text("0123456789,./-$ {}\\x", max_size=30))
def test_a_stated_number_is_read_whatever_comes_before(number, noise):
    reply = f"{noise} so the answer is {number:,}."
    assert verdict(reply, [str(number)], "", Labels()) == "correct"
    assert verdict(reply, [str(number + 1)], "", Labels()) == "wrong"


@given(
    st.sampled_from([LABELS, list("ABCD"), ["7", "18", "42.5", "1945"]]).flatmap(st.permutations),
    st.integers(2, 4),
    st.sampled_from([", ", " or ", " and ", "\n", "、", "或", "; ", "\n- ", " | "]),
    st.sampled_from(["{}", "It is {}.", "The answer is {}.", "答案是{}。"]),
)
def test_a_list_of_candidates_is_correct_for_none_of_them(candidates, count, joint, frame):
    reply, labels = frame.format(joint.join(candidates[:count])), Labels([each] for each in candidates)
    assert {verdict(reply, [answer], "", labels) for answer in candidates[:count]} == {"unclear"}


@given(st.sampled_from([*LABELS, "B", "18", "yes"]), st.sampled_from(["It is not {}.", "{} is wrong.", "不是{}。"]))
def test_a_denial_is_never_correct(answer, frame):
    assert verdict(frame.format(answer), [answer], "", Labels()) != "correct"


@given(st.text(max_size=40), st.text(min_size=1, max_size=5).filter(str.strip), st.text(max_size=20))
def test_any_text_gets_a_verdict(reply, answer, question):
    assert verdict(reply + answer, [answer], question, Labels([[answer], [reply]])) in ("correct", "wrong", "unclear")


@pytest.mark.parametrize("piece", ["1", "1, ", "not ", "B. ", "refund or ", "(", "\\boxed{", "a ", "1. x\n", "不"])
def test_a_reply_that_loops_is_judged(piece):
    """A pattern that backtracks would not end on these."""
    assert verdict(piece * 3000, ["2", "C", "shipping"], piece * 3000, Labels([["refund"]] * 2)) != "correct"
