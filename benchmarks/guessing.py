"""What guesses gain on real prompts, through Google's own Python API, and what they cost.

python -m benchmarks.guessing MODEL FOLDER [--draft lookup train] [--context 6000]

FOLDER keeps the bundles, so empty it after a change to the graph. With --context, each prompt follows so many tokens
of other text, and only greedy copies are timed.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import litert_lm

from mobilize.base.real_prompts import PHRASE, built_in_prompts, loops
from mobilize.device import bench
from mobilize.export import export
from tests.support.needs import shared_file

THREADS, REPLY_TOKENS, ROUNDS, SEED = 2, 128, 7, 1
CHAT_REPEATS = 3  # of each chat, whose median time counts. Its targets are closer to 1 than one run can tell.
MOSTLY = 0.5  # of its phrases must be the prompt's, for a reply to count as a copy
# The least gain, by the source of guesses, the kind of prompt and the temperature.
TARGETS = {
    ("lookup", "copy", 0): 2.5,
    ("lookup", "copy", 0.7): 2.2,
    ("lookup", "chat", 0): 0.98,
    ("lookup", "chat", 0.7): 0.98,
    ("train", "chat", 0): 1.3,
    ("train", "chat", 0.7): 1.2,
}
LONG_TARGET = 2.0
MOST_COSTS = {"peak memory": 1.03, "warm load": 1.1, "prefill's time": 1.02}  # of lookup. The last allows for noise.


@dataclass(frozen=True)
class Reply:
    chunks: list[str]  # nearly always a token each
    seconds: float  # from the first chunk to the last

    def counts_as(self, kind: str, prompt: str) -> bool:
        phrases = ["".join(self.chunks[start : start + PHRASE]) for start in range(len(self.chunks) - PHRASE + 1)]
        copied = sum(phrase in prompt for phrase in phrases)
        return len(phrases) > 8 and not loops(self.chunks) and (kind == "chat" or copied >= MOSTLY * len(phrases))


def bundle(model: str, folder: Path, draft: str, quant: str = "int8") -> Path:
    path = folder / f"{Path(model).name}-{quant}-{draft}.litertlm"
    folder.mkdir(exist_ok=True)
    if not path.exists():
        export(model, output=path, quant=quant, draft=draft, calibrate=False, verify=False)
    return path


def load(path: Path) -> litert_lm.Engine:
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.SILENT)
    return litert_lm.Engine(str(path), litert_lm.Backend.CPU(thread_count=THREADS))


def ask(engine: litert_lm.Engine, prompt: str, temperature: float) -> Reply:
    sampler = litert_lm.SamplerConfig(40 if temperature else 1, 0.95, temperature or 1, SEED)
    with engine.create_conversation(sampler_config=sampler, max_output_tokens=REPLY_TOKENS) as conversation:
        timed = [(time.perf_counter(), message) for message in conversation.send_message_async(prompt)]
    chunks = ["".join(part["text"] for part in message["content"]) for _, message in timed]
    return Reply(chunks, timed[-1][0] - timed[0][0] if timed else 0)


def in_turns(engines: dict[str, litert_lm.Engine], prompt: str, temperature: float, repeats: int) -> dict[str, Reply]:
    """Each bundle's reply of median time. They take turns, so all meet the same load."""
    rounds = [{draft: ask(engine, prompt, temperature) for draft, engine in engines.items()} for _ in range(repeats)]
    by_time = {draft: sorted((each[draft] for each in rounds), key=lambda reply: reply.seconds) for draft in engines}
    return {draft: replies[repeats // 2] for draft, replies in by_time.items()}


def gains(bundles: dict[str, Path], context: int) -> bool:
    replies, met = defaultdict(list), []
    with ExitStack() as stack:
        engines = {draft: stack.enter_context(load(path)) for draft, path in bundles.items()}
        for engine in engines.values():
            ask(engine, "Count to twenty.", 0)
        filler = shared_file("text/wikitext-2-test.txt").read_text("utf-8")[: 8 * context]
        before = (
            engine.detokenize(engine.tokenize(filler)[:context]) + "\n\nNow for something else. " if context else ""
        )
        for temperature in (0,) if context else (0, 0.7):
            for prompt, kind in built_in_prompts().items():
                if kind == "copy" or not context:
                    each = in_turns(engines, before + prompt, temperature, CHAT_REPEATS if kind == "chat" else 1)
                    met.append(all(reply.chunks == each["none"].chunks for reply in each.values()))
                    if each["none"].counts_as(kind, prompt):
                        replies[kind, temperature].append(each)
    print(f"{sum(met)} of {len(met)} prompts got the very same text from every bundle")
    for (kind, temperature), each in replies.items():
        tokens = sum(len(reply["none"].chunks) - 1 for reply in each)
        speeds = {draft: tokens / sum(reply[draft].seconds for reply in each) for draft in bundles}
        for draft in list(bundles)[1:]:
            gain = speeds[draft] / speeds["none"]
            target = LONG_TARGET if context else TARGETS.get((draft, kind, temperature), 0)
            met.append(gain >= target)
            figures = f"{speeds['none']:.1f} to {speeds[draft]:.1f} tokens/s, {gain:.2f}x"
            print(
                f"{draft:<7}{kind} at {temperature:<4}{len(each):3} replies: {figures}",
                f"(target {target}x)" * bool(target),
            )
    return all(met) and len(replies) == (1 if context else 4)


def costs(plain: Path, lookup: Path) -> bool:
    """Each figure is the median of some rounds, in which each bundle runs in a new process."""
    rounds = []
    for _ in range(ROUNDS):
        figures = []
        for path in (plain, lookup):
            (result,) = bench(path, "local", prompts=[512], decode=32, repeats=1, threads=THREADS, draft_prompts=0)
            (run,) = result.runs
            figures.append((result.memory.peak_bytes, result.load.warm_s.median, 1 / run.prefill_tps, run.decode_tps))
        rounds.append([ours / theirs for theirs, ours in zip(*figures, strict=True)])
    *ratios, decode = map(statistics.median, zip(*rounds, strict=True))
    for (name, most), ratio in zip(MOST_COSTS.items(), ratios, strict=True):
        print(f"lookup's {name}: {ratio:.3f} of the plain bundle's (at most {most})")
    print(f"With no guesses at all, it decodes at {decode:.3f} of the plain bundle's speed")
    return all(ratio <= most for most, ratio in zip(MOST_COSTS.values(), ratios, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draft", nargs="+", default=["lookup"])
    parser.add_argument("--context", type=int, default=0)
    arguments = parser.parse_args()
    bundles = {draft: bundle(arguments.model, arguments.folder, draft) for draft in ("none", *arguments.draft)}
    met = gains(bundles, arguments.context)
    if "lookup" in bundles and not arguments.context:
        met &= costs(bundles["none"], bundles["lookup"])
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
