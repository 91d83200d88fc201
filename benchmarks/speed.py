"""Speed and memory on this computer against litert-torch and llama.cpp: the tables and chart of docs/performance.md.

    python -m benchmarks.speed FOLDER --llama-bench PATH [--only RACE ...]

Takes 50 minutes on two cores, 16 GB of RAM and 25 GB of disk. FOLDER keeps the models and each finished race, so
a second run goes on where the first stopped. Empty it after a change to the graph.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.contenders import Gguf, LitertTorch, Ours
from mobilize.device import bench
from mobilize.export import plan

THREADS, DECODE, CONTEXT = 2, 48, 8192
INT8, INT4, THEIRS, Q8, Q4 = Ours(), Ours(quant="int4"), LitertTorch(), Gguf("Q8_0", "Q8_0"), Gguf("Q4_0", "Q6_K")
ROW = Ours(quant="int4-row")


@dataclass(frozen=True)
class Race:
    """In each round every contender runs once, in a new process with a warm weight cache."""

    prompts: tuple[int, ...]
    rounds: int
    contenders: tuple


RACES = {
    "short": Race((20, 256), 5, (INT8, THEIRS)),
    "llama": Race((256,), 5, (INT8, Q8, INT4, ROW, Q4)),
    "half": Race((4096,), 3, (INT8, THEIRS)),
    "full": Race((8000,), 5, (INT8, THEIRS)),
    "llama-full": Race((8000,), 1, (INT8, Q8)),
    "caches": Race((256, 2048), 1, (INT8, Ours(kv="f16"), Ours(kv="f32"))),
    "caps": Race((256, 2048), 1, (Ours(ctx="32k"), Ours(ctx="128k"))),
    "2B": Race((256, 2048, 8000), 1, (Ours("2B"),)),
}
# The race, the prompt, the figure, who is set against whom, and the least ratio in our favour.
# The prefill targets against litert-torch are for a processor with VNNI.
TARGETS = [
    ("short", 256, "prefill", INT8, THEIRS, 4),
    ("short", 256, "decode", INT8, THEIRS, 1.9),
    ("short", 256, "peak", INT8, THEIRS, 1.1),
    ("short", 20, "first token", INT8, THEIRS, 1),
    ("llama", 256, "decode", INT8, Q8, 1.15),
    ("llama", 256, "decode", ROW, Q4, 1.15),
    ("llama", 256, "prefill", ROW, Q4, 1),
    ("half", 4096, "prefill", INT8, THEIRS, 1.6),
    ("half", 4096, "decode", INT8, THEIRS, 1.6),
    ("half", 4096, "peak", INT8, THEIRS, 1),
    ("full", 8000, "decode", INT8, THEIRS, 1.2),
    ("llama-full", 8000, "decode", INT8, Q8, 1.2),
    ("full", 8000, "peak", INT8, THEIRS, 1),
]
UNITS = {"prefill": "tokens/s", "decode": "tokens/s", "first token": "s", "peak": "MB", "ceiling": "tokens/s"}


def bandwidth() -> float:
    """The most bytes a second that the threads read from memory."""
    parts, seconds = [np.ones(1 << 26, np.float32) for _ in range(THREADS)], []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(12):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(seconds)


def run(race: Race, folder: Path, llama_bench: Path | None) -> list[dict]:
    files, rows = {contender: contender.file(folder) for contender in race.contenders}, []
    for _ in range(race.rounds):
        for contender, file in files.items():
            limit, options = bandwidth(), {"check": False, "timeout": "1h"}
            if llama_bench and isinstance(contender, Gguf):
                options["llama_bench"] = llama_bench
            options |= {} if isinstance(contender, Ours) else {"ctx": CONTEXT}
            (result,) = bench(file, "local", prompts=race.prompts, decode=DECODE, repeats=1, threads=THREADS, **options)
            if result.error:
                raise SystemExit(result.error)
            for each in result.runs:
                row = {"contender": str(contender), "prompt": each.prompt, "bandwidth": limit}
                row |= {"prefill": each.prefill_tps, "decode": each.decode_tps, "first token": each.first_token_s}
                row |= {"peak": result.memory.peak_bytes / 1e6, "predicted": result.model.predicted_peak_bytes}
                if isinstance(contender, Ours):
                    model = folder / contender.size
                    (cost,) = plan(model, ctx=["8k"], quant=[contender.recipe(model)], kv=contender.kv).rows
                    row["ceiling"] = limit / (cost.read_bytes + cost.kv_bytes_per_token * each.prompt)
                rows.append(row)
                print(json.dumps(row), file=sys.stderr, flush=True)
    return rows


def median(rows: list[dict], contender: object, prompt: int, figure: str) -> float:
    return statistics.median(r[figure] for r in rows if (r["contender"], r["prompt"]) == (str(contender), prompt))


def print_race(name: str, rows: list[dict]) -> None:
    print(f"\n{name}: memory reads {statistics.median(row['bandwidth'] for row in rows) / 1e9:.1f} GB/s")
    for contender in RACES[name].contenders:
        for prompt in RACES[name].prompts:
            figures = {f: median(rows, contender, prompt, f) for f in UNITS if f != "ceiling"}
            line = "".join(f"{figure} {value:7.2f} {UNITS[figure]}   " for figure, value in figures.items())
            if isinstance(contender, Ours):
                line += f"decode at {figures['decode'] / median(rows, contender, prompt, 'ceiling'):.0%} of the ceiling"
            print(f"  {contender!s:<44}{prompt:>6}   {line}")


def judge(results: dict[str, list[dict]]) -> bool:
    """Whether every target is met. A race that hasn't run meets none."""
    met = []
    for race, prompt, figure, ours, theirs, least in TARGETS:
        label = f"{prompt:>5} {figure:<12}against {theirs!s:<32}"
        if race not in results:
            met.append(False)
            print(f"{label}not run")
            continue
        ratio = median(results[race], ours, prompt, figure) / median(results[race], theirs, prompt, figure)
        ratio = ratio if UNITS[figure] == "tokens/s" else 1 / ratio
        met.append(ratio >= least)
        print(f"{label}{ratio:5.2f}x  {'met' if met[-1] else 'MISSED'}: {least}x")
    return all(met)


def draw(results: dict[str, list[dict]], path: Path) -> None:
    rows = [row for race in results.values() for row in race if row["prompt"] >= 256]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), ("prefill", "decode", "peak"), strict=True):
        for contender in (INT8, THEIRS, Ours(ctx="32k"), Ours(ctx="128k"), Ours("2B")):
            prompts = sorted({row["prompt"] for row in rows if row["contender"] == str(contender)})
            axes.plot(prompts, [median(rows, contender, n, name) for n in prompts], marker="o", label=str(contender))
        axes.set(xlabel="tokens in the prompt", title=f"{name.capitalize()}, {UNITS[name]}", xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("On a Linux host with two threads, not on a phone")
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-bench", type=Path, help="built for this processor")
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    arguments, results = parser.parse_args(), {}
    for name, race in RACES.items():
        saved = arguments.folder / f"{name}.json"
        if name in arguments.only and not saved.exists():
            saved.write_text(json.dumps(run(race, arguments.folder, arguments.llama_bench)))
        if saved.exists():
            results[name] = json.loads(saved.read_text())
            print_race(name, results[name])
    print()
    draw(results, arguments.folder / "performance.png")
    return int(not judge(results))


if __name__ == "__main__":
    sys.exit(main())
