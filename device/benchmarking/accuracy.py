"""A file of tasks in a benchmark. They are asked and judged as in `mobilize eval`."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from mobilize.bundle.reader import Bundle
from mobilize.chat.conversation import RefusedError
from mobilize.device.benchmarking.reader import JobReader
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.result import Accuracy, TaskReply, TaskSetup
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import Progress
from mobilize.runtime import Engine
from mobilize.tasks.answers import SCORING
from mobilize.tasks.checks import Words
from mobilize.tasks.scorer import Scorer
from mobilize.tasks.scoring import cut_off_notes, judge, require_readable_calls
from mobilize.tasks.task_file import Task, read_tasks

KEPT_CHARACTERS = 300  # of a reply's end, where its answer is


class Tasks(NamedTuple):
    by_line: Mapping[int, Task] = {}
    scorer: Scorer | None = None


def planned(settings: BenchSettings, bundles: Iterable[Bundle], progress: Progress) -> tuple[Tasks, TaskSetup | None]:
    """Read the file of tasks, and describe how they will be asked."""
    if settings.tasks is None:
        return Tasks(), None
    tasks = read_tasks(settings.tasks, progress, bool(settings.tasks_scorer))
    scorer = Scorer(settings.tasks_scorer) if settings.tasks_scorer else None
    for bundle in bundles:
        if settings.tasks_think and bundle.manifest and not bundle.metadata.supports_thinking:
            raise BadInputError(f"{bundle.path} has no thinking switch. Leave out --tasks-think.")
    content = json.dumps([_content(task) for task in tasks.values()], sort_keys=True)
    return Tasks(tasks, scorer), TaskSetup(
        sha256=hashlib.sha256(content.encode()).hexdigest(),
        think=settings.tasks_think,
        max_tokens=settings.tasks_max_tokens,
        temperature=settings.tasks_temperature,
        scorer=scorer.sha256 if scorer else None,
    )


def _content(task: Task) -> tuple[Any, ...]:
    """What a task's hash covers. Another line ending or a comment doesn't change it."""
    match task.checks:
        case [Words(answers=answers, labels=[])]:  # as in stored baselines
            return task.chat, answers
    return task.chat, task.tools, task.json_schema, [check.model_dump(exclude={"line"}) for check in task.checks]


def require_shown(bundle: Bundle, tasks: Tasks, progress: Progress) -> None:
    """Refuse a task if the bundle's chat template would leave out one of its messages or tools.

    The app would notice that only after the rest of its benchmark, so this computer checks it beforehand.
    """
    if not (doubtful := {line: task for line, task in tasks.by_line.items() if task.chat[1:] or task.tools}):
        return
    try:
        with progress.task("check tasks"), Engine(bundle) as engine:
            for line, task in doubtful.items():
                try:
                    engine.chat(task.chat, tools=task.tools).close()
                    require_readable_calls(bundle, task)
                except BadInputError as error:
                    raise BadInputError(f"The task on line {line} can't be asked. {error}") from error
    except PlatformError as error:
        progress.note(f"Nothing has checked that the model sees every message of the tasks. {error}")


def score_latest(reader: JobReader) -> None:
    """Judge each reply at once, so that a fault in the user's function shows early. The last gives the accuracy."""
    case, result = reader.case, reader.result
    if case.setup.tasks and case.setup.tasks.scorer and not case.scorer:
        result.warnings += ["A function of the suite judges the tasks, so give --suite."] * reader.has_all_replies
        return
    line = next(itertools.islice(case.checks, len(reader.replies) - 1, None))
    answer, heard = reader.replies[-1]
    if answer.ending == "error" and not heard.fault:
        raise RefusedError(f"LiteRT-LM can't answer the task on line {line}", answer.error or "")
    heard.seconds = answer.seconds if heard.chunks or not heard.cut else None
    try:
        reader.judged.append((judge(line, heard, case.checks[line], case.context, case.call_opening), heard.cut))
    except BadInputError as error:  # As a PlatformError, it ends only this result, which keeps its speeds.
        raise PlatformError(f"The tasks can't be judged. {error}") from error
    if reader.has_all_replies:
        kept = [TaskReply.model_validate(asdict(r) | {"text": r.text[-KEPT_CHARACTERS:]}) for r, _ in reader.judged]
        result.accuracy = Accuracy(replies=kept, scoring=SCORING)
        result.warnings += cut_off_notes(reader.judged, "--tasks-max-tokens")
        if case.setup.tasks and case.setup.tasks.think is False and any(r.thought != "none" for r, _ in reader.judged):
            result.warnings.append("The model thought during the tasks, though its thinking was switched off.")
