"""One process on a device, under the runner's watcher. The host reads its events from a file, as they come."""

import json
import logging
import re
import secrets
import string
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

from mobilize.base.units import format_bytes
from mobilize.chat.conversation import RefusedError
from mobilize.device.results.result import RuntimeInfo
from mobilize.device.transport.base import Transport
from mobilize.errors import PlatformError

Event = dict[str, Any]

IDLE_S = 900  # a worker exits after this long without a step
WATCHER_SILENCE_S = 30.0  # the watcher writes 20 times a second, so this long a silence means that it is gone
STOP_S = 10.0
SIGKILL = 9  # Android's number, whatever the host's is
ROUTINE = re.compile(r"[IW]\d{4} |INFO|VERBOSE|WARNING", re.IGNORECASE)
BACKGROUND = {"memory", "sensor", "idle", "start"}  # the kinds of event that belong to no step
OUT_OF_MEMORY = {  # by the watcher's reason
    "floor": "was stopped because the phone ran out of memory, before Android would end its apps",
    "thrashing": "was stopped because the phone ran out of memory, and kept reading the weights from storage again",
}
_UNESCAPED = " " + string.punctuation.replace("%", "")

log = logging.getLogger(__name__)


class ModelFailedError(PlatformError):
    """This model can't do its work on this device, which is otherwise in order."""


def is_the_models_fault(error: PlatformError) -> bool:
    return isinstance(error, ModelFailedError | RefusedError)


class RunnerVanishedError(PlatformError):
    """The watcher stopped writing without an `exit` event, as it does when adbd restarts."""


@dataclass(frozen=True)
class Runner:
    """The runner and LiteRT-LM, as they are installed on one device. The paths are the device's."""

    link: Transport
    home: str
    program: str
    library: str
    runtime: RuntimeInfo

    def worker(self, idle_s: float = IDLE_S) -> list[str]:
        """The command of a process that drives LiteRT-LM."""
        return [self.program, "work", str(round(idle_s))]


class RunnerJob:
    """Runs `command` while it is entered, and leaves neither a process nor a file behind.

    Each of `listeners` gets every batch of events. A process that writes none for `timeout_s` is killed as hung.
    """

    def __init__(self, runner: Runner, command: Sequence[str], timeout_s: float, sensors: Sequence[str] = ()) -> None:
        self.link, self.timeout_s = runner.link, timeout_s
        self.serial, self.library = runner.link.serial, runner.library
        self.folder = f"{runner.home}/jobs/{secrets.token_hex(6)}"
        self.command = [runner.program, "watch", str(round(timeout_s)), *sensors, "--", *command]
        self.listeners: list[Callable[[list[Event]], None]] = []
        self.pid: int | None = None
        self.exit: Event | None = None
        self.peak_rss = 0
        self.log = ""
        self._pending: deque[Event] = deque()
        self._offset = 0
        self._last_event = time.monotonic()
        self._verbs: deque[str] = deque(maxlen=16)  # of the latest steps
        self._sent = self._begun = 0  # the steps sent, and those that the worker has been seen to begin

    def __enter__(self) -> Self:
        try:
            self.link.start(self.command, self.folder)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(PlatformError):  # on a lost device, the worker exits by itself after IDLE_S
            if self.exit is None:
                self.link.write(f"{self.folder}/stop", b"\n")
                deadline = time.monotonic() + STOP_S
                while self.exit is None and time.monotonic() < deadline:
                    self.read_events()
                    time.sleep(0.02)
            self.read_log()
            log.debug("%s: the runtime's log:\n%s", self.serial, self.log)
            self.link.remove(self.folder)

    def submit(self, verb: str, *arguments: object) -> int:
        """Queue a step for the worker, and return its number. work.c lists the verbs."""
        self._deliver(encode_step(verb, *arguments))
        self._verbs.append(verb)
        self._sent += 1
        return self._sent - 1

    def _deliver(self, step: bytes) -> None:
        self.link.write(f"{self.folder}/{self._sent}.step", step)

    def has_passed(self, number: int) -> bool:
        """Whether this step's events have been read or skipped, so that it can't be followed."""
        return self._begun > number

    def follow(self, number: int) -> Iterator[Event]:
        """Yield the events of one step, up to its `done`. Raises if the step fails or the process ends."""
        verb = self._verbs[number - self._sent]
        for event in self._events():
            if event["kind"] == "exit":
                raise self._exit_error(event)
            self._begun += event["kind"] == "step"
            if self._begun <= number:
                continue  # from an earlier step that was abandoned
            if event["kind"] == "failed":
                raise RefusedError(f"LiteRT-LM failed to {verb} on {self.serial}", clean_reason(event["text"]))
            yield event
            if event["kind"] == "done":
                return

    def step(self, verb: str, *arguments: object) -> list[Event]:
        return list(self.follow(self.submit(verb, *arguments)))

    def wait(self) -> bytes:
        """Wait for the process to exit with code 0, and return what it printed."""
        ending = next(event for event in self._events() if event["kind"] == "exit")
        if ending["code"] != 0:
            raise self._exit_error(ending)
        return self.link.read(f"{self.folder}/out")

    def _events(self) -> Iterator[Event]:
        began = time.monotonic()
        while True:
            while self._pending:
                yield self._pending.popleft()
            if self.exit:
                yield self.exit
            # Each poll starts a shell on the phone, so a long step is polled seldom.
            self.link.pause(min(1.0, 0.03 + (time.monotonic() - began) / 4))
            self.read_events()
            if time.monotonic() - self._last_event > WATCHER_SILENCE_S:
                raise RunnerVanishedError(
                    f"The runner vanished from {self.serial}: adbd or the device restarted, or the storage is "
                    f"full. `mobilize doctor` checks it.{self._log_tail()}"
                )

    def read_events(self) -> None:
        """Fetch the events that are new, queue the worker's for `follow`, and pass all of them to the listeners."""
        data = self.link.read(f"{self.folder}/events", self._offset)
        data = data[: data.rfind(b"\n") + 1]  # the last line may still be arriving
        if not data:
            return
        self._offset += len(data)
        self._last_event = time.monotonic()
        try:
            events = [json.loads(line.decode(errors="replace")) for line in data.split(b"\n")[:-1]]
        except ValueError as error:  # going on would lose a part of a reply, or of a measurement
            raise PlatformError(
                f"The runner's record on {self.serial} has a gap, as it does when the storage fills up. "
                "Free some, and run the command again."
            ) from error
        for event in events:
            self.peak_rss = max(self.peak_rss, event.get("rss") or 0, event.get("peak_rss") or 0)
            if event["kind"] == "start":
                self.pid = event["pid"]
            elif event["kind"] == "exit":
                self.exit = event
            elif event["kind"] not in BACKGROUND:
                self._pending.append(event)
        for listener in self.listeners:
            listener(events)

    def _exit_error(self, ending: Event) -> PlatformError:
        about_log = f"--verbose shows its whole log.{self._log_tail()}"
        return exit_error(f"The model's process on {self.serial}", ending, self.peak_rss, self.timeout_s, about_log)

    def read_log(self) -> None:
        self.log = b"".join(self.link.read(f"{self.folder}/{name}") for name in ("out", "log")).decode(errors="replace")

    def _log_tail(self) -> str:
        self.read_log()
        # The runtime logs dozens of notes and warnings about a healthy bundle.
        lines = [line for line in self.log.splitlines() if line.strip() and not ROUTINE.match(line)]
        return "".join(f"\n  {line[:300]}" for line in lines[-3:])


def exit_error(process: str, ending: Event, peak_rss: int, timeout_s: float, about_log: str) -> PlatformError:
    """The error for a process that ended too early. `ending` has what is known of the watcher's `exit` event."""
    reason, signal, code = ending.get("reason", ""), ending.get("signal"), ending.get("code")
    if reason == "silent":
        return ModelFailedError(
            f"{process} hung: it made no progress for {timeout_s:g} s and was stopped. "
            "If the device is only slow, raise --timeout."
        )
    if reason == "stopped":
        return PlatformError(f"{process} was stopped by another run of mobilize. Run it again when that has ended.")
    if signal == SIGKILL:
        return ModelFailedError(
            f"{process} {OUT_OF_MEMORY.get(reason, 'was killed, most likely for running out of memory')}; it had "
            f"reached {format_bytes(peak_rss)}. Export with a smaller --ctx or a smaller quantization, or use a "
            "smaller model."
        )
    how = f"crashed with signal {signal}" if signal else "crashed" if code is None else f"ended with code {code}"
    return ModelFailedError(f"{process} {how}. {about_log}")


def encode_step(verb: str, *arguments: object) -> bytes:
    """Encode a step as the line of ASCII that steps.c reads."""
    fields = (quote(str(field), _UNESCAPED, errors="surrogateescape") for field in (verb, *arguments))
    return ("\t".join(fields) + "\n").encode()


def clean_reason(message: str) -> str:
    """The runtime's error without its trail of source locations."""
    message = re.sub(r"(ERROR: |└ )?\[\S+:\d+\]", "", message.partition("=== Source Location Trace")[0])
    return " ".join(message.split()) or "it gave no reason; --verbose shows its log"
