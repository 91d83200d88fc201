from __future__ import annotations

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mobilize.base.printable import printable
from mobilize.base.units import parse_tokens
from mobilize.cli import streams
from mobilize.cli.console import TerminalProgress, err, out
from mobilize.cli.device_console import stop_cleanly_on_termination
from mobilize.cli.flags import BundleArgument, DropOldestFlag, RepetitionPenaltyOption
from mobilize.errors import BadInputError, CheckFailedError, PlatformError

if TYPE_CHECKING:
    from mobilize.chat.chat import Chat, ChatEngine
    from mobilize.chat.messages import Message
    from mobilize.chat.reply import Chunk

COMMANDS = "/think switches thinking, /new starts over, /exit or Ctrl-D ends. Ctrl-C stops a reply."


def chat(
    bundle: BundleArgument,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="Print one answer to this, and end.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="Send this file as one message, after any --prompt. - is standard input."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Think before answering. Default: the bundle's choice.")
    ] = None,
    think_budget: Annotated[int | None, typer.Option(min=1, help="The most tokens that a thought may take.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens that a reply may take.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the bundle's.")] = None,
    repetition_penalty: RepetitionPenaltyOption = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Makes sampling repeatable.")] = None,
    tools: Annotated[Path | None, typer.Option(metavar="FILE", help="Tools to offer, in OpenAI's JSON.")] = None,
    json_schema: Annotated[Path | None, typer.Option(metavar="FILE", help="Hold replies to a JSON Schema.")] = None,
    regex: Annotated[str | None, typer.Option(help="Hold replies to a regular expression.")] = None,
    drop_oldest: DropOldestFlag = False,
    backend: Annotated[str, typer.Option(help="cpu or gpu.")] = "cpu",
    ctx: Annotated[
        str | None, typer.Option(help="A lower cap on the chat's tokens. A CPU bundle saves almost no memory by it.")
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", "-s", metavar="SERIAL", help="Run on this phone, not on this computer.")
    ] = None,
) -> None:
    """Talk to a bundle, on this computer or on a phone."""
    from mobilize.base.json_schema import read_schema
    from mobilize.bundle.reader import read_bundle
    from mobilize.chat.calls.tools import read_tools_file
    from mobilize.chat.chat import penalties_for
    from mobilize.chat.messages import for_runtime, read_history
    from mobilize.runtime import Engine

    progress = TerminalProgress()
    found = read_bundle(bundle, progress)
    prompt = _one_message(prompt, file)
    penalties_for(found, repetition_penalty)  # refuses a wrong penalty before the model is loaded
    no_switch = f"{bundle} has no thinking switch."
    if sum(given is not None for given in (tools, json_schema, regex)) > 1:
        raise BadInputError("Give only one of --tools, --json-schema and --regex, since each rules out the others.")
    if (think and not found.metadata.supports_thinking) or (think_budget and not found.metadata.channels):
        raise BadInputError(f"{no_switch} Leave out {'--think' if think else '--think-budget'}.")
    if think is False and found.manifest and found.metadata.channels and not found.metadata.supports_thinking:
        progress.note(f"{no_switch} --think-budget limits its thoughts, and --no-think doesn't.")
    if think is False and think_budget and found.metadata.supports_thinking and prompt is not None:
        progress.note("--think-budget has no effect with --no-think.")
    if prompt is not None and not prompt.strip():
        progress.note("The prompt is empty.")
    if think is None:
        think = True if think_budget else found.manifest.think if found.manifest else None
    history = read_history([{"role": "system", "content": system}] if system else [])
    for_runtime(prompt or "")  # refuses a wrong encoding before the model is loaded

    opening: dict[str, Any] = {"temperature": temperature, "seed": seed, "drop_oldest": drop_oldest}
    sending: dict[str, Any] = {"think": think, "budget": think_budget, "max_tokens": max_tokens, "regex": regex}
    sending["repetition_penalty"] = repetition_penalty
    sending["json_schema"] = json_schema and read_schema(json_schema)
    offered = read_tools_file(tools) if tools else []

    options: dict[str, Any] = {"backend": backend.lower(), "context": parse_tokens(ctx) if ctx else None}
    with ExitStack() as stack:
        if device is None:
            engine: ChatEngine = stack.enter_context(Engine(found, **options))
        else:
            from mobilize.device import load

            stop_cleanly_on_termination()
            engine = stack.enter_context(load(found, device, progress=progress, **options))
        talk = _Talk(partial(engine.chat, history, tools=offered, **opening), offered, sending)
        if prompt is not None:
            talk.say(prompt)
            _require_no_input()  # a slow program may have written to the pipe only now
            return
        err.print(COMMANDS, style="dim")
        failures = 0
        for line in _lines(talk.prompt):
            if line.lower() == "/think":
                think = sending["think"] = not think if found.metadata.supports_thinking else None
                err.print(no_switch if think is None else f"Thinking is {'on' if think else 'off'}.", style="dim")
            elif line.lower() == "/new":
                talk.start_over()
                err.print("A new chat.", style="dim")
            elif re.fullmatch(r"/[a-z?]+", line.lower()):
                unknown = f"{line} is not a command, and wasn't sent. " * (line.lower() not in ("/help", "/?"))
                err.print(unknown + COMMANDS, style="dim")
            else:
                try:
                    talk.say(line)
                except CheckFailedError as error:
                    failures += 1
                    err.print(f"{error} /new starts over.", style="yellow")
                except PlatformError as error:
                    if not sys.stdin.isatty():  # nobody is there to send the message again
                        raise
                    err.print(str(error), style="yellow")
                except KeyboardInterrupt:
                    err.print("Stopped.", style="dim")
                if talk.waiting:
                    err.print(f"The next line is the result of {talk.waiting[0]}.", style="dim")
        if failures and not sys.stdin.isatty():
            raise CheckFailedError(f"{failures} of the piped messages got no whole answer. The reasons are above.")


def _one_message(prompt: str | None, file: Path | None) -> str | None:
    """The only message of this chat. None if its messages are the lines of standard input."""
    from mobilize.base.data_files import MAX_BYTES, read_text

    if str(file) != "-" and (prompt is not None or file is not None):
        if streams.input_may_come():
            TerminalProgress().note("Standard input is a pipe, which isn't read. `--file -` sends it with the prompt.")
        _require_no_input()
    if file is None:
        return prompt
    text = sys.stdin.read(MAX_BYTES + 1) if str(file) == "-" else read_text(file)
    if not 0 < len(text.strip()) <= len(text) <= MAX_BYTES:
        raise BadInputError(f"Standard input is empty, or longer than the limit of {MAX_BYTES:,} characters.")
    return "\n\n".join(filter(None, [prompt, text.strip("\n")]))


def _require_no_input() -> None:
    if streams.input_is_waiting():
        raise BadInputError(
            "Standard input has text, which the model doesn't see. Add `--file -` to send it with the prompt, or "
            f"`< {os.devnull}` to leave it out."
        )


class _Talk:
    """A chat at the terminal. The user plays the tools: after a reply with calls, the next lines are their results."""

    def __init__(self, start: Callable[[], Chat], tools: Sequence[Message], sending: dict[str, Any]) -> None:
        self._start, self._tools, self._sending = start, tools, sending
        self._chat = start()
        self._calls, self._results = list[str](), list[str]()

    def start_over(self) -> None:
        self._chat.close()
        self._chat = self._start()
        self._calls, self._results = [], []

    @property
    def waiting(self) -> list[str]:
        """The tools that were called and have no result yet."""
        return self._calls[len(self._results) :]

    def prompt(self) -> str:
        return f"{printable(self.waiting[0]) if self.waiting else ''}> "

    def say(self, line: str) -> None:
        self._results += [line] if self.waiting else []
        if self.waiting:
            return
        pairs = zip(self._calls, self._results, strict=True)
        self._results = []
        results = [{"role": "tool", "name": name, "content": result} for name, result in pairs]
        _show(self._noting_calls(self._chat.send(results or line, **self._sending)))
        if (usage := self._chat.usage) and usage.dropped_messages:
            TerminalProgress().note(f"The {usage.dropped_messages} oldest messages were dropped to make room.")
        constrained = self._sending["json_schema"] is not None or self._sending["regex"] is not None
        if usage and usage.ending == "max_tokens" and constrained:
            raise CheckFailedError("The reply was cut short, so it may not meet its constraint. Raise --max-tokens.")
        if usage and usage.ending == "max_tokens" and self._tools:
            TerminalProgress().note("--max-tokens cut the reply short. A tool call that it cut is shown as text.")

    def _noting_calls(self, reply: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
        """Passes a reply on, and records its calls. If a result is refused, as when too long, its call still waits."""
        calls = list[str]()
        with closing(reply):
            for chunk in reply:
                self._calls = calls
                if chunk.kind == "tool_call":
                    calls.append(chunk.text)
                yield chunk
        self._calls = calls


def _lines(prompt: Callable[[], str]) -> Iterable[str]:
    typed = sys.stdin.isatty() and sys.stdout.isatty()
    if typed and sys.platform != "win32":  # Windows' console edits lines by itself
        importlib.import_module("readline")
    with suppress(EOFError):
        while (line := input(prompt() if typed else "").strip()).lower() not in ("/exit", "/quit"):
            if line:
                yield line


def _show(reply: Generator[Chunk, None, None]) -> None:
    """Prints a reply: the answer to stdout, and the thought dimmed to stderr, so that a pipe gets the answer alone."""
    last = None
    try:
        for chunk in reply:
            text = chunk.text.replace("\r", "")  # a carriage return would let a reply overwrite its own line
            text = text.lstrip("\n") if chunk.kind != last else text
            if chunk.kind == "tool_call":
                text = f"{text}({json.dumps(chunk.arguments, ensure_ascii=False)})"
            if not text:
                continue
            if last == "tool_call" or (last == "text" and chunk.kind == "tool_call"):  # a call has a line of its own
                print()
            if last == "thought" and chunk.kind != "thought":
                err.print()
            last = chunk.kind
            if last == "thought":
                err.print(text, style="dim", end="")
            else:
                print(printable(text), end="", flush=True)
            if streams.reader_has_gone():
                raise typer.Exit
    finally:
        reply.close()
        (err if last == "thought" else out).print()
    if last == "thought":
        err.print(
            "The reply ended inside its thought, with no answer. Limit the thought with --think-budget.", style="yellow"
        )
