"""How a model is spoken to: its tokenizer, template, control tokens and sampler, in the runtime's terms.

All of it is found by rendering chats through the checkpoint's own template, never by recognising a model.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from litert_lm_builder.runtime.proto import llm_metadata_pb2, sampler_params_pb2
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, ValidationError

from mobilize.config import explain, read_json
from mobilize.errors import BadInputError
from mobilize.export.minijinja import PYTHON_MACROS, literal, translate
from mobilize.export.reference import ANSWER, FOLLOW_UP, QUESTION, THOUGHT, TOOL, TOOL_CALL, Reference, assistant, user

OLDEST_RUNTIME = "0.18.0"  # earlier ones load the bundle, and build other prompts after a thought
DEFAULT_TOP_K = 50  # transformers' own. The runtime's is 1, which would make every reply greedy.
MAX_TOP_K = 1024  # stands in for "no limit": the runtime sorts this many candidates at every token

# The runtime's parsers of tool calls, and how a call that each can read begins.
_TOOL_FORMATS = {
    "minicpm5": r'<function name="get_weather">\s*<param name="city">',
    "qwen3": r'<tool_call>\s*\{"name":',
}
# Options of generation_config.json that a bundle has no place for, and the value that turns each off.
_UNCARRIED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}


class _Generation(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    suppress_tokens: list[NonNegativeInt] | None = None


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: bytes  # tokenizer.json
    metadata: bytes  # an LlmMetadata message
    source_template: bytes
    think: bool | None
    tokens: int  # the ids that the model must have: the tokenizer's words, and the control tokens of a chat
    notes: tuple[str, ...]


def read_chat_format(folder: Path, template: str | None, think: bool, context: int) -> Iterator[ChatFormat]:
    """Yields once; this runs in a child process."""
    reference = Reference.of_checkpoint(folder, template)
    tokenizer, notes = reference.tokenizer, list[str]()
    metadata = llm_metadata_pb2.LlmMetadata(max_num_tokens=context, min_runtime_version=OLDEST_RUNTIME)
    metadata.supports_thinking = metadata.supports_function_calling = False
    metadata.llm_model_type.generic_model.SetInParent()
    generation = _read_generation(folder, notes)
    _set_sampler(metadata, generation)

    stops = [*_ids(generation.eos_token_id), *_ids(tokenizer.eos_token_id)]
    starts = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    opens_with_control, used = False, [tokenizer.vocab_size - 1]
    if tokenizer.chat_template:
        prompts = _first_prompts(reference)
        printed = starts or "bos_token" in str(tokenizer.chat_template)
        starts = printed and all(reference.encode(prompt)[:1] == [tokenizer.bos_token_id] for prompt in prompts)
        opens_with_control = reference.encode(prompts[0])[0] in tokenizer.added_tokens_decoder
        stops += _ids(reference.end_of_turn())
        used += reference.encode("".join(prompts))
        _set_chat(metadata, reference, starts, think, notes)
    else:
        # The runtime's chat API needs some template. With this one a message is plain text to continue.
        metadata.jinja_prompt_template = _adapt(
            "{% for message in messages %}{{ message.content }}{% endfor %}", {}, {}
        )
        notes.append("The checkpoint has no chat template, so the bundle completes plain text.")
    if think and not metadata.supports_thinking:
        raise BadInputError("--think on needs a model whose template has a thinking switch, and this one has none.")
    if not stops:
        raise BadInputError(f"{folder} names no token that ends a reply. Set eos_token_id in generation_config.json.")
    if starts:
        metadata.start_token.token_ids.ids.append(tokenizer.bos_token_id)
    for token in sorted(set(stops)):
        metadata.stop_tokens.add().token_ids.ids.append(token)
    yield ChatFormat(
        tokenizer=_runtime_tokenizer(tokenizer.backend_tokenizer.to_str(), opens_with_control),
        metadata=metadata.SerializeToString(deterministic=True),
        source_template=reference.save(),
        think=think if metadata.supports_thinking else None,
        tokens=max(*used, *stops) + 1,
        notes=tuple(notes),
    )


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []


def _read_generation(folder: Path, notes: list[str]) -> _Generation:
    """As in transformers, config.json holds these settings where there is no generation_config.json."""
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    settings = read_json(folder / name)
    for option, off in _UNCARRIED.items():
        if settings.get(option) not in (None, off):
            notes.append(f"{name} sets {option} = {settings[option]}, which a bundle can't carry. Set it in the app.")
    try:
        return _Generation.model_validate(settings)
    except ValidationError as error:
        raise BadInputError(explain(error, _Generation, str(folder / name))) from error


def _set_sampler(metadata: Any, generation: _Generation) -> None:
    sampler = metadata.sampler_params
    sampler.type, sampler.k, sampler.p, sampler.temperature = sampler_params_pb2.SamplerParameters.TOP_P, 1, 1, 1
    if generation.do_sample and generation.temperature != 0:
        top_k = DEFAULT_TOP_K if generation.top_k is None else generation.top_k
        sampler.k = min(top_k, MAX_TOP_K) if top_k > 0 else MAX_TOP_K
        sampler.p = 1 if generation.top_p is None else generation.top_p
        sampler.temperature = generation.temperature or 1
    if generation.suppress_tokens:
        metadata.suppress_tokens.ids.extend(generation.suppress_tokens)


def _first_prompts(reference: Reference) -> list[str]:
    for template in _templates(reference).values():
        translate(template)  # its errors name the line
    try:
        plain = reference.render([user(QUESTION)])
    except Exception as error:
        raise BadInputError(
            f"transformers can't render the chat template with one user message: {error}. "
            "Fix a copy of the template, and give it with --chat-template."
        ) from error
    if QUESTION not in plain:
        raise BadInputError("The chat template leaves the user's message out. Give another with --chat-template.")
    system = {"role": "system", "content": ANSWER}
    others = reference.try_render([system, user(QUESTION)]), reference.try_render([user(QUESTION)], [TOOL])
    return [plain, *filter(None, others)]


def _templates(reference: Reference) -> dict[str, str]:
    """A checkpoint may have one template, or one for plain chats and one for chats with tools."""
    templates = reference.tokenizer.chat_template
    if isinstance(templates, str):
        return {"default": templates}
    return {name: templates[name] for name in ("default", "tool_use") if name in templates}


def _set_chat(metadata: Any, reference: Reference, starts: bool, think: bool, notes: list[str]) -> None:
    question, templates = [user(QUESTION)], _templates(reference)
    metadata.supports_thinking = reference.try_render(question, think=True) != reference.try_render(
        question, think=False
    )
    thinks = "</think>" in str(templates) or (metadata.supports_thinking and len(reference.encode("</think>")) == 1)
    if thinks:
        metadata.channels.add(channel_name="thought", start="<think>\n", end="</think>", is_reasoning_channel=True)
    inline = assistant(f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")
    drops_thoughts = thinks and THOUGHT not in reference.try_render([*question, inline, user(FOLLOW_UP)])

    if "get_weather" in (listed := reference.try_render(question, [TOOL])):
        called = reference.try_render([*question, TOOL_CALL, {"role": "tool", "content": ANSWER}], [TOOL])
        call = called.partition(QUESTION)[2] if QUESTION in listed else called
        if parser := next((name for name, pattern in _TOOL_FORMATS.items() if re.search(pattern, call)), None):
            getattr(metadata.llm_model_type, parser).SetInParent()
            metadata.supports_function_calling = True
        else:
            notes.append("The runtime has no parser for this model's tool calls, so they come back as plain text.")

    stop = reference.end_of_turn()
    settings = {
        "start": reference.tokenizer.bos_token if starts else "",
        "stop": "" if stop is None else reference.tokenizer.convert_ids_to_tokens(stop),
        "think": think if metadata.supports_thinking else None,
        "drops_thoughts": drops_thoughts,
    }
    metadata.jinja_prompt_template = _adapt(
        templates["default"], reference.special_tokens, settings, templates.get("tool_use")
    )


def _adapt(template: str, tokens: dict[str, str], settings: dict[str, Any], with_tools: str | None = None) -> str:
    """The model's template in MiniJinja, inside the adapter that stands between it and the runtime."""
    body = translate(template)
    if with_tools:
        body = f"{{%- if tools -%}}\n{translate(with_tools)}\n{{%- else -%}}\n{body}\n{{%- endif -%}}"
    settings = {"start": "", "stop": "", "think": None, "drops_thoughts": False, "marker": FOLLOW_UP} | settings
    lines = [
        f"{{%- set mobilize = dict({', '.join(f'{key}={literal(value)}' for key, value in settings.items())}) -%}}"
    ]
    lines += [f"{{%- set {name} = {literal(token)} -%}}" for name, token in tokens.items()]
    adapter = resources.files(__package__).joinpath("adapter.jinja").read_text("utf-8")
    return "\n".join([*lines, PYTHON_MACROS + adapter.replace("MODEL_TEMPLATE", body)]).strip()


def _runtime_tokenizer(text: str, opens_with_control: bool) -> bytes:
    """The runtime encodes a chat a turn at a time and decodes a token at a time, so a start can't be special."""
    document = json.loads(text) | {"truncation": None, "padding": None}
    if opens_with_control:
        splitter = document["pre_tokenizer"] or {}
        for step in splitter.get("pretokenizers", [splitter]):
            if step.get("prepend_scheme") == "first":
                step["prepend_scheme"] = "never"
    decoder = document["decoder"] or {}
    if "decoders" in decoder:
        decoder["decoders"] = [step for step in decoder["decoders"] if step["type"] != "Strip"]
    for step in decoder.get("decoders", [decoder]):
        if "prepend_scheme" in step:
            step["prepend_scheme"] = "never"
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
