"""What is checked of a bot before a build. PlayTest.java shows that `--system`, `--tools` and `--greedy` work."""

import pytest

from mobilize import BadInputError
from mobilize.android_demo import build_app
from mobilize.android_demo.builder.bot import Bot, require_system_is_seen
from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from tests.support.checkpoints import tiny_checkpoint
from tests.support.notes import Notes

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
END = "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def test_a_message_from_a_windows_file_is_the_same_message():
    assert Bot.read("\ufeffBe brief.\r\n\r\nBe kind.\r", " None") == Bot("Be brief.\n\nBe kind.", "none")


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages if m.role != 'system' %}" + TURN + END,
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + TURN + END,
    ],
    ids=["drops it", "refuses it"],
)
def test_a_template_with_no_place_for_the_message_is_refused(template, tmp_path):
    bundle = export(tiny_checkpoint(tmp_path / "model", template), output=tmp_path, ctx=256, verify=False).path
    with pytest.raises(BadInputError, match="(?s)system.*--chat-template"):
        build_app(bundle, tmp_path / "out", system="Be brief.")
    assert not (tmp_path / "out").exists()


def test_a_message_has_to_leave_room_for_a_chat(tiny_bundle):
    bundle, notes = read_bundle(tiny_bundle), Notes()
    require_system_is_seen("Be brief.", bundle, notes)
    assert notes == []
    require_system_is_seen("7" * 700, bundle, notes)
    assert "leaves little" in notes[0]
    with pytest.raises(BadInputError, match=r"starts at 1\d\d\d tokens, and .* holds 1024"):
        require_system_is_seen("7" * 1100, bundle, notes)
