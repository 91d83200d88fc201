"""What tests take from outside the repository."""

import contextlib
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("MOBILIZE_SHARED", ROOT.parent / "shared"))


def unavailable(reason):
    """Skip a test that this machine can't run. CI must run everything, so there it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared_file(name):
    """A file of the shared folder. Without that folder, MiniCPM5's own files come from the hub."""
    if (SHARED / name).is_file():
        return SHARED / name
    if match := re.fullmatch(r"minicpm5/([12]B)/(\w+\.\w+)", name):
        preset = tomllib.loads((ROOT / f"configs/models/minicpm5-{match[1].lower()}.toml").read_text("utf-8"))
        with contextlib.suppress(OSError):
            return Path(hf_hub_download(preset["model"], match[2], revision=preset["revision"]))
    return unavailable(f"{name} is not in {SHARED}; MOBILIZE_SHARED names the folder")


def small_disk(folder, options="size=1m"):
    """The start of a command under which `folder` is a new disk, which only that command sees."""
    folder.mkdir(exist_ok=True)
    prefix = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o "$0" tmpfs "$1"; shift; exec "$@"', options, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        unavailable("mounting a small disk needs root on Linux")
    return prefix
