"""LiteRT-LM on this computer. This is the only module that imports it."""

from __future__ import annotations

import ctypes
import hashlib
import json
import logging
import os
import platform
import secrets
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from mobilize.bundle import Bundle, read_bundle
from mobilize.errors import BadInputError, CheckFailedError, PlatformError
from mobilize.files import cache_dir

Message = Mapping[str, Any]


class ContextFullError(CheckFailedError):
    """The chat has reached the cap on its tokens."""


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply. For a tool call, `text` is the tool's name."""

    kind: Literal["text", "thought", "tool_call"]
    text: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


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


def _weight_cache(bundle: Bundle) -> Path:
    """A folder for the runtime's repacked weights, which are as large as the bundle. Those of older versions go."""
    folder = cache_dir(f"weights/{hashlib.sha256(bytes(bundle.path.resolve())).hexdigest()[:16]}")
    for file in folder.iterdir():
        if file.stat().st_mtime < bundle.path.stat().st_ctime:
            file.unlink(missing_ok=True)
    return folder


class Engine:
    """A loaded bundle. Close it, or use it in a `with` block."""

    def __init__(
        self,
        bundle: str | Path | Bundle,
        *,
        backend: str = "cpu",
        context: int | None = None,
        threads: int | None = None,
        cache: Path | None = None,
    ) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else read_bundle(bundle)
        self.bundle.require_backend(backend)
        self.context = self.bundle.capped(context)
        self._lm, self._open, self.closed = _litert_lm(), ExitStack(), False
        self._lm.set_min_log_severity(self._lm.LogSeverity.VERBOSE if _verbose() else self._lm.LogSeverity.SILENT)
        device = self._lm.Backend.CPU(thread_count=threads) if backend == "cpu" else self._lm.Backend.GPU()
        with self._native(f"load it on the {backend.upper()}"), native_logs_hidden():
            self._engine = self._open.enter_context(
                self._lm.Engine(
                    str(self.bundle.path),
                    backend=device,
                    max_num_tokens=self.context,  # unless told, the GPU backend takes no more than 4096
                    cache_dir=str(cache or _weight_cache(self.bundle)),
                )
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed = True
        with native_logs_hidden():
            self._open.close()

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
        with self._native("decode tokens"):
            return str(self._engine.detokenize(list(tokens)))

    def chat(
        self,
        history: Sequence[Message] = (),
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        think: bool | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> Chat:
        """Start a chat. `tools` are in OpenAI's form. What is None is the bundle's own; a seed of None is random."""

        class Tool(self._lm.Tool):  # type: ignore[name-defined,misc]
            def __init__(self, description: Mapping[str, Any]) -> None:
                self.description = description

            def get_tool_description(self) -> Mapping[str, Any]:
                return self.description

            def execute(self, param: Any) -> None:
                """Calls go to the caller of `Chat.send`."""

        seed = secrets.randbits(31) if seed is None else seed
        sampler = self._lm.SamplerConfig(**asdict(self.bundle.sampler(temperature)), seed=seed)

        def start(messages: Sequence[Message]) -> Any:
            with self._native("start a chat"):
                conversation = self._engine.create_conversation(
                    messages=list(messages),
                    tools=[Tool(tool) for tool in tools],
                    automatic_tool_calling=False,
                    thinking_config=None if think is None else self._lm.ThinkingConfig(think),
                    sampler_config=sampler,
                )
            return self._open.enter_context(conversation)

        return Chat(self, start, history, think)

    @contextmanager
    def _native(self, action: str) -> Iterator[None]:
        """The Python binding drops the runtime's reason for a failure; the C API still has it."""
        library = ctypes.CDLL(str(library_path()))
        library.litert_lm_get_last_error_message.restype = ctypes.c_char_p
        library.litert_lm_clear_last_error()
        try:
            yield
        except RuntimeError as error:
            reason = (library.litert_lm_get_last_error_message() or b"").decode(errors="replace") or str(error)
            if "exceeds available state entries" in reason or "too long" in reason:
                raise self._full() from error
            raise PlatformError(f"LiteRT-LM can't {action} ({self.bundle.path}): {reason.strip()[:600]}") from error

    def _full(self) -> ContextFullError:
        cap = f" of {self.context} tokens" if self.context else ""
        verb = "export" if self.context == self.bundle.context else "load the bundle"
        return ContextFullError(f"The context{cap} is full. Start a new chat, or {verb} with a larger --ctx.")


class Chat:
    """One conversation, from `Engine.chat`."""

    def __init__(
        self, engine: Engine, start: Callable[[Sequence[Message]], Any], history: Sequence[Message], think: bool | None
    ) -> None:
        self._engine, self._start, self._history = engine, start, list(map(_for_runtime, history))
        self._think = engine.bundle.manifest.think if think is None and engine.bundle.manifest else think
        self._conversation = start(self._history)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._conversation.close()

    @property
    def token_count(self) -> int:
        """The tokens that the model has seen or written."""
        return int(self._conversation.token_count)

    def render(self, message: str | Message) -> str:
        """The text that sending this message would add to what the model has seen."""
        with self._engine._native("render the chat template"):
            if not (text := self._conversation.render_message_to_string(_for_runtime(message))):
                raise RuntimeError("the template gives an empty prompt")
        return str(text)

    def send(
        self,
        message: str | Message,
        *,
        think: bool | None = None,
        budget: int | None = None,
        max_tokens: int | None = None,
    ) -> Generator[Chunk, None, None]:
        """Stream the reply. `budget` caps the tokens of thought. Leaving the loop early stops the model."""
        engine, message = self._engine, _for_runtime(message)
        if think is None and budget is not None:
            think = self._think is not False
        thinking = None if think is None else engine._lm.ThinkingConfig(think, -1 if budget is None else budget)
        stream = self._conversation.send_message_async(message, thinking_config=thinking, max_output_tokens=max_tokens)
        chunks: list[Chunk] = []
        stopped = False
        try:
            with engine._native("answer"):
                for chunk in (chunk for piece in stream for chunk in _chunks(piece)):
                    chunks.append(chunk)
                    yield chunk
        except (GeneratorExit, KeyboardInterrupt):
            stopped = True
            raise
        finally:
            self._history += [message, _reply(chunks)]
            if stopped and not engine.closed:
                # A cancelled conversation never answers again, so another takes its place, with the reply so far.
                self._conversation.cancel_process()
                self._conversation.close()
                self._conversation = self._start(self._history)
        if engine.context and self.token_count >= engine.context:
            raise engine._full()


def _for_runtime(message: str | Message) -> Message:
    """OpenAI's form has a call's arguments as JSON text. A result goes as text, or the runtime would sort its keys."""
    if isinstance(message, str):
        return {"role": "user", "content": message}
    fields, content = dict(message), message.get("content")
    parts = content if isinstance(content, list) else []
    typed = parts and all(isinstance(part, Mapping) and part.get("type") in ("text", "tool_response") for part in parts)
    if message.get("role") == "tool" and not isinstance(content, str) and not typed:
        fields["content"] = json.dumps(content, ensure_ascii=False)
    if calls := message.get("tool_calls"):
        try:
            fields["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": json.loads(arguments)}}
                if isinstance(arguments := call["function"].get("arguments"), str)
                else call
                for call in calls
            ]
        except (KeyError, ValueError) as error:
            raise BadInputError(f"A tool call needs a `function` whose `arguments` are JSON: {calls!r:.200}") from error
    return fields


def _chunks(piece: Any) -> Iterator[Chunk]:
    yield from (Chunk("thought", text) for text in piece.channels.values() if text)
    if text := str(piece):
        yield Chunk("text", text)
    yield from (Chunk("tool_call", call.name, dict(call.arguments)) for call in piece.tool_calls)


def _reply(chunks: Sequence[Chunk]) -> Message:
    """A streamed reply as one message, in the form that the runtime records."""
    thought, text = ("".join(chunk.text for chunk in chunks if chunk.kind == kind) for kind in ("thought", "text"))
    calls = [
        {"type": "function", "function": {"name": chunk.text, "arguments": chunk.arguments}}
        for chunk in chunks
        if chunk.kind == "tool_call"
    ]
    extras = {"channels": thought and {"thought": thought}, "tool_calls": calls}
    return {"role": "assistant", "content": text, **{key: value for key, value in extras.items() if value}}
