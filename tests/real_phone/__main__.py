"""Runs the whole path on the attached phone or emulator, and writes one report with no serial numbers in it.

Unlock the phone first. It takes about 15 minutes, goes on after a failure, and removes what it put on the phone.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from mobilize.base.outputs import begins_with, require_writable, superseding
from mobilize.cli.console import TerminalProgress
from mobilize.device import connect
from mobilize.device.benchmarking.in_app.run import PACKAGE as BENCHMARK
from mobilize.device.results.report.tables import device_facts, slug
from mobilize.device.targets.phone import Phone
from mobilize.device.targets.phone_files import HOME
from mobilize.errors import BadInputError, CheckFailedError, MobilizeError
from tests.real_phone import screen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGE = "mobilize.chat.check"
QUESTION, EXPECTED = "What is the capital of France?", "Paris"
BENCH = ["--prompt", "256,50%"]
SIGN = begins_with(b"# mobilize on ")
STEP_LIMIT_S = 1800
KEPT_LINES = 150  # of a step's output, and of each log


class Check:
    def __init__(self, serial, model, folder):
        self.model, self.folder = model, folder
        self.bundles = {backend: folder / f"mobilize-check-{backend}.litertlm" for backend in ("cpu", "gpu")}
        self.steps = []
        self.said = []  # in the step that is running
        with connect(serial) as phone:
            if not isinstance(phone, Phone):
                raise BadInputError("This check is for a phone or an emulator. Attach one.")
            link = phone.transport
            self.serial, self.device = phone.serial, phone.describe()
            self.had_files = link.shell(f"[ -n \"$(find {HOME} -type f 2>/dev/null | grep -v '/bin/')\" ]").code == 0
            self.had_benchmark = link.shell(f"pm path {BENCHMARK}").text.startswith("package:")
            self.secrets = {
                self.serial,
                *re.findall(r"(?im)^\[.*(?:serial|imei).*\]: \[(.{4,})\]", link.shell("getprop").text),
            }

    def run(self):
        try:
            self.step("doctor", self.on_phone, "doctor")
            for backend, bundle in self.bundles.items():
                export = ["export", self.model, "--ctx", "2k", "--backend", backend, "-o", bundle]
                self.step(f"export for the {backend}", self.mobilize, *export)
            self.step("push", self.on_phone, "push", self.bundles["cpu"])
            for backend in self.bundles:
                self.step(f"chat on the {backend}", self.chat, backend)
                self.step(f"bench on the {backend}", self.bench, backend)
            app = ["--install", "--package", PACKAGE, "--tools", "none", "--greedy", "--out", self.folder / "app"]
            if self.step("the app's install", self.on_phone, "app", self.bundles["cpu"], *app):
                self.step("the app's first reply", self.first_reply)
            self.step("bench in the app", self.bench, "cpu", "--in-app")
        finally:
            self.step("clean up", self.clean_up)

    def step(self, name, work, *arguments):
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        self.said, began, outcome = [], time.monotonic(), "stopped"
        try:
            work(*arguments)
            outcome = "passed"
        except Exception as error:
            self.said.append(str(error) if isinstance(error, MobilizeError) else repr(error))
            outcome = "failed"
        finally:
            self.steps.append((name, outcome, time.monotonic() - began, "\n".join(self.said)))
            print(outcome, file=sys.stderr)
        return outcome == "passed"

    def mobilize(self, *arguments):
        words = list(map(str, arguments))
        self.said.append(f"$ mobilize {shlex.join(words)}")
        done = subprocess.run(
            [sys.executable, "-m", "mobilize.cli", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=STEP_LIMIT_S,
            env=os.environ | {"NO_COLOR": "1", "COLUMNS": "1000", "PYTHONUTF8": "1"},  # so that no serial is wrapped
        )
        self.said += [tail(done.stderr), tail(done.stdout)]
        if done.returncode:
            raise CheckFailedError(f"It ended with code {done.returncode}.")
        return done.stdout

    def on_phone(self, *arguments):
        return self.mobilize(*arguments, "--device", self.serial)

    def chat(self, backend):
        asking = ["-p", QUESTION, "--backend", backend, "--temperature", "0", "--max-tokens", "200"]
        require_answer(self.on_phone("chat", self.bundles[backend], *asking))

    def bench(self, backend, *more):
        tasks, out = self.folder / "tasks.jsonl", self.folder / f"results-{len(self.steps)}"
        tasks.write_text(json.dumps({"prompt": QUESTION, "answer": EXPECTED}), "utf-8")
        asking = ["--backend", backend, "--tasks", tasks, "--tasks-temperature", "0", "--tasks-max-tokens", "200"]
        try:
            self.on_phone("bench", self.bundles[backend], *BENCH, *asking, *more, "--out", out)
        finally:
            self.said += [f"The runtime's log:\n{tail(log.read_text('utf-8'))}" for log in out.glob("logs/*.log")]

    def first_reply(self):
        with connect(self.serial) as phone:
            phone.keep_awake()
            try:
                self.said.append(screen.first_reply(phone.transport, QUESTION))
                require_answer(self.said[-1])
            finally:
                own = f"logcat -d --pid=$(pidof {PACKAGE} || echo 0); logcat -d -b crash | grep -A40 {PACKAGE}"
                self.said.append(f"The app's log:\n{tail(phone.transport.shell(own).text)}")
                phone.transport.shell(f"am force-stop {PACKAGE}")

    def clean_up(self):
        with connect(self.serial) as phone:
            for package in [PACKAGE] if self.had_benchmark else [PACKAGE, BENCHMARK]:
                phone.transport.shell(f"pm uninstall {package}")
            if self.had_files:
                for bundle in filter(Path.exists, self.bundles.values()):
                    phone.remove_model(bundle)
            else:
                phone.remove_files()

    def report(self):
        lines = [
            f"# mobilize on {self.device.model}",
            f"The phone: {device_facts(self.device)}.",
            f"mobilize {metadata.version('mobilize')} on {platform.platform()}, Python {platform.python_version()}.",
            "\n".join(
                [
                    "| Step | Outcome | Seconds |",
                    "|---|---|---:|",
                    *("| {} | {} | {:.0f} |".format(*step) for step in self.steps),
                ]
            ),
        ]
        for name, outcome, _, said in self.steps:
            lines += [f"## {name}: {outcome}", *["\n".join(f"    {line}" for line in said.splitlines())] * bool(said)]
        text = "\n\n".join(lines) + "\n"
        # An address's host alone identifies a phone too, and so does the form that a serial has in a file's name.
        hidden = {
            form: "SERIAL" for each in self.secrets for form in (each, slug(each), each.rpartition(":")[0]) if form
        }
        hidden |= {str(self.folder): "TMP", str(Path.home()): "~"}
        for secret in sorted(hidden, key=len, reverse=True):
            text = text.replace(secret, hidden[secret])
        return text


def tail(text):
    return "\n".join(text.strip().splitlines()[-KEPT_LINES:])


def require_answer(reply):
    if EXPECTED not in reply:
        raise CheckFailedError(f"The reply lacks “{EXPECTED}”.")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python dev.py phone", description=__doc__)
    parser.add_argument("--device", metavar="SERIAL", help="Default: ANDROID_SERIAL, or the only one.")
    parser.add_argument("--model", default=MODEL, help="A hub id or a folder. Default: %(default)s.")
    parser.add_argument("--out", type=Path, default=Path("phone-report.md"), help="Default: %(default)s.")
    options = parser.parse_args(arguments)
    try:
        if not options.out.parent.is_dir():
            raise BadInputError(f"Can't write {options.out}. Give a file name in a folder that exists.")
        require_writable(options.out, SIGN, "--out")
        with tempfile.TemporaryDirectory(prefix="mobilize-") as folder:
            check = Check(options.device, options.model, Path(folder))
            try:
                check.run()
            finally:
                with superseding(options.out, SIGN, TerminalProgress()) as partial:
                    partial.write_text(check.report(), "utf-8")
                print(options.out)
    except MobilizeError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return int(any(outcome != "passed" for _, outcome, _, _ in check.steps))


if __name__ == "__main__":
    sys.exit(main())
