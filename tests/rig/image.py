"""Builds the rig's files from Debian's packages, once, in the user's cache. Nothing is installed on the machine."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

from mobilize.device.runner.library import SHA256, android_library
from tests.rig import relocations

HERE = Path(__file__).parent
BACKPORTS = ["adb", "adbd", *(f"android-lib{name}" for name in ("base", "boringssl", "cutils", "log", "ziparchive"))]
STABLE = ["libbrotli1", "libprotobuf32", "libusb-1.0-0", "mksh", "musl", "toybox"]
ARM = ["musl:arm64", "qemu-user-static"]
DEBIAN_LIBRARIES = ["usr/lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu/android"]
GRAPHICS = r"(?:egl[A-Z]|gl[A-Z]|AAsset|AHardwareBuffer_)\w+"

# Android's own services can't be had, so these print what a test has put in the phone's /rig folder.
SERVICES = {
    "getprop": "cat /rig/props",
    "dumpsys": 'if [ -f "/rig/dumpsys/$1" ]; then . "/rig/dumpsys/$1"; else echo "Can\'t find service: $1" >&2; fi',
}


class RigUnavailableError(Exception):
    """This machine can't run the rig."""


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if done.returncode:
        raise RigUnavailableError(f"{command[0]} failed while setting up the rig: {done.stderr[-2000:]}")
    return done.stdout


def cached(name, build, more_recipe=()):
    """The folder that `build` fills. It is built again when this package's recipe or the runtime changes."""
    recipe = [HERE / "image.py", HERE / "relocations.py", *sorted(HERE.glob("*.c")), *more_recipe]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in recipe) + str(SHA256).encode()).hexdigest()[:12]
    folder = platformdirs.user_cache_path("mobilize-rig", ensure_exists=True) / f"{name}-{digest}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (Path(scratch) / "image").mkdir()
                build(Path(scratch) / "image", Path(scratch))
                run("chmod", "-R", "a+rX", Path(scratch) / "image")
                (Path(scratch) / "image").rename(folder)
    return folder


def private_apt(scratch, suites, with_arm=False):
    """The start of a command that fetches from the machine's own mirror, and keeps its state in `scratch`."""
    listed = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    mirror = re.search(r"^bookworm (\S+)$", listed, re.MULTILINE)
    if not mirror:
        raise RigUnavailableError("the rig needs Debian 12's package sources")
    key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    sources = "".join(f"deb {key} {mirror[1]} {suite} main\n" for suite in suites)
    (scratch / "sources.list").write_text(sources)
    for folder in ("lists", "archives"):
        (scratch / folder / "partial").mkdir(parents=True)
    foreign = ' "arm64";' * with_arm
    (scratch / "apt.conf").write_text(
        f'Dir::Etc::sourcelist "{scratch}/sources.list"; Dir::Etc::sourceparts "-"; Dir::Cache "{scratch}";\n'
        f'Dir::State::lists "{scratch}/lists"; Dir::State::status "/dev/null"; APT::Sandbox::User "root";\n'
        f'APT::Architectures {{ "amd64";{foreign} }}; Acquire::Retries "3";\n'
        "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    run(*(apt := ["apt-get", "-c", scratch / "apt.conf"]), "update")
    return apt


def unpack_packages(names, target, scratch):
    """Installing adbd would start a service."""
    apt = private_apt(scratch, ("bookworm", "bookworm-backports"), any(":arm64" in name for name in names))
    run(*apt, "download", *names, cwd=scratch)
    for package in scratch.glob("*.deb"):
        run("dpkg", "-x", package, target)


def compile_library(target, source, output, *flags):
    cc = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-O2", "-fPIC", "-fno-builtin", "-w"]
    run(*cc, *flags, "-c", source, "-o", f"{output}.o")
    run(*cc, "-shared", "-nostdlib", f"{output}.o", "-o", output)
    Path(f"{output}.o").unlink()


def add_android_libraries(root, at, debian, abi, machine):
    """Make musl stand in for Android's loader and libraries. `root` appears on the phone as `at`."""
    libraries = root / "system/lib64"
    for folder in ("bin", "etc", "lib64"):
        (root / "system" / folder).mkdir(parents=True, exist_ok=True)
    # The loader gets a preload variable of its own, because the shell tools beside it use glibc.
    musl = (debian / f"lib/{machine}-linux-musl/libc.so").read_bytes()
    (root / "system/bin/linker64").write_bytes(musl.replace(b"LD_PRELOAD\0", b"RIG_BIONIC\0"))
    (root / "system/bin/linker64").chmod(0o755)
    (root / f"system/etc/ld-musl-{machine}.path").write_text(f"{at}/system/lib64\n")
    target, runtime = f"{machine}-linux-musl", android_library(abi).read_bytes()
    compile_library(target, HERE / "bionic_shim.c", libraries / "shim.so", f'-DRIG_LIBRARIES="{at}/system/lib64"')
    (libraries / "liblitert-lm.so").write_bytes(relocations.expand(runtime))

    graphics = set(re.findall(rb"(?<=\0)(%s)(?=\0)" % GRAPHICS.encode(), runtime))
    (libraries / "stubs.c").write_bytes(b"".join(b"long %s(void) { return 0; }\n" % name for name in graphics))
    compile_library(target, libraries / "stubs.c", libraries / "libandroid.so")
    for name in ("libz", "libEGL", "libGLESv2", "libGLESv3", "liblog"):
        (libraries / f"{name}.so").symlink_to("libandroid.so")


def build_system(image, scratch):
    debian, tools = image / "debian", image / "system/bin"
    unpack_packages([*(f"{name}/bookworm-backports" for name in BACKPORTS), *STABLE], debian, scratch)
    add_android_libraries(image, "", debian, "x86_64", "x86_64")
    compile_library("x86_64-linux-gnu", HERE / "adbd_preload.c", image / "system/lib64/adbd_preload.so")

    (image / "lib").mkdir()
    search = ":".join(str(debian / folder) for folder in DEBIAN_LIBRARIES)
    programs = {"adbd": "usr/lib/android-sdk/platform-tools/adbd", "toybox": "bin/toybox", "sh": "bin/mksh"}
    for name, program in programs.items():
        shutil.copy(debian / program, tools / name)
        for library in re.findall(r"(/\S+) \(0x", run("ldd", tools / name, env={"LD_LIBRARY_PATH": search})):
            shutil.copy(library, image / "lib")
    for name in run(tools / "toybox").split():
        (tools / name).symlink_to("toybox")
    for name, script in SERVICES.items():
        (tools / name).write_text(f"#!/system/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)

    paths = ":".join(f'"$debian/{folder}"' for folder in DEBIAN_LIBRARIES)
    adb = f'debian=${{0%/*}}/debian\nLD_LIBRARY_PATH={paths} exec "$debian/usr/lib/android-sdk/platform-tools/adb" "$@"'
    (image / "adb").write_text(f"#!/bin/sh\n{adb}\n")
    (image / "adb").chmod(0o755)


def build_arm(image, scratch):
    unpack_packages(ARM, scratch / "debian", scratch)
    add_android_libraries(image, "/arm", scratch / "debian", "arm64-v8a", "aarch64")
    shutil.copy(scratch / "debian/usr/bin/qemu-aarch64-static", image / "qemu")
    # qemu looks for each file under this folder first, so the library finds an Arm processor here.
    core = "Features\t: fp asimd atomics fphp asimdhp asimdrdm asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    core += "CPU variant\t: 0x4\nCPU part\t: 0xd0b\nCPU revision\t: 1\n\n"
    (image / "proc").mkdir()
    (image / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{core}" for n in range(os.cpu_count())))


def system_image():
    if sys.platform != "linux" or platform.machine() != "x86_64" or os.geteuid() or not shutil.which("apt-get"):
        raise RigUnavailableError("the rig needs root on Debian 12 for x86-64")
    run("unshare", "--net", "--pid", "--mount", "--fork", "true")
    android_library("x86_64")  # the rig's network reaches nothing, so fetch this now
    return cached("system", build_system)


def arm_image():
    android_library("arm64-v8a")
    return cached("arm", build_arm)
