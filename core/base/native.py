"""LiteRT-LM's C API on this computer.

Google's Python binding can't stream the text of a tool call, and hides the reasons for some failures, so only its
library is used. Every function returns a status, and gives its result through a pointer that comes last.
"""

import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from mobilize.errors import PlatformError

RUNTIME_VERSION = "0.20.1"
PACKAGE = "litert-lm-api"

Handle = ctypes.c_void_p
StreamCallback = ctypes.CFUNCTYPE(None, Handle, Handle)


class NativeError(Exception):
    """A call failed. The message is LiteRT-LM's reason."""


def library_path() -> Path:
    """LiteRT-LM's shared library. Refuses another release, whose functions may take other arguments."""
    try:
        package = metadata.distribution(PACKAGE)
    except metadata.PackageNotFoundError as error:
        raise PlatformError(
            f"LiteRT-LM has no build for this computer ({platform.system()} {platform.machine()}). It runs on Linux "
            "x86-64 and arm64, macOS on Apple silicon, and Windows x86-64. Commands that use a phone still work here."
        ) from error
    if package.version != RUNTIME_VERSION:
        raise PlatformError(
            f"mobilize needs {PACKAGE} {RUNTIME_VERSION}, and {package.version} is installed. Run "
            f"`pip install {PACKAGE}=={RUNTIME_VERSION}`, or give mobilize an environment of its own."
        )
    name = {"win32": "litert-lm.dll", "darwin": "liblitert-lm.dylib"}.get(sys.platform, "liblitert-lm.so")
    return Path(str(package.locate_file(f"litert_lm/{name}")))


@functools.cache
def library() -> Any:
    path = library_path()
    if sys.platform == "win32":  # the GPU backend loads the shader compiler that lies beside the library
        os.environ["PATH"] = os.pathsep.join([str(path.parent), os.environ.get("PATH", "")])
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise PlatformError(f"Can't load LiteRT-LM: {error}. Install {PACKAGE} again.") from error
    loaded.litert_lm_get_last_error_message.restype = ctypes.c_char_p
    return loaded


def call(function: str, *arguments: Any) -> None:
    """Call a function, named without `litert_lm_`. Text is passed as UTF-8, and a float as C's."""
    if getattr(library(), f"litert_lm_{function}")(*map(_for_c, arguments)):
        reason = library().litert_lm_get_last_error_message() or b"it gave no reason"
        raise NativeError(reason.decode(errors="replace"))


def get(kind: Any, function: str, *arguments: Any) -> Any:
    """Call a function whose result has the ctypes type `kind`, and return that."""
    call(function, *arguments, ctypes.byref(result := kind()))
    return result


def delete(kind: str, handle: Handle) -> None:
    getattr(library(), f"litert_lm_{kind}_delete")(handle)


@contextmanager
def owned(kind: str, function: str, *arguments: Any) -> Iterator[Handle]:
    """The object that a function makes, which is deleted after the block."""
    handle = get(Handle, function, *arguments)
    try:
        yield handle
    finally:
        delete(kind, handle)


@contextmanager
def configured(kind: str, *arguments: Any, **values: Any) -> Iterator[Handle]:
    """Creates an object for the block, and calls a setter for each value but None. A tuple is several arguments."""
    with owned(kind, f"{kind}_create", *arguments) as handle:
        for name, value in values.items():
            if value is not None:
                call(f"{kind}_set_{name}", handle, *(value if isinstance(value, tuple) else [value]))
        yield handle


def _for_c(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode()
    return ctypes.c_float(value) if isinstance(value, float) else value
