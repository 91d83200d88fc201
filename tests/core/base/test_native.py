"""mobilize's declarations of LiteRT-LM's C API, against those of Google's own binding in the same wheel."""

import ctypes
import re
import shutil
import subprocess
import sys

import pytest
from litert_lm import _ffi

from mobilize import BadInputError, PlatformError
from mobilize.base import native
from mobilize.bundle.reader import read_bundle
from mobilize.device import connect
from mobilize.device.runner.build import SOURCE
from mobilize.device.runner.job import RunnerJob
from mobilize.progress import SILENT
from mobilize.runtime import Engine
from tests.support.actor import CALLS, FIRST, PARAMETERS, RULES, TOOLS
from tests.support.cli import mobilize
from tests.support.needs import ROOT
from tests.support.replies import collect

HEADER = (SOURCE / "litert_lm.h").read_text("utf-8")
TYPES = {
    **{"Handle": ctypes.c_void_p, "void *": ctypes.c_void_p, "char *": ctypes.c_char_p, "bool": ctypes.c_bool},
    **{"int": ctypes.c_int, "unsigned": ctypes.c_uint, "size_t": ctypes.c_size_t},
    **{"float": ctypes.c_float, "double": ctypes.c_double, "StreamCallback": _ffi.STREAM_CALLBACK_TYPE},
}
# The binding has no use for these two. Every load calls the first, and every chat with tools the second.
NOT_IN_THE_BINDING = {"get_api_version", "conversation_config_set_stream_tool_calls", "conversation_wait_until_done"}


def ctype(declaration):
    base, stars = re.match(r"\s*(?:const )?(\w+) ?(\**)", declaration).groups()
    base, stars = (f"{base} *", stars[1:]) if base in ("void", "char") else (base, stars)
    return ctypes.POINTER(TYPES[base]) if stars == "*" else ctypes.POINTER(ctype(f"{base} *")) if stars else TYPES[base]


def test_the_header_declares_each_function_as_the_binding_does():
    library, undeclared = _ffi._get_lib(), set()
    functions = re.findall(r"^ +F\(([^,]+), (\w+), (.*)\)", HEADER, re.MULTILINE)
    assert len(functions) == HEADER.count("    F(") > 80
    for result, name, parameters in functions:
        function = getattr(library, f"litert_lm_{name}")
        if function.argtypes is None:
            undeclared.add(name)
            continue
        theirs = [ctypes.c_char_p if kind is _ffi.c_string_p else kind for kind in function.argtypes]
        assert theirs == ([] if parameters == "void" else list(map(ctype, parameters.split(",")))), name
        assert (result == "void") == name.endswith("_delete"), name
        assert result == "void" or function.restype == ctype(result), name
    assert undeclared == NOT_IN_THE_BINDING


def test_each_call_from_python_fits_the_bindings_declaration(actor, monkeypatch):
    """ctypes refuses an argument of another type than the one declared."""
    monkeypatch.setattr(native, "library", _ffi._get_lib)
    with Engine(actor, threads=1) as engine:
        for _ in range(2):
            assert collect(engine.chat([RULES]).send("One?", repetition_penalty=1.01))[1] == FIRST
        assert collect(engine.chat(tools=TOOLS).send("Weather?"))[2][0][1] == CALLS[0]
        assert collect(engine.chat().send("JSON?", think=True, budget=50, json_schema=PARAMETERS))[1]


def test_every_pin_names_the_one_release():
    assert f'#define RUNTIME_VERSION "{native.RUNTIME_VERSION}"' in HEADER
    for file in ("pyproject.toml", "constraints.txt"):
        assert re.findall(r"litert-lm-api==([\d.]+)", (ROOT / file).read_text("utf-8")) == [native.RUNTIME_VERSION]
    version = [ctypes.c_int() for _ in range(3)]
    native.call("get_api_version", *map(ctypes.byref, version))
    assert f"API_MAJOR = {version[0].value}, API_MINOR = {version[1].value} " in HEADER


@pytest.mark.parametrize(
    "command", ["doctor --device local", "bench BUNDLE --device local", "inspect BUNDLE --check", "chat BUNDLE -p Hi"]
)
def test_another_release_in_the_environment_is_named(tiny_bundle, tmp_path, command):
    (other := tmp_path / "site/litert_lm_api-0.18.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: litert-lm-api\nVersion: 0.18.1\n")
    env = {"PYTHONPATH": ":".join([str(other.parent), *sys.path])}
    done = mobilize(*(tiny_bundle if word == "BUNDLE" else word for word in command.split()), env=env, cwd=tmp_path)
    said = " ".join((done.stdout + done.stderr).split())
    assert (done.returncode, f"litert-lm-api {native.RUNTIME_VERSION}, and 0.18.1 is installed" in said) == (3, True), (
        said
    )


@pytest.mark.parametrize(
    "source", ["int other;", "int litert_lm_get_api_version(int *a, int *b, int *c) { *a = 2, *b = 1; return 0; }"]
)
def test_the_runner_refuses_a_library_of_another_release(tmp_path, source):
    compiler = [sys.executable, "-m", "ziglang", "cc", "-O2", "-shared", "-nostdlib", "-x", "c", "-", "-o", "other.so"]
    subprocess.run(compiler, input=source, text=True, cwd=tmp_path, check=True)
    with connect("local") as device:
        runner = device.install(SILENT)
        with (
            RunnerJob(runner, runner.worker(), timeout_s=120) as job,
            pytest.raises(PlatformError, match=f"this is not LiteRT-LM {native.RUNTIME_VERSION}"),
        ):
            job.step("library", tmp_path / "other.so")


def test_a_name_that_the_runtime_cannot_take_is_refused(tiny_bundle, tmp_path):
    with pytest.raises(BadInputError, match="has a double quote"):
        Engine(shutil.copy(tiny_bundle, tmp_path / 'a "tiny" one.litertlm'))


def test_a_bundle_declares_its_runtime_and_one_that_needs_a_later_is_refused(tiny_bundle):
    bundle = read_bundle(tiny_bundle)
    assert (bundle.metadata.min_runtime_version, list(bundle.metadata.suppress_tokens.ids)) == ("0.20.1", [])
    bundle.metadata.min_runtime_version = "0.100"
    with pytest.raises(BadInputError, match="needs LiteRT-LM 0.100 or later, and mobilize has 0.20.1"):
        Engine(bundle)
