"""The benchmark's APK in Robolectric, with its own x86-64 JNI library and LiteRT-LM's Linux library."""

import json
import os
import shutil
import subprocess
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from mobilize.android_demo import benchmark_apk
from mobilize.android_demo.builder import apk
from mobilize.android_demo.builder.toolchain import QUICK_START, find_toolchain, run
from mobilize.base.files import cache_dir
from mobilize.base.native import library_path
from tests.android_demo.jvm import point_at, robolectric_options
from tests.rig.phones import wait_until

HERE = Path(__file__).parent


def build(folder):
    """The product's own build, but for the folder of the plan. Its classes stay in `folder`."""
    assemble = apk.assemble

    def keeping_classes(app, tools, runtimes, work, progress):
        built = assemble(app, tools, runtimes, work, progress)
        shutil.copytree(work / "classes", folder / "classes")
        shutil.copy(work / "AndroidManifest.xml", folder)
        return built

    for earlier in cache_dir("android").glob("benchmark-x86_64-*.apk"):  # built for another phone's folder
        earlier.unlink()
    with mock.patch.multiple(apk, MODELS=str(folder / "models"), assemble=keeping_classes):
        built = benchmark_apk("x86_64")
    point_at(built, folder / "AndroidManifest.xml", folder / "classes")
    return built


class DesktopPhone:
    """Drives DesktopPhone.java."""

    def __init__(self, tools, folder, env):
        self.folder, self.plan, self.apk, chain = folder, folder / "jobs/plan.json", build(folder), find_toolchain()
        for name in ("native", "tests", "jobs"):
            (folder / name).mkdir()
        with zipfile.ZipFile(self.apk) as archive:
            for name in ("libbenchmark_jni.so", "libmobilize_jni.so"):
                (folder / "native" / name).write_bytes(archive.read(f"lib/x86_64/{name}"))
        for name in ("libc.so", "libdl.so"):  # empty, so that the functions are found in this computer's C library
            run("stand in", "cc", "-shared", "-nostdlib", "-x", "c", os.devnull, "-o", folder / "native" / name)
        own = f"{folder / 'tests'}:{folder / 'classes'}"
        path = f"{own}:{tools / 'jars/*'}:{chain.android_jar}"
        options = ["-proc:none", "-nowarn", "-cp", path, "-d", folder / "tests"]
        run("compile the tests", chain.javac, f"-J{QUICK_START}", *options, *HERE.glob("*.java"))

        java = [str(Path(chain.javac).with_name("java")), QUICK_START, "-XX:+UseSerialGC"]
        worker = "\n".join(
            [*java, "-Xcheck:jni", "-cp", f"{own}:{chain.android_jar}", "mobilize.chat.benchmark.WorkerProcess"]
        )
        java += [*robolectric_options(tools), f"-Djava.io.tmpdir={folder}", "-cp", path]
        junit = "org.junit.runner.JUnitCore"
        library_worker = "\n".join([*java, junit, "mobilize.chat.benchmark.LibraryProcess"])
        options = [f"-Dworker={worker}", f"-Dlibrary_worker={library_worker}"]
        libraries = [str(folder / "native"), str(library_path().parent), env.get("LD_LIBRARY_PATH")]
        env = os.environ | env | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
        command = [*java, *options, junit, "mobilize.chat.benchmark.DesktopPhone"]
        with (folder / "log").open("wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.jvm = subprocess.Popen(command, cwd=folder, env=env, text=True, **streams)

    def wait_for(self, condition, what):
        wait_until(lambda: condition() or self.jvm.poll() is not None, what, seconds=600)
        assert self.jvm.poll() is None, (self.folder / "log").read_text()[-6000:]

    def tell(self, *command):
        self.wait_for((self.folder / "ready").exists, "Robolectric")
        print(*command, file=self.jvm.stdin, flush=True)

    @contextmanager
    def running(self, plan, files, *command):
        """Runs the Activity to its end. `files` maps the phone's paths in the plan to this computer's."""
        for there, here in files.items():
            plan = plan.replace(there, json.dumps(str(here))[1:-1])
        self.plan.write_text(plan, "utf-8")
        self.tell(*command)
        try:
            yield
        except BaseException:
            self.plan.unlink(missing_ok=True)
            raise
        finally:
            self.wait_for((self.folder / "finished").exists, "the Activity to finish")
            (self.folder / "finished").unlink()

    def power_off(self):
        self.jvm.kill()
        self.jvm.communicate()


def events(record):
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in record.read_bytes().split(b"\n")[:-1]]
    return []
