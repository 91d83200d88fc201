"""From a request's body to the arguments of a chat."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from typing import Any

from mobilize.bundle.reader import Bundle
from mobilize.chat.calls.tools import call_schema, require_callable
from mobilize.chat.chat import ChatEngine
from mobilize.chat.messages import Message
from mobilize.server.bodies import (
    MAX_CHOICES,
    ChatBody,
    Choices,
    ChosenTool,
    CompletionBody,
    Replied,
    ToolCall,
    ToolResult,
)
from mobilize.server.errors import ApiError

THOUGHT_TOKENS = {"minimal": 128, "low": 512, "medium": 2048}  # by `reasoning_effort`. The others have no limit.
_CALL: Any = {"id": True, "type": True, "function": {"name", "arguments"}}  # the fields of a call that a template gets


@dataclass(frozen=True)
class Question:
    """All that is needed to generate one choice of a request. A request with `n` choices has `n` for each prompt."""

    messages: Sequence[Message]
    opening: dict[str, Any]  # the keywords of `ChatEngine.chat`
    sending: dict[str, Any]  # the keywords of `Chat.send`
    tools: Sequence[Message] = field(default_factory=list)
    forced: Sequence[Message] = field(default_factory=list)  # the tools of which one must be called
    one_call: bool = False  # only the reply's first call is kept
    echo: str = ""  # text to send before the reply: a completion's prompt, if `echo` is set
    warning: str = ""


def chat_questions(body: ChatBody, engine: ChatEngine, drop_oldest: bool) -> list[Question]:
    bundle = engine.bundle
    warning = ""
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise ApiError(400, "`max_tokens` and `max_completion_tokens` differ. Give one.", "max_tokens")
    tools = [tool.function.as_tool() for tool in body.tools if body.tool_choice != "none"]
    require_callable(tools)
    if tools and body.tool_choice == "auto" and not engine.template.shows_tools:  # chat programs always offer some
        tools = []
        warning = "This model's template has no place for tools, so it answers without them."
    think, budget = _thinking(body, bundle)
    opening = _sampling(body) | {"tools": tools, "think": think, "drop_oldest": drop_oldest}
    sending = _limits(body) | {"budget": budget, "max_tokens": body.max_completion_tokens or body.max_tokens}
    if forced := _forced_tools(body, tools, bundle):
        sending |= {"json_schema": call_schema(forced), "stop": ()}  # a call has no text to stop in
    question = Question(list(_messages(body)), opening, sending, tools, forced, not body.parallel_tool_calls)
    return list(_choices(replace(question, warning=warning), body))


def completion_questions(body: CompletionBody) -> list[Question]:
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"`n` for each prompt makes more than {MAX_CHOICES} choices, which is the limit.", "n")
    opening = _sampling(body) | {"template": False}
    sending = _limits(body)
    asked = (Question([{"role": "user", "content": p}], opening, sending, echo=p * body.echo) for p in body.prompt)
    return [choice for question in asked for choice in _choices(question, body)]


def _sampling(body: Choices) -> dict[str, Any]:
    return body.model_dump(include={"temperature", "top_p", "top_k"})


def _limits(body: Choices) -> dict[str, Any]:
    """Returns the keywords of `Chat.send` that every kind of completion has."""
    form = body.response_format
    schema = form.json_schema.schema_ if form.json_schema else {"type": "object"} if form.type != "text" else None
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    return body.model_dump(include={"max_tokens", "stop", *penalties}) | {"json_schema": schema}


def _choices(question: Question, body: Choices) -> Iterator[Question]:
    """Yields a question `n` times. Any seed is hashed with the index, to give each its own in the runtime's 31 bits."""
    for index in range(body.n):
        seed = int.from_bytes(hashlib.sha256(f"{body.seed} {index}".encode()).digest()[:4]) >> 1
        yield replace(question, opening=question.opening | {"seed": None if body.seed is None else seed})


def _thinking(body: ChatBody, bundle: Bundle) -> tuple[bool | None, int | None]:
    """Reads the thinking switch and the budget from the three parameters that can set them. Refuses a conflict."""
    effort = body.reasoning_effort
    metadata = bundle.metadata
    wishes = {
        "reasoning_effort": effort and effort != "none",
        "thinking_token_budget": body.thinking_token_budget and True,
        "chat_template_kwargs.enable_thinking": body.chat_template_kwargs.enable_thinking,
    }
    if not (given := {param: wish for param, wish in wishes.items() if wish is not None}):
        return None, None
    param, think = next(iter(given.items()))
    budget = THOUGHT_TOKENS.get(effort or "")
    if len(set(given.values())) > 1 or (budget and body.thinking_token_budget):
        raise ApiError(400, f"`{'` and `'.join(given)}` disagree. Give one.", param)
    budget = budget or body.thinking_token_budget
    # Another tool's bundle doesn't say whether it has the switch.
    always_thinks = bundle.manifest and metadata.channels and not metadata.supports_thinking
    if not metadata.channels if think else always_thinks:
        why = "has no channel for thoughts" if think else "has no switch that turns thinking off"
        raise ApiError(400, f"This model {why}. Leave out `{param}`.", param, "unsupported_parameter")
    return bool(think), budget


def _forced_tools(body: ChatBody, tools: Sequence[Message], bundle: Bundle) -> list[Message]:
    """The tools of which one must be called."""
    choice = body.tool_choice
    if choice == "auto" and tools and bundle.manifest and not bundle.call_format:
        raise ApiError(
            400,
            "mobilize can't read this model's own tool calls. Set `tool_choice` to `required` or to one tool, and "
            "the call is written as JSON.",
            "tools",
            "unsupported_parameter",
        )
    if choice in ("auto", "none"):
        return []
    name = choice.function.name if isinstance(choice, ChosenTool) else None
    if not (forced := [tool for tool in tools if name in (None, tool["function"]["name"])]):
        raise ApiError(400, "`tool_choice` asks for a tool that `tools` doesn't have.", "tool_choice")
    return forced


def _messages(body: ChatBody) -> Iterator[Message]:
    """Yields a request's messages in the form that a chat takes."""
    calls: list[ToolCall] = []  # of the latest message, which the next results must answer
    speakers = Counter(role for role, _ in {(each.role, each.name) for each in body.messages if each.name})
    for is_result, run in groupby(body.messages, lambda message: message.role == "tool"):
        if is_result:
            yield from _results([message for message in run if isinstance(message, ToolResult)], calls)
            continue
        for message in run:
            calls = message.tool_calls if isinstance(message, Replied) else []
            extras = message.model_dump(include={"reasoning_content": True, "tool_calls": {"__all__": _CALL}})
            extras["reasoning_content"] = extras.get("reasoning_content") or getattr(message, "reasoning", "")
            # Few templates show a name. It matters only where several speakers share a role, and then joins the text.
            speaker = f"{message.name}: " if message.name and speakers[message.role] > 1 else ""
            content = _content(message.content, speaker)
            fields = {"role": message.role.replace("developer", "system"), "content": content}
            yield fields | {key: value for key, value in extras.items() if value}


def _content(texts: Sequence[str], lead: str = "") -> str | list[Message]:
    """Returns a message's content, with `lead` in front. Parts stay apart, to be joined as the template joins them."""
    first, *rest = texts or [""]
    return [{"type": "text", "text": text} for text in (lead + first, *rest)] if rest else lead + first


def _results(results: list[ToolResult], calls: list[ToolCall]) -> Iterator[Message]:
    """Yields tool results in the order of their calls, since templates show no ids. Without ids, the order stays."""
    asked, ids = [call.id for call in calls], [result.tool_call_id for result in results]
    if (any(ids) and sorted(ids) != sorted(asked)) or (calls and len(results) != len(calls)):
        message = f"Each tool call needs one result. The calls are {asked!r:.200}, and the results {ids!r:.200}."
        raise ApiError(400, message, "messages")
    if any(ids):
        results = sorted(results, key=lambda result: asked.index(result.tool_call_id))
    for result, name in zip_longest(results, [call.function.name for call in calls]):
        fields = {"tool_call_id": result.tool_call_id, "name": result.name or name}
        yield {"role": "tool", "content": _content(result.content)} | {
            key: value for key, value in fields.items() if value
        }
