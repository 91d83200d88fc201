"""Using the sample app as a person would, through uiautomator and `input`."""

import re
import shlex
import time
from contextlib import suppress
from xml.etree import ElementTree

from mobilize.errors import CheckFailedError

DUMP = "/data/local/tmp/mobilize-check.xml"
PATIENCE_S = 300


def first_reply(link, question):
    """Sends a message once the model has loaded. Returns the answer, and the figures under it."""
    try:
        _tap(link, _await(link, "its message box", lambda views: "input" in views)["input"])
        link.shell(f"input text {shlex.quote(question.replace(' ', '%s'))}")
        views = _await(link, "the model to load", lambda views: views.get("action", {}).get("enabled") == "true")
        _tap(link, views["action"])
        views = _await(link, "the reply", lambda views: views.keys() & {"copy", "problem"})
    finally:
        link.remove(DUMP)
    if "problem" in views:
        raise CheckFailedError(f"The app says: {views['problem']['text']}")
    return "\n".join(views[name]["text"] for name in ("answer", "stats") if name in views)


def _await(link, what, is_there):
    deadline = time.monotonic() + PATIENCE_S
    while not is_there(views := _views(link)):
        if time.monotonic() > deadline:
            shown = "; ".join(filter(None, (view.get("text") for view in views.values()))) or "nothing of the app"
            raise CheckFailedError(f"Gave up waiting for {what}. The screen shows {shown}. Is the phone unlocked?")
        time.sleep(1)
    return views


def _views(link):
    """The app's views by their ids. uiautomator writes nothing while an animation runs."""
    link.shell(f"rm -f {DUMP}; uiautomator dump {DUMP}")
    with suppress(ElementTree.ParseError):
        nodes = (node.attrib for node in ElementTree.fromstring(link.read(DUMP)).iter("node"))
        ours = (node for node in nodes if node.get("resource-id", "").startswith("mobilize."))
        return {node["resource-id"].partition(":id/")[2]: node for node in ours}
    return {}


def _tap(link, view):
    left, top, right, bottom = map(int, re.findall(r"-?\d+", view["bounds"]))
    link.shell(f"input tap {(left + right) // 2} {(top + bottom) // 2}")
