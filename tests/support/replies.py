"""Reading a streamed reply, and getting one as an app does."""

from contextlib import AbstractContextManager

from mobilize.chat.conversation import ChatSetup, Decoding
from mobilize.chat.messages import for_runtime, read_history
from mobilize.chat.reply import chunks_of


class AppChat(AbstractContextManager):
    """LiteRT-LM's own conversation, which keeps the history and renders each turn by itself."""

    def __init__(self, engine, history=(), tools=()):
        self.conversation = engine.converse(ChatSetup(engine.bundle.sampler(0), tools=tools), read_history(history))

    def __exit__(self, *_):
        self.conversation.close()

    def send(self, message, think=None, max_tokens=0):
        for piece in self.conversation.send(for_runtime(message), Decoding(think, max_tokens=max_tokens)):
            yield from chunks_of(piece.message)


def collect(chunks):
    """A reply as its thought, its text and its tool calls."""
    chunks = list(chunks)
    thought, text = ("".join(chunk.text for chunk in chunks if chunk.kind == kind) for kind in ("thought", "text"))
    return (
        thought.strip(),
        text.strip(),
        [(chunk.text, chunk.arguments) for chunk in chunks if chunk.kind == "tool_call"],
    )
