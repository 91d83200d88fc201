"""Packing graphs, tokenizer, metadata and manifest into one .litertlm file. The same inputs give the same bytes."""

import contextlib
import io
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import flatbuffers
import litert_lm_builder as lm
from litert_lm_builder import litertlm_core as container
from litert_lm_builder import litertlm_header_schema_py_generated as schema

from mobilize.bundle import manifest as manifests
from mobilize.bundle.integrity import AUTHOR, NO_TIME, content_uuid
from mobilize.bundle.reader import DECODER, Bundle, read_bundle
from mobilize.export.model.forms import FORMS
from mobilize.export.template import reference
from mobilize.export.template.chat_format import ChatFormat

EXECUTOR_METADATA = "executor_metadata"
MOVED_BYTES = 1 << 19  # at a time. The system reuses the memory of a small piece at once.


def pack(path: Path, parts: Mapping[str, Path], chat: ChatFormat, manifest: manifests.Manifest) -> None:
    """Write the bundle. `parts` has each graph by its model type, and is used up. Small files stay beside `path`."""
    moved = parts[DECODER] if list(parts)[-1] == DECODER else None  # only the last section can grow afterwards

    def staged(name: str, content: bytes) -> str:
        path.with_name(name).write_bytes(content)
        return str(path.with_name(name))

    builder = lm.LitertLmFileBuilder()
    builder.add_system_metadata(lm.Metadata("Authors", AUTHOR, lm.DType.STRING))
    builder.add_llm_metadata(staged("metadata.pb", chat.metadata))
    builder.add_hf_tokenizer(staged("tokenizer.json", chat.tokenizer))
    for name, content in (
        (manifests.SECTION_NAME, manifest.model_dump_json(indent=2).encode()),
        (reference.SECTION_NAME, chat.source_template),
    ):
        builder.add_generic_binary_data(staged(name, content), [lm.Metadata("name", name, lm.DType.STRING)])
    for kind, part in parts.items():
        if kind == EXECUTOR_METADATA:
            builder.add_executor_metadata(str(part))
        elif kind != DECODER:
            builder.add_tflite_model(str(part), lm.TfLiteModelType(kind))
        else:
            backends = FORMS[manifest.backend].runs_on
            with contextlib.redirect_stdout(io.StringIO()):  # the builder prints the precision
                precision = manifest.activations if "gpu" in backends else None
                graph = staged("placeholder", b"\0") if moved else str(part)
                builder.add_tflite_model(graph, lm.TfLiteModelType(kind), backends, precision)
    with path.open("wb") as file:
        builder.build(file)
    bundle = read_bundle(path)
    _replace_stamps(_with_graph(bundle, moved) if moved else bundle)
    for part in parts.values():
        part.unlink()


def _with_graph(bundle: Bundle, graph: Path) -> Bundle:
    """Move a graph into the last section, from its end. A copy is slower, as the system must find memory for both."""
    *others, last = bundle.sections
    size = graph.stat().st_size
    with graph.open("r+b") as source, bundle.path.open("r+b") as target:
        for start in reversed(range(0, size, MOVED_BYTES)):
            source.seek(start)
            target.seek(last.offset + start)
            target.write(source.read())
            source.truncate(start)
    return replace(bundle, sections=(*others, replace(last, size=size)))


def _replace_stamps(bundle: Bundle) -> None:
    """Write the header again, with a hash of the contents and the epoch for the builder's random UUID and time."""

    def pairs(items: Mapping[str, str]) -> list[Any]:
        return [lm.Metadata(key, value, lm.DType.STRING).to_key_value_pair() for key, value in items.items()]

    with bundle.path.open("r+b") as file:
        stamps = {"uuid": content_uuid(bundle), "creation_timestamp": NO_TIME}
        kinds = vars(schema.AnySectionDataType)
        sections = [
            schema.SectionObjectT(pairs(s.items), s.offset, s.offset + s.size, kinds[s.kind]) for s in bundle.sections
        ]
        system = schema.SystemMetadataT(pairs(bundle.items | stamps))
        header = schema.LiteRTLMMetaDataT(system, schema.SectionMetadataT(sections))
        builder = flatbuffers.Builder()
        builder.Finish(header.Pack(builder))
        start = file.seek(container.HEADER_END_LOCATION_BYTE_OFFSET)
        end = struct.pack("<Q", container.HEADER_BEGIN_BYTE_OFFSET + len(builder.Output()))
        file.write((end + builder.Output()).ljust(bundle.sections[0].offset - start, b"\0"))
