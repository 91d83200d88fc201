"""Getting at the text of a tool call, which LiteRT-LM holds back until the call has ended."""

from collections.abc import Iterator

from mobilize.chat.conversation import CALL_CHANNEL
from mobilize.chat.messages import Message
from mobilize.chat.reply import Chunk, chunks_of


class Unfencing:
    """Gives the text of a call as the model writes it, where the runtime would hold it back.

    The runtime streams what follows the call's `fence` on a channel, and when the call ends, sends all of it again as
    text. It parses a call only if it was given tools, and mobilize's chat gives it none.
    """

    def __init__(self, fence: str) -> None:
        self._fence = fence
        self._streamed = 0  # characters of the open call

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
