"""The limits and tables that the Android library has in common with mobilize's own chat, written out as Java."""

import json
from typing import Any

from litert_lm_builder.runtime.proto.llm_model_type_pb2 import LlmModelType

from mobilize import catalog
from mobilize.android_demo.builder import bot, packs
from mobilize.base import json_schema, native, patterns, phone_ram
from mobilize.bundle import call_format, integrity, manifest, reader, vocabulary
from mobilize.chat import chat, control_tokens, conversation, prefix_cache, prompts
from mobilize.chat.calls import argument_types, finder, literals
from mobilize.chat.constraints import grammar
from mobilize.chat.workarounds import spelling

PATH = "mobilize/android/internal/base/Shared.java"

_SAME_NAMES = {
    native: "RUNTIME_VERSION",
    phone_ram: "APP_RAM_SHARE",
    bot: "DEFAULT_CONTEXT",
    reader: "DECODER MAX_HEADER_BYTES MAX_METADATA_BYTES SAMPLING_TOP_K",
    integrity: "AUTHOR NO_TIME",
    manifest: "MAX_REPETITION_PENALTY",
    json_schema: "FORMATS",
    chat: "MAX_TEMPERATURE MAX_THREADS MAX_PENALTY SEED_FOR_1 BAD_CONSTRAINT BAD_REPLIES",
    conversation: "MAX_VOCABULARY CONSTRAINT_TYPES CALL_CHANNEL",
    control_tokens: "NO_WIDTH",
    prompts: "VERBATIM_TEMPLATE AS_TEXTS HIDES_THOUGHTS",
    prefix_cache: "MIN_REUSED_TOKENS PART_TOKENS CONSTRAINED_CLONE_TOKENS STEPS_BACK",
    grammar: "MAX_COUNTED_ITEMS MAX_COUNTED_CHARACTERS OWN_FORMATS",
    spelling: "DECOY",
}


def source() -> str:
    values = {name: getattr(module, name) for module, names in _SAME_NAMES.items() for name in names.split()}
    values |= {
        "MANIFEST_SECTION": manifest.SECTION_NAME,
        "MANIFEST_SCHEMA": manifest.SCHEMA,
        "CATALOG_SCHEMA": catalog.SCHEMA,
        "PACKS_LISTING": packs.LISTING,
        "PACKS_SCHEMA": packs.SCHEMA,
        "CONTEXT_FULL": chat.CONTEXT_FULL.pattern,
        "BYTE_LETTERS": "".join(vocabulary.BYTE_LETTERS),
        "LAYOUTS": {name: layout.model_dump() for name, layout in call_format.LAYOUTS.items()},
        "PARSERS": [_parser(kind) for kind in call_format.PARSERS],
        "BLOCK_GROWTH": finder.GROWTH,
        "MAX_CALL_DEPTH": literals.MAX_DEPTH,
        "MAX_CALL_DIGITS": argument_types.MAX_DIGITS,
        "MAX_PATTERN_CHARACTERS": patterns.MAX_CHARACTERS,
        "MAX_SCHEMA_CHARACTERS": json_schema.MAX_CHARACTERS,
        "SCHEMA_KEYWORDS": json_schema.HOLD_SCHEMAS,
        "SCHEMA_TABLES": json_schema.HOLD_TABLES,
        "SCHEMA_NOTES": sorted(grammar.NOTES),
    }
    fields = "".join(f"    public static final {_declaration(*each)};\n" for each in values.items())
    return (
        "package mobilize.android.internal.base;\n\n"
        "/** Constants of mobilize's Python, written here by android_demo/builder/shared.py. */\n"
        f"public final class Shared {{\n{fields}}}\n"
    )


def _declaration(name: str, value: Any) -> str:
    """A constant in Java, whose literals include JSON's. A table is parsed when the class is loaded."""
    if kind := {str: "String", int: "int", float: "double"}.get(type(value)):
        return f"{kind} {name} = {json.dumps(value)}"
    return f"Object {name} = Json.parse({json.dumps(json.dumps(value))})"


def _parser(kind: str) -> dict[str, Any]:
    """One of the runtime's parsers of calls: the numbers of its fields in LlmModelType, and its defaults."""
    field = LlmModelType.DESCRIPTOR.fields_by_name[kind]
    usual = call_format.CallFormat.declared(LlmModelType(**{kind: {}}))
    assert usual
    return {
        "field": field.number,
        "fields": {each.name: each.number for each in field.message_type.fields if each.type == each.TYPE_STRING},
        "fence": call_format.PARSERS[kind][1],
        "format": usual.model_dump(),
    }
