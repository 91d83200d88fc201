"""Cross-compiles the runner with the `ziglang` package. setup.py runs this file, so it imports nothing of ours."""

import hashlib
import re
import subprocess
import sys
import tempfile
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

_FREESTANDING = ["-ffreestanding", "-nostdlib", "-fno-stack-protector"]


def runner_binary(target: str) -> Path:
    """The runner for one of TARGETS. A wheel holds them all; in a checkout, a changed source is compiled again."""
    sources = sorted([*SOURCE.glob("*.[ch]"), SOURCE / "build.py"])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    binary = SOURCE / "bin" / f"{target}.{digest[:12]}"
    if not binary.exists():
        binary.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=binary.parent, prefix=".") as scratch:
            _compile(target, Path(scratch)).replace(binary)
        for stale in set(binary.parent.glob(f"{target}.*")) - {binary}:
            stale.unlink(missing_ok=True)
    return binary


def _compile(target: str, scratch: Path) -> Path:
    def cc(*arguments: str | Path) -> None:
        command = [sys.executable, "-m", "ziglang", "cc", "-target", TARGETS[target], "-O2", "-s", *arguments]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"Could not compile the runner for {target}. Install mobilize again.\n{done.stderr}")

    flags: list[str | Path]
    if target.startswith("android"):
        stubs = _android_stubs(scratch)
        for name in stubs:
            link = [f"-Wl,-soname,{name}.so", f"-Wl,--version-script={name}.map"]
            cc(*_FREESTANDING, "-shared", "-fPIC", "-w", *link, f"{name}.c", "-o", f"{name}-stub.so")
        flags = [*_FREESTANDING, "-fPIE", "-pie", "-Wl,--dynamic-linker=/system/bin/linker64"]
        flags += ["-Wl,-z,max-page-size=16384", SOURCE / "posix.c", *(f"{name}-stub.so" for name in stubs)]
    elif target.startswith("windows"):
        flags = [*_FREESTANDING, "-Wl,--entry=mainCRTStartup", "-Wl,--subsystem,console", SOURCE / "windows.c"]
        flags += ["-lkernel32"]
    else:
        flags = [SOURCE / "posix.c"]
    common = [SOURCE / name for name in ("main.c", "text.c", "watch.c", "work.c")]
    cc("-Wall", "-Wextra", "-Werror", *common, *flags, "-o", "runner.exe")
    return scratch / "runner.exe"


def _android_stubs(scratch: Path) -> list[str]:
    """Write the sources of empty libraries with the names and symbol versions of Android's own."""
    header = (SOURCE / "bionic.h").read_text(encoding="utf-8")
    names = ["libc", "libdl"]
    for name in names:
        functions = re.findall(rf"^{name.upper()} [^(]*?(\w+)\(", header, re.MULTILINE)
        (scratch / f"{name}.c").write_text("".join(f"void {function}(void) {{}}\n" for function in functions))
        (scratch / f"{name}.map").write_text(f"LIBC {{ global: {'; '.join(functions)}; local: *; }};\n")
    return names
