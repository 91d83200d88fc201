"""Finding the tool calls in a reply as it streams. All else is passed on. bundle/call_format.py defines *block*."""

from collections.abc import Iterable, Iterator, Sequence

from mobilize.bundle.call_format import CallFormat
from mobilize.chat.calls.literals import MismatchError, UnfinishedError
from mobilize.chat.calls.reader import CallReader
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk

# A block that isn't finished is read again only when it has grown by this factor, which keeps the time linear.
GROWTH = 1.1


def with_calls(
    chunks: Iterable[Chunk], calls: CallFormat, tools: Sequence[Message], thought_markers: tuple[str, str] = ("", "")
) -> Iterator[Chunk]:
    """Yields the reply with each call as a chunk of its own.

    The runtime takes `thought_markers` for a thought even inside a call's argument, and strips them. As a workaround, a
    thought that arrives inside a block becomes text again, with its markers.
    """
    finder = _Finder(calls, tools)
    quoting = False  # whether the last chunk was such a thought
    try:
        for chunk in chunks:
            thinks = chunk.kind == "thought"
            if thinks and not quoting:
                yield from finder.settle()
                if not finder.in_block:
                    yield chunk
                    continue
            marker = "" if thinks == quoting else thought_markers[quoting]
            quoting = thinks
            yield from finder.add(marker + chunk.text)
    except Exception:
        yield from finder.finish()  # so that no text is lost
        raise
    yield from finder.finish()


class _Finder:
    """Holds back the text that may be a block of calls."""

    def __init__(self, calls: CallFormat, tools: Sequence[Message]) -> None:
        self._format = calls
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._held = ""
        self._read = 0  # the length of `_held` when it was last found to be an unfinished block
        self._is_answer = False  # the format's block is the whole reply, and this reply has turned out to be text

    @property
    def in_block(self) -> bool:
        return self._read > 0 and bool(self._held.strip())

    def add(self, text: str) -> Iterator[Chunk]:
        self._held += text
        if len(self._held) >= self._read * GROWTH:
            yield from self._chunks(whole=False)

    def settle(self) -> Iterator[Chunk]:
        """Passes on all but an unfinished block, before a thought."""
        yield from self._chunks(whole=False)
        if not self.in_block:
            yield from self._text(len(self._held))

    def finish(self) -> Iterator[Chunk]:
        yield from self._chunks(whole=True)
        yield from self._text(len(self._held))

    def _chunks(self, whole: bool) -> Iterator[Chunk]:
        """Yields the text and the calls that are certain so far. `whole` says that no more text will arrive."""
        opening = self._format.opening
        self._read = 0
        while self._held and not self._is_answer and (place := self._held.find(opening)) >= 0:
            yield from self._text(place)
            reader = CallReader(self._held, whole, self._format, self._schemas)
            try:
                calls = reader.block()
            except UnfinishedError:
                self._read = len(self._held)
                return
            except (MismatchError, RecursionError):
                self._is_answer = not opening
                yield from self._text(max(reader.place, len(opening)))  # with any call quoted in the bad block
            else:
                self._held = self._held[reader.place :]
                yield from (Chunk("tool_call", name, arguments) for name, arguments in calls)
        begun = next((size for size in range(len(opening), 0, -1) if self._held.endswith(opening[:size])), 0)
        yield from self._text(len(self._held) - begun)

    def _text(self, length: int) -> Iterator[Chunk]:
        text, self._held = self._held[:length], self._held[length:]
        if text:
            yield Chunk("text", text)
