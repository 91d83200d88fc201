"""Sets up .venv beside this file, then runs one job in it. Needs only Python 3.11 or later."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")

# Each job: its help, what to install, and its commands. Further arguments go to the last command.
JOBS = {
    "demo": (
        "export SmolLM2-135M, then benchmark it on a phone or, without one, on this computer",
        ".",
        [
            ["mobilize", "export", "HuggingFaceTB/SmolLM2-135M-Instruct", "--ctx", "8k", "-o", "smol.litertlm"],
            ["mobilize", "bench", "smol.litertlm", "--quick", "--out", "results"],
        ],
    ),
    "test": ("run the tests", ".[dev]", [["pytest", "-n", "2", "--dist", "loadfile"]]),
    "slow": ("run the tests on full-size models", ".[dev]", [["pytest", "-m", "slow"]]),
    "phone": (
        "run the whole path on the attached phone or emulator, and write phone-report.md",
        ".",
        [["python", "-m", "tests.real_phone"]],
    ),
    "lint": (
        "check style, types and the import rules",
        ".[dev]",
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
}


def run(program: str, *arguments: str) -> None:
    if status := subprocess.run([BIN / program, *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS, help="; ".join(f"{name}: {job[0]}" for name, job in JOBS.items()))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    _, package, commands = JOBS[options.job]
    if not BIN.is_dir():
        venv.create(BIN.parent, with_pip=True)
    print(f"Installing {package} into .venv", file=sys.stderr)
    # A strict install links each file into one tree, which lets mypy see the folders as the one package that they
    # are. It has to be repeated whenever a file is added.
    run("python", "-m", "pip", "install", "-q", "-c", "constraints.txt", "-e", package, "-C", "editable_mode=strict")
    for command in commands:
        run(*command, *(options.arguments if command is commands[-1] else ()))


if __name__ == "__main__":
    main()
