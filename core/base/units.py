"""Token counts and byte sizes, as people type and read them."""

import re

from mobilize.errors import BadInputError

_TOKENS = re.compile(r"(\d{1,9})\s*(k?)", re.ASCII | re.IGNORECASE)


def parse_tokens(count: str | int) -> int:
    """Read a number of tokens: `8k`, `8K` and `8192` are the same."""
    match = _TOKENS.fullmatch(str(count).strip())
    if match is None or int(match[1]) == 0:
        raise BadInputError(f"{count!r} is not a number of tokens. Write a positive whole number, such as 8192 or 8k.")
    return int(match[1]) * (1024 if match[2] else 1)


def format_tokens(count: int) -> str:
    """Write a number of tokens in the shortest form that `parse_tokens` reads back."""
    return str(count) if count % 1024 else f"{count // 1024}k"


def format_bytes(size: float) -> str:
    """Write a size in decimal units: a GB is 10^9 bytes."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 1)):
        if size >= scale * 0.99995:  # what would round to 1000.0 of the next unit down
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} B"
