"""Writing and reading result.json."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mobilize.base.files import replacing
from mobilize.device.results.result import Result
from mobilize.errors import BadInputError

SCHEMA = 1
FILE_NAME = "result.json"
MAX_RESULT_BYTES = 1_000_000_000


def document(results: Iterable[Result]) -> dict[str, Any]:
    return {"schema": SCHEMA, "results": [result.model_dump(mode="json") for result in results]}


def write_results(results: Iterable[Result], folder: Path, name: str = FILE_NAME) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as partial, partial.open("w", encoding="ascii", newline="") as file:
        file.write(f'{{"schema": {SCHEMA}, "results": [\n')
        for index, result in enumerate(results):
            file.write(",\n" * bool(index) + _as_json(result))
        file.write("\n]}\n")


def _as_json(result: Result) -> str:
    """A result as indented JSON, with its timeline on one line.

    The timeline is nearly all of the bytes, and pydantic writes it ten times as fast as `json` does.
    """
    readable = json.dumps(result.model_dump(mode="json", exclude={"timeline"}), indent=1).removesuffix("\n}")
    timeline = re.sub(r"[^ -~]", lambda char: json.dumps(char[0])[1:-1], result.timeline.model_dump_json())
    return f'{readable},\n "timeline": {timeline}\n}}'


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)


def read_results(path: str | os.PathLike[str]) -> list[Result]:
    """Read a result.json, or the one in a folder that `bench` or `farm` wrote."""
    path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    advice = "Give a folder that `mobilize bench` or `mobilize farm` wrote."
    try:
        if path.stat().st_size > MAX_RESULT_BYTES:
            raise BadInputError(f"{path} is larger than 1 GB, the limit for results. {advice}")
        content = json.loads(path.read_bytes())
        if content["schema"] > SCHEMA:
            raise BadInputError(f"{path} was written by a newer mobilize (schema {content['schema']}). Upgrade it.")
        results = [Result.model_validate(entry) for entry in content["results"]]
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {error.strerror}. {advice}") from error
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise BadInputError(f"{path} is damaged at `{where}`: {fault['msg']}. {advice}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInputError(f"{path} is not a result file of mobilize. {advice}") from error
    if not results:
        raise BadInputError(f"{path} holds no results. {advice}")
    return results
