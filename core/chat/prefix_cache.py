"""Getting a prompt into the model's KV cache without prefilling what is there already.

A *seat* is one of the runtime's conversations, with a record of the tokens in its cache. If a prompt only adds to those
tokens, the seat is fed the rest. Otherwise the cache is *rewound* to where the old and the new prompt part. No other
module rewinds it. If the bundle can't be rewound that far, the whole prompt is prefilled.

LiteRT-LM has no call that rewinds. The workaround keeps an *anchor*: a seat that stays about two tokens into the last
prompt, and shares its cache with one clone at a time, the *writer*. To rewind:
1. The anchor is cloned.
2. The clone is fed the *lead*: all but the last of the tokens that the new prompt shares with the cache. The runtime
   finds them in the cache, and skips them.
3. The runtime always decodes after a prefill, so it is forced to write the last shared token as its reply.
4. The cache now ends where the prompts part, and the clone is fed the *rest* of the prompt.

Two simpler ways fail. A clone that is fed the whole prompt copies the whole cache at the first token that differs. And
the runtime can drop the cache of an anchor at position 0. The runtime compares the tokens itself, so a wrong record
here costs time and memory, but never changes what the model sees.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from mobilize.chat.conversation import ChatSetup, Conversation, Decoding, Model, RefusedError
from mobilize.chat.prompts import Prompt, opens_thought, shared_length, tokens_of
from mobilize.chat.reply import chunks_of

MIN_REUSED_TOKENS = 8  # rewinding costs a step of decoding
# The runtime can't be stopped in a prefill, so a long one is fed in parts. This is a multiple of the graphs' sizes.
PART_TOKENS = 1024
# Cloning a conversation that allows constraints takes about as long as prefilling this many tokens on a small model.
CONSTRAINED_CLONE_TOKENS = 256
STEPS_BACK = (*range(8), *(round(8 * 1.5**power) for power in range(20)))  # distances at which to try a split


@dataclass(eq=False)
class Seat:
    conversation: Conversation
    setup: ChatSetup
    tokens: list[int] = field(default_factory=list)
    rest: str = ""  # the end of the prompt, which the conversation has yet to be fed
    rest_tokens: list[int] = field(default_factory=list)
    reused: int = 0  # how many of the prompt's tokens were in the cache already
    reach: float = 0  # the furthest position in the cache that the conversation may have written
    text: str = ""  # after a reply: the prompt and the reply
    at_stop: bool = False  # a stop token follows `text` and `tokens`
    has_constraint: bool = False  # the runtime keeps a conversation's constraint for its later replies

    def serves(self, setup: ChatSetup) -> bool:
        """Whether it can write a reply with this setup. One that allows constraints can write a reply with none."""
        allowing = replace(setup, constrained=True)
        return self.setup in (setup, allowing) and (setup.constrained or not self.has_constraint)


@dataclass(frozen=True)
class _Split:
    """A prompt cut at the token `end`. A seat is fed `lead` and forced to write `last`, which leaves `rest` to feed."""

    end: int
    lead: str
    last: str
    rest: str


class PrefixCache:
    """Hands out seats. `rewind` is how far the cache can go back from its furthest position; None is no limit."""

    def __init__(self, model: Model, rewind: int | None) -> None:
        self.model, self.rewind = model, rewind
        self._anchor: Seat | None = None
        self._held: list[int] = []  # the tokens known to be in the anchor's cache
        self._reach: float = 0  # the furthest `reach` of the anchor's closed writers
        self._writer: Seat | None = None  # the open clone that shares the anchor's cache
        self._parked: Seat | None = None  # the seat of the chat that was closed last
        self._lock = threading.RLock()

    def seat(self, setup: ChatSetup, prompt: Prompt, own: Seat | None, cancelled: Callable[[], bool]) -> Seat:
        """Returns a seat that holds the start of the prompt. `own`, the chat's last seat, is reused or released."""
        with self._lock:
            seat = own = self._unparked(own)
            # Clones share one random generator, and a forced token draws from it, so a seeded chat never rewinds.
            rewinds = self.rewind != 0 and setup.seed is None and "\0" not in prompt.text
            try:
                if own and not (own.serves(setup) and self._goes_on(own, prompt)):
                    seat = None
                    self.release(own)
                # The choices, best first: continue the chat's own seat, rewind, or start afresh.
                seat = seat or (self._rewound(setup, prompt) if rewinds else None) or self._fresh(setup, prompt)
                while seat and rewinds and not cancelled() and (split := self._next_part(seat, prompt)):
                    seat = self._advanced(seat, prompt, split)
                seat = seat or self._fresh(setup, prompt)
                seat.has_constraint = setup.constrained
            except BaseException:
                if seat:
                    self.release(seat)
                self.forget()
                raise
            return seat

    def _fresh(self, setup: ChatSetup, prompt: Prompt) -> Seat:
        """Returns an empty seat, which has the whole prompt still to be fed."""
        self.forget()  # or the runtime would keep a second cache
        return Seat(self.model.converse(setup), setup, rest=prompt.text, rest_tokens=prompt.tokens)

    def extend(self, seat: Seat, tokens: Sequence[int]) -> None:
        """Record what a conversation has been fed, or has written."""
        with self._lock:
            seat.tokens = [*seat.tokens, *tokens]
            if seat is self._writer:
                self._held = seat.tokens

    def release(self, seat: Seat) -> None:
        seat.conversation.close()
        with self._lock:
            if seat is self._writer:
                self._writer = None
                self._reach = max(self._reach, seat.reach)

    def park(self, seat: Seat) -> None:
        """Keeps a closed chat's seat, so that a new chat that sends the same history can continue without a rewind."""
        with self._lock:
            self._release_parked()
            self._parked = seat
            if seat.setup.seed is not None:  # its generator has moved on, so the same request would get another reply
                self._release_parked()

    def _unparked(self, own: Seat | None) -> Seat | None:
        """Returns `own`, or else the parked seat. Either way, no seat stays parked."""
        if not own:
            own, self._parked = self._parked, None
        self._release_parked()
        return own

    def _release_parked(self) -> None:
        parked, self._parked = self._parked, None
        if parked:
            self.release(parked)

    def forget(self) -> None:
        """Closes the anchor and the parked seat, so that the next new chat is prefilled from its start."""
        with self._lock:
            self._release_parked()
            anchor, self._anchor = self._anchor, None
            self._writer = None
            self._held = []
            self._reach = 0
            if anchor:
                anchor.conversation.close()

    def _goes_on(self, seat: Seat, prompt: Prompt) -> bool:
        """Whether the prompt only adds to what a conversation holds. If so, the seat is made ready for the rest.

        The text alone doesn't settle that, because a model can spell its reply in other tokens than the tokenizer does.
        """
        endings = {(token,): text for token, text in self.model.stop_texts.items()} if seat.at_stop else {(): ""}
        for stop, text in endings.items():
            rest = prompt.text[len(seen := seat.text + text) :]
            if rest and prompt.text.startswith(seen) and self._opens(prompt, rest):
                tokens = tokens_of(self.model, rest)
                if prompt.tokens == [*seat.tokens, *stop, *tokens]:
                    self.extend(seat, stop)
                    seat.at_stop = False
                    seat.reused = len(seat.tokens)
                    seat.rest, seat.rest_tokens = rest, tokens
                    return True
        return False

    def _opens(self, prompt: Prompt, rest: str) -> bool:
        """Whether the runtime will know if the reply begins in a thought. It looks for the marker only in `rest`."""
        return not prompt.opens_thought or opens_thought(self.model, rest)

    def _rewound(self, setup: ChatSetup, prompt: Prompt) -> Seat | None:
        """Returns a clone of the anchor, rewound for this prompt. Makes a new anchor if need be. None on failure."""
        anchor = self._anchor
        shared = shared_length(self._held, prompt.tokens[:-1])
        least = MIN_REUSED_TOKENS if anchor and anchor.setup == setup else CONSTRAINED_CLONE_TOKENS
        fits = anchor and anchor.serves(setup) and shared >= len(anchor.tokens) + least
        if anchor and fits and (split := self._split(anchor, prompt, _back_from(shared))) and self._can_rewind(split):
            return self._advanced(self._clone(anchor, split.end), prompt, split)
        self.forget()
        first = len(self.model.start_ids) + 2
        if len(prompt.tokens) < first + MIN_REUSED_TOKENS:
            return None
        anchor = self._anchor = Seat(self.model.converse(setup), setup)
        split = self._split(anchor, prompt, range(first, first + MIN_REUSED_TOKENS))
        if split and self._advanced(anchor, prompt, split):
            return self._clone(anchor, 0)
        return None

    def _can_rewind(self, split: _Split) -> bool:
        """Whether the bundle's limit on rewinding allows going back to a split."""
        # The runtime decodes the lead's last token again, hence the 2. Two open clones could rewind each other by any
        # distance, so a bundle with a limit allows only one.
        return self.rewind is None or (self._writer is None and self._reach - (split.end - 2) <= self.rewind)

    def _clone(self, anchor: Seat, reused: int) -> Seat:
        """Clones the anchor as the writer. If a writer is open already, the runtime copies the cache for the clone."""
        seat = replace(anchor, conversation=anchor.conversation.clone(), reused=reused)
        self._writer = self._writer or seat
        return seat

    def _next_part(self, seat: Seat, prompt: Prompt) -> _Split | None:
        """Finds the split that ends the next PART_TOKENS of a long prompt. None if the rest is to be fed whole."""
        end = len(seat.tokens) + PART_TOKENS
        return self._split(seat, prompt, _back_from(end)) if end + MIN_REUSED_TOKENS < len(prompt.tokens) else None

    def _split(self, seat: Seat, prompt: Prompt, ends: Iterable[int]) -> _Split | None:
        """Returns the split at the first of `ends` that works, or None."""
        start = max(len(seat.tokens), len(self.model.start_ids))
        for end in takewhile(lambda end: end > start + 1, ends):
            last = self.model.detokenize(prompt.tokens[end - 1 : end])
            if not last or prompt.tokens[end - 1] in self.model.stop_texts or not set(last).isdisjoint("<>\ufffd"):
                continue  # the runtime would parse this token, or hold it back
            parts = prompt.tokens[start : end - 1], prompt.tokens[end:]
            texts = self.model.detokenize_each(parts)
            if (mark := self.model.text_mark) and mark in prompt.text:  # decoding doesn't bring the marks back
                after = len(texts[1])
                texts = [prompt.stretch(len(texts[0]), len(last) + after, mark), prompt.stretch(after, 0, mark)]
            # The runtime takes text, so each part must encode to the tokens that it has in the whole prompt.
            lead, rest = self.model.exact_texts(texts, parts)
            if lead and rest and self._opens(prompt, rest):
                return _Split(end, lead, last, rest)
        return None

    def _advanced(self, seat: Seat, prompt: Prompt, split: _Split) -> Seat | None:
        """Feeds a seat the lead and forces the last token. Closes the seat and returns None if it misses the split."""
        forced = Decoding(max_tokens=1, forced=prompt.tokens[split.end - 1])
        arrived = False
        try:
            with suppress(RefusedError):  # if the prompt is at fault, the reply fails too and says why
                pieces = seat.conversation.send({"role": "user", "content": split.lead}, forced)
                written = "".join(chunk.text for piece in pieces for chunk in chunks_of(piece.message))
                same = written.removeprefix(" ") == split.last.removeprefix(" ")
                arrived = same and seat.conversation.token_count() == split.end
        finally:
            if not arrived:
                self.release(seat)
        if not arrived:
            return None
        self.extend(seat, prompt.tokens[len(seat.tokens) : split.end])
        seat.rest, seat.rest_tokens = split.rest, prompt.tokens[split.end :]
        seat.reach = split.end
        return seat


def _back_from(end: int) -> Iterable[int]:
    return (end - steps for steps in STEPS_BACK)
