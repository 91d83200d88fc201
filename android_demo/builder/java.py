"""Compiling Java, always together with the library's."""

import shutil
from pathlib import Path

from mobilize.android_demo.builder import shared
from mobilize.android_demo.builder.jni import HERE, LIBRARY
from mobilize.android_demo.builder.toolchain import QUICK_START, Toolchain, run

ANDROID = "{http://schemas.android.com/apk/res/android}"
LIBRARY_MANIFEST = LIBRARY / "main/AndroidManifest.xml"


def copy_sources(source: Path, target: Path) -> None:
    """Copies contents only, because an installed package may be read-only."""
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)


def compile_java(tools: Toolchain, work: Path) -> None:
    """Adds the library's sources to `work/java`, and compiles all of that folder to `work/classes`."""
    copy_sources(LIBRARY / "main/java", work / "java")
    copy_sources(HERE / "no_jspecify", work / "annotations")
    (work / "java" / shared.PATH).write_text(shared.source(), encoding="utf-8")
    (work / "classes").mkdir()
    sources = sorted(source.relative_to(work).as_posix() for source in (work / "java").rglob("*.java"))
    (work / "sources.txt").write_text("\n".join(sources), encoding="utf-8")
    # Without -parameters, JDK 21 and later write parameters with no names, which crash an older d8.
    options = ["--release", "17", "-XDstringConcat=inline", "-encoding", "UTF-8", "-parameters", "-nowarn"]
    options += ["-cp", str(tools.android_jar), "-sourcepath", "annotations", "-implicit:none", "-proc:none"]
    run("compile the Java", tools.javac, f"-J{QUICK_START}", *options, "-d", "classes", "@sources.txt", cwd=work)
