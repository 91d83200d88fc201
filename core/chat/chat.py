"""Chats with a loaded model.

`Chat` keeps the history. For each reply, it renders the whole prompt, has the prefix cache feed the model the part that
is new, and streams the reply. It also handles a stop, an error and the *cap*, which is the most tokens that a chat can
hold. prefix_cache.py defines a *seat*.
"""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from mobilize.bundle.call_format import fence_of
from mobilize.bundle.manifest import MAX_REPETITION_PENALTY, Penalties
from mobilize.bundle.reader import Bundle
from mobilize.chat.constraints.constraint import Constraint
from mobilize.chat.conversation import ChatSetup, Decoding, Model, RefusedError
from mobilize.chat.generation import Generation
from mobilize.chat.messages import Message, for_runtime, read_history, read_tools
from mobilize.chat.prefix_cache import PrefixCache, Seat
from mobilize.chat.prompts import VERBATIM_TEMPLATE, Prompt, Template, shared_length
from mobilize.chat.reply import Chunk, Usage, as_message, joined
from mobilize.chat.workarounds.spelling import Spelling
from mobilize.chat.workarounds.suppression import suppressed_tokens
from mobilize.errors import BadInputError, CheckFailedError

MAX_TEMPERATURE = 1e9
MAX_THREADS = 256
MAX_PENALTY = 2
SEED_FOR_1 = 0x5EED5EED  # a workaround: the runtime's generator gives the same numbers for the seeds 0 and 1

# The ways in which LiteRT-LM says that the context is full.
CONTEXT_FULL = re.compile(r"Max number of tokens reached|exceeds available state entries|too long|Not enough space")
BAD_CONSTRAINT = "Failed to create LLGuidance constraint: "
_TRY_AGAIN = "Ask again, or reword the prompt."
# LiteRT-LM's errors for a fault in the model's own tokens, and how to tell the user of each.
BAD_REPLIES = {
    "Failed to commit token": "broke its constraint",
    "Failed to compute mask": "broke its constraint",
    "Stable text shrunk": "has bytes that are no text",
}


class ContextFullError(CheckFailedError):
    """The chat has reached the cap on its tokens."""


class _RefusedGrammarError(BadInputError):
    """The runtime can't compile one form of a constraint."""


class ChatEngine(Model):
    """A loaded bundle. Close it, or use it in a `with` block."""

    one_chat_at_a_time = False  # if True, starting a chat closes the one before
    device: str | None = None  # the phone's serial; None if the model runs in this process

    def __init__(self, bundle: Bundle, backend: str, context: int | None) -> None:
        self.bundle, self.backend, self.context = bundle, backend, context
        self.chats: list[Chat] = []  # the open chats
        self.closed = False
        self.template = Template(self)
        self.prefix_cache = PrefixCache(self, bundle.rewind)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.bundle)

    @cached_property
    def suppressed(self) -> list[int] | None:
        return suppressed_tokens(self.bundle)

    def chat(
        self,
        history: Sequence[Message] = (),
        *,
        tools: Sequence[Message] = (),
        think: bool | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        drop_oldest: bool = False,
        template: bool = True,
    ) -> Chat:
        """Start a chat. Messages and tools are in OpenAI's form. The defaults are the bundle's, and a random seed.

        With `drop_oldest`, old turns make room at the cap. Without `template`, the model continues the messages' text.
        """
        if self.closed:
            raise BadInputError(f"This engine has been closed. Load {self.bundle.path} again.")
        if temperature is not None and not 0 <= temperature <= MAX_TEMPERATURE:
            raise BadInputError(f"The temperature is {temperature}. Give 0 to {MAX_TEMPERATURE:g}; 0 is greedy.")
        if top_p is not None and not 0 <= top_p <= 1:
            raise BadInputError(f"`top_p` is {top_p}. Give 0 to 1.")
        if top_k is not None and not 0 < top_k < 2**31:
            raise BadInputError(f"`top_k` is {top_k}. Give 1 or more.")
        if tools and not template:
            raise BadInputError("Tools are listed by the template. Leave them out, or use the template.")
        sampler = self.bundle.sampler(temperature, top_p, top_k)
        seed = SEED_FOR_1 if seed == 1 else seed
        setup = ChatSetup(sampler, seed if sampler.top_k > 1 else None, read_tools(tools), think)
        history = read_history(history)
        if self.one_chat_at_a_time and self.chats:
            self.chats[0].close()
        if template:
            self.template.require_shown(setup, [*history, for_runtime("Hi")])
        self.chats.append(chat := Chat(self, setup, history, drop_oldest, template))
        return chat

    def close(self) -> None:
        self.closed = True
        for chat in self.chats.copy():
            chat.close()
        self.prefix_cache.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Chat(AbstractContextManager["Chat"]):
    """One conversation, from an engine's `chat`."""

    def __init__(
        self, engine: ChatEngine, setup: ChatSetup, history: Sequence[Message], drop_oldest: bool, template: bool
    ) -> None:
        self._engine, self._setup, self._history = engine, setup, list(history)
        self._drop_oldest, self._template = drop_oldest, template
        self._spaced = template and engine.template.spaces_replies
        self._seat: Seat | None = None  # the runtime's conversation, while the next prompt can continue it
        self._running: Generation | None = None
        self._seen = ""  # the last prompt, and its reply too if the reply's tokens are known exactly
        self.token_count = 0  # in the model's cache after the last reply; 0 after a stop or an error
        self.usage: Usage | None = None  # of the last reply, once it has been read to its end

    def close(self) -> None:
        if self in self._engine.chats:
            self._engine.chats.remove(self)
            self._interrupt()
            seat, self._seat = self._seat, None
            if seat:
                self._engine.prefix_cache.park(seat)

    def __exit__(self, *_: object) -> None:
        self.close()

    def release(self) -> None:
        """Give up the runtime's conversation. The next message opens another."""
        seat, self._seat = self._seat, None
        if seat:
            self._engine.prefix_cache.release(seat)

    def render(self, message: str | Message) -> str:
        """The text that sending this message would add to what the model has seen."""
        self._require_open()
        text = self._prompt([*self._history, for_runtime(message)], self._setup.think).text
        text = text[shared_length(text, self._seen) :]
        stops = self._engine.stop_texts.values() if self._seat and self._seat.at_stop else ()
        return text.removeprefix(next((stop for stop in stops if text.startswith(stop)), ""))

    def send(
        self,
        message: str | Message | Sequence[str | Message],
        *,
        think: bool | None = None,
        budget: int | None = None,
        max_tokens: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        stop: str | Sequence[str] = (),
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        cancel: threading.Event | None = None,
    ) -> Generator[Chunk, None, None]:
        """Stream the reply to a message, or to a list of them.

        `budget` caps the tokens of thought, and the penalties default to the bundle's. The answer ends before any text
        in `stop`. Leaving the loop early, sending another message, or setting `cancel` from any thread stops the
        model, and the chat keeps the reply so far.
        A message that fails before its reply begins is left out of the chat, which can go on.
        """
        if max_tokens is not None and not 0 < max_tokens < 2**31:
            raise BadInputError(f"`max_tokens` is {max_tokens}. Give 1 to {2**31 - 1}, or None for no limit.")
        if message in (None, []):
            raise BadInputError("Give `send` one message.")
        penalties = penalties_for(self._engine.bundle, repetition_penalty, presence_penalty, frequency_penalty)
        if not all(stops := [stop] if isinstance(stop, str) else list(stop)):
            raise BadInputError("A text in `stop` is empty, so every reply would be. Leave it out.")
        added = read_history(message if isinstance(message, list | tuple) else [message])  # type: ignore[list-item]
        constraint = Constraint.of(json_schema, regex)
        think, budget = self._thinking(think, budget)
        self._interrupt()
        self._require_open()
        self.usage = None
        self.token_count = 0
        if self._template and any(message["role"] not in ("user", "assistant") for message in added):
            self._engine.template.require_shown(self._setup, [*self._history, *added])
        messages, prompt = self._fitted([*self._history, *added], think, max_tokens)
        engine = self._engine
        cancel = cancel or threading.Event()
        plain = Decoding(think, budget, max_tokens or 0, suppressed=engine.suppressed, penalties=penalties)
        # The prompt is rendered already, so the conversation that answers it gets a template that adds nothing.
        setup = ChatSetup(
            self._setup.sampler,
            self._setup.seed,
            template=VERBATIM_TEMPLATE,
            constrained=constraint is not None,
            streams_calls=bool(fence_of(engine.bundle.metadata)),
        )
        for decoding in self._constrained(plain, constraint, prompt) if constraint else [plain]:
            generation = Generation(engine.prefix_cache, setup, prompt, decoding, engine.context)
            try:
                yield from self._stream(generation, messages, len(added), constraint, stops, cancel)
                return
            except _RefusedGrammarError as error:
                refusal = str(error)
        raise BadInputError(refusal)

    def _stream(
        self,
        generation: Generation,
        messages: list[Message],
        added: int,
        constraint: Constraint | None,
        stops: Sequence[str],
        cancel: threading.Event,
    ) -> Generator[Chunk, None, None]:
        """Runs one generation and keeps the history up to date. The last `added` of `messages` are new."""
        before = self._history
        dropped = len(self._history) + added - len(messages)
        self._history = messages
        self._running = generation
        seat, self._seat = self._seat, None
        try:
            for chunk in generation.run(seat, stops, cancel, self._template, self._setup.tools):
                if constraint and chunk.kind == "text":
                    chunk = Chunk("text", constraint.cleaned(chunk.text))
                generation.given.append(chunk)
                yield chunk
                if self._running is not generation:
                    raise BadInputError("This reply was stopped, because its chat was closed or sent a message.")
            if constraint and not constraint.is_finished(joined(generation.given, "text")):
                generation.doubt_the_stop()
            usage = generation.usage(dropped)
        except Exception as error:
            if self._running is generation and not generation.given:
                generation.close()
                self._history = before  # with the failed message in the history, every later one would fail too
                self._running = None
            if isinstance(error, RefusedError) and CONTEXT_FULL.search(error.reason):
                raise self._full(refused=not generation.given) from error
            if isinstance(error, RefusedError) and BAD_CONSTRAINT in error.reason:
                why = error.reason.partition(BAD_CONSTRAINT)[2].strip().partition("\n")[0]
                raise _RefusedGrammarError(f"LiteRT-LM can't hold a reply to this constraint: {why}") from error
            if isinstance(error, RefusedError) and (sign := next((s for s in BAD_REPLIES if s in error.reason), None)):
                raise CheckFailedError(f"The reply {BAD_REPLIES[sign]}. {_TRY_AGAIN}") from error
            raise
        else:
            self.usage = usage
            self.token_count = generation.token_count
            self._seat = generation.take_seat()
        finally:
            if self._running is generation:
                self._interrupt()
        if usage.ending == "context full":
            raise self._full(refused=False)
        if constraint and usage.ending == "complete" and (fault := constraint.fault(joined(generation.given, "text"))):
            raise CheckFailedError(f"The reply broke its constraint ({fault:.300}). {_TRY_AGAIN}")

    def _interrupt(self) -> None:
        """End the reply that is running, and add what the caller has got of it to the history."""
        generation, self._running = self._running, None
        if generation:
            self._history.append(as_message(generation.given, self._spaced))
            self._seen = generation.seen
            generation.close()

    def _require_open(self) -> None:
        if self not in self._engine.chats:
            raise BadInputError("This chat has ended: it was closed, or its device started another. Start a new one.")
        self._engine.prepare()

    def _prompt(self, messages: Sequence[Message], think: bool | None) -> Prompt:
        if self._template:
            return self._engine.template.prompt(replace(self._setup, think=think), messages)
        return self._engine.template.continuation(messages)

    def _fitted(
        self, messages: list[Message], think: bool | None, max_tokens: int | None
    ) -> tuple[list[Message], Prompt]:
        """Returns the messages and their prompt, less any old turns that are dropped. Refuses a prompt at the cap."""
        prompt = self._prompt(messages, think)
        cap = self._engine.context
        if cap and self._drop_oldest and self._template:
            # The reply gets room for `max_tokens`, or else a quarter of the cap, but never more than half of it.
            step = max(cap // 4, 1)
            if len(prompt.tokens) > (limit := cap - 1 - min(max_tokens or step, cap // 2)):
                setup = replace(self._setup, think=think)
                messages = self._engine.template.without_oldest(setup, messages, len(prompt.tokens), limit, step)
                prompt = self._prompt(messages, think)
        if cap and len(prompt.tokens) >= cap:
            raise self._full(refused=True)
        return messages, prompt

    def _thinking(self, think: bool | None, budget: int | None) -> tuple[bool | None, int]:
        """Returns the thinking switch and the budget to give the runtime.

        This works around two habits of LiteRT-LM. It ignores a budget unless the switch is set too, so a budget sets
        the switch. It reads 0 as no limit, so 0 turns thinking off, or allows one token if there is no switch.
        """
        bundle = self._engine.bundle
        think = self._setup.think if think is None else think
        if think and bundle.manifest and not (bundle.metadata.supports_thinking or bundle.metadata.channels):
            warnings.warn(f"{bundle.path} has no thinking switch, so `think` has no effect.", stacklevel=3)
        if budget is None:
            return think, 0
        if budget == 0:
            return (False, 0) if bundle.metadata.supports_thinking else (True, 1)
        by_default = not bundle.manifest or bundle.manifest.think is not False
        return by_default if think is None else think, min(max(budget, 0), 2**31 - 1)

    def _constrained(self, decoding: Decoding, constraint: Constraint, prompt: Prompt) -> Iterator[Decoding]:
        """Yields the settings for each form of a constraint, best first."""
        engine, bundle = self._engine, self._engine.bundle
        # Unless the runtime is told that the model thinks, it applies the constraint to the thought too.
        asked = decoding.think if decoding.think is not None else bundle.manifest and bundle.manifest.think
        thinks = prompt.opens_thought or bool(asked and bundle.metadata.channels)
        always = bundle.metadata.suppress_tokens.ids if engine.suppressed is None else engine.suppressed
        suppressed = sorted({*always, *engine.spelling.not_text})
        for grammar in constraint.grammars(engine.spelling, next(iter(engine.stop_texts.values()), "")):
            yield replace(decoding, think=thinks, constraint=grammar, suppressed=suppressed)

    def _full(self, refused: bool) -> ContextFullError:
        context = self._engine.context
        cap = f" of {context} tokens" if context else ""
        verb = "export" if context == self._engine.bundle.context else "load the bundle"
        if refused:
            return ContextFullError(
                f"The message doesn't fit, and was left out: with it, the context{cap} is full. Send a shorter one, "
                f"start a new chat, or {verb} with a larger --ctx."
            )
        return ContextFullError(f"The context{cap} is full. Start a new chat, or {verb} with a larger --ctx.")


def penalties_for(
    bundle: Bundle, repetition: float | None, presence: float | None = None, frequency: float | None = None
) -> Penalties:
    """Returns the bundle's penalties, overridden by any that are given. Refuses a value that is out of range."""
    if repetition is not None and not 1 <= repetition <= MAX_REPETITION_PENALTY:
        raise BadInputError(
            f"The repetition penalty is {repetition}. Give 1 for none, or up to {MAX_REPETITION_PENALTY}; 1.1 is usual."
        )
    if not all(abs(penalty or 0) <= MAX_PENALTY for penalty in (presence, frequency)):
        raise BadInputError(f"A presence or frequency penalty must be between -{MAX_PENALTY} and {MAX_PENALTY}.")
    given = {"repetition": repetition, "presence": presence, "frequency": frequency}
    return bundle.penalties.model_copy(update={kind: value for kind, value in given.items() if value is not None})


def require_threads(threads: int | None, backend: str) -> None:
    if threads is not None and not 0 <= threads <= MAX_THREADS:
        raise BadInputError(f"`threads` is {threads}. Give 1 to {MAX_THREADS}, or None for the runtime's default.")
    if threads and backend == "gpu":
        warnings.warn("`threads` has no effect on the GPU backend.", stacklevel=3)
