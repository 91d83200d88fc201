"""The constant tensors of a bundle's graphs, read from their FlatBuffers without LiteRT."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from mobilize.bundle.reader import Bundle, Section

# Numbers from LiteRT's schema: a tensor type, and the operators EMBEDDING_LOOKUP and GATHER.
_FLOAT16 = 1
_LOOKUPS = (7, 36)


@dataclass(frozen=True)
class Constant:
    shape: tuple[int, ...]
    size_bytes: int
    is_float16: bool
    only_looked_up: bool  # as an embedding is, unless the head shares it


def constants(bundle: Bundle) -> list[Constant]:
    """Each one that an operator reads, once, however many signatures share it."""
    with bundle.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [each for graph in bundle.sections if graph.kind == "TFLiteModel" for each in _read(content, graph)]


def _root(content: mmap.mmap, graph: Section) -> Any:
    return Table(content, graph.offset + struct.unpack_from("<I", content, graph.offset)[0])


def _read(content: mmap.mmap, graph: Section) -> list[Constant]:
    tensor_of, multiplied = dict[int, Any](), set[int]()  # by buffer
    try:
        model = _root(content, graph)
        # An operator's number is in one of two fields, depending on the age of the file.
        codes = [max(_number(code, 0, "Int8"), _number(code, 3, "Int32")) for code in _tables(model, 1)]
        sizes = [_length(buffer, 0) or _number(buffer, 2, "Uint64") for buffer in _tables(model, 4)]
        for subgraph in _tables(model, 2):
            tensors = [(_number(tensor, 2, "Uint32"), tensor) for tensor in _tables(subgraph, 0)]
            for operator in _tables(subgraph, 3):
                inputs = dict(tensors[index] for index in _integers(operator, 1) if index >= 0)
                tensor_of |= inputs
                if codes[_number(operator, 0, "Uint32")] not in _LOOKUPS:
                    multiplied.update(inputs)
        return [
            Constant(_integers(tensor, 0), size, _number(tensor, 1, "Int8") == _FLOAT16, buffer not in multiplied)
            for buffer, tensor in tensor_of.items()
            if (size := sizes[buffer])
        ]
    except (struct.error, IndexError, TypeError):
        return []  # the runtime refuses such a graph, and says why


def _field(table: Any, index: int) -> int:
    return int(table.Offset(4 + 2 * index))


def _number(table: Any, index: int, kind: str) -> int:
    return int(table.GetSlot(4 + 2 * index, 0, getattr(number_types, f"{kind}Flags")))


def _length(table: Any, index: int) -> int:
    return int(table.VectorLen(field)) if (field := _field(table, index)) else 0


def _tables(table: Any, index: int) -> Iterator[Any]:
    start = table.Vector(field) if (field := _field(table, index)) else 0
    return (Table(table.Bytes, table.Indirect(start + 4 * place)) for place in range(_length(table, index)))


def _integers(table: Any, index: int) -> tuple[int, ...]:
    count = _length(table, index)
    return struct.unpack_from(f"<{count}i", table.Bytes, table.Vector(_field(table, index))) if count else ()
