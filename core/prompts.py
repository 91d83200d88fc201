"""From messages to the text that the model is fed. The runtime renders the bundle's template."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from mobilize.conversation import ChatSetup, Model, RefusedError
from mobilize.errors import BadInputError
from mobilize.messages import Message, swapped

# This template passes on the text of the newest message and nothing else.
VERBATIM_TEMPLATE = (
    "{% if add_generation_prompt %}{% set content = messages[-1].content %}"
    "{{ content if content is string else content[0].text }}{% endif %}"
)
MAX_KNOWN_SHAPES = 256
# Export's wrapper hides every thought from a template that shows only the latest, since an app's prompt can only grow.
_HIDES_THOUGHTS = "mobilize.drops_thoughts"
_MARKER = "mobilizemarker{}x"  # stands in for a text. Templates leave it alone.
_NUL = _MARKER.format("nul")  # the runtime gives the prompt as a C string


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]  # with the start token, which the text doesn't have
    opens_thought: bool


def read_prompt(model: Model, text: str) -> Prompt:
    text = text.removeprefix(model.start_text)
    return Prompt(text, model.start_ids + tokens_of(model, text), opens_thought(model, text))


def tokens_of(model: Model, text: str) -> list[int]:
    """The tokenizer's C call stops at a NUL, so another control character is counted in its place."""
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
        self.model, source = model, model.bundle.metadata.jinja_prompt_template
        self._source = source.replace(_HIDES_THOUGHTS, "false") if _HIDES_THOUGHTS in source else ""
        self._shown: set[tuple[str, ...]] = set()  # the kinds of chat that it is known to show whole

    def render(self, setup: ChatSetup, messages: Sequence[Message]) -> str:
        *history, last = swapped(list(messages), "\0", _NUL)
        with closing(self.model.converse(replace(setup, template=self._source), history)) as conversation:
            try:
                return conversation.render(last).replace(_NUL, "\0")
            except RefusedError as error:
                path = self.model.bundle.path
                raise TemplateError(f"The chat template of {path} can't render this chat", error.reason) from error

    def prompt(self, setup: ChatSetup, messages: Sequence[Message]) -> Prompt:
        return read_prompt(self.model, self.render(setup, messages))

    @cached_property
    def spaces_replies(self) -> bool:
        """Whether the space that a reply begins with is put there again when it is rendered as an earlier turn."""
        if (manifest := self.model.bundle.manifest) and manifest.leading_space:
            return False  # the reply's chunks come without it
        self.model.prepare()
        setup, question = ChatSetup(self.model.bundle.sampler()), {"role": "user", "content": "Hi"}
        with suppress(RefusedError):
            later = self.render(setup, [question, {"role": "assistant", "content": _MARKER.format("a")}, question])
            if f" {_MARKER.format('a')}" in later and not self.render(setup, [question]).endswith(" "):
                return True
        return self.model.adds_space

    def require_shown(self, setup: ChatSetup, messages: Sequence[Message]) -> None:
        """A template leaves out what it has no place for, with no error. So render one such chat, and look."""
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

        What follows a dropped turn must be prefilled again, so they go `step` tokens at a time. That also cuts a
        history that is sent whole with each request at the same place for many requests in a row.
        """
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"][1:]

        def since(start: int) -> list[Message]:
            return [m for index, m in enumerate(messages) if index >= start or m["role"] in ("system", "developer")]

        target = tokens - math.ceil((tokens - limit) / step) * step
        enough = bisect_left(starts, True, key=lambda start: len(self.prompt(setup, since(start)).tokens) <= target)
        return since(starts[min(enough, len(starts) - 1)] if starts else 0)


def _marked(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages with a marker for each text, and for the markers that a template may leave out, what they are."""
    marked, kinds = list[Message](), {}
    for index, message in enumerate(messages):
        marker, role = _MARKER.format(index), message["role"]
        marked.append({**message, "content": marker})
        if calls := message.get("tool_calls"):
            name = _MARKER.format(f"{index}c")
            marked[-1] = {**message, "tool_calls": [{**calls[0], "function": {**calls[0]["function"], "name": name}}]}
            kinds[name] = "a tool call"
        if role not in ("user", "assistant"):
            kinds[marker] = f"a message with the role `{role}`{' after the first' * (role == 'system' and index > 0)}"
    return marked, kinds
