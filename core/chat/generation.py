"""One reply, from a rendered prompt to its last chunk and its count of tokens.

LiteRT-LM streams text without token ids, and doesn't say why a reply ended. To work around that, this module tokenizes
the chunks again, and compares two counts: the *generated* tokens, by which the runtime's cache grew, and the *visible*
tokens, which the text accounts for. A stop token is generated but not visible.

The *limit* is `max_tokens` or the room left in the context, whichever is less.
"""

import math
import threading
from collections.abc import Iterator, Sequence

from mobilize.bundle.call_format import fence_of
from mobilize.chat.calls.finder import with_calls
from mobilize.chat.conversation import ChatSetup, Decoding, Piece
from mobilize.chat.messages import Message
from mobilize.chat.prefix_cache import PrefixCache, Seat
from mobilize.chat.prompts import Prompt
from mobilize.chat.reply import (
    Chunk,
    Ending,
    StopTexts,
    Usage,
    chunk_tokens,
    joined,
    with_markers,
    without_leading_space,
)
from mobilize.chat.workarounds.unfencing import Unfencing


class Generation:
    def __init__(
        self, cache: PrefixCache, setup: ChatSetup, prompt: Prompt, decoding: Decoding, cap: int | None
    ) -> None:
        self._cache, self.model, self.cap = cache, cache.model, cap
        self.setup, self.prompt, self.decoding = setup, prompt, decoding
        self.given: list[Chunk] = []  # the chunks that `Chat` has handed to its caller
        self.token_count = 0  # the tokens in the cache after the reply; 0 unless the reply ran to its end
        self.seen = prompt.text
        self._written: list[Chunk] = []  # what the model has written
        self._seat: Seat | None = None
        self._goes_on = False  # whether the seat's tokens are known exactly, so that the next prompt can continue it
        self._ending: Ending = "complete"
        self._first: Piece | None = None
        self._prompt_tokens = len(prompt.tokens)
        self._reused = 0

    def run(
        self, own: Seat | None, stops: Sequence[str], cancel: threading.Event, parsed: bool, tools: Sequence[Message]
    ) -> Iterator[Chunk]:
        """Streams the reply. Takes over `own`, the chat's seat. Without `parsed`, thoughts and calls stay raw text."""
        self._began_at = self.model.clock()
        self._seat = self._cache.seat(self.setup, self.prompt, own, cancel.is_set)
        self._ended_at = self.model.clock()
        self._reused = self._seat.reused
        stop_texts = StopTexts(stops)
        chunks = self._chunks(self._seat, cancel)
        for chunk in self._parsed(chunks, tools) if parsed else self._as_text(chunks):
            passed = stop_texts.passed(chunk)
            if stop_texts.found:
                self._ending = "stop"
                self.close()
                yield from passed
                return
            yield from passed
        yield from stop_texts.flushed()

    def _chunks(self, seat: Seat, cancel: threading.Event) -> Iterator[Chunk]:
        """Feeds the seat the rest of the prompt, and yields the runtime's chunks until the end or a cancel."""
        if not cancel.is_set():
            tokens = seat.rest_tokens
            unfencing = Unfencing(fence_of(self.model.bundle.metadata))
            self._prompt_tokens = len(seat.tokens) + len(tokens)
            seat.reach = self._prompt_tokens + (self.decoding.max_tokens or math.inf)
            for piece in seat.conversation.send({"role": "user", "content": seat.rest}, self.decoding):
                self._ended_at = piece.at
                if cancel.is_set():
                    break
                for chunk in unfencing.chunks(piece.message):
                    if self._first is None:
                        self._first = piece
                        self._cache.extend(seat, tokens)  # only now is it certain that the prompt was prefilled
                    self._written.append(chunk)
                    yield chunk
            else:
                self.token_count = seat.conversation.token_count()
                seat.reach = self.token_count
                if self._first is None:
                    self._cache.extend(seat, tokens)
                self._ending = self._why_it_ended()
                return
        self._ending = "cancelled"
        self.close()  # now, or a device would finish the reply before it served any other call

    def _why_it_ended(self) -> Ending:
        if self._generated >= self._room and self._room == self._limit:
            return "context full"
        return "max_tokens" if self._generated >= self._limit and not self._stopped_at_limit() else "complete"

    @property
    def _generated(self) -> int:
        return self.token_count - self._prompt_tokens

    @property
    def _room(self) -> float:
        return self.cap - self._prompt_tokens if self.cap else math.inf

    @property
    def _limit(self) -> float:
        return min(self.decoding.max_tokens or math.inf, self._room)

    def _stopped_at_limit(self) -> bool:
        """Whether the last token of a reply that reached its limit is a stop token, so that the reply is complete."""
        written = self._written
        if written and written[-1].kind == "thought":
            return False
        if written and written[-1].text.endswith("\ufffd"):  # a part of a character, whose tokens can't be counted
            return False
        tokens = chunk_tokens(self.model, with_markers(self.model, written, self.prompt.opens_thought))
        return sum(map(len, tokens)) + 1 == self._limit

    def doubt_the_stop(self) -> None:
        """Marks a reply at its limit as cut short. Call it if the text is unfinished, which shows a miscount."""
        if self._ending == "complete" and self._generated >= self._limit:
            self._ending = "max_tokens"

    def _parsed(self, chunks: Iterator[Chunk], tools: Sequence[Message]) -> Iterator[Chunk]:
        """The reply as transformers would decode it, with each tool call as a chunk of its own."""
        bundle = self.model.bundle
        if bundle.manifest and bundle.manifest.leading_space and not self.decoding.constraint:
            chunks = without_leading_space(chunks)
        if not (tools and (calls := bundle.call_format)) or self.decoding.constraint:
            return chunks
        markers = next(((channel.start, channel.end) for channel in bundle.metadata.channels), ("", ""))
        return with_calls(chunks, calls, tools, markers)

    def _as_text(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Yields the reply as plain text, with the markers of a thought put back."""
        channels = self.model.bundle.metadata.channels
        text = self.prompt.text
        thinks = any(text.rfind(channel.start) > text.rfind(channel.end) for channel in channels[:1])
        for chunk in chunks:
            yield from (Chunk("text", each.text) for each in with_markers(self.model, [chunk], thinks))
            thinks = chunk.kind == "thought"

    def usage(self, dropped: int) -> Usage:
        """Returns the finished reply's counts and times. If its tokens are certain, also records them in the seat."""
        written = with_markers(self.model, self._written, self.prompt.opens_thought)
        tokens = chunk_tokens(self.model, written)
        thought = [each for chunk, each in zip(written, tokens, strict=True) if chunk.kind == "thought"]
        visible = sum(map(len, tokens))
        at_stop = self._ending == "complete"
        text = joined(written, "text")
        generated = visible if self._ending in ("stop", "cancelled") else self._generated
        plain = all(chunk.kind == "text" for chunk in written) and {"\0", "\ufffd"}.isdisjoint(text)
        if self._seat and self.token_count and plain and generated == visible + at_stop:
            self._cache.extend(self._seat, [token for each in tokens for token in each])
            self._seat.at_stop = at_stop
            self._goes_on = self._ending != "context full"
            self.seen = self._seat.text = self.prompt.text + text
        reply_tokens = int(min(max(generated, at_stop), self._limit))
        # The runtime streams a token only once it has written the next.
        first_chunk = with_markers(self.model, self._written[:1], self.prompt.opens_thought)
        early_tokens = sum(map(len, tokens[: len(first_chunk)])) + 1
        return Usage(
            ending=self._ending,
            prompt_tokens=self._prompt_tokens,
            reused_tokens=self._reused,
            reply_tokens=reply_tokens,
            thought_tokens=sum(map(len, thought)),
            dropped_messages=dropped,
            first_token_s=self._first.at - self._began_at if self._first else None,
            total_s=self._ended_at - self._began_at,
            early_tokens=min(early_tokens, reply_tokens),
        )

    def take_seat(self) -> Seat | None:
        """Hands the seat to the caller if the next prompt can continue it. Otherwise `close` releases it."""
        if not self._goes_on:
            return None
        seat, self._seat = self._seat, None
        return seat

    def close(self) -> None:
        seat, self._seat = self._seat, None
        if seat:
            self._cache.release(seat)
