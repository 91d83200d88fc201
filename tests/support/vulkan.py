"""Software Vulkan (Mesa's lavapipe), on which the runtime's GPU backend runs."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import platformdirs
from filelock import FileLock

from tests.support.needs import unavailable

# Debian 12's own Mesa is too old for the runtime.
PACKAGES = ("mesa-lavapipe=26.2.3", "libvulkan-loader")


def software_vulkan(runtime_folder):
    """The environment in which a process finds lavapipe and no other driver. Installs it on first use."""
    if platform.system() != "Linux":
        unavailable("software Vulkan is set up only on Linux")
    prefix = Path(platformdirs.user_cache_dir("mobilize-tests")) / "lavapipe"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not (prefix / "installed").exists():
            if not (installer := shutil.which("micromamba")):
                unavailable("the GPU tests install lavapipe from conda-forge with micromamba, which isn't on PATH")
            shutil.rmtree(prefix, ignore_errors=True)
            subprocess.run([installer, "create", "-qy", "-p", prefix, "-c", "conda-forge", *PACKAGES], check=True)
            (prefix / "loader").mkdir()
            (prefix / "loader/libvulkan.so.1").symlink_to(prefix / "lib/libvulkan.so.1")
            (prefix / "installed").touch()
    (driver,) = prefix.glob("share/vulkan/icd.d/lvp_icd*.json")
    libraries = os.pathsep.join(filter(None, [str(prefix / "loader"), os.environ.get("LD_LIBRARY_PATH")]))
    return {"VK_ICD_FILENAMES": str(driver), "LD_LIBRARY_PATH": libraries, "XDG_RUNTIME_DIR": str(runtime_folder)}
