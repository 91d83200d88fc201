"""Builds the JNI libraries. setup.py runs this file, so it may import only mobilize's runner/build.py."""

import re
from pathlib import Path

from mobilize.device.runner.build import PAGE_BYTES, SOURCE, WARNINGS, Compiler, built

HERE = Path(__file__).resolve().parent  # through the links of a strict editable install
APP = HERE.parent / "app/src"
LIBRARY = HERE.parent / "library/src"
HEADER = SOURCE / "litert_lm.h"
JNI_SOURCE = LIBRARY / "main/cpp/mobilize_jni.c"
BENCHMARK_SOURCE = APP / "benchmark/cpp/benchmark_jni.c"
FLAGS = [*WARNINGS, "-Wno-unused-parameter", "-Wl,-z,defs", "-I", str(HERE / "no_ndk"), "-I", str(SOURCE)]
FLAGS += [f"-Wl,-z,{kind}-page-size={PAGE_BYTES}" for kind in ("max", "common")]
ABIS = ("arm64-v8a", "x86_64")


def jni_library(abi: str) -> Path:
    return built(HERE / "bin", f"android-{abi}", [JNI_SOURCE, HEADER, HERE / "no_ndk/jni.h", HERE / "jni.py"], _build)


def _build(zig: Compiler) -> Path:
    functions = re.findall(r"^ +F\([^,]+, (\w+)", HEADER.read_text(encoding="utf-8"), re.MULTILINE)
    runtime = zig.stub("liblitert-lm.so", [f"litert_lm_{function}" for function in functions])
    libc = zig.stub("libc.so", ["pthread_key_create", "pthread_setspecific"])
    return zig.library("libmobilize_jni.so", *FLAGS, JNI_SOURCE, runtime, libc)


def benchmark_library(abi: str) -> Path:
    sources = [BENCHMARK_SOURCE, *SOURCE.glob("*.[ch]"), HERE / "no_ndk/jni.h", HERE / "jni.py"]
    return built(HERE / "bin", f"android-{abi}", sources, _build_benchmark, prefix="benchmark-")


def _build_benchmark(zig: Compiler) -> Path:
    """Builds the runner as a library, without `main`. Symbols have no version, so the tests' C library can stand in."""
    runner = sorted(source for source in SOURCE.glob("*.c") if source.name not in ("main.c", "windows.c"))
    stubs = zig.bionic_stubs(SOURCE / "bionic.h", BENCHMARK_SOURCE)
    flags = [*FLAGS, "-DRUNNER_IN_APP", "-fvisibility=hidden"]
    return zig.library("libbenchmark_jni.so", *flags, BENCHMARK_SOURCE, *runner, *stubs)
