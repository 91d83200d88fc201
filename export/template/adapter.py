"""Wrapping a checkpoint's chat template in adapter.jinja, which stands between it and the runtime.

What the adapter must do is found by rendering chats through the template, never by recognising a model.
"""

from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

from mobilize.bundle import regex_parser
from mobilize.bundle.call_format import MINICPM5_FENCES, CallFormat
from mobilize.chat.control_tokens import Breaks, ControlTokens
from mobilize.errors import BadInputError
from mobilize.export.template.marks import find_breaks
from mobilize.export.template.minijinja import PYTHON_MACROS, literal, translate
from mobilize.export.template.reference import FOLLOW_UP, QUESTION, SYSTEM, TOOL, Reference, assistant, user
from mobilize.export.template.tokenizer import spaces_the_start
from mobilize.export.template.tool_use import CALL_ID, IN_SYSTEM_MESSAGE


@dataclass(frozen=True)
class _Adapter:
    """The settings that adapter.jinja reads."""

    start: str = ""  # the start token, which the runtime adds
    lead: str = ""  # what transformers' tokenizer puts before the prompt
    stop: str = ""  # the token that ends a turn
    stop_eats_space: bool = False
    think: bool | None = None
    drops_thoughts: bool = False
    thought_end: str = "</think>"
    empty_reply: str = ""  # stands in for one that the template refuses, such as a reply that ended within its thought
    tools_in_system: bool = False
    call_syntax: str = ""  # how to write calls into a message's text, for a template that ignores `tool_calls`
    call_start: str = ""
    call_end: str = ""
    call_stop: str = ""  # the token after a call, where that doesn't end the turn
    call_id: str = ""  # for a template that needs one
    moves_system: bool = False
    moves_tools: bool = False
    marker: str = FOLLOW_UP
    part_separator: str = "\n"
    breaks: Breaks = ()
    framing_breaks: Breaks = ()

    def around(self, body: str, tokens: dict[str, str]) -> str:
        settings = ", ".join(f"{key}={literal(value)}" for key, value in asdict(self).items())
        lines = [f"{{%- set mobilize = dict({settings}) -%}}"]
        lines += [f"{{%- set {name} = {literal(token)} -%}}" for name, token in tokens.items()]
        adapter = resources.files(__package__).joinpath("adapter.jinja").read_text("utf-8")
        return "\n".join([*lines, PYTHON_MACROS + adapter.replace("MODEL_TEMPLATE", body)]).strip()


def completion_template() -> str:
    """A template that passes messages on as plain text to continue. The runtime's chat API always needs one."""
    return _Adapter().around(translate("{% for message in messages %}{{ message.content }}{% endfor %}"), {})


def first_prompts(reference: Reference) -> list[str]:
    """The prompts of a few one-turn chats. Refuses a template that can't be used."""
    _translated(reference)  # its errors name the line
    try:
        plain = reference.render([user(QUESTION)])
    except Exception as error:
        raise BadInputError(
            f"transformers can't render the chat template with one user message: {error}. "
            "Fix a copy of the template, and give it with --chat-template."
        ) from error
    if QUESTION not in plain:
        raise BadInputError("The chat template leaves the user's message out. Give another with --chat-template.")
    others = reference.try_render([SYSTEM, user(QUESTION)]), reference.try_render([user(QUESTION)], [TOOL])
    return [plain, *filter(None, others)]


def _translated(reference: Reference) -> str:
    """Translate the template. A checkpoint may have two: one for plain chats, and one for chats with tools."""
    templates = reference.tokenizer.chat_template
    if isinstance(templates, str):
        return translate(templates)
    plain, tools = (translate(templates.get(name) or templates.get("default", "")) for name in ("default", "tool_use"))
    return f"{{%- if tools -%}}\n{tools}\n{{%- else -%}}\n{plain}\n{{%- endif -%}}"


def set_template(
    metadata: Any, reference: Reference, tokens: ControlTokens, starts: bool, think: bool, notes: list[str]
) -> None:
    """Give an LlmMetadata the template. Call `set_thinking` first."""
    tokenizer = reference.tokenizer
    controls = tokenizer.added_tokens_decoder
    stop = reference.end_of_turn()
    opening = reference.render([user(QUESTION)])
    opens_with_text = reference.encode(opening)[0] not in controls and not opening.startswith(" ")
    use = reference.tool_use
    written = use.calls if use.writes_calls else None
    adapter = _Adapter(
        start=tokenizer.bos_token if starts else "",
        lead=" " if opens_with_text and spaces_the_start(tokenizer.backend_tokenizer.to_str()) else "",
        stop="" if stop is None else controls[stop].content,
        stop_eats_space=stop is not None and controls[stop].rstrip,
        think=think if metadata.supports_thinking else None,
        drops_thoughts=any(reference.drops_thoughts(each.start, each.end) for each in metadata.channels),
        thought_end=metadata.channels[0].end if metadata.channels else "</think>",
        empty_reply="" if reference.try_render([user(QUESTION), assistant(""), user(FOLLOW_UP)]) else " ",
        tools_in_system=use.variable == IN_SYSTEM_MESSAGE,
        call_syntax=written.syntax if written else "",
        call_start=written.start if written else "",
        call_end=written.end if written else "",
        call_stop=use.stop,
        call_id=CALL_ID * use.needs_ids,
        moves_system=reference.moves_system(),
        moves_tools="get_weather" in reference.second_turn([], [TOOL]),
        part_separator=reference.part_separator(),
        breaks=find_breaks(reference, tokens.every),
        framing_breaks=find_breaks(reference, tokens.framing),
    )
    if moved := ["system message"] * adapter.moves_system + ["tools"] * adapter.moves_tools:
        notes.append(
            f"The template moves the {' and '.join(moved)} to the last user turn, and the runtime can't change an "
            "earlier turn. Such a chat must start a new conversation, with its history, for each message; otherwise "
            "its second message is an error."
        )
    alias = f"{{%- set {use.variable} = tools -%}}\n" * (use.variable not in ("tools", IN_SYSTEM_MESSAGE))
    metadata.jinja_prompt_template = adapter.around(alias + _translated(reference), reference.special_tokens)


def set_thinking(metadata: Any, reference: Reference, said_to_think: bool, notes: list[str]) -> None:
    """Give an LlmMetadata the thinking switch and the channel for thoughts, where the model has them.

    A template that only handles earlier thoughts doesn't show that its model thinks, because models that don't think
    share such templates. In that case `said_to_think` decides.
    """
    on, off = (reference.try_render([user(QUESTION)], think=think) for think in (True, False))
    metadata.supports_thinking = on != off
    if on.partition(QUESTION)[0] != off.partition(QUESTION)[0]:
        notes.append(
            "The template's thinking switch also changes the start of the prompt, which the runtime can't take back. "
            "To switch in mid-chat, start a new conversation with the history."
        )
    if (markers := reference.thought_markers(metadata.supports_thinking, off)) is None:
        return
    start, end = markers
    opens = off.rstrip().endswith(start.rstrip())
    if opens and not metadata.supports_thinking:
        notes.append("The template has no thinking switch and opens a thought, so the model thinks in every reply.")
    if metadata.supports_thinking or start.rstrip() in off or said_to_think:  # a system message may ask for thoughts
        metadata.channels.add(channel_name="thought", start=start, end=end, is_reasoning_channel=True)


def set_tool_parser(
    metadata: Any, reference: Reference, calls: CallFormat | None, on_gpu: bool, notes: list[str]
) -> None:
    if "get_weather" not in reference.try_render([user(QUESTION)], [TOOL]):
        return
    if calls is None:
        notes.append("Neither the runtime nor mobilize can parse this model's tool calls, so they come back as text.")
    elif calls.parser == "mobilize":
        notes.append(
            f"The runtime has no parser for this model's tool calls{' on a GPU' * on_gpu}. mobilize's Chat parses "
            "them, and an app must do so itself: `mobilize inspect` shows their format."
        )
    elif on_gpu:
        regex_parser.declare(metadata, calls.syntax, *((calls.start, calls.end) if calls.end else MINICPM5_FENCES))
        metadata.supports_function_calling = True
    else:
        _declare_parser(metadata.llm_model_type, calls)
        metadata.supports_function_calling = True
        if calls.syntax == "python":
            notes.append(
                "This model calls tools in Python's syntax. The runtime leaves escapes such as \\n in strings, "
                "and cuts a tool's name at - or a dot. An app on Google's library must allow for both."
            )


def _declare_parser(model_type: Any, calls: CallFormat) -> None:
    if calls.syntax == "minicpm5":
        model_type.minicpm5.SetInParent()
        return
    # The types `lfm2` and `gemma4` have the same parsers as `function_gemma`, but fail on a text with an image tag.
    parser = model_type.qwen3 if calls.syntax.startswith("json") else model_type.function_gemma
    parser.code_fence_start, parser.code_fence_end = calls.start, calls.end
    if not calls.syntax.startswith("json"):
        parser.syntax_type = "python" if calls.syntax == "python" else "fc"
        parser.use_template_for_fc_format = True
