"""How a model writes a tool call, as data. chat/calls/ reads any such format, and docs/formats.md lists the keys.

A reply holds *blocks*: the marker `start`, one or more calls, and the marker `end`. The calls may stand in a list. A
format with nothing to mark where a call begins has one block, which is the whole reply.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from mobilize.bundle import regex_parser

MINICPM5_FENCES = "<function name=", "</function>"


class Layout(BaseModel, frozen=True):
    """The texts around the parts of one call. In each, a space stands for any white space, and `"` for either quote."""

    object: bool = False  # the call is a JSON object with `name` and `arguments`, and the texts below don't apply
    before_name: str = ""
    before_id: str = ""  # an id, which is passed over, may follow the name
    after_name: str = ""
    before_key: str = ""
    after_key: str = ""
    # If this is set, a value is plain text up to it. If not, values are JSON's or Python's, with commas between.
    after_value: str = ""
    after_arguments: str = ""
    quote: str = ""  # stands on both sides of a string that has no escapes
    verbatim: tuple[str, str] | None = None  # around a plain text that may look like a part of the call
    padding: str = ""  # on both sides of a plain text, and no part of it
    fillers: tuple[str, ...] = (",", ";")  # may stand before, between and after calls


_OBJECT = Layout(object=True, fillers=(",", ";", "<|python_tag|>"))
_PYTHON = Layout(after_name="(", after_key="=", after_arguments=")")
_GEMMA = Layout(before_name="call:", after_name="{", after_key=":", after_arguments="}", quote='<|"|>')
LAYOUTS = {
    "json": _OBJECT,
    "json-list": _OBJECT,
    "python": _PYTHON,
    "gemma": _GEMMA,
    "named": Layout(before_id="[CALL_ID]", after_name="[ARGS] {", after_key=":", after_arguments="}"),
    "xml": Layout(
        before_name="<function=",
        after_name=">",
        before_key="<parameter=",
        after_key=">",
        after_value="</parameter>",
        after_arguments="</function>",
        padding="\n",
    ),
    "minicpm5": Layout(
        before_name='<function name = "',
        after_name='" >',
        before_key='<param name = "',
        after_key='" >',
        after_value="</param>",
        after_arguments="</function>",
        verbatim=("<![CDATA[", "]]>"),
    ),
}


class CallFormat(BaseModel, frozen=True):
    syntax: str  # the name of the layout, for people
    start: str  # the markers around a block, where it has them
    end: str
    parser: Literal["runtime", "mobilize"]  # `runtime` if LiteRT-LM parses the calls for an app
    layout: Layout = Layout()

    @model_validator(mode="before")
    @classmethod
    def _with_layout(cls, fields: Any) -> Any:
        """Fills in a missing layout from the syntax's name. The manifests of mobilize 0.2.0 have only that name."""
        known = isinstance(fields, dict) and fields.get("syntax") in LAYOUTS
        return {"layout": LAYOUTS[fields["syntax"]], **fields} if known else fields

    @property
    def opening(self) -> str:
        """The text that every block begins with. It is empty if a block is the whole reply."""
        return self.start or self.layout.before_name.partition(" ")[0]

    def on_gpu(self) -> Self:
        """A GPU bundle can declare only a parser of regular expressions, and those can't read every syntax."""
        return self if self.syntax in regex_parser.SYNTAXES else self.model_copy(update={"parser": "mobilize"})

    @classmethod
    def declared(cls, model_type: Any) -> Self | None:
        """The format of the runtime's parser that a bundle's `LlmModelType` names, if it names one."""
        if (kind := model_type.WhichOneof("model_type")) not in PARSERS:
            return None
        syntax, _, end, changes = PARSERS[kind]
        if syntax == "minicpm5":  # the runtime's markers are parts of the call itself
            return cls(syntax=syntax, start="", end="", parser="runtime")
        given = {field.name: value for field, value in getattr(model_type, kind).ListFields()}
        syntax = given["syntax_type"] if given.get("syntax_type") in LAYOUTS else syntax
        quote = {"quote": given["open_quote"]} if "open_quote" in given else {}
        layout = LAYOUTS[syntax].model_copy(update=changes | quote)
        end = given.get("code_fence_end", end)
        return cls(syntax=syntax, start=_fence_of_type(model_type), end=end, parser="runtime", layout=layout)


def fence_of(metadata: Any) -> str:
    """Returns the *fence*: the marker from which the runtime holds a reply back until a call ends. It may be empty."""
    return _fence_of_type(metadata.llm_model_type) or regex_parser.declared_start(metadata)


def _fence_of_type(model_type: Any) -> str:
    if (kind := model_type.WhichOneof("model_type")) not in PARSERS:
        return ""
    return str(getattr(getattr(model_type, kind), "code_fence_start", "") or PARSERS[kind][1])


# LiteRT-LM's defaults for each type of model: the syntax, the markers, and how the layout differs from the usual one.
_PRINTED: dict[str, Any] = {"fillers": (",", ";", "print (", "default_api.", ")")}
PARSERS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "qwen3": ("json", "<tool_call>", "</tool_call>", {}),
    "qwen2p5": ("json", "<tool_call>", "</tool_call>", {}),
    "lfm2": ("python", "<|tool_call_start|>", "<|tool_call_end|>", {}),
    "gemma3": ("python", "```tool_code\n", "\n```", _PRINTED),
    "gemma3n": ("python", "```tool_code\n", "\n```", _PRINTED),
    "gemma4": ("gemma", "<|tool_call>", "<tool_call|>", {}),
    "function_gemma": ("gemma", "<start_function_call>", "<end_function_call>", {"quote": "<escape>"}),
    "minicpm5": ("minicpm5", *MINICPM5_FENCES, {}),
}
