"""The manifest that a bundle carries: what it was made from, and how. docs/formats.md lists the fields."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from mobilize.base.printable import printable
from mobilize.bundle.call_format import CallFormat

Precision = Literal["f32", "f16", "int8"]  # of the key-value cache

MAX_REPETITION_PENALTY = 10
SCHEMA = 1
SECTION_NAME = "mobilize.manifest"

FileName = Annotated[str, AfterValidator(printable)]  # JSON can't hold the bytes of a name that isn't UTF-8


class Adapter(BaseModel, frozen=True):
    model: FileName
    revision: str | None
    files: dict[str, str]  # the SHA-256 of its weights and of its config


class Source(BaseModel, frozen=True):
    model: FileName  # a hub id, or a folder's name
    revision: str | None  # the commit on the hub
    architecture: str
    weights: dict[str, str]  # the SHA-256 of each safetensors file
    adapter: Adapter | None = None  # which was merged into those weights


class Drafter(BaseModel, frozen=True):
    model: FileName  # a hub id, or a folder's name
    revision: str | None
    files: dict[str, str]  # the SHA-256 of its weights and of its config


class Training(BaseModel, frozen=True):
    method: int  # the version of the method
    text: FileName | None  # the name of the user's file; None if the model wrote all of it
    tokens: int


class Calibration(BaseModel, frozen=True):
    method: int  # the version of the method
    text: FileName | None  # the name of the user's file; None if the model wrote its own
    tokens: int
    tokens_sha256: str  # of the ids, as little-endian int32
    upgraded: list[str]  # the matrices that measurement moved from int4 to int8


class Penalties(BaseModel, frozen=True):
    """What makes a token less likely once the reply has it. The defaults change nothing."""

    repetition: float = 1
    presence: float = 0
    frequency: float = 0


class Manifest(BaseModel):
    # Fields that a later version adds are kept, so an older mobilize still shows them.
    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, serialize_by_alias=True)

    version: int = Field(default=SCHEMA, alias="schema")
    source: Source
    recipe: dict[str, Any]
    calibration: Calibration | None = None
    max_size: int | None = None  # the limits that the bundle was held to
    max_kld: float | None = None
    context: int
    backend: Literal["cpu", "gpu"]
    activations: Literal["fp16", "fp32"]  # the precision that a GPU is asked to compute in
    kv: Precision = "f32"
    rewind: int | None = None  # the most tokens that a chat can be rewound by; None if there is no limit
    draft: str | None = None  # the source of guesses: "lookup", "trained" or "dspark"
    drafter: Drafter | None = None  # the published one, for "dspark"
    training: Training | None = None  # of the head, for "trained"
    step_tokens: int = 1  # the most that `decode` runs at a time. It is 1 in 0.2.0, whose drafter is no longer used.
    predicted_peak_bytes: int | None = None  # for a GPU, an estimate
    engine: Literal["direct", "litert-torch"]
    think: bool | None  # whether the model thinks unless a request says otherwise; None if it has no such switch
    tool_calls: CallFormat | None = None
    leading_space: bool = False  # replies begin with a space, which transformers would strip and the runtime doesn't
    penalties: Penalties = Penalties()  # the checkpoint's. LiteRT-LM's metadata has no place for them.
    part_separator: str = "\n"  # between the text parts of one message
    text_mark: str | None = None  # which the template puts inside control tokens in a message, to keep them text
    tools: dict[str, str]  # the version of each package that shaped the bytes
