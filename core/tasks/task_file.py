"""Reading a file of tasks. A row with an unused key that could be a part of its question is refused."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StringConstraints

from mobilize.base.data_files import Entry, lower_keys, parse_json, read_objects
from mobilize.base.json_schema import checker, unwrapped
from mobilize.base.validation import NEAR_MISS, AnyCase, suggestion, validate
from mobilize.chat.calls.tools import callable_tools
from mobilize.chat.messages import Message, read_history
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress
from mobilize.tasks import bfcl, values
from mobilize.tasks.checks import Call, Calls, Exact, Json, Pattern, Scored, Words

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
AnyCheck = Annotated[
    Words | Exact | Pattern | Json | Calls | Scored | bfcl.Relevance | bfcl.Accepted, Field(discriminator="kind")
]

MAX_LABEL_CHARACTERS = 64
_FOR_THE_RUN = {"think": "--think", "temperature": "--temperature", "max_tokens": "--max-tokens"}
# Keys that only describe a task in public data sets, and keys that belong to the question even if they hold one word.
_DESCRIBING = frozenset(
    "id idx index uid uuid unique_id task_id name title category subcategory subject topic domain type level "  # noqa: SIM905
    "difficulty source dataset split url license language lang tags meta metadata note notes comment solution "
    "explanation rationale".split()
)
_ASKING = frozenset(
    "a b c d e f g h choices options context passage document text input instruction hint prefix suffix history "  # noqa: SIM905
    "examples functions tool_choice image audio stop seed top_p top_k max_new_tokens enable_thinking".split()
)


@dataclass(frozen=True)
class Task:
    chat: list[Message]  # the last message is the question
    checks: list[AnyCheck]
    tools: Sequence[Message] = ()
    json_schema: dict[str, Any] | None = None


def read_tasks(path: Path, progress: Progress = SILENT, has_scorer: bool = False) -> dict[int, Task]:
    """Reads a JSON Lines file of tasks, keyed by line number."""
    tasks = {}
    unseen = set[str]()
    truths = bfcl.Truths(path)
    for line, fields in read_objects(path):
        where = f"{path}, line {line}"
        if bfcl.is_row(fields) and not bfcl.is_single_turn(fields):
            raise BadInputError(f"{where}: this task of BFCL runs tools over several turns. Give a single-turn file.")
        row = validate(bfcl.Row if bfcl.is_row(fields) else _Row, fields, where)
        try:
            if isinstance(row, bfcl.Row):
                tasks[line] = Task(_asked(read_history(row.question[0])), [truths.check(row)], row.tools)
            elif isinstance(row, _Row):
                tasks[line] = row.task(Scored(row=fields, line=line) if has_scorer else None)
                unseen.update(row.unknown)
        except BadInputError as error:
            raise BadInputError(f"{where}: {error}" + "." * (not str(error).endswith((".", "?")))) from error
    if unseen:
        progress.note(f"{path} has keys that the model doesn't see: {', '.join(sorted(unseen)[:20])}.")
    if has_scorer and not any(isinstance(check, Scored) for task in tasks.values() for check in task.checks):
        raise BadInputError(
            f"Every task of {path} says how it is judged, so the scorer would judge none. Leave it out."
        )
    return tasks


def _asked(chat: list[Message]) -> list[Message]:
    if not chat:
        raise BadInputError("`prompt` is missing. Add it, or `messages`")
    if (role := chat[-1]["role"]) not in ("user", "tool", "system"):
        raise BadInputError(f"the last of `messages` has the role `{role}`. End with the user's question")
    return chat


def _texts(value: Any) -> list[Any]:
    def text(answer: Any) -> Any:
        if isinstance(answer, float) and not math.isfinite(answer):
            return None  # pandas writes NaN for an empty cell
        if isinstance(answer, int | float):
            return str(answer).lower() if isinstance(answer, bool) else f"{Decimal(str(answer)):f}"
        return answer

    return [text(answer) for answer in (value if isinstance(value, list) else [value])]


def _final_answers(value: Any) -> list[Any]:
    """GSM8K puts its answer after a worked solution and `####`."""
    return [answer.rpartition("####")[2] if isinstance(answer, str) else answer for answer in _texts(value)]


def _bare_call(call: Any) -> Any:
    """A call in OpenAI's form has its name and arguments under `function`, and the arguments may be JSON text."""
    call = lower_keys(call.get("function", call)) if isinstance(call, dict) else call
    if isinstance(call, dict) and isinstance(call.get("arguments"), str):
        try:
            return call | {"arguments": parse_json(call["arguments"] or "{}", "The text of `arguments`")}
        except BadInputError as error:
            raise ValueError(str(error)) from error
    return call


class _Answers(BaseModel):
    answer: list[Text] = Field(min_length=1)


class _Call(BaseModel, extra="forbid"):
    name: str
    arguments: dict[str, Any] = {}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


class _Row(Entry, extra="allow"):
    UNGUESSED = ("match", "labels", "calls", "tools")

    version: Literal[1] = 1
    system: str = Field("", validation_alias=AliasChoices("system", "system_prompt"))
    messages: list[Annotated[dict[str, Any], BeforeValidator(lower_keys)]] = Field(default_factory=list)
    prompt: Text | None = Field(None, validation_alias=AliasChoices("prompt", "question"))
    tools: Annotated[list[Any], BeforeValidator(_listed)] = Field(default_factory=list)
    response_format: dict[str, Any] | None = None
    answer: Any = Field(None, validation_alias=AliasChoices("answer", "expected"))
    calls: Annotated[list[Annotated[_Call, BeforeValidator(_bare_call)]], BeforeValidator(_listed)] | None = Field(
        None, validation_alias=AliasChoices("calls", "tool_calls")
    )
    match: Annotated[Literal["exact", "regex"], AnyCase] | None = None
    labels: Annotated[list[Text], BeforeValidator(_texts), Field(min_length=2)] | None = None

    @property
    def unknown(self) -> dict[str, Any]:
        """The keys that aren't used and that have a value, without those that are known only to describe a task."""
        extra = {key: value for key, value in (self.model_extra or {}).items() if value not in ("", [], {})}
        if isinstance(extra.get("question"), str) and extra["question"].strip() in (self.prompt or ""):
            del extra["question"]  # the prompt was made from it
        first, second = (
            [str(a).strip() for a in _final_answers(each)] for each in (self.answer, extra.get("expected"))
        )
        if first == second:
            extra.pop("expected", None)
        return {key: value for key, value in extra.items() if key not in _DESCRIBING and not key.startswith("_")}

    def task(self, scored: Scored | None) -> Task:
        """`scored` is the check by the user's function. It judges a row that doesn't say how it is to be judged."""
        scored = None if self.match or self.labels or self.calls is not None else scored
        self._require_all_used(is_scored=scored is not None)
        system = [{"role": "system", "content": self.system}] if self.system.strip() else []
        chat = _asked(read_history([*system, *self.messages, *filter(None, [self.prompt])]))
        if chat[-1]["role"] == "system":
            raise BadInputError("`prompt` is missing. Add it, or end `messages` with the user's question")
        if system and chat[1]["role"] == "system":
            raise BadInputError("`system` and `messages` both have a system message. Keep one")
        tools, schema = callable_tools(self.tools), self._schema()
        judges_calls = scored and self.answer is None
        checks: list[AnyCheck] = [self._calls(tools, schema)] if (tools or self.calls) and not judges_calls else []
        if scored:
            checks.append(scored)
        elif self.answer is not None:
            checks.append(self._answer(chat, schema))
        elif self.calls is None or not tools or self.labels or self.match == "regex":
            or_calls = ", or the `calls` that are expected, which may be []" * bool(tools and self.calls is None)
            raise BadInputError(f"`answer` is missing. Add it{or_calls}")
        return Task(chat, checks, tools, schema)

    def _require_all_used(self, is_scored: bool) -> None:
        for key, value in self.unknown.items():
            if key in _FOR_THE_RUN:
                raise BadInputError(f"`{key}` can't be set for one task. Remove it, and give {_FOR_THE_RUN[key]}")
            if key in ("question", "expected", "system_prompt", "tool_calls"):
                raise BadInputError(f"`{key}` is another name for a key that this task has too. Keep one")
            is_setting = isinstance(value, list) or str(value).lower() in ("exact", "regex")
            if is_setting and (near := suggestion(key, self.UNGUESSED, NEAR_MISS)):
                raise BadInputError(f"unknown key `{key}`.{near}")
            if key in _ASKING or not (is_scored or _is_label(value)):
                raise BadInputError(
                    f"the model would never see `{key}`. If it is a part of the question, put it in `prompt`, "
                    f"`system` or `messages`. If not, remove it or rename it `_{key}`"
                )

    def _schema(self) -> dict[str, Any] | None:
        if self.response_format in (None, {"type": "text"}):
            return None
        if self.response_format == {"type": "json_object"}:
            return {"type": "object"}
        return unwrapped(self.response_format, "`response_format`")

    def _calls(self, tools: Sequence[Message], schema: dict[str, Any] | None) -> Calls:
        offered = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        calls = [Call(call.name, call.arguments) for call in self.calls or ()]
        if calls and schema is not None:
            raise BadInputError("a reply that is held to `response_format` can't make `calls`. Keep one")
        for name, arguments in calls:
            if name not in offered:
                raise BadInputError(f"`calls` has `{name}`, which is not among its `tools`.{suggestion(name, offered)}")
            _require_possible(arguments, offered[name], f"the call to `{name}` doesn't fit that tool's schema")
        return Calls(calls=calls, parameters={name: offered[name] for name, _ in calls}, exact=self.match == "exact")

    def _answer(self, chat: Sequence[Message], schema: dict[str, Any] | None) -> AnyCheck:
        is_json = schema is not None or any(isinstance(each, dict) for each in _texts(self.answer))
        if self.labels and (is_json or self.match):
            raise BadInputError("`labels` is for an answer in words, without `match` or `response_format`. Keep one")
        if self.match == "regex":
            patterns = _checked(_texts(self.answer))
            for pattern in patterns:
                values.require_pattern(pattern)
            return Pattern(answers=patterns)
        if is_json:
            _require_possible(self.answer, schema or {}, "`answer` doesn't fit `response_format`")
            return Json(answer=self.answer, json_schema=schema or {}, exact=self.match == "exact")
        if self.match:
            return Exact(answers=_checked(_texts(self.answer)))
        answers = _checked(_final_answers(self.answer))
        if self.labels and not set(map(values.folded, answers)) <= set(map(values.folded, self.labels)):
            raise BadInputError(f"`answer` is {values.either(answers)}, which is not among its `labels`. Add it there")
        return Words(answers=answers, shown=_shown(chat), labels=self.labels or [])


def _checked(answers: list[Any]) -> list[str]:
    try:
        return _Answers(answer=answers).answer
    except ValueError as error:
        raise BadInputError(
            f"`answer` is {values.shown(answers)}. Give a text or a number, or a list of them"
        ) from error


def _require_possible(expected: Any, schema: dict[str, Any], problem: str) -> None:
    """Refuse an expected value that no reply could match."""
    if not list(values.markers_in(expected)) and (fault := checker(schema)(expected)):
        raise BadInputError(f"{problem} ({fault}), so no reply could be right. Fix one of them")


def _shown(chat: Sequence[Message]) -> str:
    contents = (message.get("content") for message in chat)
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _is_label(value: Any) -> bool:
    """Whether a value is a number or one word, such as an id, and so unlikely to be a part of the question."""
    text = str(value)
    is_word = text.isascii() and len(text.split()) <= 1  # Chinese has no spaces, so it may be a whole sentence
    return is_word and len(text) <= MAX_LABEL_CHARACTERS and not isinstance(value, list | dict)
