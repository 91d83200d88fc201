"""Writes the types of the Python keywords from the settings' declarations: python -m tests.support.keywords"""

import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator

from mobilize.base.settings import ARGUMENT, Flag
from mobilize.base.validation import AnyCase
from mobilize.device.benchmarking.settings import BenchSettings, Listed
from mobilize.export.settings import EvalSettings, ExportSettings, PlanSettings, Target
from tests.support.needs import ROOT

FILES = {
    "export/keywords.py": (Target, ExportSettings, PlanSettings, EvalSettings),
    "device/benchmarking/keywords.py": (BenchSettings,),
}
HEADER = '''"""The keywords' types, for editors and type checkers. Don't edit this file.

`python -m tests.support.keywords` writes it from settings.py, where each setting is declared.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict
'''


def accepted(kind, marks=()):
    """The names of the types that a caller may give for a setting that is parsed to `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return accepted(arguments[0], (*marks, *arguments[1:]))
    if origin in (Union, UnionType):
        return [name for each in arguments if each is not NoneType for name in accepted(each, marks)]
    if origin is tuple:
        items = accepted(arguments[0])
        return [f"Sequence[{union(items)}]", *(items if Listed in marks else [])]
    parses_text = any(isinstance(mark, BeforeValidator) and mark != AnyCase for mark in marks)
    if origin is Literal:
        return [] if parses_text else [f"Literal{list(arguments)}"]
    return [kind.__name__, *(["str"] if parses_text or kind is Path else [])]


def union(names):
    return " | ".join(dict.fromkeys(names))


def keywords(settings):
    """The line that declares each keyword of a settings class."""
    return [
        f"    {key}: {union([*accepted(field.annotation, field.metadata), 'None'])}"
        for key, field in settings.model_fields.items()
        if any(isinstance(mark, Flag) and ARGUMENT not in mark.names for mark in field.metadata)
    ]


def class_name(settings):
    return f"{settings.__name__.removesuffix('Settings')}Keywords"


def source(path):
    lines = [HEADER]
    for settings in FILES[path]:
        parent = settings.__base__ if settings.__base__ in FILES[path] else None
        inherited = keywords(parent) if parent else []
        lines.append(f"class {class_name(settings)}({class_name(parent) if parent else 'TypedDict'}, total=False):")
        lines += [line for line in keywords(settings) if line not in inherited]
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", path]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True, cwd=ROOT).stdout


if __name__ == "__main__":
    for name in FILES:
        (ROOT / name).write_text(source(name), "utf-8")
