"""Whether a device and backend answer as this computer's CPU does.

A correct GPU graph rounds differently from the CPU, so its wording can differ and the texts can't be compared whole.
Each question has one expected fact. Rounding can make a small model lose a fact that it has to recall, so that is
tolerated as long as more probes pass than miss. Wrong digits, an empty reply and an error always fail.
"""

import hashlib
import re
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from mobilize.base.files import cache_dir
from mobilize.bundle.reader import Bundle
from mobilize.chat.messages import for_runtime
from mobilize.device.benchmarking.asking import Request, ask
from mobilize.device.results.files import write_file
from mobilize.device.results.result import Answer, AnswerCheck, Probe, ProbeVerdict
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import RunnerJob
from mobilize.device.targets.computer import Computer
from mobilize.progress import Progress
from mobilize.tasks.task_file import Task

REPLY_TOKENS = 32
LONG_TEXT_CHARACTERS = 2400  # about 500 tokens, which is several prefill chunks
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


def own_request(bundle: Bundle, text: str, max_tokens: int = 0, think: bool = False, limit_s: float = 0) -> Request:
    """The request for one of the benchmark's own questions. Thinking is sampled, because greedy thoughts loop."""
    may_have_switch = bundle.metadata.supports_thinking or not bundle.manifest
    temperature = None if think else 0
    return Request(
        Task([for_runtime(text)], checks=[]), think if may_have_switch else None, temperature, max_tokens, limit_s
    )


def host_answers(
    bundle: Bundle, context: int | None, sha256: str, timeout_s: float, progress: Progress, interrupted: threading.Event
) -> list[Answer]:
    """The answers of this computer's CPU. They are cached, because a farm needs them for every phone."""
    requests = [own_request(bundle, question.prompt, REPLY_TOKENS) for question in questions(context)]
    with tempfile.TemporaryDirectory(dir=cache_dir("reference")) as home:
        host = Computer(Path(home))
        host.transport.interrupted = interrupted
        runner = host.install(progress)
        key = hashlib.sha256(repr((sha256, runner.runtime.sha256, context, requests)).encode()).hexdigest()
        cached = cache_dir("reference") / f"{key[:32]}.json"
        with FileLock(f"{cached}.lock"), closing(host.transport):
            with suppress(FileNotFoundError, ValidationError):
                return _ANSWERS.validate_json(cached.read_bytes())
            placed = host.place(bundle.path, sha256, progress)
            engine = DeviceEngine(bundle, placed.path, "cpu", None, context)
            answers = []
            with (
                progress.task("reference", len(requests)) as advance,
                host.weight_cache(bundle, placed, "cpu", context) as cache,
                RunnerJob(runner, runner.worker(), timeout_s) as job,
            ):
                with cache.loading() as folder:
                    engine.load(job, folder)
                for each in requests:
                    answers.append(ask(engine, each).answer)
                    advance(1)
            if not any(answer.ending == "error" for answer in answers):  # an error may not come again
                write_file(cached, _ANSWERS.dump_json(answers))
            return answers


def without_reference(why: str | None) -> AnswerCheck | None:
    """The outcome of a check for which this computer has no answers. None if there is no such reason."""
    reason = f"This computer gave no answers to compare with. {why}"
    return AnswerCheck(verdict="undecided", reason=reason) if why else None


def judge(asked: list[Question], host: list[Answer], device: list[Answer]) -> AnswerCheck:
    """Compare the device's answers with this computer's, by the rules at the top of this module."""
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
        missed = f"; the device left out “{wrong[0].expected}”" if wrong else ""
        reason = f"{passed} of {len(probes)} probes agree with this computer's CPU{missed}."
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
    elif states(device) or (host.text.strip() and device.text.strip() == host.text.strip()):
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
