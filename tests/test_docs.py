"""What the pages show is taken from them and run: commands, Python, settings files and links.

A page's samples run in order in one folder, on the rig, where a tiny model stands in under each model's name.
"""

import importlib.util
import io
import json
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from mobilize.base.toml_files import read_toml
from mobilize.cli.main import program
from mobilize.device import bench
from mobilize.device.farms.suite import Suite
from mobilize.export import export
from mobilize.export.architecture.families import read_shape
from mobilize.export.fidelity.compare import SAMPLE_TEXT
from mobilize.export.settings import ExportSettings
from mobilize.export.weights.calibration.own_text import read_documents
from mobilize.export.weights.recipe import load_recipe
from mobilize.tasks.task_file import read_tasks
from tests.conftest import SMOL
from tests.device.helpers import QUICK
from tests.rig.fixtures import rig, rig_image  # noqa: F401
from tests.support.adapters import random_adapter
from tests.support.checkpoints import TINY
from tests.support.needs import ROOT
from tests.support.training import QUESTION, TOOL

PAGES = sorted(path for glob in ("README.md", "*/README.md", "docs/*.md", "skills/*/*.md") for path in ROOT.glob(glob))
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
FOLDERS = "android_demo|benchmarks|configs|core|device|docs|export|server|skills|tests"
app = program()
VERBS = typer.main.get_command(app).commands
DEV_JOBS = runpy.run_path(str(ROOT / "dev.py"))["JOBS"]

# The commands that are checked as far as they can be without running them, and why.
NOT_RUN = {
    r"mobilize (app|library) ": "it needs Android's build tools, and tests/android_demo runs it",
    r"mobilize (?!.*--choose).* --(in-app|test-lab|suite)": "it needs the app, and tests/android_demo runs it",
    r"gcloud ": "it needs an account",
    r"mobilize .* --llama-bench ": "it needs llama.cpp, and tests/device/benchmarking/test_llama_bench.py runs it",
    r"mobilize serve ": "it runs until it is stopped, and tests/server runs it",
    r"lm_eval ": "it needs that harness, and tests/server/test_harness.py runs it",
    r"python dev\.py ": "it is what runs these tests",
    r"python -m benchmarks\.": "it takes minutes or hours",
    r"hf upload |mobilize \w+ my-team/": "it needs the hub, and tests/core/bundle/test_locate.py has one of its own",
    r"mobilize .* '>' ": "it needs a shell, and tests/device/test_card.py runs it",
    r"pip install ": "it would change the environment that the tests run in",
}

# What is changed in a sample before it runs, so that it is quick and no speed decides whether it passes.
STAND_INS = {
    r"What is the capital of France\?": QUESTION,
    r"--sustain \w+": "--sustain 0.2s",
    r"^(mobilize bench .*)": r"\1 --repeats 1 --decode 8",
    r"^(mobilize chat .*)": r"\1 --max-tokens 32",
    r"^(mobilize eval (?!.*--(reference|tasks)).*)": rf"\1 --reference {SMOL}",  # a folder's bundle names no original
    r"^(mobilize eval .*)": r"\1 --chunks 1 --chunk-size 64 --max-tokens 32",
    r"^(mobilize export .* int4 .*)": r"\1 --calibration wiki.txt --no-verify",
    r"^(tasks = .*)": r"\1\ntasks_max_tokens = 8",
    r'p95 = "\w+"': 'p95 = "1h"',
    r"^pytest -n \d+": "pytest -n 1",
    r"(min_\w+_tps =|_tps\.median >) [\d.]+": r"\1 0.001",
}


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def samples(page):
    """Each block's language and text, with a sample for each command. An indented block is shell, or a diagram."""
    for token in tokens(page):
        if token.type == "fence" and token.info != "sh":
            yield token.info, token.content
        elif token.type in ("fence", "code_block") and "──" not in token.content:
            for line in token.content.replace("\\\n", " ").splitlines():
                if words := shlex.split(line, comments=True):
                    yield "sh", shlex.join(words)


def is_run(language, text):
    return language == "python" or (language == "sh" and not any(re.match(pattern, text) for pattern in NOT_RUN))


def parse(arguments, whole=True):
    """With the real parser. A command named in a sentence may leave out its arguments."""
    verb, *rest = (word for word in arguments if word != "--verbose")
    context = typer.Context(VERBS[verb], allow_extra_args=False)
    if whole:
        VERBS[verb].parse_args(context, rest)
    else:
        VERBS[verb].make_parser(context).parse_args(rest + ["FILE"] * 2)


def check_without_running(command, whole=True):
    match shlex.split(command.partition(" '>' ")[0]):
        case ["mobilize", "--help" | "--version" | "--install-completion"]:
            pass
        case ["mobilize", *arguments]:
            parse(arguments, whole)
        case ["python", "dev.py", job, *_]:
            assert job in DEV_JOBS
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["pip", "install", *_]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
            assert {name for group in re.findall(r"\[(.*?)\]", command) for name in group.split(",")} <= set(extras)
        case ["lm_eval" | "gcloud" | "hf" | "unzip", *_] if whole:
            pass  # other people's programs, which NOT_RUN accounts for
        case _:
            raise AssertionError(f"Nothing checks `{command}`.")


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_commands_that_are_not_run_or_only_named_exist(page):
    for language, text in samples(page):
        if language == "sh" and not is_run(language, text):
            check_without_running(text)
    for span in inline(page, "code_inline"):
        if re.match(r"(mobilize|python|pip) ", span.content):
            check_without_running(span.content, whole=False)


def test_the_demos_commands_parse():
    for name, *arguments in DEV_JOBS["demo"][2]:
        assert name == "mobilize"
        parse(arguments)


@pytest.mark.parametrize(
    "command", ["mobilize bench a --repeat 2", "mobilize bench", "mobilize push a b", "python demo.py", "pip upgrade"]
)
def test_a_command_that_has_drifted_is_caught(command):
    with pytest.raises(Exception, match="No such option|Missing|unexpected extra|Nothing checks"):
        check_without_running(command)


def flags_of(verb):
    return {name for flag in VERBS[verb].params for name in (*flag.opts, *flag.secondary_opts)}


def unknown_flags(text):
    """A table of flags belongs to the verb that its heading names, or else to the page's first command."""
    verbs = "|".join(VERBS)
    for section in re.split(r"^(?=#+ )", text, flags=re.MULTILINE):
        first_cells = re.findall(r"^\| (`-[^|]*)\|.*$(?!\n\|-)", section, re.MULTILINE)  # not a header
        if flags := re.findall(r"`(--?[a-z-]+)", " ".join(first_cells)):
            heading = section.partition("\n")[0].lower()
            verb = (re.search(rf"\b({verbs})\b", heading) or re.search(rf"mobilize ({verbs})\b", text))[1]
            yield from (f"{verb} {flag}" for flag in flags if flag not in flags_of(verb))


@pytest.mark.parametrize("page", [page for page in PAGES if "| `--" in page.read_text("utf-8")], ids=page_id)
def test_each_flag_in_a_table_belongs_to_its_verb(page):
    assert list(unknown_flags(page.read_text("utf-8"))) == []


def test_a_flag_of_another_verb_is_caught():
    rows = "| `--repeats`, `--seed N` | |\n"
    page = f"# Talking\n\n    mobilize chat a.litertlm\n\n{rows}\n## Bench flags\n\n{rows}"
    assert list(unknown_flags(page)) == ["chat --repeats", "bench --seed"]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_flags_that_are_named_alone_exist(page):
    scripts = "".join(
        file.read_text("utf-8") for file in (*ROOT.glob("benchmarks/*.py"), ROOT / "device/pytest_plugin.py")
    )
    known = {"--verbose", *re.findall(r'"(--[\w-]+)"', scripts)}.union(*map(flags_of, VERBS))
    named = [span.content.split()[0] for span in inline(page, "code_inline") if span.content.startswith("--")]
    assert set(named) <= known


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_and_paths_lead_somewhere(page):
    for link in inline(page, "link_open", "image"):
        target = link.attrs.get("href") or link.attrs["src"]
        if "://" not in target:
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), target
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], target
    for span in inline(page, "code_inline"):
        if re.fullmatch(rf"({FOLDERS})/[\w./-]+", span.content):
            assert (ROOT / span.content).exists()


@pytest.mark.parametrize(
    ("language", "text"),
    [pytest.param(*each, id=page_id(page)) for page in PAGES for each in samples(page) if each[0] in ("toml", "json")],
)
def test_sample_files_are_read(tmp_path, language, text):
    file = tmp_path / f"sample.{language}"
    file.write_text(text, "utf-8")
    if language == "json":
        assert len((read_tasks if '"answer"' in text else read_documents)(file)) == len(text.splitlines())
    elif "format" in (keys := set(tomllib.loads(text))):
        assert load_recipe(file).plan(read_shape(TINY, "tiny"))
    else:
        assert (read_toml(file, Suite) if "bundles" in keys else ExportSettings.read({}, file)).model_fields_set == keys


@pytest.fixture(scope="module")
def readers_files(trained_model, tmp_path_factory):
    """What the pages suppose that their reader has already."""
    folder = tmp_path_factory.mktemp("reader")
    for name in (SMOL, "minicpm5-2b"):  # a folder wins over a hub id or a preset of its name
        shutil.copytree(trained_model, folder / name)
    random_adapter(folder / "my-adapter", folder / SMOL)
    bundle = export(trained_model, output=folder / "smol.litertlm", ctx="1k", verify=False).path
    for name in ("int8", "int4", "minicpm5-2b-int8-8k-cpu", "smol-135m", "smol-360m", "granite-350m"):
        shutil.copy(bundle, folder / f"{name}.litertlm")
    (folder / "city.json").write_text('{"type": "object", "properties": {"city": {"enum": ["Paris"]}}}')
    (folder / "tools.json").write_text(json.dumps([TOOL]))
    (folder / "wiki.txt").write_text(SAMPLE_TEXT.read_text("utf-8")[:3000], "utf-8")
    (folder / "gsm8k.jsonl").write_text('{"question": "What is 2 + 2?", "answer": "2 + 2 = 4\\n#### 4"}\n')
    (folder / "orders.jsonl").write_text('{"question": "Two rolls, please. How many?", "answer": "2"}\n')
    bench(bundle, "local", out=folder / "results-main", **QUICK)
    shutil.copytree(folder / "results-main", folder / "results-branch")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if any(is_run(*each) for each in samples(p))], ids=page_id)
def test_the_samples_run(page, readers_files, rig, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "reader"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the commands run in this process
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{QUESTION}\n"))
    stand_ins, steps = STAND_INS | {"R5CT1": rig.phone().serial}, []
    for language, shown in samples(page):
        text = shown
        for pattern, replacement in stand_ins.items():
            text = re.sub(pattern, replacement, text)
        if language == "toml" and "bundles" in tomllib.loads(text):
            Path("suite.toml").write_text(f"repeats = 1\n{text}", "utf-8")
        elif language == "python" and "def test_" in text:
            Path("test_sample.py").write_text(text, "utf-8")
        elif is_run(language, shown):
            steps.append((language, text))

    for language, text in steps:
        if language == "python":
            exec(compile(text, page, "exec"), {})
            continue
        name, *arguments = shlex.split(text)
        if name == "pytest":
            assert subprocess.run([sys.executable, "-m", "pytest", *arguments]).returncode == 0, text
        else:
            assert name == "mobilize", f"`{text}` can't be run here. Give the reason in NOT_RUN."
            assert not app(arguments, standalone_mode=False), text
