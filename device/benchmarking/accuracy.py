"""A file of tasks in a benchmark. They are asked and judged as in `mobilize eval`."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence

from mobilize.bundle.reader import Bundle
from mobilize.device.benchmarking.asking import Reply
from mobilize.device.benchmarking.case import Case
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.result import Accuracy, Result, TaskReply, TaskSetup
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import Progress
from mobilize.runtime import Engine
from mobilize.tasks.answers import SCORING, Labels
from mobilize.tasks.scoring import Cut, cut_off_notes, judge
from mobilize.tasks.task_file import Task, read_tasks

KEPT_CHARACTERS = 300  # of a reply's end, where its answer is

Tasks = Mapping[int, Task]  # by their lines


def planned(settings: BenchSettings, bundles: Iterable[Bundle], progress: Progress) -> tuple[Tasks, TaskSetup | None]:
    """Read the file of tasks, and describe how they will be asked.

    The setup's hash covers only the questions and answers, so another line ending or a comment doesn't change it.
    """
    if settings.tasks is None:
        return {}, None
    tasks = read_tasks(settings.tasks, progress)
    for bundle in bundles:
        if settings.tasks_think and bundle.manifest and not bundle.metadata.supports_thinking:
            raise BadInputError(f"{bundle.path} has no thinking switch. Leave out --tasks-think.")
    content = json.dumps([(task.chat, task.answer) for task in tasks.values()], sort_keys=True)
    return tasks, TaskSetup(
        sha256=hashlib.sha256(content.encode()).hexdigest(),
        think=settings.tasks_think,
        max_tokens=settings.tasks_max_tokens,
        temperature=settings.tasks_temperature,
    )


def require_shown(bundle: Bundle, tasks: Tasks, progress: Progress) -> None:
    """Refuse a task if the bundle's chat template would leave out one of its messages.

    The app would notice that only after the rest of its benchmark, so this computer checks it beforehand.
    """
    if not (doubtful := {line: task.chat for line, task in tasks.items() if task.chat[1:]}):
        return
    try:
        with progress.task("check tasks"), Engine(bundle) as engine:
            for line, chat in doubtful.items():
                try:
                    engine.chat(chat).close()
                except BadInputError as error:
                    raise BadInputError(f"The task on line {line} can't be asked. {error}") from error
    except PlatformError as error:
        progress.note(f"Nothing has checked that the model sees every message of the tasks. {error}")


def score(case: Case, replies: Sequence[Reply], result: Result) -> None:
    """Judge the replies to all of a case's tasks, and put the accuracy and its warnings in the result."""
    labels = Labels(case.expected.values())
    judged = []
    for (line, expected), reply in zip(case.expected.items(), replies, strict=True):
        answer = reply.answer
        cut: Cut = "context full" if answer.ending == "context full" else "max_tokens" if reply.at_max_tokens else None
        judged.append((judge(line, answer.thought, answer.text, expected, case.shown.get(line, ""), labels, cut), cut))
    kept = [TaskReply(line=r.line, outcome=r.outcome, text=r.text[-KEPT_CHARACTERS:]) for r, _ in judged]
    result.accuracy = Accuracy(replies=kept, scoring=SCORING)
    result.warnings += cut_off_notes(judged, "--tasks-max-tokens")
    if result.setup.tasks and result.setup.tasks.think is False and any(r.thought != "none" for r, _ in judged):
        result.warnings.append("The model thought during the tasks, though its thinking was switched off.")
