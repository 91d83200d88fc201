"""LiteRT-LM on this computer. This is the only module that imports it."""

import ctypes
import functools
import json
import logging
import os
import platform
import queue
import secrets
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from mobilize.bundle import Bundle, read_bundle
from mobilize.chat import Chat, ChatEngine, Chunk, ContextFullError, Usage, require_threads
from mobilize.conversation import (
    CONSTRAINT_TYPES,
    MAX_VOCABULARY,
    TICK_S,
    ChatSetup,
    Conversation,
    Decoding,
    Piece,
    RefusedError,
)
from mobilize.errors import PlatformError
from mobilize.fallbacks import FALLBACK_WARNING, fallback_lines
from mobilize.messages import Message
from mobilize.weight_cache import WeightCache, file_label

__all__ = ["Chat", "Chunk", "ContextFullError", "Engine", "Usage", "library_path", "native_logs_hidden"]

_NO_FILES = (":nocache", ":memory")  # the runtime's names for keeping the repacked weights in RAM
_TOP_P, _LLGUIDANCE = 2, 1  # a type of sampler, and a provider of constraints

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
def native_logs_hidden(kept_in: IO[bytes] | None = None) -> Iterator[None]:
    """LiteRT writes to stdout and stderr while it loads a model, whatever its log level. --verbose shows it."""
    sys.stdout.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with Path(os.devnull).open("wb") as nowhere:
            for stream in saved:
                os.dup2(saved[2] if _verbose() else (kept_in or nowhere).fileno(), stream)
        yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)


@contextmanager
def _warning_of_fallbacks() -> Iterator[None]:
    """Around a load on the GPU. With --verbose there is no warning, since the log itself is shown."""
    with tempfile.TemporaryFile() as log:
        _set_logging(True)
        try:
            with native_logs_hidden(log):
                yield
        finally:
            _set_logging(_verbose())
        log.seek(0)
        if lines := fallback_lines(log.read().decode(errors="replace")):
            warnings.warn(FALLBACK_WARNING.format(lines[0]), stacklevel=4)


def _set_logging(on: bool) -> None:
    lm = _litert_lm()
    lm.set_min_log_severity(lm.LogSeverity.VERBOSE if on else lm.LogSeverity.SILENT)


@functools.cache
def _library() -> Any:
    """The C API as the binding declares it, with the calls that it leaves out."""
    library = _litert_lm()._ffi._get_lib()
    library.litert_lm_get_last_error_message.restype = ctypes.c_char_p
    library.litert_lm_conversation_clone.restype = ctypes.c_void_p
    library.litert_lm_conversation_clone.argtypes = [ctypes.c_void_p]
    return library


def _c(function: str, *arguments: Any) -> Any:
    return getattr(_library(), f"litert_lm_{function}")(*arguments)


@contextmanager
def _made(kind: str, *arguments: Any, **values: Any) -> Iterator[int]:
    """One of the C API's objects, with its setters called on it. A value of None is not set."""
    handle = _c(f"{kind}_create", *arguments)
    try:
        for name, value in values.items():
            if value is not None:
                _c(f"{kind}_set_{name}", handle, *(value if isinstance(value, tuple) else [value]))
        yield handle
    finally:
        _c(f"{kind}_delete", handle)


@contextmanager
def _calling(action: str, bundle: Bundle) -> Iterator[None]:
    """The Python binding drops the runtime's reason for a failure, so this asks the C API for it."""
    _c("clear_last_error")
    try:
        yield
    except RuntimeError as error:
        reason = (_c("get_last_error_message") or b"").decode(errors="replace") or str(error)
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
        super().__init__(bundle, backend, bundle.capped(context))
        self.on_webgpu = backend == "gpu"  # a Mac may use Metal instead, where that caution does no harm
        require_threads(threads, backend)
        lm, path = _litert_lm(), bundle.path.absolute()
        _set_logging(_verbose())
        logs = _warning_of_fallbacks() if backend == "gpu" else native_logs_hidden()
        with ExitStack() as stack:
            folder: AbstractContextManager[str] = nullcontext(str(cache))
            if str(cache) not in _NO_FILES:
                label = _labels.setdefault(path, file_label(path))
                kept = WeightCache(bundle, library_path(), backend, self.context, cache, label)
                folder = stack.enter_context(kept).loading()
            with folder as files, _calling(f"load it on the {backend.upper()}", bundle), logs:
                self._engine = lm.Engine(
                    bytes(path),
                    backend=lm.Backend.CPU(thread_count=threads) if backend == "cpu" else lm.Backend.GPU(),
                    max_num_tokens=self.context,  # the GPU backend's default is at most 4096
                    cache_dir=os.fsencode(files),
                    # Loaded later, the drafter would add a file to a weight cache that is sealed by then.
                    enable_speculative_decoding=bundle.guesses > 0,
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

    def tokenize_each(self, texts: Sequence[str]) -> list[list[int]]:
        with _calling("tokenize", self.bundle):
            return [list(self._engine.tokenize(text)) for text in texts]

    def clock(self) -> float:
        return time.monotonic()

    def detokenize_each(self, lists: Sequence[Sequence[int]]) -> list[str]:
        with _calling("decode tokens", self.bundle):
            return [str(self._engine.detokenize(list(tokens))) for tokens in lists]

    def converse(self, setup: ChatSetup, history: Sequence[Message] = ()) -> Conversation:
        """The binding's own conversations can't be cloned, nor stopped while they wait for a token."""
        seed = secrets.randbits(31) if setup.seed is None else setup.seed
        with (
            _calling("start a chat", self.bundle),
            _made("sampler_params", _TOP_P, **vars(setup.sampler), seed=seed) as sampler,
            # Left unset, the switch is on whenever the drafter is loaded.
            _made("session_config", sampler_params=sampler, enable_speculative_decoding=setup.drafts) as session,
            _made("thinking_config", enable_thinking=setup.think) as thinking,
            _made(
                "conversation_config",
                session_config=session,
                messages=json.dumps(history) if history else None,
                tools=json.dumps(setup.tools) if setup.tools else None,
                thinking_config=None if setup.think is None else thinking,
                prompt_template=setup.template.encode() or None,
                filter_channel_content_from_kv_cache=False if setup.template else None,
                constraint_provider=ctypes.byref(ctypes.c_int(_LLGUIDANCE)) if setup.constrained else None,
            ) as config,
        ):
            return _HostConversation(_c("conversation_create", self._engine._engine_ptr, config), self.bundle)


class _HostConversation(Conversation):
    def __init__(self, handle: int | None, bundle: Bundle) -> None:
        if not handle:
            raise RuntimeError("it gave no reason")
        self._handle, self._bundle, self._running = handle, bundle, False
        arrived = self._arrived = queue.SimpleQueue[tuple[float, bytes | None, bytes | None, bool]]()

        def on_chunk(_: object, chunk: int) -> None:
            """Runs on the runtime's thread. The last chunk is final or carries an error."""
            error, text = _c("stream_chunk_get_error", chunk), _c("stream_chunk_get_text", chunk)
            arrived.put((time.monotonic(), text, error, bool(error or _c("stream_chunk_is_final", chunk))))

        self._callback = _litert_lm()._ffi.STREAM_CALLBACK_TYPE(on_chunk)

    def send(self, message: Message, decoding: Decoding) -> Iterator[Piece]:
        with _calling("answer", self._bundle), _options(decoding) as options:
            arguments = json.dumps(message), "{}", options, self._callback, None
            if _c("conversation_send_message_stream", self._handle, *arguments):
                raise RuntimeError("it gave no reason")
            self._running = True
        while self._running:
            try:
                at, text, error, last = self._arrived.get(timeout=TICK_S)
            except queue.Empty:
                yield Piece(time.monotonic(), {})
                continue
            self._running = not last
            if error:
                reason = error.decode(errors="replace").strip()[:600]
                raise RefusedError(f"LiteRT-LM can't answer ({self._bundle.path})", reason)
            yield Piece(at, json.loads(text) if text else {})

    def token_count(self) -> int:
        return int(_c("conversation_get_token_count", self._handle))

    def render(self, message: Message) -> str:
        with _calling("render the chat template", self._bundle):
            if not (text := _c("conversation_render_message_to_string", self._handle, json.dumps(message))):
                raise RuntimeError("the template gives an empty prompt")
        return str(text.decode())

    def clone(self) -> "_HostConversation":
        with _calling("start a chat", self._bundle):
            return _HostConversation(_c("conversation_clone", self._handle), self._bundle)

    def close(self) -> None:
        while self._running:  # a cancel is repeated, because it does nothing between a prefill and its decoding
            _c("conversation_cancel_process", self._handle)
            with suppress(queue.Empty):
                self._running = not self._arrived.get(timeout=0.01)[-1]
        handle, self._handle = self._handle, 0
        if handle:
            _c("conversation_delete", handle)


@contextmanager
def _options(decoding: Decoding) -> Iterator[int]:
    ids = np.array(decoding.suppressed, np.intc)
    if decoding.forced is not None:
        ids = np.delete(np.arange(MAX_VOCABULARY, dtype=np.intc), decoding.forced)
    penalties = {"presence_penalty": decoding.presence_penalty, "frequency_penalty": decoding.frequency_penalty}
    with (
        _made("thinking_config", enable_thinking=decoding.think, thinking_token_budget=decoding.budget or -1) as think,
        _made("suppress_tokens_config", suppress_tokens=(np.ctypeslib.as_ctypes(ids), len(ids))) as suppressed,
        _made("repetition_penalty_config", **penalties) as penalty,
        _made(
            "conversation_optional_args",
            thinking_config=None if decoding.think is None else think,
            max_output_tokens=decoding.max_tokens or None,
            constraint=decoding.constraint and (CONSTRAINT_TYPES[decoding.constraint[0]], decoding.constraint[1]),
            suppress_tokens_config=suppressed if len(ids) else None,
            repetition_penalty_config=penalty if any(penalties.values()) else None,
        ) as options,
    ):
        yield options
