"""Google's LiteRT-LM library for Android: fetched once from the package index, checked by hash, and cached."""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from mobilize.base.files import cache_dir, replacing, sha256_file
from mobilize.base.native import RUNTIME_VERSION
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import SILENT, Progress

SETTING = "MOBILIZE_ANDROID_RUNTIME"

# The hash of liblitert-lm.so in the litert-lm-api wheel for each ABI.
SHA256 = {
    "arm64-v8a": "a05484176667cb2e4c9168ce3b771787a93ce662e01d9876cd9e993975851ab4",
    "x86_64": "b6a3309b38b4ea54f8f2c3ff6a12d280be4bb00ce174c05cef4e00e4cbe74fd2",
}


def android_library(abi: str, progress: Progress = SILENT) -> Path:
    """Fetch the library for one ABI, unless it is cached, and return its path.

    With no network, MOBILIZE_ANDROID_RUNTIME names the wheel to take it from, or a folder of wheels.
    """
    library = cache_dir("android") / f"liblitert-lm-{RUNTIME_VERSION}-{abi}.so"
    with FileLock(f"{library}.lock"):
        if library.exists() and sha256_file(library) == SHA256[abi]:
            return library
        platform = f"android_23_{abi.replace('-', '_')}"
        wheel = f"litert_lm_api-{RUNTIME_VERSION}-py3-none-{platform}.whl"
        download = f"pip download --no-deps --only-binary=:all: --platform {platform} litert-lm-api=={RUNTIME_VERSION}"
        if setting := os.environ.get(SETTING):
            source = Path(setting) / wheel if Path(setting).is_dir() else Path(setting)
            content = _unpack(source, abi)
            if content is None:
                raise BadInputError(f"{SETTING} leads to {source}, which is not {wheel}. Get it with:\n  {download}")
        else:
            with progress.task("runtime"), tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-m", *download.split(), "--dest", folder]
                done = subprocess.run(command, capture_output=True, text=True, errors="replace")
                content = _unpack(Path(folder) / wheel, abi)
            if content is None:
                why = done.stderr.strip().rpartition("\n")[2] if done.returncode else "its SHA-256 is wrong"
                raise PlatformError(
                    f"Could not fetch LiteRT-LM for Android: {why}\nOn a computer with a network, run\n  {download}\n"
                    f"then set {SETTING} to the folder that holds the wheel."
                )
        with replacing(library) as partial:
            partial.write_bytes(content)
    return library


def _unpack(wheel: Path, abi: str) -> bytes | None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            content = archive.read("litert_lm/liblitert-lm.so")
    except (OSError, KeyError, zipfile.BadZipFile):
        return None
    return content if hashlib.sha256(content).hexdigest() == SHA256[abi] else None
