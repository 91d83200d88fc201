"""Fetches what builds and runs the app, once, to the user's cache. Nothing is installed on the machine."""

import hashlib
import os
import platform
import shutil
import sys
import zipfile
from pathlib import Path
from unittest import mock

from mobilize.android_demo.builder import toolchain
from mobilize.device.runner.library import SHA256, android_library
from mobilize.progress import SILENT
from tests.rig.image import RigUnavailableError, cached, run, unpack_packages

HERE = Path(__file__).parent
LIBRARIES = "log base backtrace cutils utils ziparchive androidfw aapt art nativebridge nativeloader"
PACKAGES = ["aapt", "apksigner", "dexdump", "zipalign", "libapksig-java", "libprotobuf-lite32", "libprotobuf32"]
PACKAGES += ["libzopfli1", "p7zip", "p7zip-full", *(f"android-lib{name}" for name in LIBRARIES.split())]
ANDROID_8 = "org.robolectric:android-all-instrumented:8.0.0_r4-robolectric-r1-i7"  # a pom takes only one version


def without_sdk(folder, tools):
    """The environment of a Debian machine that has the packages and no SDK."""
    return {"ANDROID_HOME": str(folder / "no-sdk"), "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def _add_debian(image, scratch):
    unpack_packages(PACKAGES, image / "debian", scratch)
    search = ":".join(f"$usr/lib/{folder}" for folder in ("x86_64-linux-gnu/android", "x86_64-linux-gnu", "p7zip", ""))
    programs = {name: f'LD_LIBRARY_PATH="{search}" exec "$usr/bin/{name}"' for name in ("aapt2", "zipalign", "dexdump")}
    programs["apksigner"] = 'exec java -cp "$usr/share/java/*" com.android.apksigner.ApkSignerTool'
    (image / "bin").mkdir()
    for name, command in programs.items():
        (image / "bin" / name).write_text(
            f'#!/bin/sh\nusr=$(dirname "$(readlink -f "$0")")/../debian/usr\n{command} "$@"\n'
        )
        (image / "bin" / name).chmod(0o755)


def _add_jars(image, scratch):
    jars, mvn = image / "jars", ["mvn", "--batch-mode", "--quiet"]
    shutil.copy(HERE / "pom.xml", scratch)
    run(*mvn, f"{toolchain.MAVEN_PLUGIN}:copy-dependencies", f"-DoutputDirectory={jars}", cwd=scratch)
    run(*mvn, f"{toolchain.MAVEN_PLUGIN}:copy", f"-Dartifact={ANDROID_8}", f"-DoutputDirectory={jars}", cwd=scratch)
    for library in jars.glob("*.aar"):
        with zipfile.ZipFile(library) as archive:
            library.with_suffix(".jar").write_bytes(archive.read("classes.jar"))
    (image / "other").mkdir()  # what stays off the class path
    for pattern in ("android-all-*", "r8-*", "*.signature"):
        for file in jars.glob(pattern):
            file.rename(image / "other" / file.name)


def _build(image, scratch):
    _add_debian(image, scratch)
    _add_jars(image, scratch)
    with mock.patch.dict(os.environ, without_sdk(scratch, image), MOBILIZE_CACHE=str(image / "cache")):
        toolchain.find_toolchain()
        toolchain.cached_jars("kotlin", "", SILENT)
        for abi in SHA256:
            android_library(abi)


def app_tools():
    """A folder with `bin`, `jars`, `other`, and `cache`: what mobilize itself fetches on its first build."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise RigUnavailableError("the app's tests need Debian 12 for x86-64")
    if missing := [name for name in ("apt-get", "javac", "mvn") if not shutil.which(name)]:
        raise RigUnavailableError(f"the app's tests need Debian 12, a JDK and Maven, and there is no {missing[0]}")
    pins = Path(toolchain.__file__).with_name("jars.toml")
    recipe = b"".join(Path(file).read_bytes() for file in (__file__, HERE / "pom.xml", pins))
    return cached(f"app-{hashlib.sha256(recipe + str(SHA256).encode()).hexdigest()[:8]}", _build)
