"""Running a function in a process of its own.

That keeps transformers' and the runtime's memory and logs out of the export, turns a native crash into an error,
and lets torch be hidden, so that results don't depend on whether it is installed.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psutil

from mobilize.errors import MobilizeError, PlatformError

Item = TypeVar("Item")
LOG_TAIL_LINES = 3


class ChildError(PlatformError):
    """The child crashed, ran out of time, or raised something other than a MobilizeError."""


def in_child(
    task: str,
    function: Callable[..., Iterator[Item]],
    *arguments: Any,
    torch: bool = False,
    seconds: float = threading.TIMEOUT_MAX,
) -> Iterator[Item]:
    """Yield what a module-level generator function yields. `task` names the work in errors."""
    verbose = logging.getLogger("mobilize").isEnabledFor(logging.DEBUG)
    command = [sys.executable, "-P", "-m", __name__, *(["--torch"] * torch), *(["--verbose"] * verbose)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=None if verbose else log
        ) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        deadline = threading.Timer(seconds, child.kill)
        deadline.start()
        try:
            pickle.dump((os.getpid(), function, arguments), child.stdin)
            child.stdin.flush()
            while child.stdout.peek(1):  # type: ignore[attr-defined]
                item = pickle.load(child.stdout)
                if isinstance(item, MobilizeError):
                    raise item
                yield item
            status = child.wait()
            if status and deadline.finished.wait(0.1):
                raise ChildError(f"{task} took more than {seconds:.0f} seconds, and was stopped.")
        finally:
            deadline.cancel()
            child.kill()
        if status:
            log.seek(0)
            tail = "\n".join(log.read().decode(errors="replace").strip().splitlines()[-LOG_TAIL_LINES:])
            raise ChildError(f"{task} {_ending(status)}. --verbose shows its whole log.\n{tail}".strip())


def _ending(status: int) -> str:
    if status > 0:
        return "failed"
    name = signal.Signals(-status).name
    return "was killed, most likely for lack of memory" if name == "SIGKILL" else f"crashed with {name}"


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print, and that must not mix with the results
    if "--torch" not in sys.argv:
        sys.modules["torch"] = None  # type: ignore[assignment]
    if "--verbose" in sys.argv:
        logging.getLogger("mobilize").setLevel(logging.DEBUG)
    parent, function, arguments = pickle.load(sys.stdin.buffer)

    def end_with_parent() -> None:
        psutil.Process(parent).wait()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        for item in function(*arguments):
            pickle.dump(item, results)
            results.flush()
    except MobilizeError as error:
        pickle.dump(error, results)
    results.close()


if __name__ == "__main__":
    _serve()
