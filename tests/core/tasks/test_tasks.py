"""Files of tasks, and tasks in the real runtime."""

import json
import re
from dataclasses import asdict
from functools import partial
from unittest.mock import ANY

import psutil
import pytest

from mobilize.chat.reply import Chunk
from mobilize.device import load
from mobilize.device.runner.engine import _DeviceConversation
from mobilize.errors import BadInputError, PlatformError
from mobilize.export import evaluate, export
from mobilize.export.fidelity.report import table
from mobilize.export.template.chat_format import read_chat_format
from mobilize.export.template.reference import Reference, user
from mobilize.tasks.answers import Labels
from mobilize.tasks.checks import Context, Words
from mobilize.tasks.scoring import Heard, judge
from mobilize.tasks.task_file import read_tasks
from tests.support import training as known
from tests.support.actor import FIRST, RULES, assistant
from tests.support.checkpoints import tiny_minicpm5
from tests.support.cli import mobilize
from tests.support.notes import Notes
from tests.support.puppet import puppet_bundle


def judged(text, answer, cut=None):
    return judge(1, Heard([Chunk("text", text)], cut), [Words(answers=[answer], shown="")], Context(Labels()))


def task_file(folder, *tasks):
    lines = (json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in tasks)
    (folder / "tasks.jsonl").write_text("\n".join(lines))
    return folder / "tasks.jsonl"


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
    reply = judged(text, "4")
    assert (reply.outcome, reply.thought) == (outcome, thought)


def test_a_reply_that_the_context_cut_off_is_never_correct():
    for text, answer, outcome in (
        ("First, 2 + 2 = 4", "4", "unclear"),
        ("4", "4", "unclear"),
        ("It is 4.", "4", "unclear"),
        ("B is", "B", "unclear"),
        ("B", "B", "correct"),
        ("It is Paris.", "Paris", "correct"),
    ):
        assert judged(text, answer, "max_tokens").outcome == outcome
        assert judged(text, answer, "context full").outcome == "unclear"


def test_a_reply_that_lists_the_files_answers_is_unclear(tmp_path):
    model = tiny_minicpm5(tmp_path / "model")
    (chat,), reference = read_chat_format(model, None, False, 4096), Reference.of_checkpoint(model)
    replies = {"One": "refund", "Two": "Not a refund.", "All": "refund, other", "Last": "other"}
    scripts = (
        reference.encode(reference.render([user(question)], think=False)) + reference.encode(f"{reply}<|im_end|>")
        for question, reply in replies.items()
    )
    bundle = puppet_bundle(tmp_path / "puppet.litertlm", chat, *scripts)
    tasks = task_file(tmp_path, *zip(replies, ["refund", "refund", "refund", "other"], strict=True))
    evaluation = evaluate(bundle, tasks=tasks, think=False)
    scored = evaluation.results[0].tasks
    assert [reply.outcome for reply in scored.replies] == ["correct", "wrong", "unclear", "correct"]
    assert ["unclear", "1 of 4"] in table(evaluation)


def test_task_files_as_people_write_them(tmp_path):
    lines = [
        '{"Question": "a", "Answer": "2 + 2\\n#### 4", "id": 7}',
        " ",
        '{"prompt": "b", "expected": [1e-7, "x", true]}',
    ]
    (tmp_path / "tasks.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    found = {
        line: (task.chat[0]["content"], task.checks[0].answers)
        for line, task in read_tasks(tmp_path / "tasks.jsonl").items()
    }
    assert found == {1: ("a", ["4"]), 3: ("b", ["0.0000001", "x", "true"])}


def test_a_misspelled_key_of_a_task_suggests_the_right_one(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"promt": "a", "answer": 1}')
    with pytest.raises(BadInputError, match="line 1: unknown key `promt`. Did you mean `prompt`"):
        read_tasks(tmp_path / "tasks.jsonl")


@pytest.mark.parametrize("answer", ["", None, [], [[1]], "#### ", float("nan")])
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


def test_a_prompt_that_overflows_the_cap_is_no_answer_with_a_note_and_the_rest_go_on(trained_bundle, tmp_path):
    tasks, notes = task_file(tmp_path, ("1 " * 2000, "x"), (known.QUESTION, "Paris")), Notes()
    replies = evaluate(trained_bundle, tasks=tasks, chunks=2, progress=notes).results[0].tasks.replies
    assert [reply.outcome for reply in replies] == ["no answer", "correct"]
    assert "--chunks has no effect without --reference" in notes[0]
    assert "1 of 2 tasks, the first on line 1, filled the context" in notes[1]


def test_a_reply_that_reaches_max_tokens_is_unclear(trained_bundle, tmp_path):
    tasks, notes = task_file(tmp_path, (known.QUESTION, "Paris")), Notes()
    (reply,) = evaluate(trained_bundle, tasks=tasks, think=False, max_tokens=9, progress=notes).results[0].tasks.replies
    assert reply.outcome == "unclear"
    assert "1 of 1 tasks, the first on line 1, reached --max-tokens" in notes[0]


def test_tasks_are_asked_with_the_repetition_penalty(tiny_bundle, tmp_path):
    settings = {"tasks": task_file(tmp_path, ("Hi", "x")), "temperature": 0, "max_tokens": 30}
    evaluations = (evaluate(tiny_bundle, **settings, repetition_penalty=penalty) for penalty in (None, 1, 5))
    default, none, strong = (each.results[0].tasks.replies[0].text for each in evaluations)
    assert default == none != strong


def rows_file(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return folder / "rows.jsonl"


def test_a_real_model_gets_the_system_message_and_the_earlier_turns(smol_bundle, tmp_path):
    fact, question = "The door code is 48271.", "What is the door code?"
    earlier = [{"Role": "User", "content": fact}, {"role": "assistant", "content": "Noted."}]
    rows = [
        {"prompt": question},
        {"prompt": question, "system": fact},
        {"prompt": question, "messages": earlier},
        {"messages": [*earlier, {"role": "user", "content": question}], "system": None},
    ]
    tasks = rows_file(tmp_path, *({**row, "answer": 48271} for row in rows))
    replies = evaluate(smol_bundle, tasks=tasks, temperature=0, max_tokens=200).results[0].tasks.replies
    assert [reply.outcome == "correct" for reply in replies] == [False, True, True, True], replies


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"choices": ["x", "y"]}, "would never see `choices`"),
        ({"A": "x"}, "would never see `a`"),
        ({"background": "Ann has two cats."}, "would never see `background`.* rename it `_background`"),
        ({"材料": "安有两只猫"}, "would never see `材料`"),
        ({"tools": [{"type": "function"}]}, "Give a list of tools"),
        ({"temperature": 0}, "give --temperature"),
        ({"question": "Another?"}, "`question` is another name"),
        ({"expected": 2}, "`expected` is another name"),
        ({"Prompt": "Another?"}, "`prompt` is given twice"),
        ({"sytem": "x"}, "Did you mean `system`"),
        ({"messages": [{"content": "x"}]}, "needs a `role`"),
        ({"prompt": None}, "`prompt` is missing"),
        ({"prompt": None, "messages": [{"role": "assistant", "content": "1"}]}, "End with the user's question"),
        ({"system": "x", "messages": [{"role": "system", "content": "y"}]}, "both have a system message"),
    ],
)
def test_a_key_that_would_change_the_question_is_refused(tmp_path, more, cause):
    with pytest.raises(BadInputError, match=f"line 1: .*{cause}"):
        read_tasks(rows_file(tmp_path, {"prompt": "How many?", "answer": 1, **more}))


def test_a_key_that_is_given_twice_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="`answer` is given twice"):
        read_tasks(rows_file(tmp_path, '{"prompt": "a", "answer": 1, "answer": 2}'))


def test_keys_that_only_describe_a_task_may_stay(tmp_path):
    row = {"prompt": "Q: How many?", "question": "How many?", "answer": 1, "expected": "1", "input": ""}
    row |= {"solution": "Count them all.", "_mine": [1], "tags": ["a"], "batch": "b-7", "label": 1}
    notes = Notes()
    assert read_tasks(rows_file(tmp_path, row), notes)[1].chat == [{"role": "user", "content": "Q: How many?"}]
    assert [note.rpartition(": ")[2] for note in notes] == ["batch, label."]


def test_a_phone_is_scored_as_this_computer_is(actor, rig, tmp_path):
    rows = [
        {"system": RULES["content"], "prompt": "Two?", "answer": "Second"},
        {"messages": [RULES, user("One?"), assistant(FIRST), user("More?")], "answer": "Third"},
        {"prompt": "One?", "answer": "Second"},
    ]
    tasks, phone = rows_file(tmp_path, *rows), rig.phone()
    done = mobilize("eval", actor, "--tasks", tasks, "--device", phone.serial, "--json")
    scored = json.loads(done.stdout)["results"][0]["tasks"]
    assert (scored["device"], scored["backend"], scored["correct"]) == (phone.serial, "cpu", 2)
    here = evaluate(actor, tasks=tasks).results[0].tasks.replies
    assert scored["replies"] == [asdict(reply) | {"seconds": ANY} for reply in here]
    assert phone.runners() == []


@pytest.mark.parametrize("cuts", [1, 3])
def test_a_task_that_is_cut_off_is_asked_again_and_never_scored(actor, tmp_path, monkeypatch, cuts):
    send, left, notes = _DeviceConversation.send, [cuts], Notes()

    def send_and_die(conversation, *arguments):
        if left[0]:
            left[0] -= 1
            conversation._engine.job.read_events()
            psutil.Process(conversation._engine.job.pid).kill()
        return send(conversation, *arguments)

    monkeypatch.setattr(_DeviceConversation, "send", send_and_die)
    run = partial(evaluate, actor, tasks=task_file(tmp_path, ("One?", "First")), load=partial(load, device="local"))
    if cuts == 3:
        with pytest.raises(PlatformError, match="line 1 failed 3 times. .* was killed"):
            run()
    else:
        assert run(progress=notes).results[0].tasks.correct == 1
        assert notes == ["The task on line 1 was cut off on local, and is asked again."]


def test_tasks_run_on_a_devices_gpu_and_say_so(vulkan, trained_model, tmp_path):
    bundle = export(trained_model, output=tmp_path, ctx=256, backend="gpu", verify=False).path
    flags = ("--tasks", task_file(tmp_path, (known.QUESTION, "Paris")), "--temperature", 0)
    done = mobilize("eval", bundle, *flags, "--device", "local", "--backend", "GPU", env=vulkan)
    assert re.search(r"correct +1 of 1", done.stdout), done.stderr
    assert "The tasks ran on the GPU of this computer." in done.stdout
    assert "Part of the GPU's work runs on the CPU" in done.stderr  # software Vulkan


def test_a_device_or_a_backend_that_would_go_unused_is_refused(tiny_bundle, tmp_path):
    for options in ({"load": load}, {"backend": "gpu"}):
        with pytest.raises(BadInputError, match="apply to tasks"):
            evaluate(tiny_bundle, **options)
    with pytest.raises(BadInputError, match="runs only on the CPU"):
        evaluate(tiny_bundle, tasks=task_file(tmp_path, ("a", 1)), backend="gpu")
