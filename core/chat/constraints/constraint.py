"""The two kinds of constraint: a JSON Schema and a regular expression.

LLGuidance, inside LiteRT-LM, masks the tokens as the model writes. It can't express everything, so the finished answer
is checked too.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from mobilize.base.json_schema import checker, require_schema
from mobilize.base.patterns import matches, pieces_of, unusable
from mobilize.chat.constraints.grammar import Detail, Grammar
from mobilize.chat.workarounds.spelling import InexpressibleError, Spelling
from mobilize.errors import BadInputError

_CONTROL = re.compile(r"[\x00-\x1f]")


class Constraint(ABC):
    @staticmethod
    def of(json_schema: Mapping[str, Any] | None, regex: str | None) -> "Constraint | None":
        if json_schema is not None and regex is not None:
            raise BadInputError("A reply can be held to a JSON Schema or to a regular expression. Give only one.")
        return _Schema(json_schema) if json_schema is not None else None if regex is None else _Pattern(regex)

    @abstractmethod
    def grammars(self, spelling: Spelling, stop: str) -> Iterator[tuple[Literal["regex", "json"], str]]:
        """Yields grammars for the runtime, best first, in case it refuses one. `stop` is the stop token's text."""

    @abstractmethod
    def is_finished(self, text: str) -> bool:
        """Whether the grammar lets a reply end after this text."""

    @abstractmethod
    def fault(self, text: str) -> str | None:
        """Why an answer breaks the constraint, or None if it doesn't."""

    def cleaned(self, text: str) -> str:
        """A piece of the answer as the caller gets it."""
        return text


class _Pattern(Constraint):
    def __init__(self, pattern: str) -> None:
        self._source = pattern
        self._pieces = pieces_of(pattern)

    def grammars(self, spelling: Spelling, stop: str) -> Iterator[tuple[Literal["regex"], str]]:
        try:
            yield "regex", spelling.pattern(self._pieces, in_json=False)
        except InexpressibleError as error:
            raise unusable(self._source, str(error)) from error

    def is_finished(self, text: str) -> bool:
        return matches(self._source, text, whole=True)

    def fault(self, text: str) -> str | None:
        return None if self.is_finished(text) else "it doesn't match"


class _Schema(Constraint):
    def __init__(self, schema: Mapping[str, Any]) -> None:
        require_schema(schema, "The JSON Schema")
        self._schema = schema
        self._check = checker(schema, formats=True)

    def grammars(self, spelling: Spelling, stop: str) -> Iterator[tuple[Literal["json"], str]]:
        try:
            yield from (("json", Grammar(self._schema, spelling, stop, detail).text()) for detail in get_args(Detail))
        except RecursionError as error:
            raise BadInputError("The JSON Schema's references nest too deeply. Flatten it.") from error

    def is_finished(self, text: str) -> bool:
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return False
        return True

    def fault(self, text: str) -> str | None:
        return self._check(json.loads(text)) if self.is_finished(text) else "it isn't whole JSON"

    def cleaned(self, text: str) -> str:
        """Escapes the control characters that LLGuidance lets through. They can only be inside a string."""
        return _CONTROL.sub(lambda match: json.dumps(match[0])[1:-1], text)
