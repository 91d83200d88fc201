"""Lists what users' programs can depend on, one fact a line, as the installed mobilize gives it.

The last release's `surface/` has the same listings from that release. A line may be added here, and none may disappear
unless REMOVED has it.
"""

import csv
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import httpx
import typer
from pydantic import BaseModel

from mobilize import device, export
from mobilize.android_demo import build_app
from mobilize.cli.main import program
from mobilize.describe import describe
from mobilize.runtime import Engine
from mobilize.server import serve
from tests.support.cli import mobilize

RELEASES = [Path(__file__).parent / version for version in ("0.1.0", "0.2.0")]
RELEASE = RELEASES[-1]
BUNDLE = RELEASE / "bundles/cpu-int8.litertlm"
QUESTION, ANSWER = "Capital of France?", "Paris é 😊"
FOLLOW_UP, SECOND_ANSWER = "And Japan?", "Tokyo."
# The model of 0.2.0 and later knows these too.
GREET, GREETING = "Greet me.", "你好！欢迎？"
ORDER, NUMBER = "Order?", 9400111899223197428490
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"properties": {"id": {"type": "integer"}}}}}]

PACKAGES = ("mobilize", "mobilize.android_demo", "mobilize.device", "mobilize.export", "mobilize.server")
DOCUMENTED = (
    "mobilize.describe.describe",
    "mobilize.device.Device.describe",
    "mobilize.device.Device.serial",
    "mobilize.progress.Progress",
    "mobilize.progress.Progress.note",
    "mobilize.progress.Progress.task",
    "mobilize.runtime.Chat.close",
    "mobilize.runtime.Chat.send",
    "mobilize.runtime.Chunk",
    "mobilize.runtime.ContextFullError",
    "mobilize.runtime.Engine",
    "mobilize.runtime.Engine.chat",
    "mobilize.runtime.Engine.close",
)
KEYED_BY_DATA = ("weights", "tools", "written")  # their keys are names of files and packages
# The endings of the lines that were broken on purpose since the last release. The changelog says what to do about each.
REMOVED = ("chat(draft=)", "manifest/guesses", "manifest/no_guess", "manifest.guesses", "manifest.no_guess")


def missing(name, lines):
    """The lines of one of the last release's listings that are no longer true."""
    listing = (RELEASE / f"surface/{name}.txt").read_text("utf-8").splitlines()
    assert listing
    return sorted({line for line in listing if not line.endswith(REMOVED)} - set(lines))


def command_line():
    """Each verb with each number of arguments that its parser accepts, up to three, and each flag."""
    root = typer.main.get_command(program())
    context = typer.Context(root)
    yield from _flags("mobilize", root)
    for name in root.list_commands(context):
        verb = root.get_command(context, name)
        yield from _flags(f"mobilize {name}", verb)
        for count in range(4):
            with suppress(Exception):  # typer doesn't export its usage errors
                verb.make_context(name, ["ARGUMENT"] * count)
                yield f"mobilize {name}{' ARGUMENT' * count}"


def _flags(prefix, command):
    for option in command.get_params(typer.Context(command)):
        for flag in (*option.opts, *option.secondary_opts) if option.param_type_name == "option" else ():
            yield f"{prefix} {flag}{'' if option.is_flag else ' VALUE'}"
            if option.multiple:
                yield f"{prefix} {flag} VALUE {flag} VALUE"


def python_names():
    exported = [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    for name in (*exported, *DOCUMENTED):
        value = pkgutil.resolve_name(name)
        yield name
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from [f"{name} exits with {value.exit_code}"] if hasattr(value, "exit_code") else []
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
        elif callable(value) and value is not device.Device:  # only `connect` makes a Device
            yield from calls(name, value)


def calls(name, function):
    """Each keyword, and each way to call with positions alone. A new required argument removes the latter."""
    signature = inspect.signature(function)
    positions = []
    for parameter in signature.parameters.values():
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and parameter.name != "self":
            yield f"{name}({parameter.name}=)"
        if parameter.kind == parameter.VAR_KEYWORD and (keywords := get_args(parameter.annotation)):
            yield from (f"{name}({key}=)" for key in keywords[0].__annotations__)
        if parameter.kind == parameter.VAR_POSITIONAL:
            positions += [parameter.name] * 2
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            positions.append(parameter.name)
    required = [p.name for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY and p.default is p.empty]
    for count in range(len(positions) + 1):
        with suppress(TypeError):
            signature.bind(*positions[:count], **dict.fromkeys(required))
            yield f"{name}({', '.join([*positions[:count], *(f'{key}=...' for key in required)])})"


def members(name, value):
    """The path of every key and attribute that can be reached from a JSON document or a returned object."""
    if isinstance(value, list | tuple):
        inner = [(f"{name}[]", item) for item in value]
    elif isinstance(value, dict):
        inner = [] if name.endswith(KEYED_BY_DATA) else [(f"{name}/{key}", item) for key, item in value.items()]
    elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        inner = [(f"{name}.{attribute}", getattr(value, attribute)) for attribute in _attributes(value)]
    else:
        inner = []
    for path, item in inner:
        yield path
        yield from members(path, item)


def _attributes(record):
    properties = [name for name, _ in inspect.getmembers_static(type(record), lambda v: isinstance(v, property))]
    return [name for name in (*vars(record), *properties) if name[0] != "_" and not hasattr(BaseModel, name)]


def _json(verb, *arguments):
    done = mobilize(verb, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    yield f"{verb} --json has schema {document['schema']}"
    yield from members(f"{verb} --json ", document)


def _files(verb, folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        yield f"{verb} writes " + re.sub(r"/[^/]+?(/|\.\w+$)", r"/NAME\1", file.relative_to(folder).as_posix(), count=1)


def _columns(file):
    return next(csv.reader(file.read_text("utf-8-sig").splitlines()))


def export_stage(checkpoint, folder):
    bundle, text, tasks = folder / "model.litertlm", folder / "text.txt", folder / "tasks.jsonl"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 40)
    tasks.write_text('{"prompt": "Capital of France?", "answer": "Paris"}\n')
    yield from _json("export", checkpoint, "-o", bundle, "--ctx", 1024, "--max-kld", 100, "--kld-text", text)
    yield from members("export()", export.export(checkpoint, output=bundle, ctx=1024, max_kld=100, kld_text=text))

    calibrated = RELEASE / "bundles/cpu-int4-calibrated.litertlm"
    yield from _json("inspect", calibrated, "--check")
    yield from members("describe()", describe(calibrated))
    yield from members("describe()", describe(RELEASE / "bundles/cpu-drafted.litertlm"))
    yield from members("check()", export.check(BUNDLE))

    yield from _json("plan", checkpoint, "--ram", "8GB")
    yield from members("plan()", export.plan(checkpoint, ram="8GB"))

    options = {"reference": checkpoint, "text": text, "tasks": tasks, "chunks": 1, "chunk_size": 32, "max_tokens": 8}
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    yield from _json("eval", bundle, *flags, "--csv", folder / "eval.csv")
    yield from (f"eval --csv has {column}" for column in _columns(folder / "eval.csv"))
    yield from members("evaluate()", export.evaluate(bundle, **options))

    with Engine(BUNDLE) as engine, engine.chat() as chat:
        yield from members("Chat.send()", list(chat.send(QUESTION)))
        yield from members("Chat.usage", chat.usage)

    with serve(Engine(BUNDLE), port=0) as url:
        chat = {"messages": [{"role": "user", "content": ORDER}], "tools": TOOLS}
        for route, body in {"chat/completions": chat, "completions": {"prompt": QUESTION}}.items():
            yield from members(f"POST {route} ", httpx.post(f"{url}/{route}", json=body).raise_for_status().json())
        yield from members("GET models ", httpx.get(f"{url}/models").json())


def device_stage(serial, folder):
    """`serial` is a phone of the rig, and the only one."""
    for verb in ("devices", "doctor"):
        yield from _json(verb)
    yield from members("list_devices()", device.list_devices())
    yield from members("doctor()", device.doctor([serial]))
    yield from _json("push", BUNDLE)
    yield from members("push()", device.push(BUNDLE))

    yield from _json("bench", BUNDLE, "--config", RELEASE / "settings/bench.toml", "--out", folder / "bench")
    yield from _files("bench", folder / "bench")
    yield from (f"results.csv column {n} is {name}" for n, name in enumerate(_columns(folder / "bench/results.csv")))
    yield from members("read_results()", device.read_results(folder / "bench"))
    yield from _json("compare", folder / "bench", folder / "bench")
    yield from members("compare()", device.compare(folder / "bench", folder / "bench"))
    yield from _json("report", folder / "bench")
    yield from _json("farm", RELEASE / "settings/suite.toml", "--device", serial, "--out", folder / "farm")
    yield from _files("farm", folder / "farm")

    with device.connect(serial) as phone, device.load(BUNDLE, phone) as engine, engine.chat() as chat:
        yield from members("Device.describe()", phone.describe())
        yield from calls("load().chat", engine.chat)
        yield from calls("load().chat().send", chat.send)
        yield from members("load().chat().send()", list(chat.send(QUESTION)))
    yield from _json("clean")


def app_stage(folder):
    """Needs one phone of the rig, with a package manager."""
    yield from _json("app", BUNDLE, "--out", folder, "--install")
    yield from _files("app", folder)
    yield from members("manifest.json ", json.loads((folder / "manifest.json").read_bytes()))
    yield from members("build_app()", build_app(BUNDLE, folder))


def pytest_plugin(folder):
    """As pytest shows the plugin to a project that has only installed mobilize."""

    def shown(flag):
        command = [sys.executable, "-m", "pytest", flag]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout

    yield from re.findall(r"--mobilize-[\w-]+=\w+", shown("--help"))
    for name in re.findall(r"^(\w+) .*-- \S*device.pytest_plugin\.py", shown("--fixtures"), re.MULTILINE):
        yield f"fixture {name}"
