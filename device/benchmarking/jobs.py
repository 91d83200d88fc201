"""The jobs of a benchmark. JOBS, at the end, lists each with how to plan its actions and how to read its replies.

shell.py carries the actions out through a live link, and in_app/ has the app do so. A job in JOBS runs in both.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mobilize.base.real_prompts import built_in_prompts
from mobilize.bundle.reader import Bundle
from mobilize.device.benchmarking import accuracy, answer_check, energy, real_prompts
from mobilize.device.benchmarking.answer_check import REPLY_TOKENS, own_request
from mobilize.device.benchmarking.asking import Request
from mobilize.device.benchmarking.case import Action, Case, Job
from mobilize.device.benchmarking.meter import Source
from mobilize.device.benchmarking.reader import JobReader
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.benchmarking.timekeeper import Timekeeper
from mobilize.device.results.result import STANDARD_PROMPT, Result, Thinking
from mobilize.errors import PlatformError
from mobilize.progress import Progress
from mobilize.tasks.scoring import THOUGHT_START, call_opening

WARM_UP_TOKENS = 16
THINKING_PROMPTS = (
    "A train leaves at 9:40 and the trip takes 2 hours and 35 minutes. When does it arrive?",
    "I have 3 boxes of 12 eggs and use 7 eggs a week. For how many whole weeks do they last?",
    "Write a Python function that tells whether a string is a palindrome.",
    "Anna is taller than Ben, and Carl is shorter than Ben. Who is the shortest?",
    "Write a two-sentence message that tells my neighbour that her parcel is with me.",
)


Planned = list[list[Action]]  # for each process that is needed, its actions between the load and the quit
Screen = Callable[[Result], None]  # is shown a result as it grows, and raises DroppedError to measure no more of it


class DroppedError(Exception):
    """A candidate can't be the one to ship. The result's `figures` show why."""


class Planner(NamedTuple):
    """What a case's jobs are planned from. Setting `interrupted` stops the model that answers on this computer."""

    bundle: Bundle
    tasks: accuracy.Tasks
    settings: BenchSettings
    progress: Progress
    interrupted: threading.Event
    on_this_computer: bool = False
    meter: Source | None = None  # what measures the energy, if it is to be measured
    screen: Screen = lambda result: None


class Kind(NamedTuple):
    label: str  # of the job's progress bar and of its questions on the timeline
    plan: Callable[[Case, Planner], Planned]  # also puts into the case whatever `read` will need
    read: Callable[[JobReader], None] = lambda reader: None  # adds the job's own figures, after each reply
    uses_library: bool = False  # in an app
    starts_cool: bool = False


def add_jobs(case: Case, planner: Planner) -> Case:
    case.think_budget_s = planner.settings.think_budget
    for name, kind in JOBS.items():
        for actions in kind.plan(case, planner):
            load = Action(name="load", cool_first=kind.starts_cool)
            job = Job(name=name, actions=[load, *actions, Action(name="quit")])
            job.uses_library = kind.uses_library and case.in_app
            # In an app, the window counts as GPU memory too, so a model on the CPU would seem to use some.
            job.actions[-1].graphics_first = bool(job.runs) and (case.setup.backend == "gpu" or not case.in_app)
            case.jobs.append(job)
    return case


def reader_of(job: Job, case: Case, clock: Timekeeper) -> JobReader:
    kind = JOBS[job.name]
    return JobReader(job, case, clock, kind.label, kind.read)


def _question(request: Request, text: str = "", timed: bool = False) -> Action:
    return Action(name="ask", request=request, question=text, cool_first=timed, may_fail=True)


def _plan_check(case: Case, planner: Planner) -> Planned:
    bundle, settings, context = planner.bundle, planner.settings, case.setup.context
    is_the_reference = planner.on_this_computer and case.setup.backend == "cpu"
    if is_the_reference or not settings.check:
        return []
    try:
        case.answers = answer_check.host_answers(
            bundle, context, case.model.sha256, settings.timeout, planner.progress, planner.interrupted
        )
    except PlatformError as error:
        case.unchecked = str(error)
        return []
    case.questions = answer_check.questions(context)
    return [[_question(own_request(bundle, each.prompt, REPLY_TOKENS), each.prompt) for each in case.questions]]


def _read_check(reader: JobReader) -> None:
    if reader.has_all_replies:
        reader.result.check = answer_check.judge(reader.case.questions, reader.case.answers, reader.answers)


def _plan_runs(case: Case, planner: Planner) -> Planned:
    """An untimed warm-up comes first, to page the weights in and to compile a GPU's programs."""
    prompts, settings = case.setup.prompts, planner.settings
    actions = [Action(name="warm-up", prompt=min(WARM_UP_TOKENS, prompts[0]))]
    actions += [Action(name="run", prompt=n, cool_first=True) for n in prompts for _ in range(settings.repeats)]
    if settings.sustain:
        actions.append(Action(name="sustain", prompt=prompts[0], cool_first=True, repeat_s=settings.sustain))
    return [actions]


def _plan_real_prompts(case: Case, planner: Planner) -> Planned:
    request = partial(real_prompts.request, planner.bundle)
    prompts = built_in_prompts(planner.settings.real_prompts(planner.bundle.guesses))
    if not prompts:
        return []
    case.prompt_kinds = list(prompts.values())
    warm_up = Action(name="warm-up", request=request(real_prompts.WARM_UP, WARM_UP_TOKENS), may_fail=True)
    return [[warm_up, *(_question(request(text), text, timed=True) for text in prompts)]]


def _read_real_prompts(reader: JobReader) -> None:
    result, step, clock = reader.result, reader.reply_step, reader.clock
    kind = reader.case.prompt_kinds[len(reader.replies) - 1]
    throttled = clock.was_throttled(clock.seconds(step[0]), clock.seconds(step[-1]))
    result.real_prompts.append(real_prompts.read(kind, reader.answers[-1], step, throttled))
    if reader.has_all_replies:
        result.warnings += real_prompts.warnings(result.real_prompts)


def _plan_energy(case: Case, planner: Planner) -> Planned:
    """A process decodes the same number of tokens in every run, so each of the two trials needs its own."""
    if not planner.meter:
        return []
    seconds = planner.settings.energy or energy.SECONDS[planner.meter]
    short = min(WARM_UP_TOKENS, case.setup.prompts[0])
    return [
        [
            Action(name="warm-up", prompt=short),
            Action(name="rest", lasts_s=seconds, cool_first=True),
            Action(name="drain", lasts_s=seconds, prompt=prompt, decode_tokens=tokens),
        ]
        for prompt, tokens in (
            (min(STANDARD_PROMPT, planner.settings.room(case.setup.context)), 1),
            (short, case.setup.decode_tokens),
        )
    ]


def _plan_thinking(case: Case, planner: Planner) -> Planned:
    if not planner.settings.think:
        return []
    request = partial(own_request, planner.bundle, think=True, limit_s=case.think_budget_s)
    return [[_question(request(text), text, timed=True) for text in THINKING_PROMPTS]]


def _read_thinking(reader: JobReader) -> None:
    result = reader.result
    answers = reader.answers
    last = reader.answers[-1]
    if last.seconds > reader.case.think_budget_s:
        last.ending, last.error = "out of time", None
    if not last.thought and THOUGHT_START in last.text:
        last.thought, _, last.text = last.text.partition(THOUGHT_START)[2].partition("</think>")
    result.thinking = Thinking(budget_s=reader.case.think_budget_s, answers=answers)
    if reader.has_all_replies:
        if error := next((answer.error for answer in answers if answer.ending == "error"), None):
            result.warnings.append(f"A question with thinking on ended in an error: {error}")
        elif not any(answer.thought for answer in answers):
            result.warnings.append("No reply held a thought, so this model may have no thinking mode.")


def _plan_warm_loads(case: Case, planner: Planner) -> Planned:
    """Every job after the cold load begins with a warm load. These bring their number up to --repeats."""
    return [[] for _ in range(planner.settings.repeats - len(case.jobs[1:]))]


def _plan_tasks(case: Case, planner: Planner) -> Planned:
    if not (setup := case.setup.tasks):
        return []
    tasks, case.scorer = planner.tasks
    case.checks = {line: task.checks for line, task in tasks.items()}
    case.call_opening = call_opening(planner.bundle)
    manner = setup.think, setup.temperature, setup.max_tokens
    return [[_question(Request(task, *manner, name=f"The task on line {n}")) for n, task in tasks.items()]]


# In the order that they run. The tasks come last, because they can heat the phone for an hour.
JOBS = {
    "cold load": Kind("cold load", lambda case, planner: [[]], starts_cool=True),
    "check of answers": Kind("check", _plan_check, _read_check),
    "timed runs": Kind("speed", _plan_runs),
    "real prompts": Kind("real prompts", _plan_real_prompts, _read_real_prompts),
    "energy": Kind("energy", _plan_energy),
    "questions with thinking": Kind("think", _plan_thinking, _read_thinking),
    "warm load": Kind("warm load", _plan_warm_loads),
    "tasks": Kind("tasks", _plan_tasks, accuracy.score_latest, uses_library=True, starts_cool=True),
}
