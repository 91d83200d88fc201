"""Scores a bundle's replies to BFCL's single-turn files, with mobilize's rules and with BFCL's own checker.

python -m benchmarks.bfcl BUNDLE [--tasks 40]
"""

import argparse
import random
import sys

from mobilize.runtime import Engine
from mobilize.tasks.scoring import Heard, Manner, ask_afresh, call_opening, context_of, judge
from mobilize.tasks.task_file import read_tasks
from tests.support import bfcl

MANNER = Manner(think=None, max_tokens=400, temperature=0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--tasks", type=int, default=40, help="drawn at random from each file")
    arguments, totals = parser.parse_args(), []
    with Engine(arguments.bundle) as engine:
        for category in bfcl.CATEGORIES:
            file = bfcl.questions(category)
            truths = bfcl.truths(category) if category in bfcl.WITH_ANSWERS else {}
            every = list(zip(bfcl.rows(file), read_tasks(file).values(), strict=True))
            verdicts = []
            for row, task in random.Random(0).sample(every, min(arguments.tasks, len(every))):
                heard = ask_afresh(engine, task, MANNER, Heard())
                reply = judge(0, heard, task.checks, context_of([], None), call_opening(engine.bundle))
                calls = [(chunk.text, dict(chunk.arguments)) for chunk in heard.chunks if chunk.kind == "tool_call"]
                verdicts.append((reply.outcome == "correct", bfcl.accepts(category, row, truths.get(row["id"]), calls)))
                if len(set(verdicts[-1])) > 1:
                    print(f"  {row['id']} is {reply.outcome} only here: {reply.text!r:.300} {reply.difference}")
            totals += verdicts
            ours, theirs = map(sum, zip(*verdicts, strict=True))
            print(
                f"{category:<24}{len(verdicts):4} tasks: {ours:3} correct, and {theirs:3} by BFCL's checker", flush=True
            )
    ours, theirs = map(sum, zip(*totals, strict=True))
    agreed = sum(a == b for a, b in totals)
    print(f"{ours} and {theirs} of {len(totals)} are correct. The verdicts agree on {agreed}.")
    return int(agreed < 0.98 * len(totals))


if __name__ == "__main__":
    sys.exit(main())
