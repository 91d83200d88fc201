"""The vocabulary in a tokenizer.json, and how it spells bytes."""

import json
from typing import Any

# In a byte-level vocabulary a printable byte stands for itself, and the others take the characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = {byte: chr(0x100 + index) for index, byte in enumerate(sorted({*range(256)} - _PRINTABLE))}
BYTE_LETTERS = [_STAND_INS.get(byte, chr(byte)) for byte in range(256)]


def token_ids(tokenizer: dict[str, Any]) -> dict[str, int]:
    entries = tokenizer.get("model", {}).get("vocab", {})
    return entries if isinstance(entries, dict) else {entry[0]: i for i, entry in enumerate(entries)}


def is_byte_level(tokenizer: dict[str, Any]) -> bool:
    decoders = json.dumps(tokenizer.get("decoder"))
    return '"ByteLevel"' in decoders and '"ByteFallback"' not in decoders
