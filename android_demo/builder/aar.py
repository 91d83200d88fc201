"""The Android library as the files of one Maven artifact: an AAR, its sources and a POM."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from mobilize.android_demo.builder.java import ANDROID, LIBRARY_MANIFEST, compile_java, copy_sources
from mobilize.android_demo.builder.jni import ABIS, LIBRARY, jni_library
from mobilize.android_demo.builder.toolchain import QUICK_START, Toolchain, cached_jars, run
from mobilize.base.native import RUNTIME_VERSION
from mobilize.device.runner.library import android_library
from mobilize.device.targets.phone import MIN_API_LEVEL
from mobilize.progress import Progress

GROUP, ARTIFACT = "mobilize", "mobilize-android"
# An app gets these from its usual repositories. They are old, so that they raise no app's own versions.
DEPENDENCIES = (
    "org.jetbrains.kotlin:kotlin-stdlib:1.9.25",
    "org.jetbrains.kotlinx:kotlinx-coroutines-core-jvm:1.8.1",
    "org.jspecify:jspecify:1.0.0",
)

POM = """\
<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  {own}
  <packaging>aar</packaging>
  <description>Runs a bundle from mobilize in an Android app. It holds Google's LiteRT-LM {runtime}.</description>
  <licenses><license><name>Apache-2.0</name></license></licenses>
  <dependencies>
{dependencies}  </dependencies>
</project>
"""


def coordinates() -> str:
    return f"{GROUP}:{ARTIFACT}:{version('mobilize')}"


def file_names() -> list[str]:
    """Where a Maven repository has the AAR, the sources and the POM."""
    stem = "{0}/{1}/{2}/{1}-{2}".format(*coordinates().split(":"))
    return [f"{stem}.aar", f"{stem}-sources.jar", f"{stem}.pom"]


def assemble(tools: Toolchain, work: Path, repository: Path, progress: Progress) -> None:
    """Builds the library in the empty folder `work`, and writes its files under `repository`."""
    kotlin = cached_jars("kotlin", "Check the network and Maven's settings.", progress)
    files = {f"jni/{abi}/liblitert-lm.so": android_library(abi, progress) for abi in ABIS}
    files |= {f"jni/{abi}/libmobilize_jni.so": jni_library(abi) for abi in ABIS}
    aar, sources, pom = (repository / name for name in file_names())
    aar.parent.mkdir(parents=True)
    with progress.task("build"):
        compile_java(tools, work)
        _compile_kotlin(tools, kotlin, work)
        _zip(work / "classes.jar", _files_in(work / "classes"))
        _write_manifest(work / "AndroidManifest.xml")
        (work / "R.txt").touch()
        files |= {name: work / name for name in ("AndroidManifest.xml", "classes.jar", "R.txt")}
        _zip(aar, files | {"proguard.txt": LIBRARY / "main/proguard.txt"})
        _zip(sources, _files_in(work / "java", work / "kotlin"))
    tags = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    needed = "".join(f"    <dependency>{tags.format(*each.split(':'))}</dependency>\n" for each in DEPENDENCIES)
    text = POM.format(own=tags.format(*coordinates().split(":")), runtime=RUNTIME_VERSION, dependencies=needed)
    pom.write_text(text, encoding="utf-8")


def _compile_kotlin(tools: Toolchain, jars: Mapping[str, Path], work: Path) -> None:
    copy_sources(LIBRARY / "main/kotlin", work / "kotlin")
    compiler = "-cp", _class_path(jars.values()), "org.jetbrains.kotlin.cli.jvm.K2JVMCompiler"
    used = (jar for name, jar in jars.items() if "stdlib" in name or "coroutines" in name)
    classes = _class_path([Path("classes"), tools.android_jar, *used])
    options = "-no-stdlib", "-no-reflect", "-module-name", ARTIFACT, "-language-version", "1.9", "-api-version", "1.9"
    options_and_files = *options, "-cp", classes, "-d", "classes", "kotlin"
    run("compile the Kotlin", tools.java, QUICK_START, *compiler, *options_and_files, cwd=work)


def _class_path(parts: Iterable[Path]) -> str:
    return os.pathsep.join(map(str, parts))


def _write_manifest(path: Path) -> None:
    ElementTree.register_namespace("android", ANDROID.strip("{}"))
    manifest = ElementTree.parse(LIBRARY_MANIFEST)
    manifest.getroot().insert(0, ElementTree.Element("uses-sdk", {f"{ANDROID}minSdkVersion": str(MIN_API_LEVEL)}))
    manifest.write(path, encoding="utf-8", xml_declaration=True)


def _files_in(*folders: Path) -> dict[str, Path]:
    return {f.relative_to(folder).as_posix(): f for folder in folders for f in folder.rglob("*") if f.is_file()}


def _zip(path: Path, files: Mapping[str, Path]) -> None:
    """Its entries have no date, so that a rebuild gives the same bytes and Gradle has nothing to do again."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name].read_bytes(), zipfile.ZIP_DEFLATED, 1)
