"""LiteRT-LM on this computer. This is the only module that imports it."""

import ctypes
import logging
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mobilize.bundle import Bundle, read_bundle
from mobilize.chat import (
    Chat,
    ChatEngine,
    ChatSetup,
    Chunk,
    ContextFullError,
    Conversation,
    RefusedError,
    require_threads,
)
from mobilize.errors import PlatformError
from mobilize.messages import Message
from mobilize.weight_cache import WeightCache, file_label

__all__ = ["Chat", "Chunk", "ContextFullError", "Engine", "library_path", "native_logs_hidden"]

_NO_FILES = (":nocache", ":memory")  # the runtime's names for keeping the repacked weights in RAM

# The runtime looks at a path's size and date once in a process, and keeps them even if the file is replaced.
_labels: dict[Path, str] = {}


def _litert_lm() -> Any:
    try:
        import litert_lm
    except ImportError as error:
        raise PlatformError(
            f"LiteRT-LM has no build for this computer ({platform.system()} {platform.machine()}). It runs on Linux "
            "x86-64 and arm64, macOS on Apple silicon, and Windows x86-64. Commands that use a phone still work here."
        ) from error
    return litert_lm


def library_path() -> Path:
    """LiteRT-LM's shared library for this computer."""
    name = {"win32": "litert-lm.dll", "darwin": "liblitert-lm.dylib"}.get(sys.platform, "liblitert-lm.so")
    return Path(_litert_lm().__file__).with_name(name)


def _verbose() -> bool:
    return logging.getLogger("mobilize").isEnabledFor(logging.DEBUG)


@contextmanager
def native_logs_hidden() -> Iterator[None]:
    """LiteRT writes to stdout and stderr while it loads a model, whatever its log level. --verbose shows it."""
    sys.stdout.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with Path(os.devnull).open("wb") as nowhere:
            for stream in saved:
                os.dup2(saved[2] if _verbose() else nowhere.fileno(), stream)
        yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)


@contextmanager
def _calling(action: str, bundle: Bundle) -> Iterator[None]:
    """The Python binding drops the runtime's reason for a failure, so this asks the C API for it."""
    library = ctypes.CDLL(str(library_path()))
    library.litert_lm_get_last_error_message.restype = ctypes.c_char_p
    library.litert_lm_clear_last_error()
    try:
        yield
    except RuntimeError as error:
        reason = (library.litert_lm_get_last_error_message() or b"").decode(errors="replace") or str(error)
        raise RefusedError(f"LiteRT-LM can't {action} ({bundle.path})", reason.strip()[:600]) from error


class Engine(ChatEngine):
    """A bundle that is loaded on this computer. `cache` is a folder for its weight cache, in place of the usual."""

    def __init__(
        self,
        bundle: str | Path | Bundle,
        *,
        backend: str = "cpu",
        context: int | None = None,
        threads: int | None = None,
        cache: Path | None = None,
    ) -> None:
        bundle = bundle if isinstance(bundle, Bundle) else read_bundle(bundle)
        bundle.require_backend(backend)
        bundle.require_loadable_name()
        super().__init__(bundle, bundle.capped(context))
        require_threads(threads)
        lm, path = _litert_lm(), bundle.path.absolute()
        lm.set_min_log_severity(lm.LogSeverity.VERBOSE if _verbose() else lm.LogSeverity.SILENT)
        with ExitStack() as stack:
            folder: AbstractContextManager[str] = nullcontext(str(cache))
            if str(cache) not in _NO_FILES:
                label = _labels.setdefault(path, file_label(path))
                kept = WeightCache(bundle, library_path(), backend, self.context, cache, label)
                folder = stack.enter_context(kept).loading()
            with folder as files, _calling(f"load it on the {backend.upper()}", bundle), native_logs_hidden():
                self._engine = lm.Engine(
                    bytes(path),
                    backend=lm.Backend.CPU(thread_count=threads) if backend == "cpu" else lm.Backend.GPU(),
                    max_num_tokens=self.context,  # the GPU backend's default is at most 4096
                    cache_dir=os.fsencode(files),
                )
            self._held = stack.pop_all()

    def close(self) -> None:
        with self._held, native_logs_hidden():
            super().close()
            self._engine.close()

    @property
    def start_token(self) -> int | None:
        token: int | None = self._engine.bos_token_id
        return token

    @property
    def stop_tokens(self) -> list[list[int]]:
        return list(self._engine.eos_token_ids)

    def tokenize(self, text: str) -> list[int]:
        return list(self._engine.tokenize(text))

    def detokenize(self, tokens: Sequence[int]) -> str:
        with _calling("decode tokens", self.bundle):
            return str(self._engine.detokenize(list(tokens)))

    def converse(self, setup: ChatSetup, history: Sequence[Message]) -> Conversation:
        lm = _litert_lm()

        class Tool(lm.Tool):  # type: ignore[name-defined,misc]
            def __init__(self, description: Message) -> None:
                self.description = description

            def get_tool_description(self) -> Message:
                return self.description

            def execute(self, param: Any) -> None:
                """Never called: tool calls go to the caller of `Chat.send`."""

        with _calling("start a chat", self.bundle):
            conversation = self._engine.create_conversation(
                messages=list(history),
                tools=[Tool(tool) for tool in setup.tools],
                automatic_tool_calling=False,
                thinking_config=None if setup.think is None else lm.ThinkingConfig(setup.think),
                sampler_config=lm.SamplerConfig(**asdict(setup.sampler), seed=setup.seed),
            )
        return _HostConversation(conversation, self.bundle)


class _HostConversation(Conversation):
    def __init__(self, conversation: Any, bundle: Bundle) -> None:
        self._conversation, self._bundle = conversation, bundle

    def send(self, message: Message, think: bool | None, budget: int, max_tokens: int) -> Iterator[Message]:
        thinking = None if think is None else _litert_lm().ThinkingConfig(think, budget or -1)
        with _calling("answer", self._bundle):
            yield from self._conversation.send_message_async(
                message, thinking_config=thinking, max_output_tokens=max_tokens or None
            )

    def token_count(self) -> int:
        return int(self._conversation.token_count)

    def render(self, message: Message) -> str:
        with _calling("render the chat template", self._bundle):
            if not (text := self._conversation.render_message_to_string(message)):
                raise RuntimeError("the template gives an empty prompt")
        return str(text)

    def close(self, cancel: bool) -> None:
        if cancel:
            self._conversation.cancel_process()
        self._conversation.close()
