"""A JSON Schema in the form that LLGuidance takes.

What LLGuidance can't express is left out, so the grammar allows every value that the schema does, and perhaps more.
`Constraint` checks the finished answer against the schema itself.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from mobilize.base.json_schema import pattern_of, require_schema, subschemas, target_of
from mobilize.base.patterns import Piece, pieces_of
from mobilize.chat.workarounds.spelling import DECOY, InexpressibleError, Spelling
from mobilize.errors import BadInputError

# LLGuidance writes a rule for each place in a list that has a bound on its length, so a schema gets this many in all.
MAX_COUNTED_ITEMS = 4096
MAX_COUNTED_CHARACTERS = 100_000  # no reply is longer, so a higher bound on a string's length changes nothing
MAX_EXACT = 2**53  # LLGuidance holds numbers as doubles

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
OWN_FORMATS = ("duration", "ipv6")  # LLGuidance knows these, and `FORMATS` doesn't
NOTES = {"title", "description", "default", "examples", "$schema", "$id", "$comment", "$defs", "definitions"}
_ANY = "#/$defs/any"

# The grammars to offer, in order, since LLGuidance refuses one that is too much work. It gives up on combining a long
# minimum length with another pattern, so "simple lengths" has one pattern for both. "loose" keeps only the structure.
Detail = Literal["whole", "simple lengths", "loose"]


class Grammar:
    """Translates one schema. `stop` is the stop token's text."""

    def __init__(self, schema: Mapping[str, Any], spelling: Spelling, stop: str, detail: Detail) -> None:
        self._root, self._spelling, self._stop, self._detail = schema, spelling, stop, detail
        self._loose = detail == "loose"
        self._names: dict[str, str] = {}  # for each `$ref`, its target's key in `_definitions`
        self._definitions: dict[str, Any] = {}
        self._items_left = MAX_COUNTED_ITEMS
        # Where schemas are merged, each lists only some of an object's keys, and so can't rule the others out.
        self._merges = any(map(_merges, subschemas(schema)))
        # LLGuidance would let the stop token stand inside a string, as text, and the reply would end there.
        self._no_stop = self._pattern(_without(stop)) if stop else None

    def text(self) -> str:
        root = self._node(self._root)
        if self._no_stop:
            self._definitions["any"] = self._node({"type": ["object", "array", "string", "number", "boolean", "null"]})
        # Free white space is left out, because a small model can write it for ever.
        space = self._spelling.pattern(pieces_of(" ?"), in_json=False)
        style = {"item_separator": f",{space}", "key_separator": f":{space}", "whitespace_flexible": False}
        return json.dumps({"allOf": [root], "$defs": self._definitions, "x-guidance": style})

    def _node(self, schema: Any) -> Any:
        """Translates one schema, and the schemas inside it."""
        schema = {} if schema is True else schema
        if schema is False or schema.get("not") in ({}, True):
            return False
        if self._no_stop and not self._merges and schema.keys() <= NOTES:
            return {"$ref": _ANY}
        node = ({"type": schema["type"]} if "type" in schema else {}) | ({} if self._loose else _bounds(schema))
        if "$ref" in schema:
            node["$ref"] = self._reference(schema["$ref"])
        parts = [*map(self._node, schema.get("allOf", ())), *self._choices(schema), *self._string(schema)]
        parts += ({"anyOf": list(map(self._node, schema[key]))} for key in ("anyOf", "oneOf") if key in schema)
        return node | self._array(schema) | self._object(schema) | ({"allOf": parts} if parts else {})

    def _reference(self, reference: str) -> str:
        """Copies a `$ref`'s target to the definitions, and returns its new path. Respelled keys break the old one."""
        if reference not in self._names:
            if not isinstance(target := target_of(reference, self._root), Mapping | bool):
                raise BadInputError(f"The JSON Schema has no part at its `$ref` {reference!r:.200}. Define it there.")
            if isinstance(target, dict):  # it may stand under a key that no validator looks at
                require_schema(target, f"The part {reference!r:.200} of the JSON Schema")
            name = self._names[reference] = f"part{len(self._names)}"
            self._definitions[name] = self._node(target)
        return f"#/$defs/{self._names[reference]}"

    def _choices(self, schema: Mapping[str, Any]) -> Iterator[Any]:
        """Translates `enum` and `const`. A value that the vocabulary spells differently gets a grammar of its own."""
        for values in filter(None, [schema.get("enum"), [schema["const"]] if "const" in schema else None]):
            plain = [value for value in values if not self._is_respelled(value)]
            others = (self._exactly(value) for value in values if self._is_respelled(value))
            yield {"anyOf": [*([{"enum": plain}] if plain else []), *others]}

    def _is_respelled(self, value: Any) -> bool:
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        return self._spelling.text(text) != text or (isinstance(value, int) and abs(value) > MAX_EXACT)

    def _exactly(self, value: Any) -> Any:
        """A grammar that only this value fits, unless it is a number that LLGuidance would round."""
        if isinstance(value, int):
            return {"type": "integer"}
        if isinstance(value, str):
            return {"type": "string", "pattern": self._pattern(f"^{re.escape(value)}$")}
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._node({"type": "array", "prefixItems": items, "items": False, "minItems": len(value)})
        fields = {key: {"const": item} for key, item in value.items()}
        return self._node({"type": "object", "properties": fields, "required": [*value], "additionalProperties": False})

    def _string(self, schema: Mapping[str, Any]) -> Iterator[Any]:
        if "enum" in schema or "const" in schema:
            return
        least, most = int(schema.get("minLength", 0)), int(schema.get("maxLength", MAX_COUNTED_CHARACTERS))
        times = f"{{{min(least, MAX_COUNTED_CHARACTERS)},{most if most < MAX_COUNTED_CHARACTERS else ''}}}"
        if least and len(self._stop) > 1 and self._detail == "simple lengths":
            first, second = map(re.escape, self._stop[:2])
            yield {"pattern": self._pattern(f"^(?:[^{first}]|{first}[^{first}{second}]){times}$")}
        else:
            if self._no_stop and _is_a(schema, "string"):
                yield {"pattern": self._no_stop}
            if times != "{0,}" and not self._loose:
                yield {"pattern": self._pattern(f"(?s)^.{times}$")}
        if self._loose:
            return
        if pattern := pattern_of(schema):
            with suppress(InexpressibleError):
                yield {"pattern": self._pattern(pattern)}
        elif schema.get("format") in OWN_FORMATS:
            yield {"format": schema["format"]}

    def _pattern(self, pattern: str) -> str:
        return self._spelling.pattern(_without_conditions(pieces_of(pattern)), in_json=True)

    def _array(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        first, rest = schema.get("prefixItems"), schema.get("items", True if _is_a(schema, "array") else None)
        if isinstance(rest, list):  # the form before 2020
            first, rest = rest, schema.get("additionalItems", True)
        node = {
            "prefixItems": first and list(map(self._node, first)),
            "items": None if rest is None else self._node(rest),
        }
        for key in ("minItems", "maxItems"):
            if schema.get(key, self._items_left + 1) <= self._items_left:
                node[key] = int(schema[key])
                self._items_left -= int(schema[key])
        return {key: value for key, value in node.items() if value not in (None, [])}

    def _object(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        listed = dict(schema.get("properties", {}))
        required = schema.get("required", [])
        patterned = dict(schema.get("patternProperties", {}))
        others = schema.get("additionalProperties", True)
        if not (listed or required or patterned or others is not True or _is_a(schema, "object")):
            return {}
        # A model that is free to add keys makes them up, so an object that names some gets no others unless it asks.
        lists_all = (listed or patterned) and listed.keys() >= set(required) and not self._merges
        others = False if lists_all and "additionalProperties" not in schema else others
        listed |= {key: True if patterned else others for key in required if key not in listed}
        names = self._names_of(schema)
        if others is not False and not patterned and isinstance(names.get("enum"), list):
            listed = {key: listed.get(key, others) for key in names["enum"] if isinstance(key, str)}
            others = False
        node = {"properties": self._properties(listed), "required": list(map(self._spelling.text, required))}
        with suppress(InexpressibleError):
            if patterned and not self._loose:
                node["patternProperties"] = {self._pattern(key): self._node(each) for key, each in patterned.items()}
            elif others is not False and not (listed or patterned or self._merges):
                keys = self._pattern(names["pattern"]) if "pattern" in names and not self._loose else self._no_stop
                if keys:
                    return node | {"patternProperties": {keys: self._node(others)}, "additionalProperties": False}
        is_relaxed = patterned and "patternProperties" not in node
        return node | {"additionalProperties": self._node(True if is_relaxed else others)}

    def _names_of(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        """The schema of an object's keys."""
        names = schema.get("propertyNames")
        names = target_of(names["$ref"], self._root) if isinstance(names, Mapping) and "$ref" in names else names
        return names if isinstance(names, Mapping) else {}

    def _properties(self, listed: Mapping[str, Any]) -> dict[str, Any]:
        """Translates an object's properties. Each respelled letter of a key gets a decoy key: see `DECOY`."""
        properties: dict[str, Any] = {}
        for key, schema in listed.items():
            spelled = self._spelling.text(key)
            if self._spelling.byte_level:
                properties |= {spelled[:i] + DECOY: True for i, letter in enumerate(spelled) if not letter.isascii()}
            properties[spelled] = self._node(schema)
        return properties


def _bounds(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the numeric bounds to keep. A `number` that is bounded on one side only loses that bound."""
    bounds = {key: schema[key] for key in _BOUNDS if key in schema and abs(schema[key]) <= MAX_EXACT}
    is_enclosed = all(any(side in key.lower() for key in bounds) for side in ("minimum", "maximum"))
    # LLGuidance allows no exponent in a bounded number, which turns 1e-05 into 1. One bound isn't worth that.
    return bounds if is_enclosed or "multipleOf" in bounds or not _is_a(schema, "number") else {}


def _merges(node: Mapping[str, Any]) -> bool:
    """Whether a schema combines several schemas that may each list some of one object's keys."""
    has_parts = not node.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
    return len(node.get("allOf", ())) > 1 or (has_parts and "properties" in node)


def _is_a(schema: Mapping[str, Any], kind: str) -> bool:
    named = schema.get("type", ())
    return kind in ([named] if isinstance(named, str) else named)


def _without_conditions(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Leaves out look-arounds and word boundaries, which only rule some matches out."""
    depth = 0  # inside a look-around
    for piece in pieces:
        if depth or piece.kind == "look":
            depth += (piece.kind in ("look", "open")) - (piece.kind == "close")
        elif piece.kind != "boundary":
            yield piece


def _without(text: str) -> str:
    """A pattern for the strings that don't contain `text`, or its start as far as its first character comes again."""
    first = re.escape(text[0])
    others = f"[^{first}]*"
    rest = None  # the pattern for what may follow a partial match of `text`, built from the last letter back
    for letter in map(re.escape, reversed(text[1:].partition(text[0])[0])):
        rest = f"(?:[^{first}{letter}]{others}{f'|{letter}{rest}' if rest else ''})?"
    return f"^{others}(?:{first}{rest})*$" if rest else f"^{others}$"
