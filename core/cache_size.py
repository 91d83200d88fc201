"""How large a bundle's weight cache will be, from its graphs. The app has the same arithmetic, in CacheSize.java."""

import mmap
import struct
from collections.abc import Iterator
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from mobilize.bundle import Bundle, Section

# Numbers from LiteRT's schema: a tensor type, and the operators EMBEDDING_LOOKUP and GATHER.
_FLOAT16 = 1
_LOOKUPS = (7, 36)

# Of the weights, and in bytes: padding and the index and, on a GPU, the compiled programs.
_MARGINS = {"cpu": (0.01, 100_000), "gpu": (0.05, 16_000_000)}


def cache_bytes(bundle: Bundle, backend: str) -> int:
    """A little more than the runtime writes at the first load.

    The CPU's cache holds every matrix that is multiplied, with 16-bit ones widened to 32 bits.
    """
    graphs = [section for section in bundle.sections if section.kind == "TFLiteModel"]
    weights = sum(section.size for section in bundle.sections if section.kind in ("TFLiteModel", "TFLiteWeights"))
    if backend == "cpu":
        with bundle.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            weights += sum(_growth(content, graph) for graph in graphs)
    share, least = _MARGINS[backend]
    return int(weights * (1 + share)) + least


def _growth(content: mmap.mmap, graph: Section) -> int:
    """What 16-bit tensors gain, less the tensors that are only looked up."""
    multiplied, widened, looked_up = set[int](), set[int](), set[int]()
    try:
        model = Table(content, graph.offset + struct.unpack_from("<I", content, graph.offset)[0])
        # An operator's number is in one of two fields, depending on the age of the file.
        codes = [max(_number(code, 0, "Int8"), _number(code, 3, "Int32")) for code in _tables(model, 1)]
        sizes = [_length(buffer, 0) or _number(buffer, 2, "Uint64") for buffer in _tables(model, 4)]
        for subgraph in _tables(model, 2):
            tensors = [(_number(tensor, 2, "Uint32"), _number(tensor, 1, "Int8")) for tensor in _tables(subgraph, 0)]
            for operator in _tables(subgraph, 3):
                is_lookup = codes[_number(operator, 0, "Uint32")] in _LOOKUPS
                for buffer, kind in (tensors[index] for index in _inputs(operator) if index >= 0):
                    (looked_up if is_lookup else multiplied).add(buffer)
                    if kind == _FLOAT16 and not is_lookup:
                        widened.add(buffer)
        return sum(sizes[buffer] for buffer in widened) - sum(sizes[buffer] for buffer in looked_up - multiplied)
    except (struct.error, IndexError, TypeError):
        return 0  # the runtime refuses such a graph, and says why


def _field(table: Any, index: int) -> int:
    return int(table.Offset(4 + 2 * index))


def _number(table: Any, index: int, kind: str) -> int:
    return int(table.GetSlot(4 + 2 * index, 0, getattr(number_types, f"{kind}Flags")))


def _length(table: Any, index: int) -> int:
    return int(table.VectorLen(field)) if (field := _field(table, index)) else 0


def _tables(table: Any, index: int) -> Iterator[Any]:
    start = table.Vector(field) if (field := _field(table, index)) else 0
    return (Table(table.Bytes, table.Indirect(start + 4 * place)) for place in range(_length(table, index)))


def _inputs(operator: Any) -> tuple[int, ...]:
    count = _length(operator, 1)
    return struct.unpack_from(f"<{count}i", operator.Bytes, operator.Vector(_field(operator, 1))) if count else ()
