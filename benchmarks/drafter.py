"""What a drafter gains on real prompts, and what it costs an app that leaves it off.

python -m benchmarks.drafter MODEL [--quant RECIPE]
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import speed_ratios
from mobilize.bundle.reader import read_bundle
from mobilize.device import bench
from mobilize.device.benchmarking.answer_check import manner
from mobilize.device.benchmarking.drafting import REPLY_TOKENS
from mobilize.device.results.result import DraftedPrompt, DraftSpeed
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.runtime import Engine
from tests.support.ties import NEAR_TIE, as_written, worst_choice

TARGETS = {"copy": 1.6, "chat": 0.97}
LEAST_WHEN_OFF, THREADS = 0.97, 2


def gaps(plain: Path, prompts: list[DraftedPrompt]) -> dict[str, float]:
    """For each prompt whose replies differ, how far below the plain bundle's best logit the drafted reply strays."""
    runner, found = GraphRunner(read_bundle(plain)), {}
    with Engine(plain) as engine:
        for each in prompts:
            if each.plain.text != each.drafted.text:
                with engine.chat(think=manner(engine.bundle, think=False)[0]) as chat:
                    given = engine.tokenize(chat.render(each.prompt))
                written = as_written(runner, given, each.drafted.text, engine)
                found[each.prompt] = math.inf if len(written) > REPLY_TOKENS else worst_choice(runner, given, written)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quant", default="int8")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {"quant": arguments.quant, "calibrate": False, "verify": False}
        plain, drafted = (
            export(arguments.model, output=Path(folder, f"{draft}.litertlm"), draft=draft, **options).path
            for draft in (None, "lookup")
        )
        prefill, decode = speed_ratios(plain, drafted)
        (result,) = bench(drafted, "local", prompts=[32], repeats=1, threads=THREADS, draft_prompts=10)
        if result.error or not result.drafting:
            raise SystemExit(result.error)
        strays = gaps(plain, result.drafting.prompts)
    for each in result.drafting.prompts:
        gain = (speed := DraftSpeed.of(each.kind, [each])).drafted_tps / speed.plain_tps
        notes = " loops" * each.loops + (f" differs by {strays[each.prompt]:.2f}" if each.prompt in strays else "")
        print(f"{each.kind} {each.plain.tokens:4} tokens, {each.copied:4.0%} copied {gain:5.2f}x{notes}")
    print(f"switched off: {prefill:.2f} of the plain prefill, and {decode:.2f} of its decode (target {LEAST_WHEN_OFF})")
    met = [min(prefill, decode) >= LEAST_WHEN_OFF, len(result.drafting.speeds) == len(TARGETS)]
    met.append((worst := max(strays.values(), default=0)) < NEAR_TIE)
    print(f"{len(strays)} replies differ, by at most {worst:.2f} in the logits (a near tie is under {NEAR_TIE})")
    for speed in result.drafting.speeds:
        met.append((gain := speed.drafted_tps / speed.plain_tps) >= TARGETS[speed.kind])
        speeds = f"{speed.plain_tps:.1f} to {speed.drafted_tps:.1f} tokens/s"
        print(f"{speed.kind}, {speed.prompts} prompts: {speeds}, {gain:.2f}x (target {TARGETS[speed.kind]}x)")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
