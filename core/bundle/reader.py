"""Reading a .litertlm bundle, made by mobilize or by any other tool, without loading the runtime."""

import json
import os
import re
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from litert_lm_builder import litertlm_core as container
from litert_lm_builder import litertlm_header_schema_py_generated as schema
from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from mobilize.base.native import RUNTIME_VERSION
from mobilize.bundle.call_format import CallFormat
from mobilize.bundle.locate import SUFFIX, locate
from mobilize.bundle.manifest import SCHEMA, SECTION_NAME, Manifest, Penalties
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress

MAX_HEADER_BYTES = 1 << 20
MAX_METADATA_BYTES = 16 << 20  # for each of the metadata and the manifest
MAX_TOKENIZER_BYTES = 200_000_000
DECODER = "tf_lite_prefill_decode"
EMBEDDER = "tf_lite_embedder"
BACKENDS = ("cpu", "gpu")
SAMPLING_TOP_K = 50
QUIET_TOKENS = 8  # a text that begins with so many gets no guesses, if from the third on they only alternate
_VALUE_TYPES = {number: name for name, number in vars(schema.VData).items() if isinstance(number, int)}


@dataclass(frozen=True)
class Section:
    kind: str
    offset: int
    size: int
    items: dict[str, Any]


@dataclass(frozen=True)
class Sampler:
    top_k: int
    top_p: float
    temperature: float


@dataclass(frozen=True)
class Bundle:
    path: Path
    size: int
    container_version: str
    items: dict[str, Any]
    sections: tuple[Section, ...]
    decoder: Section  # the graph
    metadata: Any  # LiteRT-LM's LlmMetadata message: tokens, template, sampler, channels
    manifest: Manifest | None

    @property
    def context(self) -> int | None:
        """The cap on a chat's tokens, where the bundle states one."""
        return self.metadata.max_num_tokens or None

    @property
    def backends(self) -> tuple[str, ...]:
        """The backends that the bundle allows. One that declares none allows all."""
        declared = self.decoder.items.get("backend_constraint")
        return tuple(name.strip().lower() for name in str(declared).split(",")) if declared else BACKENDS

    def require_loadable_name(self) -> None:
        if not self.path.name.endswith(SUFFIX):
            raise BadInputError(
                f"LiteRT-LM loads a bundle only if its name ends in {SUFFIX}, and {self.path} doesn't. Rename it, or "
                "make a link to it with such a name."
            )
        if not set(self.path.name).isdisjoint('"\r\n'):
            raise BadInputError(
                f"LiteRT-LM can't load {self.path}, because its name has a double quote or a line break. Rename it."
            )

    def require_backend(self, backend: str) -> None:
        """Refuses a bundle that the runtime can't run on this backend, or would run wrongly for being too old."""
        if _numbers(needed := self.metadata.min_runtime_version) > _numbers(RUNTIME_VERSION):
            raise BadInputError(
                f"{self.path} needs LiteRT-LM {needed} or later, and mobilize has {RUNTIME_VERSION}. Upgrade mobilize."
            )
        if backend not in BACKENDS:
            raise BadInputError(f"{backend!r} is not a backend. Choose {' or '.join(BACKENDS)}.")
        if backend not in self.backends:
            raise BadInputError(
                f"{self.path} runs only on the {' or '.join(self.backends).upper()}. "
                f"Export it again with --backend {backend}, or run it with --backend {self.backends[0]}."
            )

    def capped(self, context: int | None) -> int | None:
        """Returns the cap to load with: `context`, or else the bundle's cap. Refuses one above the bundle's."""
        if context is not None and not 0 <= context < 2**31:
            raise BadInputError(f"The context is {context} tokens. Give a positive number, or None for the bundle's.")
        if context and self.context and context > self.context:
            raise BadInputError(
                f"{self.path} holds at most {self.context} tokens. Export it again with --ctx {context}."
            )
        return context or self.context

    @property
    def rewind(self) -> int | None:
        """The most tokens that a chat can be rewound by, or None for any. Another tool's graph may allow none."""
        return self.manifest.rewind if self.manifest and self.manifest.engine == "direct" else 0

    @property
    def guesses(self) -> bool:
        """Whether `decode` runs guessed tokens, so that its speed depends on the text."""
        return self.manifest is not None and self.manifest.step_tokens > 1

    @property
    def penalties(self) -> Penalties:
        return self.manifest.penalties if self.manifest else Penalties()

    @property
    def call_format(self) -> CallFormat | None:
        """How its model writes a tool call. For another tool's bundle, that follows from the parser that it names."""
        return self.manifest.tool_calls if self.manifest else CallFormat.declared(self.metadata.llm_model_type)

    def sampler(
        self, temperature: float | None = None, top_p: float | None = None, top_k: int | None = None
    ) -> Sampler:
        """Returns the bundle's sampler with these changes. A temperature or a top_p of 0 makes it greedy."""
        own = self.metadata.sampler_params
        if temperature == 0 or top_p == 0:
            return Sampler(1, own.p or 1.0, own.temperature or 1.0)
        # With a greedy bundle's top_k of 1, a temperature or a top_p would change nothing, so either raises it.
        top_k = top_k or (own.k if own.k > 1 else 1 if temperature is None and top_p is None else SAMPLING_TOP_K)
        return Sampler(top_k, top_p or own.p or 1.0, temperature or own.temperature or 1.0)

    @property
    def has_unguarded_state(self) -> bool:
        """Whether the graph has a running state, and may lack the code with which export clears and guards one."""
        section = self.find("ExecutorMetadataProto")
        if section is None or (self.manifest and self.manifest.rewind is not None):
            return False
        with suppress(DecodeError):
            if section.size <= MAX_METADATA_BYTES:
                return has_running_state(self.read(section))
        raise damaged(self.path, "its executor metadata can't be read")

    def find(self, kind: str, name: str | None = None) -> Section | None:
        return _find(self.sections, kind, name)

    def read(self, section: Section) -> bytes:
        with self.path.open("rb") as file:
            file.seek(section.offset)
            return file.read(section.size)

    def tokenizer(self) -> str | None:
        """The bundle's tokenizer.json. None if it holds a SentencePiece model instead."""
        if (section := self.find("HF_Tokenizer_Zlib")) is None:
            return None
        unpacker = zlib.decompressobj()
        with suppress(zlib.error, UnicodeDecodeError):
            text = unpacker.decompress(self.read(section)[8:], MAX_TOKENIZER_BYTES).decode()
            if unpacker.eof:
                return text
        raise damaged(self.path, "its tokenizer can't be unpacked, or is larger than the limit of 200 MB")


def read_bundle(bundle: str | os.PathLike[str], progress: Progress = SILENT) -> Bundle:
    """Read a bundle's header, metadata and manifest. One on the hub is downloaded first."""
    path = locate(bundle, progress).path
    try:
        return _read(path)
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {error.strerror}. Give the path of a .litertlm file.") from error
    except (struct.error, DecodeError, IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, "its header or metadata can't be read") from error


def has_running_state(executor_metadata: bytes) -> bool:
    """Whether a layer sums up all earlier tokens in one state, which can't be rewound."""
    states = executor_metadata_pb2.ExecutorMetadata.FromString(executor_metadata).llm_executor_metadata.state_buffers
    return any(state.type == state.TYPE_LINEAR_ATTENTION for state in states)


def damaged(path: Path, why: str) -> BadInputError:
    return BadInputError(f"{path} is damaged: {why}. Copy or export it again.")


def _read(path: Path) -> Bundle:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(container.HEADER_BEGIN_BYTE_OFFSET)
        if not start.startswith(container.HEADER_MAGIC_BYTES):
            raise BadInputError(f"{path} is not a LiteRT-LM bundle. `mobilize export` makes one from a checkpoint.")
        major, minor, patch, header_end = struct.unpack("<8x3I4xQ", start)
        if not len(start) < header_end <= min(size, MAX_HEADER_BYTES):
            raise damaged(path, "its header is cut short")
        header = schema.LiteRTLMMetaData.GetRootAs(file.read(header_end - len(start)), 0)
        listing, system = header.SectionMetadata(), header.SystemMetadata()
        items = _items(map(system.Entries, range(system.EntriesLength()))) if system else {}
        sections = tuple(
            Section(
                container.any_section_data_type_to_string(entry.DataType()),
                entry.BeginOffset(),
                entry.EndOffset() - entry.BeginOffset(),
                _items(map(entry.Items, range(entry.ItemsLength()))),
            )
            for entry in map(listing.Objects, range(listing.ObjectsLength()))
        )
        if any(section.size < 0 for section in sections):
            raise damaged(path, "a section ends before it begins")
        if (end := max(section.offset + section.size for section in sections)) > size:
            raise damaged(path, f"it has {size:,} of its {end:,} bytes")

        def content(kind: str, name: str | None = None) -> bytes:
            if (section := _find(sections, kind, name)) is None:
                return b""
            if section.size > MAX_METADATA_BYTES:
                raise damaged(path, f"its {kind} section claims {section.size:,} bytes")
            file.seek(section.offset)
            return file.read(section.size)

        metadata = llm_metadata_pb2.LlmMetadata.FromString(content("LlmMetadataProto"))
        manifest = _manifest(content("GenericBinaryData", SECTION_NAME), path)
    graphs = [s for s in sections if s.kind == "TFLiteModel" and s.items.get("model_type", DECODER).lower() == DECODER]
    if not graphs:
        raise BadInputError(f"{path} holds no text decoder, so it isn't a language model that mobilize can run.")
    decoder = graphs[-1]  # of several, the runtime takes the last
    return Bundle(path, size, f"{major}.{minor}.{patch}", items, sections, decoder, metadata, manifest)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]


def _find(sections: tuple[Section, ...], kind: str, name: str | None) -> Section | None:
    return next((s for s in sections if s.kind == kind and (name is None or s.items.get("name") == name)), None)


def _items(pairs: Iterable[Any]) -> dict[str, Any]:
    items = {}
    for pair in pairs:
        boxed = getattr(schema, _VALUE_TYPES[pair.ValueType()])()
        boxed.Init(pair.Value().Bytes, pair.Value().Pos)
        value = boxed.Value()
        items[pair.Key().decode()] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return items


def _manifest(content: bytes, path: Path) -> Manifest | None:
    if not content:
        return None
    document = json.loads(content)
    if document["schema"] > SCHEMA:
        raise BadInputError(f"{path} was made by a newer mobilize (manifest {document['schema']}). Upgrade mobilize.")
    return Manifest.model_validate(document)
