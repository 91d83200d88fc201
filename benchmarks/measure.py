"""The time and peak memory of a command and its children, and one bundle's speed against another's."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from mobilize.runtime import Engine

SAMPLE_SECONDS = 0.05
ROUNDS, PROMPT_TOKENS, TOKENS, THREADS = 20, 256, 24, 2
STORY = "Once upon a time a fox lived at the edge of a wood. "


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int  # the largest sum of the resident sets of the process and its descendants


def measure(command: list[object]) -> Cost:
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([str(part) for part in command], stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            time.sleep(SAMPLE_SECONDS)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
        return Cost(time.perf_counter() - start, peak)


def speed_ratios(baseline: Path, other: Path) -> tuple[float, float]:
    """The other's prefill and decode speeds over the baseline's. They take turns, so both meet the same load."""
    with Engine(baseline, threads=THREADS) as first, Engine(other, threads=THREADS) as second:
        rounds = [(_step_seconds(first), _step_seconds(second)) for _ in range(ROUNDS)]
    prefill, decode = (statistics.median(a[part] / b[part] for a, b in rounds) for part in (0, 1))
    return prefill, decode


def _step_seconds(engine: Engine) -> tuple[float, float]:
    """Until the first token, and for each later one. With a seed, no prefix is reused."""
    prompt = engine.detokenize(engine.tokenize(STORY * PROMPT_TOKENS)[:PROMPT_TOKENS])
    with engine.chat(temperature=1, top_k=2, seed=1, template=False) as chat:
        times = [time.perf_counter() for _ in chat.send(prompt, max_tokens=TOKENS)]
    return chat.usage.first_token_s, statistics.median(b - a for a, b in pairwise(times))
