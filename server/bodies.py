"""The bodies of requests. A parameter that isn't declared here is refused, so none that could matter is ignored."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mobilize.base.data_files import parse_json
from mobilize.base.validation import suggestion
from mobilize.bundle.manifest import MAX_REPETITION_PENALTY
from mobilize.server.errors import ApiError

MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 1000

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_NO_LOGITS = "The runtime gives tokens, and not their probabilities. Use a task that generates text."
_WHY_NOT = {
    **dict.fromkeys(("logprobs", "top_logprobs", "best_of"), _NO_LOGITS),
    **dict.fromkeys(("functions", "function_call"), "Use `tools`, `tool_choice` and `tool_calls`."),
    **dict.fromkeys(("previous_response_id", "conversation"), "It keeps no chats. Send the whole history as `input`."),
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_texts(value: Any) -> Any:
    """Turns a message's content, which is a string or a list of text parts, into a list of strings."""
    for part in value if isinstance(value, list) else ():
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            raise ValueError('the model takes only text, as a string or as parts like {"type": "text", "text": "Hi"}')
    return [part["text"] for part in value] if isinstance(value, list) else [value]


def _prompts(value: Any) -> Any:
    if any(isinstance(each, int | list) for each in _listed(value)):
        raise ValueError("the runtime takes text, and not token ids (in lm-eval, set tokenized_requests=False)")
    return _listed(value)


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
Filled = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Texts = Annotated[list[str], BeforeValidator(_as_texts)]


class Part(BaseModel):
    """A JSON object in a request. Nulls, `INERT` keys and `IDLE` values are dropped before it is validated."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
    # Parameters that the server doesn't support, each with the values that ask for nothing and so are accepted.
    IDLE: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # What clients note for themselves and for their providers. No value of these can change a reply.
    INERT: ClassVar[tuple[str, ...]] = ("provider_specific_fields", "cache_control", "extra_content", "metadata")

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, value: Any) -> Any:
        def is_idle(key: str, item: Any) -> bool:
            idle = any(item == each and type(item) is type(each) for each in cls.IDLE.get(key, ()))
            return item is None or idle or key in cls.INERT

        return {k: item for k, item in value.items() if not is_idle(k, item)} if isinstance(value, dict) else value


class Called(Part):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = None  # the `openai` client's copy of `arguments`


class ToolCall(Part):
    id: str = ""
    index: int = 0  # a call that was put together from a stream keeps it
    type: Literal["function"] = "function"
    function: Called


class _Message(Part):
    INERT = (*Part.INERT, "id", "status", "annotations")

    name: str = ""


class Said(_Message):
    role: Literal["system", "developer", "user"]
    content: Texts


class Replied(_Message):
    IDLE = {"refusal": ("",), "thinking_blocks": ([],), "images": ([],)}

    role: Literal["assistant"]
    content: Texts = []
    parsed: Any = None  # the `openai` client's copy of `content`
    reasoning_content: str = ""
    reasoning: str = ""  # some servers' name for it
    tool_calls: list[ToolCall] = []


class ToolResult(_Message):
    role: Literal["tool"]
    content: Texts
    tool_call_id: str = ""


class Named(Part):
    name: Filled


class Function(Named):
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    _order: list[str]

    @model_validator(mode="wrap")
    @classmethod
    def _noting_order(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        function = validate(value)
        function._order = [key for key in value if key in function.model_fields_set]
        return function

    def as_tool(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, with the keys in the request's order, since a template prints them."""
        return {"type": "function", "function": {key: getattr(self, key) for key in self._order}}


class Tool(Part):
    type: Literal["function"]
    function: Function


class ChosenTool(Part):
    type: Literal["function"]
    function: Named


class Schema(Part):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # a schema always holds


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` needs a `json_schema`, and no other type takes one")
        return self


class StreamOptions(Part):
    INERT = ("include_obfuscation",)

    include_usage: bool = False


class TemplateOptions(Part):
    enable_thinking: bool | None = None


class Body(Part):
    """What every kind of request has."""

    IDLE = {
        "best_of": (1,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "min_p": (0, 0.0),
        "modalities": (["text"],),
        "suffix": ("",),
        "top_logprobs": (0,),
        "verbosity": ("medium",),
    }
    INERT = (
        *Part.INERT,
        *("prediction", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store"),
    )

    model: str | None = None
    user: str = ""  # goes to the log
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Count | None = None
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(ge=1, le=MAX_REPETITION_PENALTY)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None

    @classmethod
    def read(cls, content: bytes) -> Self:
        document = parse_json(content, "The request's body")
        if not isinstance(document, dict):
            raise ApiError(400, "The request's body must be a JSON object.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise cls._refusal(error, document) from error

    @classmethod
    def _refusal(cls, error: ValidationError, document: Any) -> ApiError:
        """Turns pydantic's faults into one error. An unknown key comes first, as it may be a missing one misspelled."""
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        param = ""
        last = str(fault["loc"][-1])
        missing = fault["type"] == "missing"
        for step in fault["loc"][: -missing or None]:  # skips the names of unions' members, which aren't keys
            with suppress(LookupError, TypeError):
                if not isinstance(document, str):
                    param, document = param + (f".{step}" if isinstance(step, str) else f"[{step}]"), document[step]
        param = (param + f".{last}" * missing).lstrip(".")[:200]
        if fault["type"] == "extra_forbidden":
            near = suggestion(last[:200], cls.model_fields).strip() if param == last and last not in cls.IDLE else ""
            advice = _WHY_NOT.get(last) or near or "Leave it out."
            return ApiError(400, f"This server can't honour `{param}`. {advice}", param, "unsupported_parameter")
        why = fault["msg"].removeprefix("Value error, ")
        return ApiError(400, f"`{param}`: {why[0].lower()}{why[1:500]}.", param, "invalid_value")


class Choices(Body):
    """The parameters that chat completions and text completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []
    response_format: ResponseFormat = ResponseFormat(type="text")


class ChatBody(Choices):
    messages: Annotated[
        list[Annotated[Said | Replied | ToolResult, Field(discriminator="role")]],
        Field(min_length=1, max_length=MAX_MESSAGES),
    ]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: Count | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()


class CompletionBody(Choices):
    prompt: Annotated[list[Filled], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_prompts)]
    max_tokens: Count | None = 16  # OpenAI's default
    echo: bool = False
