"""The checks that a bundle passes before it is delivered, run in the real runtime against transformers."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from math import inf
from pathlib import Path
from typing import Any, Literal

from mobilize.base.native import library_path
from mobilize.bundle.integrity import is_verifiable, verified_sha256
from mobilize.bundle.reader import read_bundle
from mobilize.chat.control_tokens import NO_WIDTH
from mobilize.chat.conversation import ChatSetup, Conversation, Decoding, Piece, RefusedError
from mobilize.chat.messages import for_runtime, read_history
from mobilize.chat.reply import chunks_of
from mobilize.errors import BadInputError, MobilizeError
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.child import ChildError, KilledError, in_child
from mobilize.export.template.marks import control_tokens
from mobilize.export.template.reference import ANSWER, SYSTEM, TOOL, TOOL_CALL, TOOL_RESULT, Reference, assistant, user
from mobilize.export.template.tool_use import CALL_ID, Message
from mobilize.progress import Progress
from mobilize.runtime import Engine

SAMPLE = "Voilà: é ñ 😊 你好 1234567, isn't  it?\n\tx = [1, 2]"
CHECKS = ("tokenizer", "first prompt", "stop token", "history", "tools", "control tokens", "two turns")
REPLY_TOKENS = 8  # enough to show that decoding runs, and quick on the largest model


@dataclass(frozen=True)
class PromptCheck:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""


class _FailedError(Exception):
    pass


class _SkippedError(Exception):
    pass


def run_checks(
    bundle: Path, checkpoint: Path | ChatFiles | None, template: str | None, progress: Progress
) -> list[PromptCheck]:
    """Check a bundle against its checkpoint or, without one, against the template and tokenizer inside it."""
    library_path()  # a computer without the runtime is no fault of the bundle
    if not checkpoint:
        read = read_bundle(bundle)
        try:
            verified_sha256(read, progress)
        except BadInputError as error:
            return [PromptCheck("contents", "failed", str(error))]
        if not is_verifiable(read):
            progress.note(f"{bundle} has no hash inside it and no .sha256 file, so damaged weights would go unnoticed.")
        read.require_loadable_name()
    checks = []
    with (
        progress.task("checks", len(CHECKS) + 1) as advance,
        # An export's bundle has a temporary name, so its weight cache would be of no later use.
        tempfile.TemporaryDirectory(dir=bundle.parent) if checkpoint else nullcontext() as cache,
    ):
        try:
            for check in in_child("The runtime", _run, bundle, checkpoint, template, cache and Path(cache)):
                checks.append(check)
                advance(1)
        except KilledError:
            raise  # a lack of memory here is no fault of the bundle
        except ChildError as error:
            checks.append(PromptCheck("runs", "failed", str(error)))
    return checks


def _run(
    bundle: Path, checkpoint: Path | ChatFiles | None, template: str | None, cache: Path | None
) -> Iterator[PromptCheck]:
    try:
        engine = Engine(bundle, backend="cpu" if "cpu" in read_bundle(bundle).backends else "gpu", cache=cache)
    except RefusedError as error:
        yield PromptCheck("loads", "failed", str(error))
        return
    yield PromptCheck("loads", "passed")
    with engine:
        if checkpoint:
            reference: Reference | None = Reference.of_checkpoint(checkpoint, template)
        else:
            stop = next(iter(engine.stop_texts.values()), "")
            reference = Reference.of_bundle(engine.bundle, engine.start_text, stop)
        suite = _Suite(engine, reference)
        for name in CHECKS:
            yield _outcome(name, getattr(suite, name.replace(" ", "_")))


def _outcome(name: str, check: Callable[[], None]) -> PromptCheck:
    try:
        check()
    except _SkippedError as reason:
        return PromptCheck(name, "skipped", str(reason))
    except (_FailedError, MobilizeError) as error:
        return PromptCheck(name, "failed", str(error))
    return PromptCheck(name, "passed")


class _Suite:
    def __init__(self, engine: Engine, reference: Reference | None) -> None:
        self.engine, self._reference = engine, reference
        self.start = engine.start_ids
        self.default = engine.bundle.manifest.think if engine.bundle.manifest else None
        self.switches = (None, True, False) if engine.bundle.metadata.supports_thinking else (None,)
        channels = engine.bundle.metadata.channels
        start, end = (channels[0].start.rstrip(), channels[0].end) if channels else ("<think>", "</think>")
        self.thought = re.compile(rf"{re.escape(start)}.*?({re.escape(end)}\s*|\Z)", re.DOTALL)
        # A template that was written for the runtime alone may not render in transformers.
        self.templated = reference is not None and SAMPLE in reference.try_render([user(SAMPLE)])
        self.completes = reference is not None and not reference.tokenizer.chat_template

    @property
    def reference(self) -> Reference:
        if self._reference is None or not self.templated:
            raise _SkippedError("there is no chat template that transformers can render")
        return self._reference

    def tokenizer(self) -> None:
        tokens = self.engine.tokenize(SAMPLE)
        if self._reference is not None:
            # Put the sample after a control token, as in a chat: some tokenizers treat the very start differently.
            stops = self.engine.stop_tokens if self.templated else []
            lead = self.engine.detokenize(stops[0]) if stops else ""
            self._same("the sample", self.engine.tokenize(lead + SAMPLE), self._reference.encode(lead + SAMPLE))
        if (back := self.engine.detokenize(tokens)).strip() != SAMPLE:
            raise _FailedError(f"{SAMPLE!r} comes back from the tokenizer as {back!r}.")

    def first_prompt(self) -> None:
        with self._conversation([]) as conversation:
            if SAMPLE not in (prompt := self._unmarked(conversation.render(user(SAMPLE)))):
                raise _FailedError(f"The user's text doesn't reach the model. The prompt is {prompt!r}.")
        if self.templated:
            for history in ([], [SYSTEM]):
                self._same_prompts([*history, user(SAMPLE)])
        elif self.completes and self._reference is not None and self.engine.bundle.manifest:
            expected = self._reference.tokenizer(SAMPLE)["input_ids"]
            self._same("plain text", self.start + self.engine.tokenize(prompt), expected)

    def stop_token(self) -> None:
        if not self.engine.stop_tokens:
            raise _FailedError("The bundle has no stop token, so a reply never ends.")
        if (token := self.reference.end_of_turn()) is None:
            raise _SkippedError("the template ends a reply with no control token")
        if [token] not in self.engine.stop_tokens:
            raise _FailedError(f"A turn ends with {self.engine.detokenize([token])!r}, and that isn't a stop token.")

    def history(self) -> None:
        if not self._same_prompts([user("Hi"), assistant("Hello! 😊"), user("再见"), assistant("Bye."), user(SAMPLE)]):
            raise _SkippedError("transformers can't render earlier turns with this template")

    def tools(self) -> None:
        if "get_weather" not in self.reference.try_render([user("Hi")], [TOOL]):
            raise _SkippedError("the template has no tools")
        self._same_prompts([user(SAMPLE)], [TOOL])
        self._same_prompts([SYSTEM, user(SAMPLE)], [TOOL])
        if not self._same_prompts([user("Weather?"), TOOL_CALL, TOOL_RESULT], [TOOL]):
            raise _SkippedError("transformers can't render a call and its result with this template")

    def control_tokens(self) -> None:
        """Control tokens in a user's message, a call or a tool's result must reach the model as ordinary text."""
        reference = self.reference
        if not self.engine.text_mark:
            raise _SkippedError("only mobilize's own chats keep them text. Export it again to protect an app too")
        controls = control_tokens(reference, self.engine.bundle.metadata, [*self.engine.stop_texts])
        added = reference.tokenizer.get_added_vocab()
        ids = {added[text] for text in controls.every if text in added}

        def tokens_with(text: str) -> list[int]:
            call = {"id": CALL_ID, "type": "function", "function": {"name": "get_weather", "arguments": {"city": text}}}
            chat = [user(text), TOOL_CALL | {"tool_calls": [call]}, TOOL_RESULT | {"content": text}]
            chat, tools = (chat, [TOOL]) if reference.try_render(chat, [TOOL]) else (chat[:1], [])
            with self._conversation(chat[:-1], tools) as conversation:
                return self.engine.tokenize(conversation.render(chat[-1]))

        forged = "a".join(["", *controls.every, ""])
        actual, plain = tokens_with(forged), tokens_with("a")
        if extra := Counter(token for token in actual if token in ids) - Counter(plain):
            raise _FailedError(f"{self.engine.detokenize([min(extra)])!r} in a message becomes a control token.")
        if forged not in self.engine.detokenize(actual).replace(NO_WIDTH, ""):
            raise _FailedError("A message with control tokens in it doesn't reach the model as it was written.")

    def two_turns(self) -> None:
        """What the model has seen by its second reply must be what transformers would show it."""
        manifest = self.engine.bundle.manifest
        with_system = self.templated and self.reference.second_turn([SYSTEM]) and not self.reference.moves_system()
        for history in ([], [SYSTEM]) if with_system else ([],):
            with self._conversation(history) as conversation:
                prompts = []
                reply = list[Piece]()
                fed = count = len(self.start)
                for message in (user("Hi"), user("And you?")):
                    prompts.append(conversation.render(message))
                    if count + len(self.engine.tokenize(prompts[-1])) + REPLY_TOKENS >= (self.engine.context or inf):
                        raise _SkippedError("the context is too short for this check")
                    if manifest and manifest.rewind == 0 and any(piece.message.get("channels") for piece in reply):
                        break  # the runtime would rewind over the thought, and export tells apps to avoid that
                    reply = list(conversation.send(message, Decoding(max_tokens=REPLY_TOKENS)))
                    if manifest and self.templated:
                        self._require_a_channel_for_thoughts(reply)
                    fed += len(self.engine.tokenize(self.thought.sub("", prompts[-1])))
                    if (count := conversation.token_count()) <= fed:
                        raise _FailedError(f"After prompts of {fed} tokens and a reply, it counts {count}.")
            if self.templated:
                self._same_second_turn([*history, user("Hi"), assistant(ANSWER), user("And you?")], *prompts)

    def _require_a_channel_for_thoughts(self, reply: Sequence[Piece]) -> None:
        """Fail if the model thinks and the bundle has no channel for that. A template doesn't always show it."""
        text = "".join(chunk.text for piece in reply for chunk in chunks_of(piece.message))
        may_think = "</think>" in str(self.reference.tokenizer.chat_template)
        if may_think and not self.engine.bundle.metadata.channels and text.lstrip().startswith("<think>"):
            raise _FailedError("The model thinks, though neither its template nor its name says so. Give --think on.")

    def _unmarked(self, text: str) -> str:
        return text.replace(mark, "") if (mark := self.engine.text_mark) else text

    def _conversation(
        self, history: Sequence[Message], tools: Sequence[Any] = (), think: bool | None = None
    ) -> closing[Conversation]:
        """Start the runtime's own conversation, as an app does. mobilize's `Chat` would hide some template faults."""
        setup = ChatSetup(self.engine.bundle.sampler(0), tools=tools, think=think)
        return closing(self.engine.converse(setup, read_history(history)))

    def _same_second_turn(self, messages: Sequence[Message], first: str, second: str) -> None:
        before, _, after = self.reference.try_render(messages, think=self.default).partition(ANSWER)
        if not before:
            raise _SkippedError("transformers can't render a second turn with this template")
        if not first.endswith(" "):
            before = before.removesuffix(" ")  # the model writes this space, as part of its first token
        stop = self.reference.end_of_turn()
        plain = partial(self.thought.sub, "")
        seen = self.start + self.engine.tokenize(plain(first))
        self._same("the first turn, as the second sees it", seen, self.reference.encode(plain(before)))
        if stop is not None:
            expected = self.reference.encode(after)
            self._same("the second turn", [stop, *self.engine.tokenize(second)], expected[expected.index(stop) :])

    def _same_prompts(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> bool:
        """Compare the runtime's prompt with transformers'. Returns False if the template refuses such a chat."""
        compared = False
        for think in self.switches:
            if expected := self.reference.try_render(messages, tools, self.default if think is None else think):
                with self._conversation(messages[:-1], tools, think) as conversation:
                    actual = self.start + self.engine.tokenize(conversation.render(for_runtime(messages[-1])))
                roles = ", ".join(message["role"] for message in messages)
                self._same(f"a chat of {roles}", actual, self.reference.encode(expected))
                compared = True
        return compared

    def _same(self, what: str, actual: list[int], expected: list[int]) -> None:
        if actual != expected:
            assert self._reference is not None
            at = next(i for i, (a, b) in enumerate(zip_longest(actual, expected)) if a != b)
            around = slice(max(at - 3, 0), at + 12)
            ours, theirs = (self._reference.tokenizer.decode(ids[around]) for ids in (actual, expected))
            raise _FailedError(f"For {what}, token {at} differs: the runtime has {ours!r} and transformers {theirs!r}.")
