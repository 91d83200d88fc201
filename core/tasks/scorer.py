"""A function of the user's own that judges replies. It is named as FILE.py:FUNCTION."""

import copy
import hashlib
import importlib.util
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from mobilize.errors import BadInputError

# A farm's phones finish at once, and the function may hold a model or a file that can't be shared.
_ONE_AT_A_TIME = threading.Lock()


class ReplyText(str):
    calls: list[dict[str, Any]]  # each with its `name` and `arguments`


class Scorer:
    def __init__(self, named: Path) -> None:
        file, _, self.name = str(named).rpartition(":")
        self.path = Path(file).resolve()
        if self.path.suffix.lower() != ".py" or not self.name.isidentifier():
            raise BadInputError(f"{named} names no function. Write the file and the function, as in score.py:is_right.")
        try:
            source = self.path.read_bytes()
        except OSError as error:
            raise BadInputError(f"Can't read {file}: {error.strerror}. Check the scorer's path.") from error
        self.sha256 = hashlib.sha256(self.name.encode() + b"\n" + source.replace(b"\r\n", b"\n")).hexdigest()
        self._function = getattr(self._imported(source), self.name, None)
        if not callable(self._function):
            raise BadInputError(f"{file} has no function `{self.name}`. Add `def {self.name}(reply, row):`.")

    def _imported(self, source: bytes) -> object:
        """Runs the file as a module that can import its neighbours, as a script can."""
        spec = importlib.util.spec_from_loader(f"mobilize_scorer_{self.sha256[:16]}", None)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(self.path)
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))
        try:
            exec(compile(source, self.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise BadInputError(f"{self.path} can't be imported: {self._described(error)}. Fix it.") from error
        return module

    def score(self, reply: ReplyText, row: dict[str, Any], line: int) -> tuple[bool, str | None]:
        """Whether the reply is right, and the function's reason if it gives one."""
        assert self._function is not None
        which = f"`{self.name}`, at the task on line {line},"
        try:
            with _ONE_AT_A_TIME:
                returned = self._function(reply, copy.deepcopy(row))
        except (Exception, SystemExit) as error:
            raise BadInputError(f"{which} raised {self._described(error)}. Fix {self.path.name}.") from error
        match returned:
            case bool() | np.bool():
                return bool(returned), None
            case (bool() | np.bool() as is_right, str(reason)):
                return bool(is_right), reason
        raise BadInputError(
            f'{which} returned {returned!r:.80}. Return True, False, or a pair like (False, "too long").'
        )

    def _described(self, error: BaseException) -> str:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
        ]
        return f"{type(error).__name__}: {error}" + "".join(
            f" (line {line} of {self.path.name})" for line in lines[-1:]
        )
