"""Running a function in a process of its own.

That keeps transformers' and the runtime's memory and logs out of the export, turns a native crash into an error,
and lets torch be hidden, so that results don't depend on whether it is installed.
"""

import gc
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE, Popen
from typing import Any, TypeVar

import psutil

from mobilize.errors import MobilizeError, PlatformError

Item = TypeVar("Item")
LOG_TAIL_LINES = 3
MAX_MESSAGE_CHARACTERS = 600
SIGKILL = 9  # Windows has no name for it


class ChildError(PlatformError):
    """The child crashed, ran out of time, or raised something other than a MobilizeError."""


class KilledError(ChildError):
    """The system killed the child, as it does when memory runs out."""


@dataclass(frozen=True)
class _Raised:
    line: str  # the exception's type and message


def in_child(
    task: str,
    function: Callable[..., Iterator[Item]],
    *arguments: Any,
    torch: bool = False,
    seconds: float = threading.TIMEOUT_MAX,
) -> Iterator[Item]:
    """Run a module-level generator function in a child, and yield what it yields. `task` names the work in errors."""
    verbose = logging.getLogger("mobilize").isEnabledFor(logging.DEBUG)
    flags = ["--torch"] * torch + ["--verbose"] * verbose
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", *flags]
    with (
        tempfile.TemporaryFile() as log,
        Popen(command, stdin=PIPE, stdout=PIPE, stderr=None if verbose else log) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        deadline = threading.Timer(seconds, child.kill)
        deadline.start()
        try:
            with suppress(BrokenPipeError), child.stdin:  # if the child has ended, its status says why
                pickle.dump((os.getpid(), function, arguments), child.stdin)
            while True:
                try:
                    item = pickle.load(child.stdout)
                except (EOFError, pickle.UnpicklingError):  # it has ended, perhaps in the middle of an item
                    break
                if isinstance(item, _Raised):
                    raise ChildError(f"{task} failed with {item.line}\n--verbose shows its whole log.")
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
            kind = KilledError if status == -SIGKILL else ChildError
            raise kind(f"{task} {_ending(status)}. --verbose shows its whole log.\n{tail}".strip())


def _ending(status: int) -> str:
    if status > 0:
        return "failed"
    name = signal.Signals(-status).name
    return "was killed, most likely for lack of memory" if name == "SIGKILL" else f"crashed with {name}"


def _own_line(error: BaseException) -> str:
    """The error's type and first paragraph. Libraries add pages of advice after that."""
    paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {paragraph[:MAX_MESSAGE_CHARACTERS]}".removesuffix(": ")


def _serve() -> None:
    gc.set_threshold(100_000)  # by default, collecting takes a quarter of the time to load transformers and a tokenizer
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
    except Exception as error:
        traceback.print_exc()
        pickle.dump(_Raised(_own_line(error)), results)
    results.close()
