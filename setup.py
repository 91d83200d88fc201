"""Compiles the runner and the app's JNI libraries before the package is put together. The rest is in pyproject.toml."""

import runpy
import sys
import warnings
from types import SimpleNamespace

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithBinaries(build_py):
    def run(self):
        build = runpy.run_path("device/runner/build.py")
        for target in build["TARGETS"]:
            build["runner_binary"](target)
        sys.modules["mobilize.device.runner.build"] = SimpleNamespace(**build)  # jni.py imports it by this name
        jni = runpy.run_path("android_demo/builder/jni.py")
        for abi in jni["ABIS"]:
            jni["jni_library"](abi)
            jni["benchmark_library"](abi)
        vars(self).pop("data_files", None)  # setuptools may have listed the package's data before these existed
        super().run()


warnings.filterwarnings("ignore", "Editable installation")  # a notice that pip would print at every `dev.py`
setup(cmdclass={"build_py": BuildWithBinaries})
