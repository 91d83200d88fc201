"""Reading a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from mobilize.errors import BadInputError

MAX_JSON_BYTES = 200_000_000


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, or an empty dict where there is no such file."""
    if path.is_symlink() and not path.exists():
        raise BadInputError(f"{path} is a link to a file that is gone. Download it again, or copy it with `cp -L`.")
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_JSON_BYTES:
        raise BadInputError(f"{path} is larger than 200 MB, the limit for a checkpoint's JSON. Is it the right file?")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from error
    if not isinstance(document, dict):
        raise BadInputError(f"{path} should hold a JSON object. Fix it, or download it again.")
    return document
