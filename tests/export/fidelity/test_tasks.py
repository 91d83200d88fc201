"""Scoring answers, and tasks in the real runtime."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilize.errors import BadInputError
from mobilize.export import evaluate
from mobilize.export.fidelity.answers import is_correct
from mobilize.export.fidelity.tasks import judge, read_tasks
from mobilize.export.template.chat_format import read_chat_format
from mobilize.export.template.reference import Reference, user
from tests.support import training as known
from tests.support.checkpoints import tiny_minicpm5
from tests.support.puppet import puppet_bundle


def task_file(folder, *tasks):
    lines = (json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in tasks)
    (folder / "tasks.jsonl").write_text("\n".join(lines))
    return folder / "tasks.jsonl"


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "18",
            ["9 * 2 = 18.", "**$18.00**", r"\boxed{18}, after 3 steps", "答案是18个", "１８", "20-18"],
            ["180", "18, not 20", "-18", "1.18", ""],
        ),
        ("1,250", ["1250", "$1,250.", r"\boxed{1{,}250}"], ["1, 250", "1,2500"]),
        ("-3", ["x = -3", "x = \u22123", "-$3"], ["5-3", "3"]),
        ("0.5", ["1/2", r"\boxed{\dfrac{1}{2}}", "about .5"], ["1/0", "5"]),
        ("25%", ["It is 25 %", "25"], ["0.25"]),
        (
            "b",
            ["B", "(B) is right", "B. Vitamin C.", "A is wrong. The answer is **B**.", "答案是B"],
            ["A", "Because", "B is wrong, so C."],
        ),
        ("New York", ["It's NEW  york!"], ["New Yorker", "York"]),
        ("no", ["No."], ["I know", "noël"]),
        ("北京", ["首都是北京市"], ["南京"]),
        ("C++", ["Use c++17"], ["Use C"]),
    ],
)
def test_answers(expected, right, wrong):
    assert [reply for reply in right + wrong if is_correct(reply, expected)] == right


@given(st.integers(-(10**12), 10**12), st.text("0123456789,./-$ {}\\x", max_size=30))
def test_a_last_number_is_read_whatever_comes_before(number, noise):
    reply = f"{noise} so {number:,}."
    assert is_correct(reply, str(number))
    assert not is_correct(reply, str(number + 1))


@pytest.mark.parametrize(
    ("text", "outcome", "thought"),
    [
        ("<think>It is 4.", "no answer", "unfinished"),
        ("<think>It is 4.</think>5", "wrong", "finished"),
        ("It is 5.</think>4", "correct", "finished"),
        ("<think>\n\n</think>4", "correct", "none"),
        (" ", "no answer", "none"),
    ],
)
def test_thoughts_that_a_bundle_leaves_in_its_text(text, outcome, thought):
    reply = judge(1, "", text, ["4"])
    assert (reply.outcome, reply.thought) == (outcome, thought)


def test_task_files_as_people_write_them(tmp_path):
    lines = [
        '{"Question": "a", "Answer": "2 + 2\\n#### 4", "id": 7}',
        " ",
        '{"prompt": "b", "expected": [1e-7, "x", true]}',
    ]
    (tmp_path / "tasks.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    found = {line: (task.prompt, task.answer) for line, task in read_tasks(tmp_path / "tasks.jsonl").items()}
    assert found == {1: ("a", ["4"]), 3: ("b", ["0.0000001", "x", "true"])}


def test_a_misspelled_key_of_a_task_suggests_the_right_one(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"promt": "a", "answer": 1}')
    with pytest.raises(BadInputError, match="line 1: unknown key `promt`. Did you mean `prompt`"):
        read_tasks(tmp_path / "tasks.jsonl")


@pytest.mark.parametrize("answer", ["", None, [], {"a": 1}, "#### "])
def test_a_task_without_an_answer_is_refused(tmp_path, answer):
    with pytest.raises(BadInputError, match="line 2: `answer"):
        read_tasks(task_file(tmp_path, ("a", 1), ("b", answer)))


def test_a_thought_that_never_closes_is_no_answer(tmp_path):
    """Field failure 18. Every thought here holds the expected answer."""
    model = tiny_minicpm5(tmp_path / "model")
    (chat,), reference = read_chat_format(model, None, False, 4096), Reference.of_checkpoint(model)
    replies = {
        "Right": "It is 4.\n</think>\n\n4<|im_end|>",
        "Wrong": "It is 4.\n</think>\n\n5<|im_end|>",
        "Stops": "It is 4.<|im_end|>",
        "Loops": "Wait, it is 4. " * 30 + "\n</think>\n\n4<|im_end|>",
    }
    scripts = (
        reference.encode(reference.render([user(q)], think=True)) + reference.encode(r) for q, r in replies.items()
    )
    bundle, tasks = (
        puppet_bundle(tmp_path / "puppet.litertlm", chat, *scripts),
        task_file(tmp_path, *((q, 4) for q in replies)),
    )

    scored = evaluate(bundle, tasks=tasks, think=True, max_tokens=60).results[0].tasks
    assert [reply.outcome for reply in scored.replies] == ["correct", "wrong", "no answer", "no answer"]
    assert (scored.accuracy.value, scored.no_answer, scored.thoughts, scored.thoughts_finished.value) == (
        0.25,
        2,
        4,
        0.5,
    )
    patient = evaluate(bundle, tasks=tasks, think=True).results[0].tasks
    assert (patient.correct, patient.thoughts_finished.value) == (2, 0.75)


@pytest.mark.parametrize(("think", "thoughts"), [("on", 2), ("off", 0)])
def test_a_real_graph_with_thinking_on_and_off(trained_bundle, tmp_path, think, thoughts):
    tasks = task_file(tmp_path, (known.QUESTION, "paris"), (known.QUESTION, "one city"))
    evaluation = evaluate(trained_bundle, tasks=tasks, think=think)
    scored = evaluation.results[0].tasks
    assert [(reply.outcome, reply.text) for reply in scored.replies] == [
        ("correct", known.ANSWER),
        ("wrong", known.ANSWER),
    ]
    assert (scored.thoughts, evaluation.method) == (thoughts, None)


def test_a_prompt_that_overflows_the_cap_is_no_answer_and_the_rest_go_on(trained_bundle, tmp_path):
    tasks = task_file(tmp_path, ("1 " * 2000, "x"), (known.QUESTION, "Paris"))
    assert [r.outcome for r in evaluate(trained_bundle, tasks=tasks).results[0].tasks.replies] == [
        "no answer",
        "correct",
    ]
