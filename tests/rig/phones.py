"""A private network with an adb server in it, and phones on that network."""

import ctypes
import itertools
import os
import shlex
import socket
import struct
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.rig import dumps
from tests.rig.opencl.gpu import Gpu

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
SHELL_USER = 2000
HOME = "/data/local/tmp/mobilize"


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def listening(port):
    return f":{port:04X} 00000000" in "".join(
        Path(f"/proc/thread-self/net/{table}").read_text() for table in ("tcp", "tcp6")
    )


@contextmanager
def private_network():
    """Move this thread, and whatever it starts, to a new network that has only loopback."""
    import fcntl  # Windows has none, and tests that skip there still import this module

    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "unshare")
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            if libc.setns(outside.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")


class Rig(ExitStack):
    """While it is entered, this thread and its children see only the rig's network, phones and adb server.

    With `client="adb-shell"`, mobilize is left with no adb program.
    """

    def __init__(self, image, folder, client="adb"):
        super().__init__()
        self.image, self.folder, self.client = image, folder, client
        self.ports = itertools.count(6000)  # not 5555, which the server would also list as an emulator

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(private_network())
            stack.enter_context(mock.patch.dict(os.environ))
            for name in [name for name in os.environ if name.startswith(("ADB_", "ANDROID_"))]:
                del os.environ[name]
            os.environ["ADB_MDNS"] = os.environ["ADB_USB"] = "0"
            os.environ["ANDROID_USER_HOME"] = str(self.folder / ".android")
            os.environ["MOBILIZE_ADB"] = str(self.image / "adb") if self.client == "adb" else "none"
            self.push(stack.pop_all())
        if self.client == "adb":
            try:
                self.start_server(5037)
            except BaseException:
                self.close()
                raise
        return self

    def start_server(self, port):
        command = [self.image / "adb", "-L", f"tcp:{port}", "server", "nodaemon"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = self.enter_context(subprocess.Popen(command, env={**os.environ, "HOME": str(self.folder)}, **quiet))
        self.callback(server.kill)
        wait_until(lambda: listening(port), "the adb server")

    def adb(self, *arguments):
        return subprocess.run([self.image / "adb", *arguments], capture_output=True, text=True, timeout=300).stdout

    def attach_locked(self, locked):
        """`adb connect` would wait ten seconds for an answer that never comes."""
        with subprocess.Popen([self.image / "adb", "connect", locked.serial], stdout=subprocess.DEVNULL) as client:
            wait_until(lambda: f"{locked.serial}\tunauthorized" in self.adb("devices"), "adb to be turned down")
            client.kill()

    def phone(self, model="Rig phone", attach=True, **options):
        phone = Phone(self, next(self.ports), model)
        self.callback(phone.power_off)
        phone.boot(**options)
        if attach and self.client == "adb":
            self.adb("connect", phone.serial)
            self.adb("-s", phone.serial, "wait-for-device")
        return phone


class Phone:
    """adbd as Android's shell user, in a root folder and with processes and mounts of its own."""

    def __init__(self, rig, port, model):
        self.image, self.port, self.model = rig.image, port, model
        self.serial, self.root = f"127.0.0.1:{port}", rig.folder / f"phone-{port}"
        self.parent = self.init = self.adbd = None

    def boot(self, disk=None, arm=None, opencl=None, **props):
        """`disk` limits the phone's storage, as in "80m". `arm` and `opencl` are images that the phone also gets."""
        self._lay_out(props)
        binds = {"system": self.image / "system", "lib": self.image / "lib", "lib64": self.image / "lib"}
        binds |= {"arm": arm} if arm else {}
        binds |= {"usr": opencl / "usr", "system/bin/linker64": opencl / "linker64"} if opencl else {}
        script = [f"mount --bind -o ro {shlex.quote(str(source))} {target}" for target, source in binds.items()]
        script += [f"mount --bind {shlex.quote(str(self._add_gpu(opencl)))} kernels"] if opencl else []
        script += [f"touch dev/{name}; mount --bind /dev/{name} dev/{name}" for name in ("null", "zero", "urandom")]
        script += ["mount -t proc proc proc", "mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts"]
        script += [f"mount -t tmpfs -o size={disk} tmpfs data/local/tmp"] if disk else []
        # Process 1 reaps orphans and waits on a pipe from the test, so the phone ends when the test does.
        script += ["exec chroot . /system/bin/sh -c 'echo up; cat; exit'"]
        command = ["unshare", "--pid", "--mount", "--fork", "--kill-child", "sh", "-ec", "\n".join(script)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PATH": os.environ["PATH"]}}
        self.parent = subprocess.Popen(command, cwd=self.root, start_new_session=True, **pipes)
        assert self.parent.stdout.readline() == b"up\n", "the phone's mounts failed"
        (self.init,) = psutil.Process(self.parent.pid).children()
        self.start_adbd()

    def _add_gpu(self, opencl):
        """Returns the folder of compiled kernels, which all phones share."""
        kernels = opencl.with_name(f"{opencl.name}-kernels")
        for folder in (self.root / "usr", self.root / "kernels", self.root / "rig/opencl", kernels):
            folder.mkdir(exist_ok=True)
            os.chown(folder, SHELL_USER, SHELL_USER)
        self.gpu = Gpu(self.root / "rig/opencl")
        self.gpu.pose_as("adreno")
        return kernels

    def _lay_out(self, props):
        for folder in ("system", "lib", "lib64", "arm", "proc", "dev/pts", "data/local/tmp", "rig/bin"):
            (self.root / folder).mkdir(parents=True)
        for folder in ("data/local/tmp", "rig"):
            os.chown(self.root / folder, SHELL_USER, SHELL_USER)
        (self.root / "bin").symlink_to("system/bin")
        (self.root / "dev/ptmx").symlink_to("pts/ptmx")
        self.write("/rig/props", dumps.props(f"RIG{self.port}", self.model, **props))
        self.service("thermalservice", dumps.thermal())
        self.service("battery", dumps.battery())
        self.write("/rig/dumpsys/power", dumps.POWER)  # it starts with its screen off, as a phone on a desk does
        self.write("/rig/setting.system.screen_off_timeout", "1000\n", 0o666)
        for name, script in {"settings": dumps.SETTINGS, "input": dumps.INPUT, "logcat": dumps.LOGCAT}.items():
            self.program(name, script)
        self.write("/sys/class/power_supply/battery/current_now", "-412000\n")
        cpus = "/sys/devices/system/cpu"
        self.write(f"{cpus}/cpufreq/policy0/scaling_cur_freq", "1804800\n")
        for name in ("possible", "present", "online"):
            self.write(f"{cpus}/{name}", f"0-{os.cpu_count() - 1}\n")
        for cpu, name in itertools.product(range(os.cpu_count()), ("size", "shared_cpu_list")):
            self.write(f"{cpus}/cpu{cpu}/cache/index2/{name}", "")

    def start_adbd(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "adbd may start only in a private network"
        environment = {
            "PATH": "/rig/bin:/system/bin",
            "TMPDIR": "/data/local/tmp",
            "LD_PRELOAD": "/system/lib64/adbd_preload.so",
            "RIG_BIONIC": "shim.so",
            "RIG_LISTEN": f"tcp:{self.port}",
            "RIG_MODEL": self.model,
        }
        enter = ["nsenter", f"-t{self.init.pid}", "-p", "-m", "-r", "-w", f"-S{SHELL_USER}", f"-G{SHELL_USER}"]
        command = [*enter, "/system/bin/env", "-i", *(f"{k}={v}" for k, v in environment.items()), "/system/bin/adbd"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self.adbd = subprocess.Popen(command, start_new_session=True, **quiet)
        wait_until(lambda: listening(self.port) or self.adbd.poll() is not None, "adbd")
        assert self.adbd.poll() is None, "adbd did not start"

    def kill_adbd(self):
        """As Android's init does, this kills all that adbd ever started, whatever session it has moved to."""
        while processes := self.shell_processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.adbd.wait()

    def suspend(self, seconds):
        """The boot clock jumps, as a process finds when a phone comes back."""
        file = self.root / "rig/suspended"
        self.write("/rig/suspended", str(seconds + (int(file.read_text()) if file.exists() else 0)))

    def press_power(self):
        """The screen goes off, whatever the settings say."""
        (self.root / "rig/woken").unlink(missing_ok=True)

    def settings(self):
        return {file.name.split(".")[2]: file.read_text().strip() for file in self.root.glob("rig/setting.*")}

    def memory(self, total_kb, available_kb):
        """Set what /proc/meminfo says."""
        first = not (file := self.root / "rig/meminfo").exists()
        with file.open("w" if first else "r+") as meminfo:  # in place, and never empty
            meminfo.write(f"MemTotal: {total_kb:12} kB\nMemFree: 1 kB\nMemAvailable: {available_kb:12} kB\n")
        if first:
            mount = ["mount", "--bind", file, self.root / "proc/meminfo"]
            subprocess.run(["nsenter", f"-t{self.init.pid}", "-m", *mount], check=True)

    def power_off(self):
        if self.parent and self.parent.returncode is None:
            self.parent.communicate()  # process 1 ends, and the kernel ends everything in its namespace
        if self.adbd:
            self.adbd.wait()

    def path(self, on_phone):
        """Where this machine sees one of the phone's files."""
        return Path(f"/proc/{self.init.pid}/root{on_phone}")

    def write(self, on_phone, text, mode=0o644):
        file = self.root / on_phone.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{file.name}")
        partial.write_text(text)
        partial.chmod(mode)
        partial.replace(file)

    def service(self, name, text):
        """Set what `dumpsys NAME` prints."""
        self.write(f"/rig/dumpsys/{name}", f"printf %s {shlex.quote(text)}")

    def program(self, name, script):
        """Put a shell script on the phone's PATH, ahead of its own tools."""
        self.write(f"/rig/bin/{name}", f"#!/system/bin/sh\n{script}\n", 0o755)

    def package_manager(self, answer="Success"):
        """Stand-ins for `pm` and `am`. They log their arguments to /rig/calls, and keep the APK as /rig/base.apk."""
        keep = 'cp "$3" /rig/base.apk; ' * ("Failure" not in answer)
        self.program("pm", dumps.PM.format(install=f"{keep}echo {shlex.quote(answer)}"))
        self.program("am", dumps.AM)

    def shell_processes(self):
        """The live processes of the shell user on this phone: adbd, and all that it has started."""
        found, namespace = [], Path(f"/proc/{self.init.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                ours = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
                if ours and process.uids().real == SHELL_USER and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def runners(self, mode=None):
        """The runner's live processes on this phone; `mode` is "watch" or "work"."""
        found = []
        for process in self.shell_processes():
            with suppress(psutil.Error):
                words = process.cmdline()
                if len(words) > 1 and "mobilize-runner" in words[0] and mode in (None, words[1]):
                    found.append(process)
        return found

    def events(self):
        """All that the runner has written so far in the jobs that are going on."""
        with suppress(OSError):
            return "".join(file.read_text(errors="replace") for file in self.path(HOME).glob("jobs/*/events"))
        return ""
