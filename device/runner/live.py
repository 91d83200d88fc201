"""A model on a device for as long as someone chats with it. Steps and events go over one open channel.

The worker ends with the link. A chat keeps its history on this computer, so the next message loads the model again.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Self

from mobilize.bundle.reader import Bundle
from mobilize.device.runner.engine import DeviceEngine
from mobilize.device.runner.job import Event, Runner, RunnerJob
from mobilize.errors import PlatformError

HANG_S = 900
IDLE_S = 4 * 3600  # a worker that is idle for this long exits, which gives the phone its memory back


class ChannelJob(RunnerJob):
    """A job whose steps and events go over a channel.

    Only the watcher's events go to a file, which is read after the channel has ended, to learn why it did.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, [*runner.worker(IDLE_S), "--channel"], HANG_S, ["--brief"])
        self.failure: PlatformError | None = None
        self._unfinished = b""  # the start of a line

    def __enter__(self) -> Self:
        self._channel = self.link.open_channel(self.command, self.folder)
        try:
            next(self._events())  # wait for `ready`: until then, adbd's terminal may still alter what is sent
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self.failure is None:
                super().__exit__()
            else:  # if the watcher is still running, it ends the worker once the job's folder is gone
                with suppress(PlatformError):
                    self.link.remove(self.folder)
        finally:
            self._channel.close()

    def _deliver(self, step: bytes) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)
        self._channel.write(step)

    def _events(self) -> Iterator[Event]:
        while self.failure is None:
            while self._pending:
                yield self._pending.popleft()
            *lines, self._unfinished = (self._unfinished + (data := self._channel.read())).split(b"\n")
            try:
                self._pending += [json.loads(line.decode(errors="replace")) for line in lines]
            except ValueError:
                said = b" ".join(lines).decode(errors="replace")
                self.failure = PlatformError(f"The runner on {self.serial} can't be understood: {said:.300}")
            if not data:
                self.failure = self._why_it_ended()
        raise self.failure

    def _why_it_ended(self) -> PlatformError:
        try:
            self.read_events()
            if self.exit and self.exit["code"] != 0:
                return self._exit_error(self.exit)
        except PlatformError as error:
            return error
        return PlatformError(
            f"The link to {self.serial} dropped, so this reply is lost. Check the cable or the network, and send "
            "the message again."
        )


class LiveEngine(DeviceEngine):
    """An engine that starts its own worker, and starts another if that one is lost.

    `loading` gives a context that yields the weight cache's folder. The bundle is loaded inside it.
    """

    job: ChannelJob

    def __init__(
        self,
        bundle: Bundle,
        path: str,
        backend: str,
        threads: int | None,
        context: int | None,
        runner: Runner,
        loading: Callable[[], AbstractContextManager[str]],
    ) -> None:
        super().__init__(bundle, path, backend, threads, context)
        self.prefix_cache.rewind = bundle.rewind
        self._runner, self._loading = runner, loading
        self._running: ExitStack | None = None

    def start(self) -> None:
        self._stop()
        with ExitStack() as stack:
            job = stack.enter_context(ChannelJob(self._runner))
            with self._loading() as folder:
                self.load(job, folder)
            self._running = stack.pop_all()

    def prepare(self) -> None:
        with suppress(PlatformError):
            if self._running and self.results("done", "ping"):
                return
        self.start()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()

    def _stop(self) -> None:
        running = self._running
        self._running = None
        self.slots = {}
        self.streaming = None
        if running:
            running.close()
