import io
import re
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from mobilize.cli import console
from mobilize.device import bench
from mobilize.device.benchmarking.pace import Pace, Timing, about, forecast
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.progress import Progress
from tests.support.cli import mobilize


def event(kind, seconds):
    return {"kind": kind, "us": seconds * 1e6}


@pytest.mark.parametrize(
    ("megabytes", "short", "full"),
    [(1100, (789, 45.4), (249, 21.1)), (2500, (302, 19.5), (147, 11.0))],
    ids=["1B", "2B"],
)
def test_a_short_run_foretells_the_full_one_of_performance_md(megabytes, short, full):
    expected = forecast(8000, [Timing(256, 256 / short[0], 48 / short[1])], 1000 + megabytes)
    assert (8000 / expected.prefill_s, 48 / expected.decode_s) == pytest.approx(full, rel=0.25)


def test_tokens_and_time_move_during_a_prefill_that_reports_nothing():
    pace = Pace([100, 1000, 1000], 10, Timing(16, 9, 1), float("inf"))
    pace.take([event("prefill", 0), event("decode", 1), event("decoded", 2)])
    assert (pace.tokens_done, pace.seconds_left) == (110, 22)
    pace.take([event("prefill", 3), event("memory", 8)])
    assert (pace.tokens_done, pace.seconds_left) == (610, 17)
    pace.take([event("memory", 22)])  # late, and not done
    assert (pace.tokens_done, pace.seconds_left) == (1109, 12)
    pace.take([event("decode", 23), event("chunk", 23.1), event("decoded", 25)])
    assert (pace.tokens_done, pace.seconds_left) == (1120, 22)


@given(st.lists(st.tuples(st.integers(2, 10**5), st.floats(0, 1e3)), min_size=1, max_size=5), st.floats(1e3, 1e4))
def test_the_bar_ends_at_its_total_and_no_time_is_negative(runs, attention):
    pace, now = Pace([prompt for prompt, _ in runs], 4, Timing(2, 1, 1), attention), 0
    total = sum(prompt + 4 for prompt, _ in runs)
    for _, seconds in runs:
        for kind in ("prefill", "memory", "decode", *["chunk"] * 5, "decoded"):
            pace.take([event(kind, now := now + seconds)])
            assert pace.tokens_done <= total
            assert pace.seconds_left > -1e-3
    assert (pace.tokens_done, pace.seconds_left) == (total, 0)


def test_times_are_round():
    assert [about(seconds) for seconds in (0.1, 43, 200, 7200)] == ["5 s", "45 s", "3 min", "2.0 h"]


def test_a_run_says_how_long_it_takes_before_its_long_prompts(tiny_bundle):
    done, said, left = [], [], []

    class Watching(Progress):
        @contextmanager
        def task(self, label, total=None, unit="steps"):
            yield done.append if unit == "tokens" else lambda amount: None

        def announce(self, message):
            said.append((message, sum(done)))

        def time_left(self, seconds):
            left.append(seconds)

    bench(tiny_bundle, "local", prompts=[16, 900], decode=8, repeats=1, progress=Watching())
    ((message, tokens),) = said
    assert (bool(re.fullmatch(r"About \d+ s to go\.", message)), tokens) == (True, 24)
    assert (sum(done), min(done) >= 0, left[-1]) == (932, True, 0)


def test_the_bar_shows_tokens_and_the_time_left(monkeypatch):
    monkeypatch.setattr(console, "err", Console(file=io.StringIO(), width=100))
    progress = console.TerminalProgress()
    with pytest.raises(KeyboardInterrupt), progress.task("speed", 25_000, "tokens") as advance:  # noqa: PT012
        advance(1_500)
        progress.time_left(200)
        raise KeyboardInterrupt
    assert "1,500/25,000 tokens 0:03:20 left" in console.err.file.getvalue()


def test_quick_leaves_out_the_full_context_and_says_so(tiny_bundle, tmp_path):
    done = mobilize("bench", tiny_bundle, "--quick", "--decode", "8", "--out", tmp_path)
    assert re.findall(r"^  (\d+) ", done.stdout, re.MULTILINE) == ["256"]
    assert "792/792 tokens" in done.stderr
    assert "warning: A quick run doesn't fill the context" in done.stderr


def test_quick_changes_only_defaults():
    given = BenchSettings(quick=True, prompts=["full"], cooldown="1m")
    assert (given.prompt_lengths(1024, "a"), given.cooldown) == ([956], 60)
    assert (BenchSettings(quick=True).cooldown, BenchSettings().prompt_lengths(1024, "a")) == (10, [256, 956])
