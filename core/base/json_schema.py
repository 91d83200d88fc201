"""JSON Schemas: reading one, following its references, and checking a value against it."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from jsonschema import Draft201909Validator, Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mobilize.base.data_files import parse_json, read_text
from mobilize.base.patterns import matches, pieces_of
from mobilize.errors import BadInputError

MAX_CHARACTERS = 200_000

# The keywords whose value is a schema or a list of schemas, and those whose value is a table of them.
HOLD_SCHEMAS = (
    *("items", "additionalItems", "prefixItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
HOLD_TABLES = ("$defs", "definitions", "properties", "patternProperties", "dependentSchemas")
_KEYWORDS = {*HOLD_SCHEMAS, "properties", "patternProperties", "type", "enum", "const", "$ref"}

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME, _ZONE = rf"{_HOUR}:[0-5]\d(?:\.\d{{1,9}})?", rf"(?:Z|[+-]{_HOUR})"
_LETTER = r"[^\x00-/:-@\[-^`{-\xa0]"  # a letter, a digit or _, in any script
_LABEL = rf"{_LETTER}+(?:-+{_LETTER}+)*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_IN_URI = r'[^\x00- "<>\\\x7f]'
_AUTHORITY = rf"(?:[\w.~%!$&'()*+,;=:-]+@)?(?:{_HOST}\.?|\[[0-9a-fA-F:.]+\])(?::{_PORT})?"
_URI = rf"[A-Za-z][A-Za-z0-9+.-]{{0,31}}:(?://{_AUTHORITY}(?:[/?#]{_IN_URI}*)?|(?:///|/?[\w+%?-]){_IN_URI}*)"
_IN_MAILBOX = rf"(?:{_LETTER}|[!#$%&'*+/=?^`{{|}}~-])"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# What a reply may write for each `format`. Any other format only describes a string.
FORMATS = {
    "date": _DATE,
    "time": f"{_TIME}{_ZONE}?",
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "email": rf"{_IN_MAILBOX}+(?:\.{_IN_MAILBOX}+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uri": _URI,
    "url": _URI,
    "uuid": _UUID,
    "uuid4": r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
}


def require_schema(schema: Any, name: str) -> None:
    if not isinstance(schema, dict):
        raise BadInputError(f'{name} must be an object, such as {{"type": "object", "properties": {{...}}}}.')
    try:
        if len(json.dumps(schema, allow_nan=False)) > MAX_CHARACTERS:
            raise BadInputError(f"{name} has more than {MAX_CHARACTERS:,} characters, which is the limit.")
        _validator(schema).check_schema(schema, format_checker=None)  # which would hold patterns to Python's syntax
    except SchemaError as error:
        raise BadInputError(f"{name} is not valid: at {error.json_path}, {error.message:.300}.") from error
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise BadInputError(f"{name} must be made of what JSON can hold: {error}.") from error


def read_schema(path: Path) -> dict[str, Any]:
    """A JSON Schema by itself, or inside the `response_format` or `json_schema` of OpenAI's API."""
    return unwrapped(parse_json(read_text(path), str(path)), str(path))


def unwrapped(schema: Any, where: str) -> dict[str, Any]:
    for wrapper in ("response_format", "json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    require_schema(schema, f"The JSON Schema in {where}")
    if schema and _KEYWORDS.isdisjoint(schema):
        raise BadInputError(f"{where} has no `type` or `properties`, so it isn't a JSON Schema. Is it a sample reply?")
    return dict(schema)


def target_of(reference: str, root: Any) -> Any:
    """The part of `root` that a `$ref` names, or None. Another document is never fetched."""
    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, TypeError, ValueError, AttributeError):
        return None


def subschemas(schema: Any) -> Iterator[Mapping[str, Any]]:
    """Yields each schema inside a schema, and then the schema itself."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, Mapping):
        yield from subschemas([schema.get(key) for key in HOLD_SCHEMAS])
        yield from subschemas(
            [list(schema[key].values()) for key in HOLD_TABLES if isinstance(schema.get(key), Mapping)]
        )
        yield schema


def pattern_of(node: Mapping[str, Any]) -> str | None:
    """Returns the pattern that a string must match. zod gives a `format` and a more exact `pattern`, which wins."""
    if "pattern" in node:
        return str(node["pattern"])
    return f"^{FORMATS[node['format']]}$" if node.get("format") in FORMATS else None


def checker(schema: Mapping[str, Any], formats: bool = False) -> Callable[[Any], str | None]:
    """A function that says why a value doesn't fit a schema, or None if it does. `formats` holds it to `FORMATS`."""

    def pattern(_: Any, given: str, value: Any, node: Mapping[str, Any]) -> Iterator[Any]:
        expected = pattern_of(node) if formats else node.get("pattern")
        if isinstance(value, str) and expected and not matches(expected, value):
            yield ValidationError(f"{value!r:.100} does not match {node.get('format') or repr(given)}")

    def multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Any]:
        if validator.is_type(value, "number") and (
            abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
        ):
            yield ValidationError(f"{value} is not a multiple of {step}")

    # jsonschema's own checks use `re`, which lacks some syntax and can take hours, and find 19.99 no multiple of 0.01.
    keywords = {"pattern": pattern, "format": pattern, "multipleOf": multiple_of}
    keywords |= {"patternProperties": _patterned, "additionalProperties": _additional}
    for node in subschemas(schema):
        for each in filter(None, [node.get("pattern"), *node.get("patternProperties", ())]):
            pieces_of(each)  # refuses a pattern that can't be used
    without_draft = {key: value for key, value in schema.items() if key != "$schema"}  # or `$ref: #` would switch back
    validator = validators.extend(_validator(schema), keywords)(without_draft, registry=Registry())

    def why(value: Any) -> str | None:
        try:
            error = next(validator.iter_errors(value), None)
        except (Unresolvable, RecursionError, re.error) as cause:
            raise BadInputError(f"The JSON Schema has a `$ref` or a pattern that can't be used: {cause}.") from cause
        return error and f"at {error.json_path}, {error.message}"

    return why


def _patterned(validator: Any, schemas: Mapping[str, Any], value: Any, _: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for schema in (each for pattern, each in schemas.items() if matches(pattern, key)):
            yield from validator.descend(value[key], schema, path=key)


def _additional(validator: Any, schema: Any, value: Any, node: Mapping[str, Any]) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        if key in node.get("properties", ()) or any(matches(each, key) for each in node.get("patternProperties", ())):
            continue
        if schema is False:
            yield ValidationError(f"the key {key!r:.100} is not allowed")
        else:
            yield from validator.descend(value[key], schema, path=key)


def _validator(schema: Mapping[str, Any]) -> Any:
    """Returns the validator of a schema's draft. The default is the latest, or 2019-09 if an `items` is a list."""
    is_older = any(isinstance(node.get("items"), list) for node in subschemas(schema))
    return validators.validator_for(schema, Draft201909Validator if is_older else Draft202012Validator)
