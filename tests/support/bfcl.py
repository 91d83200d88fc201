"""BFCL's own files and checker, from its package. The package isn't installed, since it needs every vendor's client."""

import importlib
import json
import subprocess
import sys
import zipfile
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

from filelock import FileLock

from mobilize.base.files import cache_dir

VERSION = "2026.3.23"
WITH_ANSWERS = ["simple_python", "multiple", "parallel", "parallel_multiple", "simple_java", "simple_javascript"]
WITH_ANSWERS += ["live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"]
CATEGORIES = [*WITH_ANSWERS, "irrelevance", "live_irrelevance", "live_relevance"]


@cache
def package():
    folder = cache_dir("bfcl") / VERSION
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            download = ["download", "-q", "--no-deps", "--only-binary=:all:", f"bfcl-eval=={VERSION}", "-d", folder]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
                wheel.extractall(folder)
            (folder / "done").touch()
    return folder


def questions(category):
    return package() / f"bfcl_eval/data/BFCL_v4_{category}.json"


def rows(file):
    return [json.loads(line) for line in file.read_text("utf-8").split("\n") if line.strip()]


def truths(category):
    file = questions(category)
    return {row["id"]: row["ground_truth"] for row in rows(file.parent / "possible_answer" / file.name)}


@cache
def _checker():
    sys.path.append(str(package()))
    keeps_dots = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=keeps_dots)
    return importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")


def accepts(category, row, truth, calls):
    """BFCL's verdict on some calls, each a name and its arguments."""
    if "relevance" in category:
        return bool(calls) != ("irrelevance" in category)
    checker = _checker()
    language = checker.Language[{"simple_java": "JAVA", "simple_javascript": "JAVASCRIPT"}.get(category, "PYTHON")]
    try:
        return checker.ast_checker(row["function"], [dict([call]) for call in calls], truth, language, category, "")[
            "valid"
        ]
    except (AttributeError, TypeError, IndexError):  # as for a list where it expects a table
        return False
