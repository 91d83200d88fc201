"""A caller's editor and type checker know each setting."""

import re
import subprocess
import sys

import pytest

from tests.support import keywords
from tests.support.needs import ROOT

PROGRAM = """
from mobilize.device import bench
from mobilize.export import evaluate, export, plan

export("model", ctx="8k", ram="8GB", backend="gpu", output="bot.litertlm", max_kld=0.01, think=None)
export("model", context=8192)  # error
export("model", backend="npu")  # error
plan("model", ctx=["4k", 8192], quant=["int4"])
plan("model", ram=[8])  # error
evaluate("bot.litertlm", tasks="tasks.jsonl", max_tokens=64)
evaluate("bot.litertlm", chunks="many")  # error
bench("bot.litertlm", prompts=[256, "full"], threads=2, sustain="5m")
bench("bot.litertlm", repeat=3)  # error
"""


@pytest.mark.parametrize("path", keywords.FILES)
def test_the_types_are_those_of_the_settings(path):
    assert (ROOT / path).read_text("utf-8") == keywords.source(path), "Run python -m tests.support.keywords"


def test_mypy_finds_a_wrong_keyword_and_passes_the_right_ones(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, "-m", "mypy", program], capture_output=True, text=True, cwd=ROOT)
    found = {int(line) for line in re.findall(r"program.py:(\d+): error", done.stdout)}
    assert found == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# error")}, done
