"""The app's build that has the benchmark mode. It holds no bundle and no plan, so one APK serves every run."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from mobilize.android_demo.builder import apk, shared, signing
from mobilize.android_demo.builder.jni import APP, HERE, LIBRARY
from mobilize.android_demo.builder.toolchain import find_toolchain
from mobilize.base.files import cache_dir, replacing
from mobilize.device.benchmarking.in_app.run import PACKAGE
from mobilize.device.runner.library import android_library
from mobilize.progress import SILENT, Progress


def benchmark_apk(abi: str, progress: Progress = SILENT) -> Path:
    """Builds the benchmark's APK, or finds it in the cache. Give this function to `bench` or `farm` as `in_app`."""
    app = apk.App("Mobilize Benchmark", PACKAGE, (abi,), Path(apk.EMBEDDED), embed=False, benchmark=True)
    folder = cache_dir("android")
    runtimes = {abi: android_library(abi, progress)}
    with FileLock(folder / "benchmark.lock"):
        sources = sorted(file for root in (APP, LIBRARY) for file in root.rglob("*") if file.is_file())
        digest = hashlib.sha256(repr([file.name for file in apk.libraries(app, runtimes).values()]).encode())
        digest.update(shared.source().encode())
        for file in (*sources, *sorted(HERE.glob("*.py"))):
            digest.update(file.name.encode() + file.read_bytes())
        built = folder / f"benchmark-{abi}-{digest.hexdigest()[:12]}.apk"
        if not built.exists():
            tools = find_toolchain(progress)
            with tempfile.TemporaryDirectory(prefix="mobilize-") as work:
                file = apk.assemble(app, tools, runtimes, Path(work), progress)
                with progress.task("sign"):
                    signing.sign(tools, signing.debug_key(tools), file)
                for stale in folder.glob(f"benchmark-{abi}-*.apk"):
                    stale.unlink()
                with replacing(built) as partial:
                    shutil.copyfile(file, partial)
    return built
