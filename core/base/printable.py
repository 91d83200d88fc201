"""Text from outside, made safe to show."""

import re


def printable(text: str) -> str:
    """Replaces control characters, which in a name, a log or a model's output could steer a terminal or break XML."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
