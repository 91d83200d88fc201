"""The constant tensors of a bundle's graphs. They are read without LiteRT, which some hosts can't install."""

import mmap
import struct
from dataclasses import dataclass
from typing import Any

from mobilize.bundle.reader import Bundle, Section


@dataclass(frozen=True)
class Constant:
    shape: tuple[int, ...]
    size_bytes: int
    is_float16: bool
    only_looked_up: bool  # as an embedding is, unless the head shares it


def constants(bundle: Bundle) -> list[Constant]:
    """Lists each constant that an operator reads, once, however many signatures share it."""
    with bundle.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [each for graph in bundle.sections if graph.kind == "TFLiteModel" for each in _read(content, graph)]


def _read(content: mmap.mmap, graph: Section) -> list[Constant]:
    import tflite  # takes a moment to import

    lookups = tflite.BuiltinOperator.EMBEDDING_LOOKUP, tflite.BuiltinOperator.GATHER
    tensor_of: dict[int, Any] = {}  # by buffer
    multiplied: set[int] = set()
    try:
        model = tflite.Model.GetRootAs(content, graph.offset)
        codes = [code.BuiltinCode() for code in _vector(model, "OperatorCodes")]
        sizes = [buffer.DataLength() or buffer.Size() for buffer in _vector(model, "Buffers")]
        for subgraph in _vector(model, "Subgraphs"):
            tensors = [(tensor.Buffer(), tensor) for tensor in _vector(subgraph, "Tensors")]
            for operator in _vector(subgraph, "Operators"):
                inputs = dict(tensors[index] for index in _vector(operator, "Inputs") if index >= 0)
                tensor_of |= inputs
                if codes[operator.OpcodeIndex()] not in lookups:
                    multiplied.update(inputs)
        return [
            Constant(
                shape=tuple(_vector(tensor, "Shape")),
                size_bytes=sizes[buffer],
                is_float16=tensor.Type() == tflite.TensorType.FLOAT16,
                only_looked_up=buffer not in multiplied,
            )
            for buffer, tensor in tensor_of.items()
            if sizes[buffer]
        ]
    except (struct.error, IndexError, TypeError):
        return []  # the runtime refuses such a graph, and says why


def _vector(table: Any, name: str) -> list[Any]:
    return list(map(getattr(table, name), range(getattr(table, f"{name}Length")())))
