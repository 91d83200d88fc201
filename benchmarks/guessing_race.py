"""A real model's decode speed on real prompts against llama.cpp's, with and without its own lookup.

    python -m benchmarks.guessing_race MODEL FOLDER LLAMA_CPP [--draft lookup train]

MODEL is a hub id. LLAMA_CPP is a checkout in which `llama-server` and `llama-quantize` were built for this processor,
in `build`. FOLDER keeps the models. Replies are greedy, and both sides round to 4 bits without calibration.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import openai
from huggingface_hub import snapshot_download

from benchmarks.guessing import REPLY_TOKENS, THREADS, Reply, ask, bundle, load
from mobilize.base.files import replacing
from mobilize.base.real_prompts import PROMPT_KINDS, built_in_prompts
from tests.rig.phones import wait_until

RACES = {"int8": "Q8_0", "int4": "Q4_0"}
NGRAMS = ["--spec-type", "ngram-simple"]
LLAMA_OPTIONS = {
    "default": [],
    "lookup": NGRAMS,
    "short lookup": [*NGRAMS, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "7"],
}
TARGETS = {("lookup", "copy"): 2.0, ("train", "chat"): 1.5}  # against llama.cpp's default

Ask = Callable[[str], Reply]


def gguf(model: str, folder: Path, llama_cpp: Path, format: str) -> Path:
    path = folder / f"{Path(model).name}-{format}.gguf"
    if not path.exists():
        checkpoint = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
        with tempfile.TemporaryDirectory(dir=folder) as scratch, replacing(path) as written:
            whole = Path(scratch, "bf16.gguf")
            for command in (
                [sys.executable, llama_cpp / "convert_hf_to_gguf.py", checkpoint, "--outfile", whole],
                [llama_cpp / "build/bin/llama-quantize", whole, written, format],
            ):
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


@contextmanager
def llama_server(llama_cpp: Path, file: Path, options: list[str]) -> Iterator[Ask]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [llama_cpp / "build/bin/llama-server", "-m", file, "--host", host, "--port", port, "-t", THREADS]
    command += ["-c", 2048, "--parallel", 1, "--cache-ram", 0, "--log-disable", *options]

    def is_ready() -> bool:
        if server.poll() is not None:
            raise SystemExit(f"{command} failed.")
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{host}:{port}/health").is_success
        return False

    with subprocess.Popen(map(str, command)) as server:
        try:
            wait_until(is_ready, "llama-server")
            yield partial(_ask_server, openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key="none"))
        finally:
            server.terminate()


def _ask_server(client: openai.OpenAI, prompt: str) -> Reply:
    messages = [{"role": "user", "content": prompt}]
    stream = client.chat.completions.create(
        model="", messages=messages, temperature=0, max_tokens=REPLY_TOKENS, stream=True
    )
    timed = [(time.perf_counter(), text) for chunk in stream if (text := chunk.choices[0].delta.content)]
    return Reply([text for _, text in timed], timed[-1][0] - timed[0][0] if timed else 0)


def race(ours: dict[str, Ask], theirs: dict[str, Ask]) -> bool:
    """All take turns at each prompt. It counts only if every one's reply is of its kind."""
    everyone, met = ours | {f"llama.cpp, {name}": each for name, each in theirs.items()}, True
    for each in everyone.values():
        each("Count to twenty.")
    for kind in PROMPT_KINDS:
        prompts = [prompt for prompt, its_kind in built_in_prompts().items() if its_kind == kind]
        replies = {prompt: {name: each(prompt) for name, each in everyone.items()} for prompt in prompts}
        counted = [each for prompt, each in replies.items() if all(r.counts_as(kind, prompt) for r in each.values())]
        speeds = {
            name: sum(len(each[name].chunks) - 1 for each in counted) / sum(each[name].seconds for each in counted)
            for name in everyone
        }
        print(f"  {kind}, {len(counted)} replies:")
        for name, speed in speeds.items():
            gain, target = speed / speeds["llama.cpp, default"], TARGETS.get((name, kind), 0)
            met &= gain >= target
            print(f"    {name:<24}{speed:6.1f} tokens/s{gain:6.2f}x", f"(target {target}x)" * bool(target), flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("--draft", nargs="+", default=["lookup"])
    arguments, met = parser.parse_args(), True
    model, folder, llama_cpp = arguments.model, arguments.folder, arguments.llama_cpp
    for quant, format in RACES.items():
        bundles = {draft: bundle(model, folder, draft, quant) for draft in arguments.draft}
        file = gguf(model, folder, llama_cpp, format)
        with ExitStack() as stack:
            ours = {
                draft: partial(ask, stack.enter_context(load(path)), temperature=0) for draft, path in bundles.items()
            }
            theirs = {
                name: stack.enter_context(llama_server(llama_cpp, file, options))
                for name, options in LLAMA_OPTIONS.items()
            }
            print(f"{quant} against {format}")
            met &= race(ours, theirs)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
