"""Cross-compiles the app's JNI library with `ziglang`. setup.py runs this file, so it imports nothing of ours."""

import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent  # through the links of a strict editable install
SOURCE = HERE / "app/src/main/cpp"
ABIS = {"arm64-v8a": "aarch64-linux-android", "x86_64": "x86_64-linux-android"}
PAGE_BYTES = 16384  # the largest pages that Android uses


def jni_library(abi: str) -> Path:
    """libchat_jni.so for one of ABIS. A wheel holds them all; in a checkout, a changed source is compiled again."""
    sources = [*sorted(SOURCE.glob("*.[ch]")), HERE / "no_ndk/jni.h", HERE / "jni.py"]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    library = HERE / "bin" / f"{abi}.{digest[:12]}"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent, prefix=".") as scratch:
            _compile(abi, Path(scratch)).replace(library)
        for stale in set(library.parent.glob(f"{abi}.*")) - {library}:
            stale.unlink(missing_ok=True)
    return library


def _compile(abi: str, scratch: Path) -> Path:
    def link(name: str, *arguments: str | Path) -> None:
        command: list[str | Path] = [sys.executable, "-m", "ziglang", "cc", "-target", ABIS[abi], "-O2", "-s"]
        command += ["-shared", "-fPIC", "-ffreestanding", "-nostdlib", "-fno-stack-protector", *arguments]
        command += [f"-Wl,-z,{kind}-page-size={PAGE_BYTES}" for kind in ("max", "common")]
        command += [f"-Wl,-soname,{name}", "-Wl,-z,defs", "-o", name]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"Could not compile the app's JNI library for {abi}. Install mobilize again.\n{done.stderr}")

    # An empty library with the runtime's name and functions is enough to link against.
    functions = re.findall(r"\b(litert_lm_\w+)\(", (SOURCE / "litert_lm.h").read_text(encoding="utf-8"))
    (scratch / "stub.c").write_text("".join(f"void {function}(void) {{}}\n" for function in functions))
    link("liblitert-lm.so", "stub.c")
    warnings = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    link("libchat_jni.so", *warnings, "-I", HERE / "no_ndk", SOURCE / "chat_jni.c", "liblitert-lm.so")
    return scratch / "libchat_jni.so"
