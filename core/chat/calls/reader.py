"""Reading one block of tool calls, in any `CallFormat`. A block is read whole or not at all."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mobilize.bundle.call_format import CallFormat
from mobilize.chat.calls.argument_types import PlainText, typed_arguments
from mobilize.chat.calls.literals import Cursor, MismatchError, read_value, table

Call = tuple[str, dict[str, Any]]  # the tool's name, and the arguments
Schemas = Mapping[str, Any]  # each offered tool's `parameters`, by its name

_OBJECT_KEYS = ("name", "arguments", "parameters", "id", "type")
_PLAIN_KEY = re.compile(r"[^<>\"'\n]*")


class CallReader(Cursor):
    """Reads the block at the start of a text. It raises `MismatchError` or `UnfinishedError`, as a `Cursor` does."""

    def __init__(self, text: str, whole: bool, calls: CallFormat, schemas: Schemas) -> None:
        super().__init__(text, whole, calls.layout.quote)
        self.format, self.layout, self.schemas = calls, calls.layout, schemas

    def block(self) -> list[Call]:
        """Reads the block, and returns its calls. `place` is then the block's length."""
        self.place = len(self.format.start)
        self._skip_fillers()
        in_list = self.take("[")
        calls = [self._call()]
        while in_list and not self._closed_by("]"):
            calls.append(self._call())
        if self.format.end or not self.format.opening:
            while not self._has_ended():
                calls.append(self._call())
        return calls

    def _closed_by(self, closing: str) -> bool:
        self._skip_fillers()
        return self.take(closing)

    def _has_ended(self) -> bool:
        """Whether the block ends here. Models may omit the end marker before they stop, or before the next block."""
        self._skip_fillers()
        if self.at_end():
            self.place = len(self.text)
            return True
        return bool(self.format.end) and (self.take(self.format.end) or self.sees(self.format.start) is not None)

    def _skip_fillers(self) -> None:
        while any(map(self.take, self.layout.fillers)):
            pass

    def _call(self) -> Call:
        layout = self.layout
        if layout.object:
            name, arguments = self._object()
        else:
            self.expect(layout.before_name)
            name = self._name()
            plain = bool(layout.after_value)
            arguments = table(self._plain_pairs() if plain else self.pairs(layout.after_key, layout.after_arguments))
        if name not in self.schemas:
            raise MismatchError
        return name, typed_arguments(arguments, self.schemas[name])

    def _object(self) -> Call:
        self.expect("{")
        fields = table(map(_require_object_key, self.pairs(":", "}")))
        name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters"))
        if isinstance(arguments, str):  # as in OpenAI's API, from which training data is made
            arguments = read_value(arguments.strip() or "{}")
        if not (isinstance(name, str) and isinstance(arguments, dict | None)):
            raise MismatchError
        given = fields.keys() & {"arguments", "parameters"}
        # With no arguments, an `id` or a `type` may be one that the model put beside the name.
        if len(given) > 1 or (not given and ("id" in fields or fields.get("type", "function") != "function")):
            raise MismatchError
        return name, arguments or {}

    def _name(self) -> str:
        """Reads a tool's name. The offered names are tried first, so that they may hold any character."""
        start = self.place
        for name in self.schemas:
            if self.take(name) and self._name_ends():
                return name
            self.place = start
        name = self.word()
        if not self._name_ends():
            raise MismatchError
        return name

    def _name_ends(self) -> bool:
        if self.layout.before_id and self.take(self.layout.before_id):
            self.word()
        return self.take(self.layout.after_name)

    def _plain_pairs(self) -> Iterator[tuple[str, PlainText]]:
        """Reads the arguments of a format whose values have no quotes, such as XML."""
        while not self.take(self.layout.after_arguments):
            self.expect(self.layout.before_key)
            key = _PLAIN_KEY.match(self.text, self.place)
            assert key
            self.place = key.end()
            self.expect(self.layout.after_key)
            yield key[0].strip(), PlainText(self._plain_value())

    def _plain_value(self) -> str:
        layout = self.layout
        start = self.place
        if layout.verbatim and self.take(layout.verbatim[0]):
            return self._up_to(layout.verbatim[1], layout.after_value)
        text = self._up_to(layout.after_value, "")
        # With the start of another argument in it, this value was never closed.
        if layout.before_key.replace(" = ", "=").removesuffix('"') in self.text[start : self.place]:
            raise MismatchError
        return text.removeprefix(layout.padding).removesuffix(layout.padding)

    def _up_to(self, end: str, then: str) -> str:
        """Reads a value up to `end` and `then`. It may contain those, so an argument or the call's end must follow."""
        start = self.place
        followers = (self.layout.before_key, self.layout.after_arguments)
        while True:
            self.until(end)
            stop = self.place - len(end)
            if self.take(then) and any(self.sees(follower) is not None for follower in followers):
                return self.text[start:stop]


def _require_object_key(pair: tuple[str, Any]) -> tuple[str, Any]:
    if pair[0] not in _OBJECT_KEYS:
        raise MismatchError
    return pair
