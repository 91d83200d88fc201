"""How a model is spoken to: its tokenizer, template, control tokens and sampler, in the runtime's terms."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from litert_lm_builder.runtime.proto import llm_metadata_pb2, sampler_params_pb2
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt

from mobilize.base.native import RUNTIME_VERSION
from mobilize.base.real_prompts import PromptKind
from mobilize.base.validation import validate
from mobilize.bundle.call_format import CallFormat
from mobilize.bundle.manifest import MAX_REPETITION_PENALTY, Penalties
from mobilize.chat.chat import MAX_PENALTY
from mobilize.chat.control_tokens import MARK
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.chat_files import ChatFiles
from mobilize.export.checkpoint.json_files import read_json
from mobilize.export.template.adapter import (
    completion_template,
    first_prompts,
    set_template,
    set_thinking,
    set_tool_parser,
)
from mobilize.export.template.marks import control_tokens
from mobilize.export.template.passages import sample_passages, sample_prompts
from mobilize.export.template.reference import BORROW_FILES, Reference
from mobilize.export.template.tokenizer import for_runtime, strips_a_space

DEFAULT_TOP_K = 50  # transformers' own. The runtime's is 1, which would make every reply greedy.
MAX_TOP_K = 1024  # stands in for "no limit": the runtime sorts this many candidates at every token

_ENDS_A_TURN = re.compile(r"<\|?(im_end|eot_id|eot|end|end_of_turn|turn)\|?>", re.IGNORECASE)
_CHAT_NAME = re.compile(r"(?<![a-z])(instruct|chat|it$)(?![a-z])", re.IGNORECASE)
_THINKING_NAME = re.compile(r"think|reason|(?<![a-z0-9])r1(?![0-9])", re.IGNORECASE)

# Options of generation_config.json that a bundle has no place for, and the value that turns each off.
_UNCARRIED = {
    **dict.fromkeys(("typical_p", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("stop_strings", "bad_words_ids", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


class _Generation(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    suppress_tokens: list[NonNegativeInt] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=MAX_REPETITION_PENALTY)] | None = None
    presence_penalty: Annotated[float, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)] | None = None


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: bytes  # tokenizer.json
    metadata: bytes  # an LlmMetadata message
    source_template: bytes
    think: bool | None
    tool_calls: CallFormat | None
    leading_space: bool
    penalties: Penalties
    part_separator: str
    text_mark: str | None
    tokens: int  # how many ids the model must have, for the tokenizer's words and a chat's control tokens
    passages: list[list[int]]  # for checking the weights
    prompts: list[tuple[PromptKind, list[int]]]  # for trying the guesses
    notes: tuple[str, ...]

    @property
    def for_manifest(self) -> dict[str, Any]:
        names = ("think", "tool_calls", "leading_space", "penalties", "part_separator", "text_mark")
        return {name: getattr(self, name) for name in names}

    @property
    def has_thoughts(self) -> bool:
        return bool(llm_metadata_pb2.LlmMetadata.FromString(self.metadata).channels)

    @property
    def tokenization(self) -> object:
        """All that decides the tokens of a chat, for the key of a cache."""
        return hashlib.sha256(self.tokenizer + self.source_template).hexdigest(), sorted(self.stops)

    @property
    def stops(self) -> frozenset[int]:
        metadata = llm_metadata_pb2.LlmMetadata.FromString(self.metadata)
        return frozenset(stop.token_ids.ids[0] for stop in metadata.stop_tokens)


def read_chat_format(
    source: Path | ChatFiles,
    template: str | None,
    think: bool,
    context: int,
    vocabulary: int | None = None,
    on_gpu: bool = False,
) -> Iterator[ChatFormat]:
    """Yield the chat format, once, from a child process. `vocabulary` is the number of rows in the embedding."""
    files = ChatFiles.of(source)
    reference = Reference.of_checkpoint(files, template)
    tokenizer = reference.tokenizer
    notes = list[str]()
    metadata = llm_metadata_pb2.LlmMetadata(max_num_tokens=context, min_runtime_version=RUNTIME_VERSION)
    metadata.supports_thinking = metadata.supports_function_calling = False
    metadata.llm_model_type.generic_model.SetInParent()
    generation = _read_generation(files.generation, notes)
    _set_sampler(metadata, generation, notes)

    stops = [*_ids(generation.eos_token_id), *_ids(tokenizer.eos_token_id)]
    starts = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    used = [tokenizer.vocab_size - 1]
    controls, calls = None, reference.tool_use.calls
    calls = calls.on_gpu() if calls and on_gpu else calls
    if tokenizer.chat_template:
        prompts = first_prompts(reference)
        printed = starts or "bos_token" in str(tokenizer.chat_template)
        starts = printed and all(reference.encode(prompt)[:1] == [tokenizer.bos_token_id] for prompt in prompts)
        stops += [*_ids(reference.end_of_turn()), *reference.encode(reference.tool_use.stop)]
        used += reference.encode("".join(prompts))
        set_thinking(metadata, reference, think or bool(_THINKING_NAME.search(files.name)), notes)
        tokens = control_tokens(reference, metadata, stops)
        set_tool_parser(metadata, reference, calls, on_gpu, notes)
        set_template(metadata, reference, tokens, starts, think, notes)
        controls = tokens.every
    else:
        metadata.jinja_prompt_template = completion_template()
        if not files.completion:
            _refuse_a_chat_model(files, tokenizer, stops)
            notes.append("The checkpoint has no chat template, so the bundle completes plain text.")
    if think and not (metadata.supports_thinking or metadata.channels):
        raise BadInputError("--think on needs a model whose template has a thinking switch or handles thoughts.")
    if not stops:
        raise BadInputError(
            f"{files.name} names no token that ends a reply. Set eos_token_id in generation_config.json."
        )
    if starts:
        metadata.start_token.token_ids.ids.append(tokenizer.bos_token_id)
    for token in sorted(set(stops)):
        metadata.stop_tokens.add().token_ids.ids.append(token)
    added = tokenizer.added_tokens_decoder.items()
    if vocabulary and (extra := [token.content for index, token in added if index >= vocabulary]):
        notes.append(
            f"The model's embedding has no row for {len(extra)} of the tokenizer's added tokens "
            f"({', '.join(extra[:5])}), so the bundle reads those as ordinary text."
        )
    packed = for_runtime(tokenizer.backend_tokenizer.to_str(), controls, vocabulary)
    if generation.suppress_tokens:
        metadata.suppress_tokens.ids.extend(sorted(set(generation.suppress_tokens)))
    yield ChatFormat(
        tokenizer=packed,
        metadata=metadata.SerializeToString(deterministic=True),
        source_template=reference.save(),
        think=think if metadata.supports_thinking else None,
        tool_calls=calls,
        leading_space=bool(tokenizer.chat_template) and strips_a_space(tokenizer.backend_tokenizer.to_str()),
        penalties=_penalties(generation, notes),
        part_separator=reference.part_separator(),
        text_mark=None if controls is None else MARK,
        tokens=max(*used, *stops) + 1,
        passages=sample_passages(reference, context),
        prompts=sample_prompts(reference),
        notes=tuple(notes),
    )


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []


def _refuse_a_chat_model(files: ChatFiles, tokenizer: Any, stops: list[int]) -> None:
    """Refuse what looks like a chat model that has lost its template. It would export, and then babble."""
    if end := next(filter(_ENDS_A_TURN.fullmatch, map(str, tokenizer.convert_ids_to_tokens(stops))), None):
        sign = f"it ends replies with {end}, as a chat model does"
    elif _CHAT_NAME.search(files.name):
        sign = "its name is that of a chat model"
    elif files.holder("tokenizer_config.json") is None:
        sign = "no tokenizer_config.json, which may have held one"
    else:
        return
    raise BadInputError(
        f"{files.name} has no chat template, and {sign}. {BORROW_FILES} --chat-template gives a template, and "
        "--completion exports a model that only continues plain text."
    )


def _read_generation(file: Path, notes: list[str]) -> _Generation:
    settings = read_json(file)
    for option, off in _UNCARRIED.items():
        if settings.get(option) not in (None, off, []):
            notes.append(f"{file.name} sets {option} = {settings[option]}, which a bundle can't carry.")
    return validate(_Generation, settings, str(file))


def _penalties(generation: _Generation, notes: list[str]) -> Penalties:
    if (repetition := generation.repetition_penalty or 1) < 1:
        notes.append(f"The checkpoint sets repetition_penalty = {repetition}. The runtime takes none below 1.")
    presence, frequency = generation.presence_penalty or 0, generation.frequency_penalty or 0
    return Penalties(repetition=max(repetition, 1), presence=presence, frequency=frequency)


def _set_sampler(metadata: Any, generation: _Generation, notes: list[str]) -> None:
    sampler = metadata.sampler_params
    sampler.type = sampler_params_pb2.SamplerParameters.TOP_P
    sampler.k = sampler.p = sampler.temperature = 1
    if generation.do_sample and generation.temperature != 0 and generation.top_p != 0:
        top_k = DEFAULT_TOP_K if generation.top_k is None else generation.top_k
        sampler.k = min(top_k, MAX_TOP_K) if top_k > 0 else MAX_TOP_K
        sampler.p = 1 if generation.top_p is None else generation.top_p
        sampler.temperature = generation.temperature or 1
        if sampler.k != top_k:
            notes.append(
                f"The checkpoint sets top_k = {top_k}. The bundle samples from the {MAX_TOP_K} likeliest tokens."
            )
    elif generation.do_sample is None and generation.temperature not in (None, 0, 1):
        notes.append("The checkpoint sets a temperature and not do_sample, so replies are greedy, as in transformers.")
