"""A bundle that is loaded in this process."""

import ctypes
import json
import logging
import os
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

from mobilize.base import native
from mobilize.base.gpu_fallbacks import FALLBACK_WARNING, broken_kernel, fallback_lines
from mobilize.base.native import Handle, NativeError, configured, library_path
from mobilize.bundle.manifest import Penalties
from mobilize.bundle.reader import Bundle, read_bundle
from mobilize.caches.weights import WeightCache, file_label
from mobilize.chat.chat import Chat, ChatEngine, ContextFullError, require_threads
from mobilize.chat.conversation import (
    CALL_CHANNEL,
    CONSTRAINT_TYPES,
    MAX_VOCABULARY,
    TICK_S,
    ChatSetup,
    Conversation,
    Decoding,
    Piece,
    RefusedError,
)
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk, Usage

__all__ = ["Chat", "Chunk", "ContextFullError", "Engine", "Usage"]

_NO_FILES = (":nocache", ":memory")  # the runtime's names for keeping the repacked weights in RAM
_TOP_P = 2  # LiteRT-LM's number for this type of sampler
_LLGUIDANCE = 1  # and for this provider of constraints
_ALL_LOGS, _ERRORS, _NO_LOGS = 0, 4, 1000

# Each path's first `file_label`. The runtime reads it once in a process, and keeps it even if the file is replaced.
_labels: dict[Path, str] = {}


def _verbose() -> bool:
    return logging.getLogger("mobilize").isEnabledFor(logging.DEBUG)


@contextmanager
def native_logs_hidden(kept_in: IO[bytes] | None = None) -> Iterator[None]:
    """Hides what LiteRT prints during a load, whatever its log level, or saves it in `kept_in`. --verbose shows it."""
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
def _watching_the_gpu() -> Iterator[None]:
    """Reads the log of a GPU load for a broken kernel, and for work that fell back to the CPU. --verbose shows it."""
    with tempfile.TemporaryFile() as log:
        _set_logging(_ERRORS)  # LiteRT keeps this level for as long as the model is loaded
        try:
            with native_logs_hidden(log):
                yield
        finally:
            _set_logging()
        log.seek(0)
        text = log.read().decode(errors="replace")
        if broken := broken_kernel(text):
            raise NativeError(broken)
        if lines := fallback_lines(text):
            warnings.warn(FALLBACK_WARNING.format(lines[0]), stacklevel=4)


def _set_logging(level: int = _NO_LOGS) -> None:
    native.call("set_min_log_level", _ALL_LOGS if _verbose() else level)


@contextmanager
def _calling(action: str, bundle: Bundle) -> Iterator[None]:
    try:
        yield
    except NativeError as error:
        raise RefusedError(f"LiteRT-LM can't {action} ({bundle.path})", str(error).strip()[:600]) from error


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
        require_threads(threads, backend)
        library = library_path()
        path = bundle.path.absolute()
        _set_logging()
        logs = _watching_the_gpu() if backend == "gpu" else native_logs_hidden()
        self._held = ExitStack()  # a load that is refused for its log still has an engine to close
        with ExitStack() as stack:
            folder: AbstractContextManager[str] = nullcontext(str(cache))
            if str(cache) not in _NO_FILES:
                label = _labels.setdefault(path, file_label(path))
                kept = WeightCache(bundle, library, backend, self.context, cache, label)
                folder = stack.enter_context(kept).loading()
            with folder as files, _calling(f"load it on the {backend.upper()}", bundle), logs:
                self._handle = self._load(path, files, threads)
            self._held = stack.pop_all()

    def _load(self, path: Path, cache: str, threads: int | None) -> Handle:
        with configured(
            "engine_settings",
            *(bytes(path), self.backend, None, None),
            cache_dir=os.fsencode(cache),
            max_num_tokens=self.context,  # the GPU backend's default is at most 4096
            num_threads=threads if threads and self.backend == "cpu" else None,
        ) as settings:
            handle: Handle = native.get(Handle, "engine_create", settings)
            return handle

    def close(self) -> None:
        with self._held, native_logs_hidden():
            super().close()
            native.delete("engine", self._handle)
            self._handle = Handle()

    def __del__(self) -> None:
        """Frees the model of an engine that was never closed."""
        if getattr(self, "_handle", None):
            self.close()

    def tokenize_each(self, texts: Sequence[str]) -> list[list[int]]:
        with _calling("tokenize", self.bundle):
            return [self._tokens(text) for text in texts]

    def _tokens(self, text: str) -> list[int]:
        with native.owned("tokenize_result", "engine_tokenize", self._handle, text) as result:
            count = native.get(ctypes.c_size_t, "tokenize_result_get_num_tokens", result).value
            return list(native.get(ctypes.POINTER(ctypes.c_int), "tokenize_result_get_tokens", result)[:count])

    def detokenize_each(self, lists: Sequence[Sequence[int]]) -> list[str]:
        with _calling("decode tokens", self.bundle):
            return [self._text(tokens) for tokens in lists]

    def _text(self, tokens: Sequence[int]) -> str:
        with native.owned("detokenize_result", "engine_detokenize", self._handle, *_array(tokens)) as result:
            return _string("detokenize_result_get_string", result)

    def clock(self) -> float:
        return time.monotonic()

    def converse(self, setup: ChatSetup, history: Sequence[Message] = ()) -> Conversation:
        sampler = setup.sampler
        seed = secrets.randbits(31) if setup.seed is None else setup.seed
        sampling = {"top_k": sampler.top_k, "top_p": float(sampler.top_p), "temperature": float(sampler.temperature)}
        with (
            _calling("start a chat", self.bundle),
            configured("sampler_params", _TOP_P, **sampling, seed=ctypes.c_int(seed)) as params,
            configured("session_config", sampler_params=params) as session,
            configured("thinking_config", enable_thinking=setup.think) as thinking,
            configured(
                "conversation_config",
                session_config=session,
                messages=json.dumps(history) if history else None,
                tools=json.dumps(setup.tools) if setup.tools else None,
                thinking_config=None if setup.think is None else thinking,
                prompt_template=setup.template or None,
                filter_channel_content_from_kv_cache=False if setup.template else None,
                constraint_provider=_LLGUIDANCE if setup.constrained else None,
                stream_tool_calls=(setup.streams_calls, CALL_CHANNEL),
            ) as config,
        ):
            return _HostConversation(native.get(Handle, "conversation_create", self._handle, config), self.bundle)


class _HostConversation(Conversation):
    def __init__(self, handle: Handle, bundle: Bundle) -> None:
        self._handle, self._bundle = handle, bundle
        self._running = False
        arrived = self._arrived = queue.SimpleQueue[tuple[float, str, str, bool]]()

        def on_chunk(_: object, address: int) -> None:
            """Runs on the runtime's thread. The last chunk is final or carries an error."""
            chunk = Handle(address)
            error = _string("stream_chunk_get_error", chunk)
            text = "" if error else _string("stream_chunk_get_text", chunk)
            last = bool(error or native.get(ctypes.c_bool, "stream_chunk_is_final", chunk))
            arrived.put((time.monotonic(), text, error, last))

        self._callback = native.StreamCallback(on_chunk)

    def send(self, message: Message, decoding: Decoding) -> Iterator[Piece]:
        with _calling("answer", self._bundle), _options(decoding) as options:
            arguments = json.dumps(message), "{}", options, self._callback, None
            native.call("conversation_send_message_stream", self._handle, *arguments)
            self._running = True
        while self._running:
            try:
                at, text, error, last = self._arrived.get(timeout=TICK_S)
            except queue.Empty:
                yield Piece(time.monotonic(), {})
                continue
            self._running = not last
            if error:
                raise RefusedError(f"LiteRT-LM can't answer ({self._bundle.path})", error.strip()[:600])
            yield Piece(at, json.loads(text) if text else {})

    def token_count(self) -> int:
        with _calling("count tokens", self._bundle):
            native.call("conversation_wait_until_done", self._handle)  # the runtime may be dropping a thought
            return int(native.get(ctypes.c_size_t, "conversation_get_token_count", self._handle).value)

    def render(self, message: Message) -> str:
        with _calling("render the chat template", self._bundle):
            if not (text := _string("conversation_render_message_to_string", self._handle, json.dumps(message))):
                raise NativeError("the template gives an empty prompt")
        return text

    def clone(self) -> "_HostConversation":
        with _calling("start a chat", self._bundle):
            return _HostConversation(native.get(Handle, "conversation_clone", self._handle), self._bundle)

    def close(self) -> None:
        while self._running:  # a workaround: the runtime ignores a cancel between a prefill and its decoding
            native.call("conversation_cancel_process", self._handle)
            with suppress(queue.Empty):
                self._running = not self._arrived.get(timeout=0.01)[-1]
        handle, self._handle = self._handle, Handle()
        native.delete("conversation", handle)


@contextmanager
def _options(decoding: Decoding) -> Iterator[Handle]:
    ids: Any = decoding.suppressed
    if decoding.forced is not None:
        ids = np.delete(np.arange(MAX_VOCABULARY, dtype=np.intc), decoding.forced)
    penalties = {f"{kind}_penalty": float(value) for kind, value in decoding.penalties}
    thinking = {"enable_thinking": decoding.think, "thinking_token_budget": decoding.budget or -1}
    with (
        configured("thinking_config", **thinking) as think,
        configured("suppress_tokens_config", suppress_tokens=None if ids is None else _array(ids)) as suppressed,
        configured("repetition_penalty_config", **penalties) as penalty,
        configured(
            "conversation_optional_args",
            thinking_config=None if decoding.think is None else think,
            max_output_tokens=decoding.max_tokens or None,
            constraint=decoding.constraint and (CONSTRAINT_TYPES[decoding.constraint[0]], decoding.constraint[1]),
            suppress_tokens_config=None if ids is None else suppressed,
            repetition_penalty_config=None if decoding.penalties == Penalties() else penalty,
        ) as options,
    ):
        yield options


def _array(ids: Sequence[int]) -> tuple[Any, Any]:
    """Tokens as C takes them: an array, and its length."""
    return np.ctypeslib.as_ctypes(np.array(ids, np.intc)), ctypes.c_size_t(len(ids))


def _string(function: str, *arguments: Any) -> str:
    return str((native.get(ctypes.c_char_p, function, *arguments).value or b"").decode(errors="replace"))
