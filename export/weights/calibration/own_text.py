"""A user's calibration file, as rows of tokens: plain text, or JSON Lines with a chat or a text on each line."""

import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mobilize.base.data_files import Entry, read_rows, read_text
from mobilize.base.validation import AnyCase
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.template.reference import Reference

MIN_TOKENS = 1024
PIECE_CHARACTERS = 6000  # a long text is cut into pieces and shuffled, so that all parts of it can be drawn


class _Message(Entry, extra="allow"):
    role: Annotated[str, AnyCase]
    content: Any = ""

    @model_validator(mode="after")
    def _flatten(self) -> Self:
        """Join a list of text parts. As in OpenAI's format, a message with a tool call may have no content."""
        if not self.model_fields_set & {"content", "tool_calls"}:
            raise ValueError("A message needs its `content`")
        if isinstance(self.content, list) and all(isinstance(p, dict) and "text" in p for p in self.content):
            self.content = "".join(str(part["text"]) for part in self.content)
        return self


class Document(Entry):
    version: Literal[1] = 1
    messages: list[_Message] = Field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    text: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not (self.messages or self.text):
            raise ValueError('Write {"messages": [{"role": "user", "content": "..."}, ...]} or {"text": "..."}')
        return self


def read_documents(path: Path) -> list[tuple[int, Document]]:
    """Read a file's documents, each with its line's number. In plain text that number is 0."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return list(read_rows(path, Document))
    pieces = re.findall(rf"(?s).{{1,{PIECE_CHARACTERS}}}\S{{0,100}}", read_text(path).strip())
    return [(0, Document(text=piece)) for piece in pieces]


def cut_rows(
    path: Path,
    files: Path | ChatFiles,
    template: str | None,
    rows: int,
    length: int,
    seed: int,
    purpose: str = "calibration",
    flag: str = "--calibration",
) -> Iterator[list[int]]:
    """Yield up to `rows` rows of tokens, from the documents in a seeded order. Runs in a child process."""
    reference = Reference.of_checkpoint(files, template)
    documents = read_documents(path)
    random.Random(seed).shuffle(documents)
    row = list[int]()
    done = 0
    for line, document in documents:
        tokens = _encode(reference, document, f"{path}, line {line}")
        # A model relies on its usual first token, so a row that begins inside a document gets that token too.
        start = tokens[:1] if document.messages or tokens[:1] == [reference.tokenizer.bos_token_id] else []
        for index, token in enumerate(tokens):
            row += [token] if row or not index else [*start, token]
            if len(row) >= length:
                yield row[:length]
                row = []
                done += 1
                if done == rows:
                    return
    if done * length + len(row) < MIN_TOKENS:
        raise BadInputError(
            f"{path} has about {done * length + len(row)} tokens, and {purpose} needs at least {MIN_TOKENS}. Give "
            f"more text, or leave out {flag}, and the model writes its own."
        )


def _encode(reference: Reference, document: Document, where: str) -> list[int]:
    if not document.messages:
        return list(reference.tokenizer(document.text, verbose=False)["input_ids"])
    messages = [message.model_dump() for message in document.messages]
    try:
        chat, variables = reference.tool_use.arguments(messages, document.tools or ())
        opens = messages[-1]["role"] != "assistant"
        text = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=opens, tokenize=False, **variables)
    except Exception as error:
        raise BadInputError(f"{where}: the model's template refuses this chat: {error}. Fix or remove it.") from error
    return reference.encode(text)
