"""`mobilize chat --device`: a conversation with the model on a phone."""

import functools
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from mobilize.bundle import Bundle, Sampler, read_bundle
from mobilize.device.runner import dialogue
from mobilize.device.runner.job import Event, RunnerJob, StepError
from mobilize.device.targets.base import Device
from mobilize.device.targets.discovery import using
from mobilize.errors import BadInputError, MobilizeError, PlatformError
from mobilize.files import sha256_file
from mobilize.progress import SILENT, Progress
from mobilize.runtime import Chunk, ContextFullError, Message

POLL_S = 0.05
HANG_S = 900
IDLE_S = 4 * 3600  # a person may be away for lunch


class DeviceEngine:
    """A bundle that is loaded on a device. It holds one chat at a time, and is used as `runtime.Engine` is."""

    def __init__(self, job: RunnerJob, bundle: Bundle, context: int | None) -> None:
        self._job, self.bundle, self.context = job, bundle, context
        self._chat: DeviceChat | None = None

    def chat(
        self, history: Sequence[Message] = (), *, temperature: float | None = None, seed: int | None = None
    ) -> "DeviceChat":
        """Start a chat, which ends the one before. What is None is the bundle's own; a seed of None is random."""
        if self._chat:
            self._chat.close()
        seed = secrets.randbits(31) if seed is None else seed
        thinks = not self.bundle.manifest or self.bundle.manifest.think is not False
        self._chat = DeviceChat(self._job, self.context, self.bundle.sampler(temperature), history, seed, thinks)
        return self._chat


class DeviceChat:
    def __init__(
        self, job: RunnerJob, context: int | None, sampler: Sampler, history: Sequence[Message], seed: int, thinks: bool
    ) -> None:
        self._job, self._context, self._history, self._thinks = job, context, list(history), thinks
        self._begin = functools.partial(dialogue.begin, job, sampler, self._history, seed)
        self._closed = False
        self._begin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The device frees a chat when the next one starts, or the engine closes."""
        self._closed = True

    def send(
        self, text: str, *, think: bool | None = None, budget: int | None = None, max_tokens: int | None = None
    ) -> Iterator[Chunk]:
        """Stream the reply. `budget` caps the tokens of thought. Leaving the loop early stops the model."""
        if self._closed:
            raise BadInputError("This chat has ended: a device holds one at a time. Start another, with its history.")
        if think is None and budget is not None:
            think = self._thinks  # the runtime takes a budget only together with the switch
        events: list[Event] = []
        stopped = False
        try:
            for event in dialogue.send(self._job, text, think, budget, max_tokens, poll_s=POLL_S):
                events.append(event)
                yield from dialogue.chunks(event)
        except (GeneratorExit, KeyboardInterrupt):
            stopped = True
            raise
        except StepError as error:
            raise self._error(error.reason) from error
        finally:
            said = "".join(chunk.text for event in events for chunk in dialogue.chunks(event) if chunk.kind == "text")
            self._history += [{"role": "user", "content": text}, {"role": "assistant", "content": said}]
            if stopped and self._job.exit is None and not self._closed:
                # A cancelled conversation never answers again, so another takes its place, with the reply so far.
                self._job.cancel_step()
                self._begin()
        if reason := dialogue.failure(events, self._context):
            raise self._error(reason)

    def _error(self, reason: str) -> MobilizeError:
        if dialogue.CONTEXT_FULL.search(reason):
            cap = f" of {self._context} tokens" if self._context else ""
            return ContextFullError(f"The context{cap} is full. Start a new chat, or export with a larger --ctx.")
        return PlatformError(f"LiteRT-LM can't answer on {self._job.link.serial}: {reason}")


@contextmanager
def load(
    bundle: str | Path | Bundle,
    device: Device | str | None = None,
    *,
    backend: str = "cpu",
    context: int | None = None,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> Iterator[DeviceEngine]:
    """Push a bundle if it isn't there, and keep it loaded on the device for the length of the block."""
    found = bundle if isinstance(bundle, Bundle) else read_bundle(bundle)
    found.require_backend(backend)
    context = found.capped(context)
    with using(device, progress) as held:
        with progress.task("hash"):
            sha256 = sha256_file(found.path)
        runner = held.install(progress)
        pushed = held.place(found.path, sha256, progress, spare=found.size)
        cache = held.cache_folder(found.path.name, sha256)
        with RunnerJob(runner, runner.worker(IDLE_S), HANG_S) as job:
            with progress.task("load"):
                dialogue.LoadSpec(pushed.path, cache, backend, threads, context, found.sampler()).load(job)
            yield DeviceEngine(job, found, context)
