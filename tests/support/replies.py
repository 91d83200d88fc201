"""Reading a streamed reply."""


def collect(chunks):
    """A reply as its thought, its text and its tool calls."""
    chunks = list(chunks)
    thought, text = ("".join(chunk.text for chunk in chunks if chunk.kind == kind) for kind in ("thought", "text"))
    return (
        thought.strip(),
        text.strip(),
        [(chunk.text, chunk.arguments) for chunk in chunks if chunk.kind == "tool_call"],
    )
