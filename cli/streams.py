"""Standard input and output: always UTF-8, and a reader that stops early doesn't change a command's exit code."""

import errno
import io
import os
import select
import stat
import struct
import sys
from contextlib import suppress
from typing import Any


class _Output(io.FileIO):
    """A pipe or a file. Once nothing reads the pipe, as after `| head -1`, what is written is discarded."""

    reader_has_gone = False
    _failed = False

    def write(self, data: Any) -> int:
        try:
            if not (self.reader_has_gone or self._failed):
                return super().write(data)
        except OSError as error:
            self.reader_has_gone = error.errno in (errno.EPIPE, errno.EINVAL)  # the second is Windows'
            self._failed = not self.reader_has_gone
            if self._failed:
                raise OSError(error.errno, error.strerror, "The command's output") from error
        return len(data)


def prepare() -> None:
    """Switches the standard streams to UTF-8, or a pipe on Windows would get a code page, and installs `_Output`."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # a byte that isn't UTF-8 is kept, so that a chat can refuse it
        encoding = "utf-8" if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream and not stream.isatty():
            output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(output, "utf-8", "replace", line_buffering=True))
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def reader_has_gone() -> bool:
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _Output) and raw.reader_has_gone


def input_may_come() -> bool:
    """Whether standard input is a pipe that is empty and still open. A slow program and an idle one look alike."""
    with suppress(OSError):
        return sys.platform != "win32" and stat.S_ISFIFO(os.fstat(0).st_mode) and not select.select([0], [], [], 0)[0]
    return False


def input_is_waiting() -> bool:
    """Whether a file or a pipe on standard input has bytes to read. None is read."""
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISFIFO(status.st_mode) and sys.platform != "win32":
            import fcntl
            import termios

            return bool(struct.unpack("i", fcntl.ioctl(0, termios.FIONREAD, bytes(4)))[0])
        return stat.S_ISREG(status.st_mode) and status.st_size > os.lseek(0, 0, os.SEEK_CUR)
    return False
