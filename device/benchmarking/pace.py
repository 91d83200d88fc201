"""How far the timed runs are, and how long the rest will take. No figure of a result comes from here."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from mobilize.bundle.reader import Bundle
from mobilize.device.benchmarking.case import Action
from mobilize.device.benchmarking.jobs import THINKING_PROMPTS
from mobilize.device.benchmarking.reader import JobReader
from mobilize.device.benchmarking.real_prompts import REPLY_TOKENS, TYPICAL_PROMPT_TOKENS
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.runner.job import Event, RunnerJob
from mobilize.progress import Advance, Progress

PREFILL_SPEEDUP = 8  # how much faster than decoding a prefill is taken to be, until one has been timed
# Decoding is limited by reading the weights, so attention doubles its cost this many times later than a prefill's.
DECODE_REACH = 3
SHORT_PREFILL_S = 15
LONG_RUNS_S = 120


class Timing(NamedTuple):
    prompt: int
    prefill_s: float
    decode_s: float


def attention_tokens(bundle: Bundle) -> float:
    """The position in the context at which attention doubles a prefilled token's cost.

    It is fitted to measurements of mobilize's CPU graph. Other graphs attend over the whole cache from the first token
    on, so their cost doesn't grow.
    """
    follows_fill = bundle.manifest and (bundle.manifest.engine, bundle.manifest.backend) == ("direct", "cpu")
    return 1000 + bundle.size / 1e6 if follows_fill else math.inf


def forecast(prompt: int, timed: Sequence[Timing], attention: float) -> Timing:
    """A run's times, scaled from those of the runs that are closest to it in length."""
    nearest = min((each.prompt for each in timed), key=lambda length: abs(length - prompt))
    _, prefill_s, decode_s = map(statistics.median, zip(*(t for t in timed if t.prompt == nearest), strict=True))
    reach = attention * DECODE_REACH
    return Timing(
        prompt,
        prefill_s * _work(prompt, attention) / _work(nearest, attention),
        decode_s * (1 + prompt / reach) / (1 + nearest / reach),
    )


def _work(tokens: int, attention: float) -> float:
    """The cost of a prefill, in units of its first token's cost."""
    return tokens * (1 + tokens / 2 / attention)


def about(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Pace:
    """Follows the events of the runs of `prompts`, in their order, to tell the tokens done and the time left.

    The runtime reports nothing during a prefill, so its tokens are estimated from the time that it has taken.
    """

    def __init__(self, prompts: Sequence[int], decode_tokens: int, warm_up: Timing, attention: float) -> None:
        self._left = list(prompts)
        self._decode_tokens = decode_tokens
        self._attention = attention
        # The warm-up's prefill is slow because it pages the weights in, so only its decode is used.
        self._guess = warm_up._replace(prefill_s=warm_up.decode_s / decode_tokens / PREFILL_SPEEDUP * warm_up.prompt)
        self._timed: list[Timing] = []
        self._began: dict[str, float] = {}  # the phases of the run in progress, in the device's seconds
        self._now_s = 0.0
        self._chunks = 0
        self._finished_tokens = 0

    @classmethod
    def after_warm_up(cls, reader: JobReader, runs: Sequence[Action], bundle: Bundle) -> Self:
        """The pace of `runs`, in a job of timed runs that has ended its load and its warm-up."""
        warm_up, events = reader.actions[1]
        at = {event["kind"]: event["us"] / 1e6 for event in events}
        timing = Timing(warm_up.prompt, at["decode"] - at["prefill"], at["decoded"] - at["decode"])
        return cls([run.prompt for run in runs], reader.case.setup.decode_tokens, timing, attention_tokens(bundle))

    def expected(self, prompt: int) -> Timing:
        return forecast(prompt, self._timed or [self._guess], self._attention)

    def reply_seconds(self, prompt: int, tokens: int) -> float:
        """The time for a prompt and a reply of these lengths, with no guesses."""
        run = self.expected(prompt)
        return run.prefill_s + run.decode_s * tokens / self._decode_tokens

    @property
    def can_announce(self) -> bool:
        """Whether to give an estimate now. One timed run makes it far better, so a short one is waited for."""
        return bool(self._timed) or len(self._left) <= 1 or self.expected(self._left[0]).prefill_s >= SHORT_PREFILL_S

    @property
    def seconds_left(self) -> float:
        runs = {prompt: self.expected(prompt) for prompt in set(self._left)}
        total = sum(runs[prompt].prefill_s + runs[prompt].decode_s for prompt in self._left)
        if not self._began:
            return total
        run = runs[self._left[0]]
        prefill_s = self._now_s - self._began["prefill"]
        decoded_s = run.decode_s * self._chunks / self._decode_tokens
        return total - (run.prefill_s + decoded_s if "decode" in self._began else min(prefill_s, run.prefill_s))

    @property
    def tokens_done(self) -> int:
        if not self._began:
            return self._finished_tokens
        prompt = self._left[0]
        if "decode" in self._began:
            return self._finished_tokens + prompt + self._chunks
        share = (self._now_s - self._began["prefill"]) / max(self.expected(prompt).prefill_s, 1e-6)
        work = share * _work(prompt, self._attention)
        tokens = 2 * work / (1 + math.sqrt(1 + 2 * work / self._attention))  # the inverse of _work
        return self._finished_tokens + min(int(tokens), prompt - 1)

    def take(self, events: Sequence[Event]) -> None:
        for event in events:
            kind = event["kind"]
            self._now_s = event["us"] / 1e6
            if kind in ("prefill", "decode"):
                self._began[kind] = self._now_s
            elif kind == "chunk":
                self._chunks = min(self._chunks + 1, self._decode_tokens)
            elif kind == "decoded":
                prompt = self._left.pop(0)
                start, decode = self._began.values()
                self._timed.append(Timing(prompt, decode - start, self._now_s - decode))
                self._began = {}
                self._chunks = 0
                self._finished_tokens += prompt + self._decode_tokens

    @contextmanager
    def shown(self, job: RunnerJob, progress: Progress, advance: Advance) -> Iterator[None]:
        """Move a bar as the job's events arrive."""
        shown = 0

        def listen(events: list[Event]) -> None:
            nonlocal shown
            self.take(events)
            advance(max(0, self.tokens_done - shown))
            shown = max(shown, self.tokens_done)
            progress.time_left(self.seconds_left)

        job.listeners.append(listen)
        try:
            yield
        finally:
            job.listeners.remove(listen)


def announcement(pace: Pace, reader: JobReader, settings: BenchSettings) -> str:
    """Say how long the rest of a case will take. `reader` is that of its timed runs."""
    case = reader.case
    _, load = reader.actions[0]
    later_jobs = case.jobs[case.jobs.index(reader.job) + 1 :]
    loads_s = len(later_jobs) * (load[-1]["us"] - load[0]["us"]) / 1e6
    replies_s = sum(pace.reply_seconds(TYPICAL_PROMPT_TOKENS[kind], REPLY_TOKENS) for kind in case.prompt_kinds)
    energy_s = sum(action.lasts_s for job in later_jobs for action in job.actions)
    message = f"About {about(pace.seconds_left + loads_s + settings.sustain + replies_s + energy_s)} to go"
    if settings.think:
        message += f", and up to {about(settings.think_budget * len(THINKING_PROMPTS))} of thinking"
    if case.checks:
        message += f", and then {len(case.checks):,} tasks"
    if pace.seconds_left > LONG_RUNS_S and not (settings.prompts or settings.quick):
        message += ". Most of it fills the context, which --quick leaves out"
    return f"{message}."
