"""Runs the command line as a user does."""

import os
import subprocess
import sys


def mobilize(*arguments, env=None, timeout=900, under=(), **options):
    return subprocess.run(
        [*under, sys.executable, "-m", "mobilize.cli", *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )
