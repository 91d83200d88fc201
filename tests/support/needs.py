"""What tests take from outside the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("MOBILIZE_SHARED", ROOT.parent / "shared"))


def unavailable(reason):
    """Skip a test that this machine can't run. CI must run everything, so there it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
