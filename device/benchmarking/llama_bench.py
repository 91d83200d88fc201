"""Measuring a GGUF with the user's `llama-bench`, under the same watcher and at the same lengths as a bundle."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mobilize.base.files import sha256_file
from mobilize.device.benchmarking.recorder import Recorder
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.result import Run, RuntimeInfo
from mobilize.errors import PlatformError

DEFAULT_THREADS = 4  # LiteRT-LM's default; llama-bench's own is every core


def measure_gguf(
    recorder: Recorder, program: Path, model_path: str, settings: BenchSettings, cores: Sequence[int]
) -> None:
    """Fill in the recorder's result with llama-bench's timings.

    `cores` are those that LiteRT-LM ran on. On a Pixel it keeps to the fast cores, and llama-bench wouldn't.
    """
    result, setup = recorder.result, recorder.result.setup
    result.runtime = RuntimeInfo(name="llama.cpp", version=None, sha256=sha256_file(program))
    command = [*recorder.device.program(program, recorder.progress, cores), "-m", model_path, "-o", "json"]
    command += ["-ngl", "0", "-t", str(setup.threads or DEFAULT_THREADS), "-r", str(settings.repeats)]
    peak_rss = 0

    def timed(phase: str, prompt: int, decode: int, depth: int) -> tuple[list[float], bool | None]:
        nonlocal peak_rss
        recorder.cool_down(None, settings.cooldown)
        start_s = recorder.now_s
        lengths = ["-p", str(prompt), "-n", str(decode), "-d", str(depth)]
        # llama-bench writes no events, so the watcher's timeout has to cover all its repeats.
        timeout_s = settings.timeout * (settings.repeats + 1)
        with recorder.job([*command, *lengths], timeout_s) as job:
            try:
                printed = job.wait()
            finally:
                peak_rss = max(peak_rss, job.peak_rss)
                result.memory = recorder.peaks(0, peak_rss)
                result.cores = recorder.cores
        recorder.note_conditions(None)
        recorder.phase(phase, start_s, recorder.now_s)
        test = _read(printed, program, settings.repeats)
        result.runtime = result.runtime and result.runtime.model_copy(update={"version": test.get("build_commit")})
        seconds = [nanoseconds / 1e9 for nanoseconds in test["samples_ns"]]
        return seconds, recorder.was_throttled(start_s, recorder.now_s)

    def measure(prompt: int) -> None:
        start_s = recorder.now_s
        prefills, hot_prefill = timed(f"prefill {prompt}", prompt, 0, depth=0)
        decodes, hot_decode = timed(f"decode at {prompt}", 0, setup.decode_tokens, depth=prompt)
        recorder.require_awake(start_s, recorder.now_s)
        result.runs += [
            Run(
                prompt=prompt,
                prompt_tokens=prompt,
                decode_tokens=setup.decode_tokens,
                start_s=start_s,
                prefill_s=prefill_s,
                decode_s=decode_s,
                first_token_s=prefill_s,  # llama.cpp's prefill ends with the first token's logits
                throttled=hot_prefill or hot_decode,
                screen_off=recorder.screen_was_off(start_s, recorder.now_s),
                token_times_s=[],
            )
            for prefill_s, decode_s in zip(prefills, decodes, strict=True)
        ]

    with recorder.progress.task("llama-bench", len(setup.prompts)) as advance:
        for prompt in setup.prompts:
            recorder.repeating("timed runs", partial(measure, prompt))
            advance(1)


def _read(printed: bytes, program: Path, repeats: int) -> Any:
    try:
        (test,) = json.loads(printed)
        if len(test["samples_ns"]) == repeats and min(test["samples_ns"]) > 0:
            return test
    except (ValueError, KeyError, TypeError):
        pass
    raise PlatformError(f"{program} printed {printed[:100]!r}, not llama-bench's timings. Give a recent llama-bench.")
