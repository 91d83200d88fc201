"""What the Android library adds to the runner: `python -m benchmarks.library BUNDLE`.

The library runs in Robolectric, with the tools of the app's tests, and is timed at its listener. The runner's first
token is timed by its own clock, from after the prompt is rendered, and it prefills each prompt whole, as in `mobilize
bench`. The two take turns on the same prompts, each in a new chat that shares no start with the last. The library may
add 3% to decoding and 50 ms to a first token.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mobilize.base.real_prompts import built_in_prompts
from mobilize.device import load
from tests.android_demo.jvm import Desktop, robolectric_options
from tests.android_demo.tools import app_tools, without_sdk

THREADS, REPLY_TOKENS, ROUNDS, MAX_SLOWDOWN, MAX_ADDED_S = 2, 96, 6, 1.03, 0.050


def in_the_runner(engine, system, question):
    with engine.chat([{"role": "system", "content": system}], temperature=0) as chat:
        seconds = [time.perf_counter() for _ in chat.send(question, max_tokens=REPLY_TOKENS)]
        return chat.usage.first_token_s, (seconds[-1] - seconds[0]) / (len(seconds) - 1)


def in_the_library(jvm, system, question):
    print(json.dumps({"system": system, "question": question, "max_tokens": REPLY_TOKENS}), file=jvm.stdin, flush=True)
    seconds = json.loads(next(line for line in jvm.stdout if line.startswith("[") and line[1].isdigit()))
    return seconds[0], (seconds[-1] - seconds[0]) / (len(seconds) - 1)


def main(bundle, folder):
    tools = app_tools()
    os.environ.update(without_sdk(folder, tools))
    desktop = Desktop(tools, folder)
    options = [f"-Djava.library.path={folder / 'native'}", f"-Djava.io.tmpdir={folder}", *robolectric_options(tools)]
    command = [*desktop.java("org.junit.runner.JUnitCore", *options), "mobilize.android.Stopwatch"]
    env = os.environ | {"BUNDLE": str(bundle), "THREADS": str(THREADS), "LD_LIBRARY_PATH": desktop.library_path}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        load(bundle, "local", threads=THREADS) as engine,
        subprocess.Popen(command, env=env, text=True, **streams) as jvm,
    ):
        engine.prefix_cache.rewind = 0
        asked = [(f"{n}: Answer at length.", text) for n, text in enumerate([*built_in_prompts(5)] * ROUNDS)]
        pairs = [
            (in_the_library(jvm, *each), in_the_runner(engine, *each)) for each in [("Be kind.", asked[0][1]), *asked]
        ]
    added = statistics.median(ours[0] - runner[0] for ours, runner in pairs[1:])
    slowdown = statistics.median(ours[1] / runner[1] for ours, runner in pairs[1:])
    first = statistics.median(runner[0] for _, runner in pairs[1:])
    print(f"Decoding takes {slowdown:.3f}x, and a first token {added * 1000:+.0f} ms on top of {first * 1000:.0f}")
    return slowdown > MAX_SLOWDOWN or added > MAX_ADDED_S


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        sys.exit(main(Path(sys.argv[1]).absolute(), Path(work)))
