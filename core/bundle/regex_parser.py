"""The parser of tool calls that a bundle of LiteRT-LM's generic type can declare, as regular expressions.

The runtime gives only that type two GPU settings: it waits for each step, without which Mali GPUs answer wrongly, and
it doesn't round activations to int8.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

# litert-lm-builder's schema lacks this field of LlmMetadata.
_SCHEMA = """name: "mobilize/regex_parser.proto" syntax: "proto3"
message_type { name: "Metadata" field { name: "calls" number: 15 type_name: "Calls" } }
message_type { name: "Calls"
  field { name: "start" number: 1 type: TYPE_STRING } field { name: "end" number: 2 type: TYPE_STRING }
  field { name: "syntax" number: 3 type_name: "Syntax" } }
message_type { name: "Syntax"
  field { name: "call" number: 1 type: TYPE_STRING } field { name: "argument" number: 2 type: TYPE_STRING } }
"""
_Metadata: Any = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])[
    "Metadata"
]

# By the name of a layout. `call` finds the name and the arguments, which are JSON unless `argument` finds each one.
SYNTAXES = {
    "json": {"call": r'(?s)^[\s\[]*\{\s*"name"\s*:\s*"([^"]+)"\s*(?:,\s*"arguments"\s*:\s*(.*\S)\s*)?\}'},
    "minicpm5": {
        "call": r"""(?s)["']([^"']+)["']\s*>(.*)""",
        "argument": r"""(?s)<param\s+name\s*=\s*["']([^"']+)["']\s*>(?:<!\[CDATA\[)?(.*?)(?:\]\]>)?</param>""",
    },
}


def declare(metadata: Any, syntax: str, start: str, end: str) -> None:
    metadata.MergeFromString(
        _Metadata(calls={"start": start, "end": end, "syntax": SYNTAXES[syntax]}).SerializeToString()
    )


def declared_start(metadata: Any) -> str:
    """The marker before a call, or nothing if an LlmMetadata declares no such parser."""
    return str(_Metadata.FromString(metadata.SerializeToString()).calls.start)
