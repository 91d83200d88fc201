import pytest

from mobilize import BadInputError
from mobilize.chat.messages import for_runtime, read_history, read_tools


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": "Hi"}, "needs a `role`"),
        ({"role": None, "content": "Hi"}, "needs a `role`"),
        (["user", "Hi"], "needs a `role`"),
        ({"role": "user", "text": "Hi"}, "needs its `content`"),
        ({"role": "user", "content": [{"type": "text", "content": "Hi"}]}, "needs its `text`"),
        ({"role": "user", "content": [{"type": "text", "text": None}]}, "needs its `text`"),
        ({"role": "assistant", "content": None, "function_call": {"name": "f"}}, "Give it in `tool_calls`"),
        ({"role": "user", "content": b"Hi"}, "what JSON can hold"),
        ({"role": "assistant", "tool_calls": ["f"]}, "needs a `function`"),
        ("un caf\udce9 noir", r"not valid UTF-8, at 'un caf\\udce9'.*Latin-1"),
    ],
)
def test_a_message_that_the_runtime_would_drop_or_be_blamed_for_is_refused(message, cause):
    with pytest.raises(BadInputError, match=cause):
        for_runtime(message)


@pytest.mark.parametrize("history", ["Be brief.", {"role": "system", "content": "Be brief."}])
def test_one_message_is_not_taken_for_a_list_of_them(history):
    with pytest.raises(BadInputError, match="A history is a list"):
        read_history(history)


def test_a_known_role_may_be_in_any_case_and_a_templates_own_is_kept():
    assert [for_runtime({"role": role, "content": ""})["role"] for role in (" User", "Notes")] == ["user", "Notes"]


@pytest.mark.parametrize("tools", [[{"name": "f"}], {"type": "function", "function": {"name": "f"}}, [len]])
def test_tools_in_another_form_are_refused(tools):
    with pytest.raises(BadInputError, match="Give a list of tools"):
        read_tools(tools)
