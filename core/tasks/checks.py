"""The checks that a task's reply must pass. They are data, so that the app's plan can carry them."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel

from mobilize.base.data_files import parse_json
from mobilize.base.json_schema import checker
from mobilize.errors import BadInputError
from mobilize.tasks import values
from mobilize.tasks.answers import NO, YES, Labels, Verdict, verdict
from mobilize.tasks.scorer import ReplyText, Scorer

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name}({values.shown(self.arguments)})"


class Said(NamedTuple):
    """A reply without its thought."""

    text: str
    calls: list[Call]
    has_broken_call: bool = False  # its text opens a call that can't be read, or that names no offered tool


class Finding(NamedTuple):
    verdict: Verdict
    difference: str | None = None


@dataclass(frozen=True)
class Context:
    """What the checks of one file share."""

    labels: Labels
    scorer: Scorer | None = None


BROKEN_CALL = "It wrote a call that can't be read, or to a tool that wasn't offered."


def unless(difference: str | None) -> Finding:
    return Finding("wrong", difference) if difference else Finding("correct")


class Check(BaseModel, frozen=True):
    NEEDS_WHOLE_REPLY: ClassVar[bool] = True  # if so, a reply that is empty or cut off is never correct

    def judge(self, said: Said, context: Context) -> Finding:
        raise NotImplementedError


class Words(Check, frozen=True):
    """The reply settles on one of the answers, in any wording."""

    kind: Literal["words"] = "words"
    answers: list[str]
    shown: str  # all the text that the model was shown
    labels: list[str] = []  # the choices, if the row lists them

    def judge(self, said: Said, context: Context) -> Finding:
        if not self.labels:
            return Finding(verdict(said.text, self.answers, self.shown, context.labels))
        bare = values.folded(said.text.strip("*`\"'.!。"))
        if bare in map(values.folded, self.labels):
            return Finding("correct" if bare in map(values.folded, self.answers) else "wrong")
        classes = Labels([label] for label in 2 * self.labels)  # a label that two tasks share is a class
        found = verdict(said.text, self.answers, "", classes)
        if found == "correct" and {*map(values.folded, self.answers)} & (YES | NO):  # those rules know one rival only
            others = {*map(values.folded, self.labels)} - YES - NO
            if any(verdict(said.text, [other], "", classes) != "wrong" for other in others):
                return Finding("unclear")
        return Finding(found)


class Exact(Check, frozen=True):
    kind: Literal["exact"] = "exact"
    answers: list[str]

    def judge(self, said: Said, context: Context) -> Finding:
        return unless(None if said.text in self.answers else f"Expected exactly {values.either(self.answers)}.")


class Pattern(Check, frozen=True):
    kind: Literal["regex"] = "regex"
    answers: list[str]

    def judge(self, said: Said, context: Context) -> Finding:
        found = any(values.has_match(pattern, said.text) for pattern in self.answers)
        return unless(None if found else f"It has no match for {values.either(self.answers)}.")


class Json(Check, frozen=True):
    kind: Literal["json"] = "json"
    answer: Any
    json_schema: dict[str, Any] = {}
    exact: bool = False

    def judge(self, said: Said, context: Context) -> Finding:
        blocks = [] if self.json_schema else _FENCED.findall(said.text)
        try:
            given = parse_json(blocks[0] if len(blocks) == 1 else said.text, "It", advice="")
        except BadInputError as error:
            return unless(str(error).strip())
        return unless(values.Comparer(self.json_schema, self.exact).difference(self.answer, given))


class Calls(Check, frozen=True):
    """The reply makes these calls, in any order, and no others."""

    kind: Literal["calls"] = "calls"
    calls: list[Call]
    parameters: dict[str, dict[str, Any]]  # the schema of each tool that is to be called
    exact: bool = False

    def judge(self, said: Said, context: Context) -> Finding:
        if said.has_broken_call:
            return unless(BROKEN_CALL)
        return unless(difference_in_calls(self.calls, said.calls, self._difference))

    def _difference(self, expected: Call, given: Call) -> str | None:
        schema = self.parameters[expected.name]
        if found := values.Comparer(schema, self.exact).difference(expected.arguments, given.arguments, expected.name):
            return found
        fault = checker(schema)(given.arguments)
        return fault and f"{expected.name}: the arguments don't fit the tool's schema ({fault})."


class Scored(Check, frozen=True):
    kind: Literal["scorer"] = "scorer"
    row: dict[str, Any]
    line: int

    def judge(self, said: Said, context: Context) -> Finding:
        assert context.scorer is not None
        reply = ReplyText(said.text)
        reply.calls = [call._asdict() for call in said.calls]
        is_right, reason = context.scorer.score(reply, self.row, self.line)
        return Finding("correct") if is_right else Finding("wrong", reason)


def difference_in_calls(expected: list[Call], given: list[Call], differ: values.Differ[Call]) -> str | None:
    """Pairs the calls off in any order, and says what is left over. `differ` compares two calls of one tool."""
    missing, spare = values.unpaired(expected, given, lambda a, b: a.name == b.name and not differ(a, b))
    if near := next(((a, b) for a in missing for b in spare if a.name == b.name), None):
        return differ(*near)
    if missing and spare:
        return f"Expected a call to {missing[0].name}, and got {spare[0]}."
    return f"It didn't call {missing[0]}." if missing else f"Unexpected call: {spare[0]}." if spare else None
