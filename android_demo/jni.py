"""Builds the app's JNI library. setup.py runs this file, so of mobilize it may import only the builder."""

import re
from pathlib import Path

from mobilize.device.runner.build import PAGE_BYTES, SOURCE, WARNINGS, Compiler, built

HERE = Path(__file__).resolve().parent  # through the links of a strict editable install
JNI_SOURCE, HEADER = HERE / "app/src/main/cpp/chat_jni.c", SOURCE / "litert_lm.h"
ABIS = ("arm64-v8a", "x86_64")


def jni_library(abi: str) -> Path:
    return built(HERE / "bin", f"android-{abi}", [JNI_SOURCE, HEADER, HERE / "no_ndk/jni.h", HERE / "jni.py"], _build)


def _build(zig: Compiler) -> Path:
    functions = re.findall(r"^ +F\([^,]+, (\w+)", HEADER.read_text(encoding="utf-8"), re.MULTILINE)
    runtime = zig.stub("liblitert-lm.so", [f"litert_lm_{function}" for function in functions])
    flags = [*WARNINGS, "-Wno-unused-parameter", "-Wl,-z,defs"]
    flags += [f"-Wl,-z,{kind}-page-size={PAGE_BYTES}" for kind in ("max", "common")]
    return zig.library("libchat_jni.so", *flags, "-I", HERE / "no_ndk", "-I", SOURCE, JNI_SOURCE, runtime)
