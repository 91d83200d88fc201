"""Getting at the text of a tool call, which LiteRT-LM holds back until the call has ended."""

from collections.abc import Iterator

from mobilize.chat.conversation import CALL_CHANNEL
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk, chunks_of


class Unfencing:
    """Streams a tool call as text while the model writes it. Without this workaround, it would come only at its end.

    The *fence* is the marker that opens a call. The runtime streams what follows the fence on CALL_CHANNEL. When the
    call ends, the runtime sends the whole call again as text, and the part that was streamed is dropped here. The
    runtime would parse the call only if it had been given tools, and mobilize's chat gives it none.
    """

    def __init__(self, fence: str) -> None:
        self._fence = fence
        self._streamed = 0  # how many characters of the open call have been passed on

    def chunks(self, message: Message) -> Iterator[Chunk]:
        if text := message.get("channels", {}).get(CALL_CHANNEL):
            texts = [text] if self._streamed else [self._fence, text]
            self._streamed += sum(map(len, texts))
            yield from (Chunk("text", each) for each in texts)
            return
        for chunk in chunks_of(message):
            text = chunk.text[self._streamed :]
            self._streamed = 0
            yield from [Chunk(chunk.kind, text)] if text else []
