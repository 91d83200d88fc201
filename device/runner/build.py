"""Cross-compiles C with the `ziglang` package: the runner here, and the app's JNI library for android_demo.

setup.py runs this file before mobilize is installed, so it imports no other module of mobilize.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

SOURCE = Path(__file__).resolve().parent  # through the links of a strict editable install

# The phones' ABIs, and the hosts for which Google builds LiteRT-LM, each with its name in zig.
TARGETS = {
    "android-arm64-v8a": "aarch64-linux-android",
    "android-x86_64": "x86_64-linux-android",
    "linux-x86_64": "x86_64-linux-gnu.2.27",
    "linux-aarch64": "aarch64-linux-gnu.2.27",
    "darwin-arm64": "aarch64-macos.12.0",
    "windows-amd64": "x86_64-windows-gnu",
}

PAGE_BYTES = 16384  # the largest page size that Android uses
FREESTANDING = ["-ffreestanding", "-nostdlib", "-fno-stack-protector"]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


class Compiler:
    """zig's C compiler for one of TARGETS, working in a temporary folder."""

    def __init__(self, target: str, folder: Path) -> None:
        self.target, self.folder = target, folder

    def link(self, name: str, *arguments: str | Path) -> Path:
        command = [sys.executable, "-m", "ziglang", "cc", "-target", TARGETS[self.target], "-O2", "-s", *arguments]
        done = subprocess.run([*command, "-o", name], cwd=self.folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"Could not compile {name} for {self.target}. Install mobilize again.\n{done.stderr}")
        return self.folder / name

    def library(self, name: str, *arguments: str | Path) -> Path:
        return self.link(name, *FREESTANDING, "-shared", "-fPIC", f"-Wl,-soname,{name}", *arguments)

    def stub(self, name: str, functions: Sequence[str], version: str = "") -> str:
        """A library of empty functions to link against, in place of one that exists only on the phone."""
        (self.folder / "stub.c").write_text("".join(f"void {function}(void) {{}}\n" for function in functions))
        (self.folder / "stub.map").write_text(f"{version} {{ global: {'; '.join(functions)}; local: *; }};\n")
        return self.library(name, "-w", "-Wl,--version-script=stub.map", "stub.c").name

    def bionic_stubs(self, *sources: Path, version: str = "") -> list[str]:
        """Make stubs of libc.so and libdl.so, from the declarations in `sources` that begin with LIBC and LIBDL."""
        text = "".join(source.read_text(encoding="utf-8") for source in sources)
        functions = {
            name: re.findall(rf"^{name.upper()} [^(]*?(\w+)\(", text, re.MULTILINE) for name in ("libc", "libdl")
        }
        return [self.stub(f"{name}.so", list(dict.fromkeys(found)), version) for name, found in functions.items()]


def built(
    folder: Path, target: str, sources: Iterable[Path], build: Callable[[Compiler], Path], prefix: str = ""
) -> Path:
    """The path of a binary in `folder`, which `build` makes unless it is there.

    Its name holds a hash of its sources. A wheel comes with every binary, and a checkout builds those that changed.
    """
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted([*sources, SOURCE / "build.py"])))
    binary = folder / f"{prefix}{target}.{digest.hexdigest()[:12]}"
    if not binary.exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            build(Compiler(target, Path(scratch))).replace(binary)
        for stale in set(folder.glob(f"{prefix}{target}.*")) - {binary}:
            stale.unlink(missing_ok=True)
    return binary


def runner_binary(target: str) -> Path:
    return built(SOURCE / "bin", target, SOURCE.glob("*.[ch]"), _build_runner)


def _build_runner(zig: Compiler) -> Path:
    flags: list[str | Path] = [SOURCE / "posix.c"]
    if zig.target.startswith("android"):
        flags += [*FREESTANDING, "-fPIE", "-pie", "-Wl,--dynamic-linker=/system/bin/linker64"]
        flags += [f"-Wl,-z,max-page-size={PAGE_BYTES}"]
        flags += zig.bionic_stubs(SOURCE / "bionic.h", version="LIBC")
    elif zig.target.startswith("windows"):
        flags = [SOURCE / "windows.c", *FREESTANDING, "-Wl,--entry=mainCRTStartup", "-Wl,--subsystem,console"]
        flags += ["-lkernel32"]
    common = [SOURCE / name for name in ("main.c", "steps.c", "text.c", "watch.c", "work.c")]
    return zig.link("runner.exe", *WARNINGS, *common, *flags)
