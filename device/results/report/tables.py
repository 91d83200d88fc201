"""The words and rows that the terminal, the page, CSV and Markdown share."""

import csv
import hashlib
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence

from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.base.printable import printable
from mobilize.base.real_prompts import PROMPT_KINDS
from mobilize.base.units import format_bytes
from mobilize.device.results.report import choices
from mobilize.device.results.result import (
    STANDARD_PROMPT,
    STANDARD_REPLY,
    Accuracy,
    DeviceInfo,
    Energy,
    RealSpeed,
    Result,
    Speed,
    Spread,
)
from mobilize.tasks.answers import SCORING

UNKNOWN = "unknown"
SHELL_NOTE = (
    "These figures come from a shell process, not an app. Android gives an app less memory and can give it slower "
    f"cores; an app can count on about {APP_RAM_SHARE:.0%} of a phone's RAM."
)
APP_NOTE = "Figures marked “in an app” come from an app on the screen, and their memory includes the app's own."
REAL_NOTE = "Chat and copy are the decode speeds over some real prompts. The other decode speeds are without guesses."
HOST_NOTE = "Figures from this computer say nothing about a phone's speed."
EARLIER_SCORING = "by earlier, looser scoring"
SPEED_COLUMNS = ("Prompt", "Prefill tok/s", "Decode tok/s", "First token s")


def slug(text: str) -> str:
    """A piece of a file name that is safe on every system."""
    return re.sub(r"[^A-Za-z0-9.-]+", "-", text).strip("-.")[:60] or "x"


def unique_slug(text: str) -> str:
    return f"{slug(text)}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def file_stems(results: Sequence[Result]) -> list[str]:
    """A file name for each result. Names that would collide as file names get a hash."""
    parts = [
        (r.device.serial, r.model.name.removesuffix(".litertlm"), r.setup.backend, r.setup.threads, *["app"] * r.in_app)
        for r in results
    ]
    stems = ["_".join(slug(str(part)) for part in each if part) for each in parts]
    uses = Counter(stem.lower() for stem in stems)
    return [
        stem if uses[stem.lower()] == 1 else unique_slug(str(each)) for stem, each in zip(stems, parts, strict=True)
    ]


def number(value: float | None) -> str:
    """A number to three significant figures, which is more than a phone's runs agree on."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else f"{value:.4f}"


def size(value: int | None) -> str:
    return UNKNOWN if value is None else format_bytes(value)


def amount(value: float, unit: str) -> str:
    return format_bytes(value) if unit == "bytes" else f"{value:.3g}%" if unit == "%" else f"{number(value)} {unit}"


def median_and_range(values: Spread) -> str:
    return number(values.median) + (f" ({number(values.min)} to {number(values.max)})" if values.count > 1 else "")


def core_list(cores: Sequence[int]) -> str:
    """Cores as the kernel lists them: 0-3,7."""
    runs = [[core for _, core in run] for _, run in itertools.groupby(enumerate(cores), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def verdict(results: Sequence[Result]) -> str:
    if made := choices.choices(results):
        return choices.verdict(made)
    counts = Counter(result.status for result in results)
    words = {"error": "could not finish", "failed": "failed", "passed": "passed", "skipped": "skipped"}
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])  # type: ignore[index]


def reasons(result: Result) -> list[str]:
    """Why a result did not pass."""
    return [reason for reason in (result.error, result.skipped, *result.problems) if reason]


def notes(results: Sequence[Result]) -> list[str]:
    kinds = {"app" if result.in_app else result.device.kind for result in results}
    shell = SHELL_NOTE.replace("These", "The other") if "app" in kinds else SHELL_NOTE
    found = [note for kind, note in (("app", APP_NOTE), ("android", shell), ("host", HOST_NOTE)) if kind in kinds]
    found += [REAL_NOTE] * any(result.real_speeds for result in results)
    runtimes = sorted({str(result.runtime) for result in results if result.runtime and not result.model.is_gguf})
    return found + [f"The runtimes differ among these results: {', '.join(runtimes)}."] * (len(runtimes) > 1)


def device_facts(device: DeviceInfo) -> str:
    battery = device.battery
    facts = [
        device.model if device.kind == "host" else device.manufacturer,
        device.soc,
        device.os,
        device.abi,
        device.ram_bytes and f"{format_bytes(device.ram_bytes)} RAM",
        battery and f"battery {UNKNOWN if battery.percent is None else f'{battery.percent}%'}",
        battery and ("charging" if battery.charging else "not charging"),
        battery and battery.saver and "Battery Saver on",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def ram_share(result: Result) -> float | None:
    peak, ram = result.memory.total_bytes, result.device.ram_bytes
    return peak / ram if peak and ram and result.device.kind == "android" else None


def peak(result: Result) -> str:
    share = ram_share(result)
    return size(result.memory.total_bytes) + (f" ({share:.0%} of RAM)" if share else "")


def speed_rows(result: Result) -> list[tuple[str, ...]]:
    dark = {run.prompt for run in result.runs if run.screen_off}
    return [
        (
            f"{speed.prompt:,}" + " throttled" * bool(speed.throttled_runs) + " screen off" * (speed.prompt in dark),
            *map(median_and_range, (speed.prefill_tps, speed.decode_tps, speed.first_token_s)),
        )
        for speed in result.speeds
    ]


def real_columns(results: Sequence[Result]) -> list[str]:
    """The titles of the columns for real prompts, if any result has a speed on them."""
    return [f"{kind.capitalize()} tok/s" for kind in PROMPT_KINDS] * any(result.real_speeds for result in results)


def real_cells(result: Result) -> list[str]:
    speeds = result.real_speeds
    return [number(speeds[kind].decode_tps) + _heat(speeds[kind]) if kind in speeds else "" for kind in PROMPT_KINDS]


def _heat(speed: RealSpeed) -> str:
    return " throttled" * bool(speed.throttled_prompts)


def facts(result: Result) -> list[tuple[str, str]]:
    """The labelled lines that describe a result, apart from the speeds of its runs."""
    load = result.load
    memory = result.memory
    rows = []
    for kind, speed in result.real_speeds.items():
        prompts = f"{speed.prompts} real prompt{'s' * (speed.prompts > 1)}"
        rows.append((f"{kind.capitalize()} decode", f"{number(speed.decode_tps)} tok/s{_heat(speed)}, on {prompts}"))
    if load.cold_s is not None:
        warm = f", {number(load.warm_s.median)} s warm" if load.warm_s else ""
        rows.append(
            ("Load", f"{number(load.cold_s)} s cold (peak {size(load.cold_peak_bytes)}){warm}, in the runtime alone")
        )
    if memory.peak_bytes:
        parts = {"anonymous": memory.anonymous_bytes, "file-backed": memory.file_backed_bytes}
        parts |= {"swap": memory.swap_bytes, "GPU": memory.gpu_bytes}
        listed = ", ".join(f"{name} {size(value)}" for name, value in parts.items())
        twice = memory.gpu_resident_bytes
        rows.append(
            ("Peak memory", f"{peak(result)}: {listed}" + f" ({size(twice)} of it also file-backed)" * bool(twice))
        )
    if result.model.predicted_peak_bytes:
        rows.append(("Predicted peak", size(result.model.predicted_peak_bytes)))
    if result.cores:
        rows.append(("Cores", core_list(result.cores)))
    if result.check and result.check.verdict == "passed":
        rows.append(("Answers", result.check.reason))
    if accuracy := result.accuracy:
        silent = sum(reply.outcome == "no answer" for reply in accuracy.replies)
        score = f"{accuracy.correct} of {len(accuracy.replies)} tasks ({amount(accuracy.percent, '%')})"
        score += f"; {accuracy.unclear} unclear" * bool(accuracy.unclear) + f"; {silent} got no answer" * bool(silent)
        rows.append(("Accuracy", score + f"; {EARLIER_SCORING}" * (accuracy.scoring < SCORING)))
        if (median := accuracy.seconds_at(50)) is not None:
            rows.append(("Task time", f"median {number(median)} s, p95 {number(accuracy.seconds_at(95))} s"))
    if result.energy:
        rows += _energy_facts(result, result.energy)
    if held := result.sustained:
        change = f"{held.last_decode_tps / held.first_decode_tps - 1:+.0%}"
        speeds = f"{number(held.first_decode_tps)} tok/s at first, {number(held.last_decode_tps)} at the end ({change})"
        hot = sum(bool(run.throttled) for run in held.runs)
        heat = "" if held.runs[0].throttled is None else f"; {hot} of {len(held.runs)} runs throttled"
        rows.append(("Sustained", f"{speeds} of {held.seconds:.0f} s{heat}"))
    if thinking := result.thinking:
        within = f"finished within {thinking.budget_s:g} s"
        rows.append(("Thinking", f"{thinking.finished} of {len(thinking.answers)} answers {within}"))
    return rows


def why_no_energy(result: Result) -> str:
    if result.energy and result.energy.source:
        return "The phone doesn't say what its battery holds. Charge it above 10%, or go by the joules."
    return (result.energy and result.energy.unknown) or "Its energy was not measured. Measure it with this suite."


def _energy_facts(result: Result, energy: Energy) -> list[tuple[str, str]]:
    if not (energy.prefill_j and energy.token_j):
        return [("Energy", f"{UNKNOWN}. {energy.unknown}")]
    meter = "power rails" if energy.source == "rails" else "battery's current"
    prefill = f"{number(energy.prefill_j.median)} J for a prefill of {energy.prompt} tokens"
    idle = f"above {number(energy.idle_w)} W at idle, by the {meter}"
    replies = f"{number(energy.replies_per_percent)} replies of {STANDARD_REPLY} tokens to prompts of {STANDARD_PROMPT}"
    return [
        ("Energy", f"{prefill} and {number(energy.token_j.median)} J for a decoded token, {idle}"),
        ("1% of the battery", replies if energy.replies_per_percent else f"{UNKNOWN}. {why_no_energy(result)}"),
    ]


def _accuracy(accuracy: Accuracy) -> str:
    remarks = [f"{accuracy.unclear} unclear"] * bool(accuracy.unclear) + [EARLIER_SCORING] * (
        accuracy.scoring < SCORING
    )
    return amount(accuracy.percent, "%") + f" ({', '.join(remarks)})" * bool(remarks)


def summary_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """A header, then one row for each result and prompt length."""
    scored = any(result.accuracy for result in results)
    metered = any(result.energy and result.energy.source for result in results)
    extra = ["Accuracy"] * scored + ["J a token"] * metered
    real = real_columns(results)
    rows = [("Device", "Model", "Status", *SPEED_COLUMNS, *real, "Peak memory", *extra)]
    for result in results:
        head = (result.device.name, result.candidate, result.status)
        memory = peak(result) if result.memory.peak_bytes else ""
        tail = [
            *real_cells(result) * bool(real),
            memory,
            *[_accuracy(result.accuracy) if result.accuracy else ""] * scored,
            *[number(result.energy.token_j.median) if result.energy and result.energy.token_j else ""] * metered,
        ]
        rows += [(*head, *speeds, *tail) for speeds in speed_rows(result) or [("",) * len(SPEED_COLUMNS)]]
    return rows


def render_csv(results: Sequence[Result]) -> str:
    """One row for each result and prompt length. What is unknown is an empty cell."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet runs a cell that begins with one of these as a formula.
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    rows = []
    for result in results:
        device, load = result.device, result.load
        memory = result.memory.model_dump(exclude={"gpu_resident_bytes"})
        speeds: Sequence[Speed | None] = result.speeds if result.runs else [None]
        for speed in speeds:
            row: dict[str, object] = {"serial": device.serial, "device": device.model, "kind": device.kind}
            row |= {"soc": device.soc, "os": device.os, "ram_bytes": device.ram_bytes, "model": result.model.name}
            row |= {"sha256": result.model.sha256, **result.setup.model_dump(exclude={"prompts", "process", "tasks"})}
            row |= {"status": result.status, "prompt": speed and speed.prompt}
            for figure in ("prefill_tps", "decode_tps", "first_token_s"):
                for part, suffix in (("median", ""), ("min", "_min"), ("max", "_max")):
                    row[figure + suffix] = speed and round(getattr(getattr(speed, figure), part), 6)
            row |= {"throttled_runs": speed and speed.throttled_runs, "cold_load_s": load.cold_s}
            row |= {"warm_load_s": load.warm_s and load.warm_s.median, **memory}
            row |= {"check": result.check and result.check.verdict}
            row |= {"notes": " ".join([*reasons(result), *result.warnings])}
            row |= {"total_bytes": result.memory.total_bytes, "cores": " ".join(map(str, result.cores or ()))}
            row |= {"process": result.setup.process, "accuracy_percent": result.accuracy and result.accuracy.percent}
            row |= {"unclear_tasks": result.accuracy and result.accuracy.unclear}
            row |= {"scoring": result.accuracy and result.accuracy.scoring}
            row |= {f"{kind}_tps": result.real_tps(kind) for kind in PROMPT_KINDS}
            row |= {f"task_p{share}_s": result.accuracy and result.accuracy.seconds_at(share) for share in (50, 95)}
            energy = result.energy or Energy()
            row |= {"prefill_j": energy.prefill_j and energy.prefill_j.median, "prefill_j_prompt": energy.prompt}
            row |= {"token_j": energy.token_j and energy.token_j.median, "energy_source": energy.source}
            row |= {"replies_per_percent": energy.replies_per_percent}
            row |= {"standing": result.standing and result.standing.verdict}
            rows.append(row)
    buffer = io.StringIO()
    csv.writer(buffer).writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    return buffer.getvalue()
