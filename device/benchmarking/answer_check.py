"""Whether a device and backend answer as this computer's CPU does.

A right GPU graph rounds differently, so its wording drifts, and equal text is too much to ask. Each question
therefore has one expected fact, and counts where the host or the device states it, or both give the same text.
Drift can take a small model around a fact that it only recalls, so such a miss is borne while most probes pass.
Wrong digits, an empty reply and an error are never drift.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import TypeAdapter

from mobilize.device.benchmarking.recorder import Recorder
from mobilize.device.results.result import Answer, AnswerCheck, Probe, ProbeVerdict
from mobilize.device.runner.dialogue import LoadSpec, ask
from mobilize.device.runner.job import RunnerJob
from mobilize.device.targets.computer import Computer
from mobilize.files import cache_dir, replacing

REPLY_TOKENS = 32
LONG_TEXT_CHARACTERS = 2400  # some 500 tokens, which is several prefill chunks
CODE = "48271"
_NOTES = (
    "The harbour office opens at dawn and closes when the last ferry has left. ",
    "Visitors leave their bags in the hall and take the stairs to the roof. ",
    "In winter the keeper paints the boats and mends the nets. ",
    "The garden behind the wall grows beans, apples and mint. ",
)
_ANSWERS = TypeAdapter(list[Answer])


class Question(NamedTuple):
    name: str
    prompt: str
    expected: str
    copied: bool = False  # the fact is in the prompt


def questions(context: int | None) -> list[Question]:
    half = min(LONG_TEXT_CHARACTERS, (context or 4096) // 2) // 2  # fits even at one token a character
    notes = "".join(_NOTES[index % len(_NOTES)] for index in range(half // len(_NOTES[0])))
    digits = f"{notes}The door code is {CODE}. {notes}\n\nWhat is the door code?"
    return [
        Question("capital", "What is the capital of France?", "Paris"),
        Question("planet", "Which is the largest planet in the solar system?", "Jupiter"),
        Question("digits", digits, CODE, copied=True),
    ]


def answer_all(job: RunnerJob, model: LoadSpec, advance: Callable[[int], None]) -> list[Answer]:
    answers = []
    for question in questions(model.context):
        answers.append(ask(job, model, question.prompt, think=False, max_tokens=REPLY_TOKENS))
        advance(1)
    return answers


def host_answers(bundle: Path, model: LoadSpec, timeout_s: float, recorder: Recorder) -> list[Answer]:
    """The answers of this computer's CPU. They are kept, since a farm asks for them once for each phone."""
    asked, sha256, progress = questions(model.context), recorder.result.model.sha256, recorder.progress
    with tempfile.TemporaryDirectory(dir=cache_dir("reference")) as home:
        host = Computer(Path(home))
        host.transport.interrupted = recorder.device.transport.interrupted
        runner = host.install(progress)
        key = hashlib.sha256(repr((sha256, runner.runtime.sha256, model.context, asked)).encode()).hexdigest()
        kept = cache_dir("reference") / f"{key[:32]}.json"
        with FileLock(f"{kept}.lock"), closing(host.transport):
            if not kept.exists():
                on_host = replace(model, path=str(bundle.resolve()), cache=f"{home}/cache", backend="cpu", threads=None)
                with (
                    progress.task("reference", len(asked)) as advance,
                    RunnerJob(runner, runner.worker(), timeout_s) as job,
                ):
                    on_host.load(job)
                    answers = answer_all(job, on_host, advance)
                with replacing(kept) as partial:
                    partial.write_bytes(_ANSWERS.dump_json(answers))
            return _ANSWERS.validate_json(kept.read_bytes())


def judge(asked: list[Question], host: list[Answer], device: list[Answer]) -> AnswerCheck:
    probes = [_probe(*each) for each in zip(asked, host, device, strict=True)]
    passed = sum(probe.verdict == "passed" for probe in probes)
    wrong = [probe for probe in probes if probe.verdict in ("failed", "missed")]
    if failed := [probe for probe in wrong if probe.verdict == "failed" or len(wrong) >= passed]:
        first = failed[0]
        reason = (
            f"Wrong answers on {len(wrong)} of {len(probes)} probes. Asked for “{first.expected}”, this computer's "
            f"CPU says {first.host[:80]!r} and the device says {first.device[:80]!r}."
        )
        return AnswerCheck(verdict="failed", reason=reason, probes=probes)
    if passed:
        drift = f"; the answer about “{wrong[0].expected}” drifted" if wrong else ""
        reason = f"{passed} of {len(probes)} probes agree with this computer's CPU{drift}."
        return AnswerCheck(verdict="passed", reason=reason, probes=probes)
    error = next((answer.error for answer in host if answer.error), None)
    why = f"its chat fails there too: {error}" if error else "it gets none of the probes right there either"
    return AnswerCheck(
        verdict="undecided", reason=f"This computer's CPU gives nothing to compare with; {why}", probes=probes
    )


def _probe(question: Question, host: Answer, device: Answer) -> Probe:
    def states(answer: Answer) -> bool:
        return re.search(rf"(?<![a-z\d]){question.expected}(?![a-z\d])", answer.text, re.IGNORECASE) is not None

    verdict: ProbeVerdict = "undecided"
    if device.ending == "error" and host.ending != "error":
        verdict = "failed"
    elif states(device) or (host.text.strip() and device.text == host.text):
        verdict = "passed"
    elif states(host):
        verdict = "failed" if question.copied or not device.text.strip() else "missed"
    return Probe(
        name=question.name,
        expected=question.expected,
        host=host.text or host.error or "",
        device=device.text + (f" [{device.error}]" if device.error else ""),
        verdict=verdict,
    )
