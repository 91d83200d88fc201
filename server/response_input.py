"""The body of a request to /v1/responses. It is a chat in another form, and is answered as that chat."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator

from mobilize.server.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ChatBody,
    Count,
    Effort,
    Function,
    Named,
    Part,
    Texts,
)
from mobilize.server.recent_items import RecentItems


class _Item(Part):
    INERT = (*Part.INERT, "id", "status", "phase")


class Spoken(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class Thought(_Item):
    INERT = (*_Item.INERT, "encrypted_content")  # this server gives none, and couldn't read another's

    type: Literal["reasoning"]
    summary: Texts = []  # noqa: RUF012
    content: Texts = []  # noqa: RUF012


class Call(_Item):
    INERT = (*_Item.INERT, "parsed_arguments")

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallResult(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


class Reference(Part):
    type: Literal["item_reference"]
    id: str


Item = Annotated[Spoken | Thought | Call | CallResult | Reference, Field(discriminator="type")]
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


def _items(value: Any) -> Any:
    """Turns `input` into a list of typed items. A string is one user's message, and `type` defaults to `message`."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


class FunctionTool(Function):
    type: Literal["function"]

    def as_tool(self) -> dict[str, Any]:
        function = super().as_tool()["function"]
        return {"type": function.pop("type"), "function": function}


class ChosenFunction(Named):
    type: Literal["function"]


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = True  # a schema always holds


class TextOptions(Part):
    IDLE = {"verbosity": ("medium",)}  # noqa: RUF012

    format: TextFormat = TextFormat.model_validate({"type": "text"})

    @field_validator("format")
    @classmethod
    def _has_its_schema(cls, form: TextFormat) -> TextFormat:
        if (form.type == "json_schema") != (form.schema_ is not None):
            raise ValueError("the type `json_schema` needs a `schema`, and no other type takes one")
        return form


class Reasoning(Part):
    INERT = ("summary", "generate_summary")  # the whole thought is always given

    effort: Effort | None = None


class ResponseBody(Body):
    IDLE = {**Body.IDLE, "background": (False,), "include": ([], ["reasoning.encrypted_content"])}  # noqa: RUF012
    INERT = (*(key for key in Body.INERT if key != "store"), "max_tool_calls")  # that limits only OpenAI's own tools

    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES - 1), BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["disabled", "auto"] = "disabled"
    store: bool = True

    def as_chat(self, recent: RecentItems) -> ChatBody:
        choice = self.tool_choice
        form = self.text.format
        chosen = choice if isinstance(choice, str) else {"type": "function", "function": {"name": choice.name}}
        schema = None if form.schema_ is None else {"schema": form.schema_}
        return ChatBody.model_validate(
            self.model_dump(include={*Body.model_fields, "parallel_tool_calls"})
            | {
                "messages": self._messages(recent),
                "max_tokens": self.max_output_tokens,
                "tools": [tool.as_tool() for tool in self.tools],
                "tool_choice": chosen,
                "response_format": {"type": form.type, "json_schema": schema},
                "reasoning_effort": self.reasoning.effort,
            }
        )

    def _messages(self, recent: RecentItems) -> list[dict[str, Any]]:
        """Turns the items into chat messages. A reply's thought, text and calls are several items, and one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for given in self.input:
            item = _ITEM.validate_python(recent.find(given.id)) if isinstance(given, Reference) else given
            if isinstance(item, CallResult):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            elif isinstance(item, Spoken) and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content)})
            elif not isinstance(item, Reference):
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
                _add_to_reply(messages[-1], item)
        return messages


def _add_to_reply(reply: dict[str, Any], item: Spoken | Thought | Call) -> None:
    if isinstance(item, Spoken):
        reply["content"] += _parts(item.content)
    elif isinstance(item, Thought):
        reply["reasoning_content"] += "\n".join(item.content or item.summary)
    else:
        reply["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
