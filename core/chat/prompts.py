"""From messages to the text that the model is fed. The runtime renders the bundle's template."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

from mobilize.chat.control_tokens import NO_WIDTH, Breaks, ControlTokens, added_tokens, breaks, broken
from mobilize.chat.conversation import ChatSetup, Model, RefusedError
from mobilize.chat.messages import Message, mapped, with_parts_joined
from mobilize.errors import BadInputError

# This template passes on the text of the newest message and nothing else.
VERBATIM_TEMPLATE = (
    "{% if add_generation_prompt %}{% set content = messages[-1].content %}"
    "{{ content if content is string else content[0].text }}{% endif %}"
)
# The runtime gives a template each text as a list of one part. With this before it, a template gets the text.
AS_TEXTS = (
    "{%- set mobilize = namespace(messages=[]) %}{% for message in messages %}{% set parts = message.content %}"
    "{% set single = parts and parts is not string and parts | length == 1 and parts[0].type == 'text' %}"
    "{% set mobilize.messages = (mobilize.messages + [dict(message, content=parts[0].text) if single else message])"
    " | list %}{% endfor %}{% set messages = mobilize.messages %}\n"
)
MAX_KNOWN_SHAPES = 256
# Export's template sets this flag to hide all thoughts where the original shows only the latest, because an app's
# prompt can only grow. mobilize's chat renders each prompt anew, so it turns the flag off.
HIDES_THOUGHTS = "mobilize.drops_thoughts"
_MARKER = "mobilizemarker{}x"  # stands in for a text. Templates leave it alone.
_NUL = _MARKER.format("nul")  # stands in for a NUL, at which the runtime's C string would end the prompt
# A workaround: the runtime rounds long numbers. It is given stand-ins that count up from here, swapped back later.
_LONG_NUMBERS = 7_350_193_846_201_000_000
_QUESTION = {"role": "user", "content": "Hi"}  # for finding out what a template does
_FROM_THE_APP = ("system", "developer", "assistant")


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]  # with the start token, which the text doesn't have
    opens_thought: bool

    def stretch(self, length: int, before_end: int, mark: str) -> str:
        """Returns the `length` characters before the text's last `before_end`. Marks are kept, but not counted."""
        pieces = self.text.split(mark)
        hidden = len(mark)

        def place(shown: int) -> int:
            start = len(self.text)
            for piece in reversed(pieces):
                if shown <= len(piece):
                    break
                shown, start = shown - len(piece), start - len(piece) - hidden
            return start - shown

        return self.text[place(length + before_end) : place(before_end)]


def read_prompt(model: Model, text: str) -> Prompt:
    text = text.removeprefix(model.start_text)
    return Prompt(text, model.start_ids + tokens_of(model, text), opens_thought(model, text))


def tokens_of(model: Model, text: str) -> list[int]:
    """Tokenizes a text. The runtime's C call would stop at a NUL, so another control character stands in for it."""
    return model.tokenize(text.replace("\0", "\1"))


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that two texts or lists of tokens have in common."""
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def opens_thought(model: Model, text: str) -> bool:
    return any(text.endswith(channel.start) for channel in model.bundle.metadata.channels if channel.start)


class TemplateError(RefusedError):
    """The template refused the messages."""


class Template:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._shown: set[tuple[str, ...]] = set()  # the shapes of chat that have passed `require_shown`

    @cached_property
    def _source(self) -> str:
        """The template to render with. An empty text stands for the bundle's own."""
        bundle = self.model.bundle
        own = bundle.metadata.jinja_prompt_template
        if own and not bundle.manifest:  # other tools copy a checkpoint's template, which may only take texts
            question = {"role": "user", "content": (marker := _MARKER.format("q"))}
            with suppress(TemplateError):
                if marker in self._render(AS_TEXTS + own, ChatSetup(bundle.sampler()), [question]):
                    own = AS_TEXTS + own
        source = own.replace(HIDES_THOUGHTS, "false")
        return "" if source == bundle.metadata.jinja_prompt_template else source

    def render(self, setup: ChatSetup, messages: Sequence[Message]) -> str:
        """Has the runtime render the messages, in a conversation that is opened only for that."""
        return self._render(self._source, setup, messages)

    def _render(self, source: str, setup: ChatSetup, messages: Sequence[Message]) -> str:
        long_numbers: dict[str, int] = {}

        def passable(value: Any) -> Any:
            if (isinstance(value, int) and abs(value) >= 2**63) or (isinstance(value, float) and _is_long(value)):
                return long_numbers.setdefault(repr(value), _LONG_NUMBERS + len(long_numbers))
            return value.replace("\0", _NUL) if isinstance(value, str) else value

        tools, (*history, last) = mapped((setup.tools, self._joined(messages)), passable)
        with closing(self.model.converse(replace(setup, tools=tools, template=source), history)) as conversation:
            try:
                text = conversation.render(last).replace(_NUL, "\0")
            except RefusedError as error:
                path = self.model.bundle.path
                raise TemplateError(f"The chat template of {path} can't render this chat", error.reason) from error
        return broken(text, [(str(stand_in), number) for number, stand_in in long_numbers.items()])

    def prompt(self, setup: ChatSetup, messages: Sequence[Message]) -> Prompt:
        """Renders and tokenizes the messages, with their control tokens kept as ordinary text."""
        if not self.model.text_mark and _may_have_control_tokens([setup.tools, messages]):
            setup = replace(setup, tools=_broken(setup.tools, self._breaks[0]))
            messages = [self._as_text(message) for message in self._joined(messages)]
        return read_prompt(self.model, self.render(setup, messages))

    def continuation(self, messages: Sequence[Message]) -> Prompt:
        """The messages' text with no template around it. Its control tokens stay."""
        texts = [message.get("content") for message in self._joined(messages)]
        if all(isinstance(text, str) for text in texts):
            own_marks = breaks([mark], mark) if (mark := self.model.text_mark) else []
            if (prompt := read_prompt(self.model, broken("".join(map(str, texts)), own_marks))).text:
                return prompt
        raise BadInputError("Without a template, the model needs a text to continue. Give one as a string.")

    def _joined(self, messages: Sequence[Message]) -> list[Message]:
        separator = manifest.part_separator if (manifest := self.model.bundle.manifest) else "\n"
        return [with_parts_joined(message, separator) for message in messages]

    def _as_text(self, message: Message) -> Message:
        """Breaks the control tokens in a message, for a bundle whose template doesn't. See control_tokens.py."""
        every, framing = self._breaks
        own_words = ("content", "channels", "reasoning_content") if message["role"] in _FROM_THE_APP else ()
        return {key: _broken(value, framing if key in own_words else every) for key, value in message.items()}

    @cached_property
    def _breaks(self) -> tuple[Breaks, Breaks]:
        """Two lists of replacements: one breaks every control token, and the other only those that frame a turn."""
        model, metadata = self.model, self.model.bundle.metadata
        frame = ""
        with suppress(RefusedError):
            frame = self.render(ChatSetup(model.bundle.sampler()), [_QUESTION])
        if frame == "Hi":  # the bundle continues plain text
            return [], []
        frame += model.start_text + "".join(model.stop_texts.values())
        markers = [marker for channel in metadata.channels for marker in (channel.start, channel.end)]
        tokens = ControlTokens.find(added_tokens(model.bundle), metadata.jinja_prompt_template + frame, frame, markers)
        return breaks(tokens.every, NO_WIDTH), breaks(tokens.framing, NO_WIDTH)

    @cached_property
    def spaces_replies(self) -> bool:
        """Whether the space that a reply begins with is put there again when it is rendered as an earlier turn."""
        if (manifest := self.model.bundle.manifest) and manifest.leading_space:
            return False  # the reply's chunks come without it
        self.model.prepare()
        setup = ChatSetup(self.model.bundle.sampler())
        with suppress(RefusedError):
            later = self.render(setup, [_QUESTION, {"role": "assistant", "content": _MARKER.format("a")}, _QUESTION])
            if f" {_MARKER.format('a')}" in later and not self.render(setup, [_QUESTION]).endswith(" "):
                return True
        return self.model.adds_space

    @cached_property
    def shows_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": "tool", "description": "A tool", "parameters": {}}}
        try:
            self.require_shown(ChatSetup(self.model.bundle.sampler(), tools=[tool]), [_QUESTION])
        except BadInputError:
            return False
        return True

    def require_shown(self, setup: ChatSetup, messages: Sequence[Message]) -> None:
        """Refuses tools, calls or roles that the template would silently leave out, by rendering markers for them."""
        marked, kinds = _marked(messages)
        tools = [{**tool, "function": {**tool["function"], "name": _MARKER.format("t")}} for tool in setup.tools[:1]]
        kinds |= {_MARKER.format("t"): "tools"} if tools else {}
        if not kinds or (shape := (*(message["role"] for message in messages), *kinds)) in self._shown:
            return
        self.model.prepare()
        with suppress(RefusedError):  # the chat itself then fails, and says why
            prompt = self.render(replace(setup, tools=tools), marked)
            if missing := next((kind for marker, kind in kinds.items() if marker not in prompt), None):
                raise BadInputError(
                    f"The chat template of {self.model.bundle.path} has no place for {missing}, so the model would "
                    "never see that. Leave it out, or export the model with a --chat-template that has one."
                )
        if len(self._shown) >= MAX_KNOWN_SHAPES:
            self._shown.clear()
        self._shown.add(shape)

    def without_oldest(
        self, setup: ChatSetup, messages: Sequence[Message], tokens: int, limit: int, step: int
    ) -> list[Message]:
        """Drop whole turns until a prompt of `tokens` is within `limit`. System messages and the last turn stay.

        What follows a dropped turn must be prefilled again, so turns go `step` tokens at a time. That also cuts a
        history that is sent whole with each request at the same place for many requests in a row.
        """
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"][1:]

        def since(start: int) -> list[Message]:
            return [m for index, m in enumerate(messages) if index >= start or m["role"] in ("system", "developer")]

        target = tokens - math.ceil((tokens - limit) / step) * step
        enough = bisect_left(starts, True, key=lambda start: len(self.prompt(setup, since(start)).tokens) <= target)
        return since(starts[min(enough, len(starts) - 1)] if starts else 0)


def _is_long(number: float) -> bool:
    """Whether the runtime may round a float: parsing it takes more than one exact multiplication or division."""
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    return isinstance(exponent, int) and (len(digits) > 15 or abs(exponent) > 22)


def _may_have_control_tokens(value: Any) -> bool:
    """Whether any text has more than words and plain punctuation. For most chats, this saves reading the tokenizer."""
    texts: list[Any] = []
    mapped(value, lambda each: texts.append(each))
    return any(isinstance(text, str) and re.search(r"[^\w\s.,:;!?'\"()-]", text) for text in texts)


def _broken(value: Any, pairs: Breaks) -> Any:
    return mapped(value, lambda each: broken(each, pairs) if isinstance(each, str) else each)


def _marked(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """Returns the messages with markers for their texts, and a description of each marker that a template may drop."""
    marked = list[Message]()
    kinds = {}
    for index, message in enumerate(messages):
        marker = _MARKER.format(index)
        role = message["role"]
        marked.append({**message, "content": marker})
        if calls := message.get("tool_calls"):
            name = _MARKER.format(f"{index}c")
            marked[-1] = {**message, "tool_calls": [{**calls[0], "function": {**calls[0]["function"], "name": name}}]}
            kinds[name] = "a tool call"
        if role not in ("user", "assistant"):
            kinds[marker] = f"a message with the role `{role}`{' after the first' * (role == 'system' and index > 0)}"
    return marked, kinds
