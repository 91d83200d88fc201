"""Putting a request's questions to the model. This runs on the worker's thread."""

import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mobilize.base.json_schema import checker
from mobilize.chat.calls.argument_types import with_omitted
from mobilize.chat.calls.tools import parameters_of
from mobilize.chat.chat import ChatEngine, ContextFullError
from mobilize.chat.reply import Chunk, Usage
from mobilize.errors import CheckFailedError
from mobilize.server.questions import Question

MAX_PREAMBLE = 200  # characters. A reply with more text than this before any call is taken to have none.


class Update(NamedTuple):
    """The next chunk of one of a request's choices, or the usage that ends that choice."""

    choice: int
    content: Chunk | Usage


def answer(engine: ChatEngine, questions: Sequence[Question], cancel: threading.Event) -> Iterator[Update]:
    for index, question in enumerate(questions):
        if cancel.is_set():
            return
        echo = [Update(index, Chunk("text", question.echo))] if question.echo else []
        for content in _reply(engine, question, cancel):
            yield from (*echo, Update(index, content))  # echoed late, so a refused prompt gets its HTTP status
            echo = []


def _reply(engine: ChatEngine, question: Question, cancel: threading.Event) -> Iterator[Chunk | Usage]:
    """Yields the chunks of one question's reply, and then its usage.

    A schema would keep the model from writing calls in its own format. So with both tools and a schema, the model first
    answers without the schema. If that gives no usable call, it is asked again with the schema.
    """
    began_at = None
    if question.sending["json_schema"] is not None and question.tools and engine.bundle.call_format:
        began_at = engine.clock()
        if called := _own_calls(engine, question, cancel):
            yield from called
            return
    asked_again_at = engine.clock()
    written = ""
    for content in _asked(engine, question, question.sending, cancel):
        if isinstance(content, Usage):
            if question.forced and content.ending == "complete":
                call = json.loads(written)
                yield Chunk("tool_call", call["name"], call["arguments"])
            if began_at is not None:  # the time to the first token would give a false speed of prefill
                content = replace(content, first_token_s=None, total_s=content.total_s + asked_again_at - began_at)
        elif question.forced and content.kind == "text":
            written += content.text
            continue
        yield content


def _own_calls(engine: ChatEngine, question: Question, cancel: threading.Event) -> list[Chunk | Usage]:
    """Asks without the schema. Returns the reply if it has calls that the request allows, and otherwise nothing.

    Clients parse the text of a reply that has a `response_format`. So the text around the calls is left out, unless it
    holds a broken call.
    """
    kept = list[Chunk]()
    text = ""
    called = False
    allowed = {tool["function"]["name"] for tool in question.forced or question.tools}
    free = question.sending | {"json_schema": None, "stop": ()}
    with closing(_asked(engine, question, free, cancel)) as reply, suppress(CheckFailedError):
        for content in reply:
            if isinstance(content, Usage):
                calls = engine.bundle.call_format
                if not (question.forced or (calls and calls.opening in text)):
                    kept = [chunk for chunk in kept if chunk.kind != "text"]
                return [*kept, content] if called or cancel.is_set() else []
            if content.kind == "text":
                text = (text + content.text).lstrip()
                if not called and (len(text) > MAX_PREAMBLE or text.startswith(("{", "[", "```"))):
                    break
            if content.kind == "tool_call" and (content.text not in allowed or _misfit(content, question.forced)):
                break
            kept.append(content)
            called |= content.kind == "tool_call"
    return []


def _asked(
    engine: ChatEngine, question: Question, sending: Mapping[str, Any], cancel: threading.Event
) -> Generator[Chunk | Usage, None, None]:
    """Asks a question in a new chat, with `sending` as the keywords of `Chat.send`. The usage comes last."""
    *history, last = question.messages
    with engine.chat(history, **question.opening) as chat:
        with closing(chat.send(last, cancel=cancel, **sending)) as reply:
            chunks = _until_full(reply, lambda: chat.usage is not None)
            if question.opening.get("template", True):
                chunks = _calls(_trimmed(chunks, engine.template.spaces_replies), question)
            yield from chunks
        assert chat.usage is not None
        yield chat.usage


def _until_full(reply: Iterable[Chunk], has_ended: Callable[[], bool]) -> Iterator[Chunk]:
    """Passes a reply on, and ends it quietly if it fills the context. A prompt that doesn't fit is still an error."""
    try:
        yield from reply
    except ContextFullError:
        if not has_ended():
            raise


def _trimmed(chunks: Iterable[Chunk], spaced: bool) -> Iterator[Chunk]:
    """Leaves out the line breaks that stand between a text and a thought or a call, and the template's first space."""
    before = ""  # the kind of the last chunk
    held = ""  # line breaks at the end of the text so far, which are dropped if a thought or a call follows
    for chunk in chunks:
        if chunk.kind != "text":
            before = chunk.kind
            held = ""
            yield chunk
            continue
        text = held + chunk.text.removeprefix(" " * (spaced and not before))
        text = text if before in ("", "text") else text.lstrip("\n")
        before = "text" if text or not before else before
        held = text[len(text.rstrip("\n")) :]
        if text != held:
            yield Chunk("text", text.rstrip("\n"))
    if held:
        yield Chunk("text", held)


def _calls(chunks: Iterable[Chunk], question: Question) -> Iterator[Chunk]:
    """Drops calls after the first if only one is allowed. Completes and checks the arguments of strict tools."""
    strict = [tool for tool in question.tools if tool["function"].get("strict")]
    called = False
    for chunk in chunks:
        if chunk.kind == "tool_call":
            if called and question.one_call:
                continue
            called = True
            chunk = replace(chunk, arguments=with_omitted(chunk.arguments, parameters_of(chunk.text, strict)))
            if why := _misfit(chunk, strict):
                raise CheckFailedError(
                    f"The model's call of `{chunk.text}` doesn't fit that strict tool ({why:.300}). With a "
                    "`tool_choice` of `required`, or of one tool, the model is held to the schema as it writes."
                )
        yield chunk


def _misfit(call: Chunk, tools: Sequence[Mapping[str, Any]]) -> str | None:
    """Says why a call doesn't fit its tool's schema. None if it fits, or if its tool isn't among `tools`."""
    return checker(parameters_of(call.text, tools))(dict(call.arguments))
