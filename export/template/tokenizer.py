"""The tokenizer as the runtime needs it: it encodes a chat a turn at a time, and decodes a token at a time."""

import json
from collections.abc import Collection
from typing import Any

from mobilize.bundle.vocabulary import BYTE_LETTERS
from mobilize.chat.control_tokens import MARK


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return list(component.get(key, [component])) if component else []


def spaces_the_start(text: str) -> bool:
    """Whether a tokenizer.json puts a space before plain text at the very start of its input, and only there."""
    steps = _steps(json.loads(text)["pre_tokenizer"], "pretokenizers")
    return any(step.get("prepend_scheme") == "first" for step in steps)


def strips_a_space(text: str) -> bool:
    """Whether a tokenizer.json drops the space before the first word that it decodes, as SentencePiece does."""
    steps = _steps(json.loads(text)["decoder"], "decoders")
    return any((s["type"] == "Strip" and s["start"]) or s.get("prepend_scheme", "never") != "never" for s in steps)


def for_runtime(text: str, controls: Collection[str] | None, vocabulary: int | None = None) -> bytes:
    """Adapt a tokenizer.json. `controls` are a chat model's control tokens, and None for a model without a template.

    A template prints any space that belongs at the very start, and marks the control tokens that are to stay text.
    Added tokens whose ids are past the model's `vocabulary` are left out, so that their text is spelled in pieces.
    """
    document = json.loads(text) | {"truncation": None, "padding": None}
    if vocabulary:
        document["added_tokens"] = [token for token in document["added_tokens"] if token["id"] < vocabulary]
    if controls is not None:
        for step in _steps(document["pre_tokenizer"], "pretokenizers"):
            if step.get("prepend_scheme") == "first":
                step["prepend_scheme"] = "never"
        for token in document["added_tokens"]:  # a normalized token would be matched after the mark is deleted
            token["normalized"] &= token["content"] not in controls
        normalizers = [_replace(MARK, ""), *_steps(document["normalizer"], "normalizers")]
        document["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    decoders = []
    for step in _steps(document["decoder"], "decoders"):
        if step["type"] == "ByteFallback":
            decoders += _steady_byte_fallback()
        elif step["type"] != "Strip":
            decoders.append(step | {"prepend_scheme": "never"} if "prepend_scheme" in step else step)
    if decoders:
        document["decoder"] = decoders[0] if len(decoders) == 1 else {"type": "Sequence", "decoders": decoders}
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def _steady_byte_fallback() -> list[dict[str, Any]]:
    """Decoders that read tokens such as `<0xE4>` as bytes, and replace only invalid bytes with U+FFFD.

    `ByteFallback` alone replaces the whole run of bytes around an invalid one. The runtime decodes the last few tokens
    again at every step, so its runs often begin or end inside a character.
    """
    return [
        _replace(r"\A(?!<0x)", MARK, "Regex"),  # `ByteLevel` leaves a token with this character unchanged
        *(_replace(f"<0x{byte:02X}>", BYTE_LETTERS[byte]) for byte in range(0x80, 0x100)),
        {"type": "ByteFallback"},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        _replace(MARK, ""),
    ]


def _replace(old: str, new: str, kind: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}
