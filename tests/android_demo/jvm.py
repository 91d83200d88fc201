"""The app's classes on a desktop JVM, with the JNI library of the x86-64 APK and LiteRT-LM's Linux library."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from mobilize.android_demo.builder import apk
from mobilize.android_demo.builder.jni import jni_library
from mobilize.android_demo.builder.toolchain import QUICK_START, find_toolchain, run
from mobilize.base.files import sha256_file
from mobilize.base.native import library_path
from mobilize.base.phone_ram import APP_RAM_SHARE
from mobilize.bundle.reader import read_bundle
from mobilize.catalog import Entry
from mobilize.device.runner.library import android_library
from mobilize.progress import SILENT
from tests.release.surface import RELEASES

JAVA = Path(__file__).parent / "java"
OPENED = [*(f"java.{name}" for name in ("lang", "util", "io", "net", "security", "text", "nio")), "jdk.internal.access"]


def junit_tests(*classes):
    """Each test of these classes, as Class.method."""
    sources = {name: next(JAVA.rglob(f"{name}.java")).read_text("utf-8") for name in classes}
    return [f"{name}.{test}" for name in classes for test in re.findall(r"@Test\b.*?void (\w+)", sources[name], re.S)]


def point_at(apk_file, manifest, classes):
    (classes / "com/android/tools").mkdir(parents=True, exist_ok=True)
    (classes / "com/android/tools/test_config.properties").write_text(
        f"android_merged_manifest={manifest}\nandroid_resource_apk={apk_file}\n"
    )


def robolectric_options(tools):
    opened = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED]
    return ["-Drobolectric.offline=true", f"-Drobolectric.dependency.dir={tools / 'other'}", *opened]


class Desktop:
    def __init__(self, tools, folder):
        self.tools, self.folder, self.chain, self.finished = tools, folder, find_toolchain(), {}
        self.bundles = folder / "bundles"
        self.library_path = os.pathsep.join(map(str, [library_path().parent, folder / "native"]))
        for name in ("bundles", "pushed", "native", "tests"):
            (folder / name).mkdir()
        names = ["-dname", "CN=test", "-ext", "san=ip:127.0.0.1", "-keyalg", "EC", "-storepass", "secret"]
        run(
            "make the server's key", self.chain.keytool, "-genkeypair", *names, "-keystore", self.bundles / "server.p12"
        )
        shutil.copy(jni_library("x86_64"), folder / "native/libmobilize_jni.so")
        run("stand in", "cc", "-shared", "-nostdlib", "-x", "c", os.devnull, "-o", folder / "native/libc.so")
        self.classes = self.assemble("app", embed=False) / "classes"
        options = ["-encoding", "UTF-8", "-proc:none", "-nowarn", "-cp", self.class_path(), "-d", folder / "tests"]
        run("compile the tests", self.chain.javac, f"-J{QUICK_START}", *options, *JAVA.rglob("*.java"))

    def assemble(self, name, embed):
        """The product's own build, but for the folder of a pushed bundle. Robolectric is told where its parts are."""
        work = self.folder / name
        app = apk.App(apk.DEFAULT_NAME, apk.JAVA_PACKAGE, ("x86_64",), self.bundles / "puppet.litertlm", embed)
        app = replace(app, entry=Entry.of(read_bundle(app.bundle), sha256_file(app.bundle))) if embed else app
        with mock.patch.object(apk, "MODELS", str(self.folder / "pushed")):
            built = apk.assemble(app, self.chain, {"x86_64": android_library("x86_64")}, work, SILENT)
        point_at(built, work / "AndroidManifest.xml", work / "classes")
        return work

    def installed(self, apk_file, name):
        """The app's classes, with the resources of another build."""
        classes = shutil.copytree(self.classes, self.folder / name)
        point_at(apk_file, self.classes.with_name("AndroidManifest.xml"), classes)
        return classes

    def class_path(self, classes=None):
        parts = [self.folder / "tests", classes or self.classes, self.tools / "jars/*", self.chain.android_jar]
        return os.pathsep.join(map(str, parts))

    def java(self, main, *options, classes=None):
        return [
            Path(self.chain.javac).with_name("java"),
            QUICK_START,
            *options,
            "-cp",
            self.class_path(classes),
            main,
        ]

    @contextmanager
    def shell(self, main):
        """Yields a function that sends a line of JSON to a Java program, if given one, and returns its next line."""
        with subprocess.Popen(
            self.java(main), stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        ) as shell:

            def ask(**fields):
                if fields:
                    print(json.dumps(fields), file=shell.stdin, flush=True)
                return json.loads(shell.stdout.readline())

            yield ask

    def check(self, test, env=None, classes=None):
        """Assert that a test of `junit_tests` passed. Its whole class runs in one JVM, when first asked for."""
        name, method = test.split(".")
        folder = self.folder / name
        if name not in self.finished:
            self.finished[name] = self._run(name, folder, env or {}, classes and classes())
        result, log = folder / f"{method}.result", self.finished[name]
        assert result.exists(), f"the JVM ended before this test did:\n{log[-6000:]}"
        assert not result.read_text("utf-8"), result.read_text("utf-8")[:6000]
        warnings = re.findall(r"(?:(?:WARNING|FATAL ERROR) in native method|WARNING: JNI).*(?:\n\t.*)*", log)
        assert [warning for warning in warnings if "org.robolectric.nativeruntime" not in warning] == []

    def _run(self, name, folder, env, classes):
        folder.mkdir()
        qualified = ".".join(next(JAVA.rglob(f"{name}.java")).relative_to(JAVA).with_suffix("").parts)
        properties = {
            "bundles": self.bundles,
            "releases": os.pathsep.join(map(str, RELEASES)),
            "app_ram_share": APP_RAM_SHARE,
            "java.library.path": self.folder / "native",
            "java.io.tmpdir": folder,
        }
        options = [*(f"-D{key}={value}" for key, value in properties.items()), *robolectric_options(self.tools)]
        options += (
            ["-Xcheck:jni"] if qualified.startswith("mobilize.android.") else []
        )  # the library, without Android's graphics
        env = os.environ | {"VK_ICD_FILENAMES": str(folder / "no-gpu.json")} | env
        env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [self.library_path, env.get("LD_LIBRARY_PATH")]))
        command = [*self.java("mobilize.support.Report", *options, classes=classes), qualified]
        with (folder / "log").open("wb") as log:
            subprocess.run(command, cwd=folder, env=env, stdout=log, stderr=log, timeout=900)
        return (folder / "log").read_text("utf-8", errors="replace")
