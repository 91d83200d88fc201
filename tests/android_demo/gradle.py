"""Gradle from conda-forge, and just enough of an Android SDK for the Android Gradle Plugin."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

from mobilize.android_demo.builder import toolchain
from tests.rig.image import cached, run
from tests.support.needs import unavailable

GRADLE = "gradle=9.3.1"
DEX2JAR = "de.femtopedia.dex2jar:dex-tools:2.4.38"
DEX2JAR_SOURCES = sorted(Path(__file__).with_name("dex2jar").glob("*.java"))
BUILD_TOOLS = (
    "aapt aapt2 aidl apksigner d8 dexdump zipalign split-select llvm-rs-cc bcc_compat lld core-lambda-stubs.jar "
    "lib/d8.jar lib/apksigner.jar renderscript/include/x renderscript/clang-include/x "
    "aarch64-linux-android-ld arm-linux-androideabi-ld i686-linux-android-ld x86_64-linux-android-ld "
    "mipsel-linux-android-ld"
)


def _lay_out_sdk(sdk):
    """android.jar is Robolectric's Android with this JDK's java.base. Empty files stand for the build tools."""
    chain, platform, tools = toolchain.find_toolchain(), sdk / "platforms/android-36", sdk / "build-tools/35.0.0"
    for name in BUILD_TOOLS.split():
        (tools / name).parent.mkdir(parents=True, exist_ok=True)
        (tools / name).touch()
    zipfile.ZipFile(tools / "core-lambda-stubs.jar", "w").close()
    (tools / "source.properties").write_text("Pkg.Revision=35.0.0\n")
    platform.mkdir(parents=True)
    (platform / "source.properties").write_text("Pkg.Revision=1\nAndroidVersion.ApiLevel=36\nLayoutlib.Api=15\n")
    (platform / "build.prop").write_text("ro.build.version.sdk=36\nro.build.version.codename=REL\n")
    (platform / "framework.aidl").touch()
    shutil.copy(chain.android_jar, platform / "android.jar")
    with (
        zipfile.ZipFile(Path(chain.javac).resolve().parents[1] / "jmods/java.base.jmod") as base,
        zipfile.ZipFile(platform / "android.jar", "a") as android,
        zipfile.ZipFile(platform / "core-for-system-modules.jar", "w") as core,
    ):
        for name in (name for name in base.namelist() if name.startswith(("classes/java/", "classes/javax/"))):
            for jar in (android, core):
                jar.writestr(name.removeprefix("classes/"), base.read(name))


def _build(image, scratch):
    if not (installer := shutil.which("micromamba")):
        unavailable("Gradle comes from conda-forge with micromamba, which isn't on PATH")
    run(installer, "create", "-qy", "-p", image / "gradle", "-c", "conda-forge", "--no-deps", GRADLE)
    _lay_out_sdk(image / "sdk")
    tags = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    (scratch / "pom.xml").write_text(
        f"<project><modelVersion>4.0.0</modelVersion>{tags.format('mobilize', 'dex', 1)}<dependencies><dependency>"
        f"{tags.format(*DEX2JAR.split(':'))}</dependency></dependencies></project>"
    )
    copy = f"{toolchain.MAVEN_PLUGIN}:copy-dependencies", f"-DoutputDirectory={image / 'dex2jar'}"
    run("mvn", "--batch-mode", "--quiet", *copy, cwd=scratch)
    run("javac", "-cp", image / "dex2jar/*", "-d", image / "dex2jar", *DEX2JAR_SOURCES)


class Gradle:
    def __init__(self):
        self.image = cached("gradle", _build, [Path(__file__), *DEX2JAR_SOURCES])
        self.home = self.image.with_name("gradle-home")

    def run(self, project, *tasks):
        program = next(self.image.glob("gradle/**/bin/gradle"))
        options = [
            "--no-daemon",
            "--console=plain",
            "-Pandroid.builder.sdkDownload=false",
            "-Dorg.gradle.jvmargs=-Xmx4g",
        ]
        options += ["-Pkotlin.compiler.execution.strategy=in-process", f"--gradle-user-home={self.home}"]
        env = os.environ | {"ANDROID_HOME": str(self.image / "sdk")}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run([program, *options, *tasks], cwd=project, env=env, text=True, **streams)

    def classes_of(self, apk, folder):
        """Turns an APK's dex back into classes, which is the only way to run R8's own output here."""
        class_path = os.pathsep.join([str(self.image / "dex2jar"), str(self.image / "dex2jar/*")])
        run("java", "-cp", class_path, "Unpack", apk, folder)
        return folder
