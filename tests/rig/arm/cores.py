"""A phone with an emulated Arm core."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mobilize.device import connect, load
from mobilize.progress import SILENT
from tests.rig.arm.kernels import kernels_run
from tests.rig.image import RigUnavailableError, arm_image, cached, compile_library, run

SME2_FEATURES = 0b11 << 37  # of AT_HWCAP2
CORES = {  # qemu's options for each kind of core
    "Armv8.0": "-cpu cortex-a53",
    "dotprod": "-cpu cortex-a76",
    "i8mm": "-cpu cortex-a710",
    "SME": f"-cpu max -E RIG_HIDDEN_HWCAP2={SME2_FEATURES}",
    "SME2": "-cpu max",
}
QEMU_VERSION = "10.2.2"


def image_for(core):
    """Debian 12's qemu has no SME2, and gets SME's integer products wrong. Its image describes only a Cortex-A76."""
    debian = arm_image()
    return debian if core == "dotprod" else cached(f"arm-{QEMU_VERSION}", partial(_replace_qemu, debian))


def _replace_qemu(original, image, scratch):
    if not shutil.which("micromamba"):
        raise RigUnavailableError("this core needs conda-forge's qemu, and micromamba isn't on PATH to install it")
    run(
        "micromamba",
        "create",
        "-qy",
        "-p",
        scratch / "conda",
        "-c",
        "conda-forge",
        f"qemu-execve-aarch64={QEMU_VERSION}",
    )
    shutil.copytree(original, image, symlinks=True, dirs_exist_ok=True)
    (host := image / "host").mkdir()
    program = scratch / "conda/bin/qemu-execve-aarch64"
    for file in (program, *re.findall(r"(/\S+) \(0x", run("ldd", program))):
        shutil.copy(file, host)
    loader = "/arm/host/ld-linux-x86-64.so.2 --library-path /arm/host"
    (image / "qemu").write_text(f'#!/system/bin/sh\nexec {loader} /arm/host/{program.name} "$@"\n')


class ArmPhone:
    def __init__(self, rig, core, image):
        self.phone, self.core = rig.phone(abi="arm64-v8a", arm=image), core
        self.records = self.phone.root / "rig"
        compile_library("aarch64-linux-musl", Path(__file__).with_name("logits_tap.c"), self.records / "tap.so")

    @contextmanager
    def load(self, bundle):
        """The kernel here can't start an Arm program by itself, so a script runs the runner under qemu."""
        with connect(self.phone.serial) as device:
            self.runner = device._install(SILENT)  # `install` would also start it
            qemu = f"/arm/qemu {CORES[self.core]} -L /arm -E RIG_BIONIC=/rig/tap.so:shim.so"
            log = "-d in_asm -D /rig/$1.log"  # $1 is the runner's verb
            self.phone.program("emulated", f'exec {qemu} {log} {self.runner.program} "$@"')
            device.runner = replace(self.runner, program="/rig/bin/emulated")
            with load(bundle, device, threads=1) as engine:
                yield engine

    def logits(self, vocabulary):
        """What each call of the runtime's sampler was given, flat, and without the padding after it."""
        found = []
        with (self.records / "logits").open("rb") as file:
            while count := file.read(8):
                found.append(np.frombuffer(file.read(4 * int.from_bytes(count, "little")), np.float32))
        return [each[: len(each) // vocabulary * vocabulary] for each in found]

    def kernels(self):
        return kernels_run(self.records / "work.log")
