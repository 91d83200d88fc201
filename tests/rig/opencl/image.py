"""Builds the files of a phone with a GPU. Mesa needs glibc, so there glibc's loader stands in for Android's."""

import re
import sys
from pathlib import Path

from mobilize.device.runner import library
from tests.rig import image as rig

HERE = Path(__file__).parent
SUITES = ("trixie", "trixie-backports")  # Debian 12's own Mesa has no float16
# The phone's other programs have a glibc of their own, so Mesa's libraries move to where only this loader looks.
DEBIANS, LIBRARIES = "/usr/lib/x86_64-linux-gnu", "/usr/lib/android-with-gpu"
ANDROIDS = ("libdl", "libm", "liblog", "libandroid", "libEGL", "libGLESv2", "libGLESv3")
RENAMED = {"strerror_r": "__xpg_strerror_r"}


def compile_library(output, *arguments):
    cc = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-linux-gnu.2.36", "-O2", "-fno-builtin", "-w", "-s"]
    rig.run(*cc, "-shared", "-fPIC", f"-Wl,-soname,{output.name}", *arguments, "-o", output)


def defined_in(*files):
    return set(re.findall(r"^\w+ \w (\w+)", rig.run("nm", "-D", "--defined-only", *files), re.MULTILINE))


def add_bionic(libraries, scratch):
    """Android's programs ask for each symbol in the version LIBC, which glibc's own users never see.

    So one library has the rig's shim in that version, and passes on to glibc all else that they ask for.
    """
    sources = [rig.HERE / "bionic_shim.c", HERE / "egl.c", '-DRIG_LIBRARIES="/system/lib64"']
    compile_library(bare := scratch / "bare.so", *sources)
    defined = defined_in(bare)
    runtime = rig.run("nm", "-D", "-u", library.android_library("x86_64"))
    glibc = defined_in(libraries / "libc.so.6", libraries / "libm.so.6")
    wanted = set(re.findall(r"(\w+)@LIBC", runtime))
    wanted |= set(re.findall(r"(\w+)\(", (Path(library.__file__).parent / "bionic.h").read_text()))
    lines = [".text"]
    for name in sorted(wanted & glibc - defined - {"stderr", "stdout"}):
        lines += [f".globl to_{name}", f".type to_{name}, @function", f".symver to_{name}, {name}@LIBC"]
        lines += [f"to_{name}: jmp {RENAMED.get(name, name)}@PLT"]
    for name in sorted(set(re.findall(rf"U ({rig.GRAPHICS})", runtime)) - defined):
        lines += [f".globl {name}", f"{name}: xor %eax, %eax; ret"]
    for name in ("stdout", "stderr"):
        lines += [".data", f".globl to_{name}", f".symver to_{name}, {name}@LIBC", f"to_{name}: .quad _IO_2_1_{name}_"]
    (scratch / "passed_on.s").write_text("\n".join([*lines, ""]))
    (scratch / "versions").write_text("LIBC_N { __write_chk; }; LIBC { *; };")
    versioned = [scratch / "passed_on.s", f"-Wl,--version-script={scratch / 'versions'}"]
    compile_library(libraries / "libc.so", *sources, *versioned, "-lm")
    for name in ANDROIDS:
        (libraries / f"{name}.so").symlink_to("libc.so")


def build(image, scratch):
    apt = rig.private_apt(scratch, SUITES)
    rig.run(*apt, "-dy", "--no-install-recommends", "-t", SUITES[1], "install", "mesa-opencl-icd", "opencl-c-headers")
    for package in scratch.glob("archives/*.deb"):
        rig.run("dpkg", "-x", package, image)
    libraries = Path(f"{image}{DEBIANS}").rename(f"{image}{LIBRARIES}")
    loader = (libraries / "ld-linux-x86-64.so.2").read_bytes()
    (image / "linker64").write_bytes(loader.replace(DEBIANS.encode(), LIBRARIES.encode()))
    (image / "linker64").chmod(0o755)
    add_bionic(libraries, scratch)
    (headers,) = image.glob("usr/lib/llvm-*/lib/clang/*/include")
    flags = [f"-I{image}/usr/include", f'-DCLANG_HEADERS="/{headers.relative_to(image)}"']
    compile_library(libraries / "libOpenCL.so", HERE / "driver.c", *flags, libraries / "libOpenCL.so.1")


def opencl_image():
    return rig.cached("opencl", build, [HERE / "image.py", *sorted(HERE.glob("*.c"))])
