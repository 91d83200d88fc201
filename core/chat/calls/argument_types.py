"""Giving a call's arguments the types that the tool's schema names. A value is converted only if nothing is lost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from mobilize.base.json_schema import target_of
from mobilize.chat.calls.literals import MismatchError, Number, read_value

MAX_DIGITS = 1000

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ALL_KINDS = frozenset([*_KINDS.values(), "null"])

Schema = Mapping[str, Any]


class PlainText(str):
    """A value of a format that has no quotes, such as XML. Only the schema tells `7` from `"7"`."""


def typed_arguments(arguments: Mapping[str, Any], parameters: Any) -> dict[str, Any]:
    """Converts the arguments to the types in the schema `parameters`. Raises `MismatchError` if a value can't be."""
    return _Typing(parameters).table(arguments, [parameters])


def with_omitted(arguments: Mapping[str, Any], parameters: Schema) -> dict[str, Any]:
    """Adds the required arguments that have a default or may be null. OpenAI's strict form requires optional ones."""
    typing = _Typing(parameters)
    listed = parameters.get("properties", {})
    omitted = {key: listed[key] for key in parameters.get("required", ()) if key in listed and key not in arguments}
    return dict(arguments) | {
        key: schema.get("default")
        for key, schema in omitted.items()
        if isinstance(schema, Mapping) and ("default" in schema or _ALL_KINDS > typing.kinds(schema) >= {"null"})
    }


class _Typing:
    """Converts values under one root schema. A method's `schemas` are alternatives: any one may allow the value."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._kinds: dict[int, frozenset[str]] = {}

    def value(self, value: Any, schemas: Sequence[Any]) -> Any:
        kinds = frozenset[str]().union(*map(self.kinds, schemas)) or _ALL_KINDS
        if isinstance(value, Number):
            return _number(value, kinds)
        if isinstance(value, str):
            return self._text(value, kinds, schemas)
        if isinstance(value, bool) and "boolean" not in kinds and "string" in kinds:
            return str(value).lower()
        if _kind(value) not in kinds:
            raise MismatchError
        if isinstance(value, list):
            nodes = self._nodes(schemas)
            return [self.value(item, list(_of_item(nodes, index))) for index, item in enumerate(value)]
        return self.table(value, schemas) if isinstance(value, dict) else value

    def table(self, fields: Mapping[str, Any], schemas: Sequence[Any]) -> dict[str, Any]:
        """Converts an object's values. Drops an optional key whose null or blank doesn't fit, as models write those."""
        nodes = self._nodes(schemas)
        typed = {}
        for key, value in fields.items():
            try:
                typed[key] = self.value(value, list(_of_key(nodes, key)))
            except MismatchError:
                is_blank = value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "none"))
                if not is_blank or any(key in _listed(node.get("required")) for node in nodes):
                    raise
        return typed

    def _text(self, text: str, kinds: frozenset[str], schemas: Sequence[Any]) -> Any:
        """Converts a text. If a string is allowed, it stays one, unless it is unquoted and spells null or a choice."""
        if "string" not in kinds:
            value = read_value(text)
            if isinstance(value, str) and not isinstance(value, Number):
                raise MismatchError
            return self.value(value, schemas)
        if isinstance(text, PlainText) and kinds != _ALL_KINDS:
            choices = [choice for node in self._nodes(schemas) for choice in _choices(node)]
            with suppress(MismatchError):
                value = self.value(read_value(text), schemas)
                is_null = value is None and text.strip() in ("null", "None")  # as templates print it
                if text not in choices and not isinstance(value, str) and (is_null or value in choices):
                    return value
        return str(text)

    def kinds(self, schema: Any) -> frozenset[str]:
        """The types that a schema allows. A type that JSON Schema doesn't have allows all."""
        if not isinstance(schema, Mapping):
            return frozenset() if schema is False else _ALL_KINDS
        if id(schema) not in self._kinds:
            self._kinds[id(schema)] = _ALL_KINDS  # for a schema that refers to itself
            kinds = frozenset(map(str, _listed(schema.get("type")))) or frozenset(map(_kind, _choices(schema)))
            kinds = kinds | {"integer"} if "number" in kinds else kinds
            kinds = kinds if kinds and kinds <= _ALL_KINDS else _ALL_KINDS
            kinds = kinds.intersection(*map(self.kinds, self._required_of(schema)))
            if alternatives := _alternatives(schema):
                kinds &= frozenset[str]().union(*map(self.kinds, alternatives))
            kinds = frozenset() if schema.get("not") in ({}, True) else kinds  # how zod says "never"
            self._kinds[id(schema)] = kinds | {"null"} if schema.get("nullable") else kinds
        return self._kinds[id(schema)]

    def _required_of(self, schema: Schema) -> list[Any]:
        """Returns the schemas that a value must fit as well: those of `allOf`, and the target of `$ref`."""
        referred = [target_of(schema["$ref"], self._root)] if isinstance(schema.get("$ref"), str) else []
        return [*_listed(schema.get("allOf")), *referred]

    def _nodes(self, schemas: Sequence[Any]) -> list[Schema]:
        """These schemas, and all that they refer to or are made of."""
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            if isinstance(schema := waiting.pop(), Mapping) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [*self._required_of(schema), *_alternatives(schema)]
        return list(found.values())


def _number(text: Number, kinds: frozenset[str]) -> Any:
    has_fraction = not text.lstrip("+-").isdigit()
    if has_fraction and "number" in kinds and math.isfinite(float(text)):
        return float(text)
    with suppress(ArithmeticError):  # an exponent beyond any use
        exact = Decimal(text)
        if "integer" in kinds and exact.adjusted() < MAX_DIGITS and exact == exact.to_integral_value():
            return int(exact)
    if "string" in kinds and kinds != _ALL_KINDS:
        return str(text)
    raise MismatchError


def _of_key(nodes: Sequence[Schema], key: str) -> Iterator[Any]:
    for node in nodes:
        listed, patterned = (node.get(name) for name in ("properties", "patternProperties"))
        if isinstance(listed, Mapping) and key in listed:
            yield listed[key]
        elif isinstance(patterned, Mapping) and patterned:
            yield from patterned.values()
        elif isinstance(node.get("additionalProperties"), Mapping):
            yield node["additionalProperties"]


def _of_item(nodes: Sequence[Schema], index: int) -> Iterator[Any]:
    for node in nodes:
        first, rest = node.get("prefixItems"), node.get("items")
        first = rest if isinstance(rest, list) else _listed(first)  # before 2020, `items` could be that list
        if index < len(first):
            yield first[index]
        elif isinstance(rest, Mapping):
            yield rest


def _alternatives(schema: Schema) -> list[Any]:
    return [*_listed(schema.get("anyOf")), *_listed(schema.get("oneOf"))]


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
