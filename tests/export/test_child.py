import os
import signal
import sys

import pytest

from mobilize.chat.conversation import RefusedError
from mobilize.export.child import ChildError, KilledError, in_child
from tests.support.needs import ROOT


def fail(how):
    import atexit

    atexit.register(print, "noise\n" * 9, file=sys.stderr)
    yield 1
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise RefusedError("No", "why") if how == "refused" else KeyError("rope_theta") if how == "key" else TypeError(how)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("key", ChildError, r"^Work failed with KeyError: 'rope_theta'\n--verbose shows its whole log\.$"),
        ("A\n  cause\n\nPages of advice", ChildError, r"^Work failed with TypeError: A cause\n--verbose"),
        ("refused", RefusedError, "^No: why$"),
        ("killed", KilledError, "Work was killed"),
    ],
)
def test_a_failure_is_told_in_its_own_words(monkeypatch, how, kind, message):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    items = in_child("Work", fail, how)
    assert next(items) == 1
    with pytest.raises(kind, match=message):
        next(items)
