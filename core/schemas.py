"""JSON Schemas: reading one, following its references, and checking a value against it."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mobilize.errors import BadInputError
from mobilize.patterns import for_python
from mobilize.text_files import parse_json, read_text

MAX_CHARACTERS = 200_000

# The keywords whose value is a schema or a list of schemas, and those whose value is a table of them.
_DIRECT = (
    *("items", "additionalItems", "prefixItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_TABLES = ("$defs", "definitions", "properties", "patternProperties", "dependentSchemas")
_KEYWORDS = {*_DIRECT, "properties", "patternProperties", "type", "enum", "const", "$ref"}

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME, _ZONE = rf"{_HOUR}:[0-5]\d(?:\.\d{{1,9}})?", rf"(?:Z|[+-]{_HOUR})"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST, _BYTE = rf"{_LABEL}(?:\.{_LABEL})*", r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IN_URI = r"(?:[\w.~!$&'()*+,;=:@/?#-]|%[0-9A-Fa-f]{2})"
_URI = rf"(?:[a-z][a-z0-9+.-]{{0,20}}://{_HOST}(?::\d{{1,4}})?(?:[/?#]{_IN_URI}*)?|(?:mailto|tel|urn|data|file):{_IN_URI}+)"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# What a reply may write for each `format`. Any other format only describes a string.
FORMATS = {
    "date": _DATE,
    "time": f"{_TIME}{_ZONE}?",
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_HOST}\.[A-Za-z]{{2,24}}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uri": _URI,
    "url": _URI,
    "uuid": _UUID,
    "uuid4": r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
}


def require_schema(schema: Any, name: str) -> None:
    from jsonschema import SchemaError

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
    schema = parse_json(read_text(path), str(path))
    for wrapper in ("response_format", "json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    require_schema(schema, f"The JSON Schema in {path}")
    if schema and _KEYWORDS.isdisjoint(schema):
        raise BadInputError(f"{path} has no `type` or `properties`, so it isn't a JSON Schema. Is it a sample reply?")
    return dict(schema)


def target_of(reference: str, root: Any) -> Any:
    """The part of `root` that a `$ref` names, or None. Another document is never fetched."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, TypeError, ValueError, AttributeError):
        return None


def rewritten(schema: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy of a schema, with `change` applied to it and to each schema inside it."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema) | {key: rewritten(schema[key], change) for key in _DIRECT if key in schema}
    for key in _TABLES:
        if isinstance(schema.get(key), Mapping):
            node[key] = {name: rewritten(each, change) for name, each in schema[key].items()}
    return change(node)


def pattern_of(node: Mapping[str, Any]) -> str | None:
    """What a string has to match. zod gives both a format and a pattern, and then the pattern is the exact one."""
    if "pattern" in node:
        return str(node["pattern"])
    return f"^{FORMATS[node['format']]}$" if node.get("format") in FORMATS else None


def checker(schema: Mapping[str, Any], formats: bool = False) -> Callable[[Any], str | None]:
    """A function that says why a value doesn't fit a schema, or None if it does. `formats` holds it to `FORMATS`."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    sources: dict[str, str] = {}  # of each pattern that is written out

    def written_out(pattern: str) -> str:
        sources[text := for_python(pattern)] = pattern
        return text

    def for_jsonschema(node: dict[str, Any]) -> dict[str, Any]:
        if pattern := pattern_of(node) if formats else node.get("pattern"):
            node["pattern"] = written_out(pattern)
        if "patternProperties" in node:  # jsonschema joins these with |, so they can't each begin with flags
            patterned = node["patternProperties"].items()
            node["patternProperties"] = {f"(?a:{written_out(key)[4:]})": each for key, each in patterned}
        return node

    validator = _validator(schema)(rewritten(schema, for_jsonschema), registry=Registry())

    def why(value: Any) -> str | None:
        try:
            if (error := next(validator.iter_errors(value), None)) is None:
                return None
        except (Unresolvable, RecursionError, re.error) as cause:
            raise BadInputError(f"The JSON Schema has a `$ref` or a pattern that can't be used: {cause}.") from cause
        if error.validator == "pattern":
            expected = error.schema.get("format") or repr(sources[error.validator_value])
            return f"at {error.json_path}, {error.instance!r:.100} does not match {expected}"
        return f"at {error.json_path}, {error.message}"

    return why


def _validator(schema: Mapping[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, Draft202012Validator)
