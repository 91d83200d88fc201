"""The LiteRT (.tflite) file: a flatbuffer that describes the graphs, followed by the weights.

Weights lie after the flatbuffer, which can't pass 2 GiB, and are addressed by their offset in the file. Every
subgraph shares them.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Self

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from mobilize.export.litert.matrix import BLOCK, ROW_FORMATS, Matrix
from mobilize.progress import Advance

ALIGNMENT = 64
SCHEMA_VERSION = 3
MAX_INLINE_BYTES = 1 << 20  # of a buffer that was read from inside a flatbuffer, and stays there

_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "float16": schema.TensorType.FLOAT16,
    "int32": schema.TensorType.INT32,
    "int8": schema.TensorType.INT8,
    "int4": schema.TensorType.INT4,
    "bool": schema.TensorType.BOOL,
}
STORED_AS = {"fp32": "float32", "fp16": "float16", "int8": "int8", "int4": "int4", "int4-row": "int4"}


class _Builder(flatbuffers.Builder):  # type: ignore[misc]
    """Stores each distinct vector of integers once. Most tensors share their shape with many others."""

    def __init__(self) -> None:
        super().__init__(1 << 22)
        self._vectors: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, values: NDArray[Any]) -> int:
        if values.dtype.kind != "i":
            return int(super().CreateNumpyVector(values))
        if (key := (values.dtype.name, values.tobytes())) not in self._vectors:
            self._vectors[key] = super().CreateNumpyVector(values)
        return self._vectors[key]


class _RowScales(schema.QuantizationParametersT):  # type: ignore[misc]
    """The scales of a matrix's rows. They are packed once, as zeros, and filled in while its weights are written."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.table = self.vector = 0  # distances from the end of the flatbuffer

    def Pack(self, builder: Any) -> int:
        if not self.table:
            zero_points = builder.CreateNumpyVector(np.zeros(self.rows, np.int64))
            self.vector = builder.CreateNumpyVector(np.zeros(self.rows, np.float32))
            schema.QuantizationParametersStart(builder)
            schema.QuantizationParametersAddScale(builder, self.vector)
            schema.QuantizationParametersAddZeroPoint(builder, zero_points)
            self.table = schema.QuantizationParametersEnd(builder)
        return self.table


class _Appended(schema.BufferT):  # type: ignore[misc]
    """A buffer whose data follows the flatbuffer. Its offset is filled in once the flatbuffer's size is known."""

    def Pack(self, builder: Any) -> int:
        schema.BufferStart(builder)
        schema.BufferAddOffset(builder, 1)  # a field that holds its default, 0, would be left out
        self.offset_field = builder.Offset()  # the distance from the end of the flatbuffer
        schema.BufferAddSize(builder, self.size)
        return int(schema.BufferEnd(builder))

    def place(self, header: bytearray, end: int) -> tuple[int, int]:
        """Put the data after `end`, and say so in the packed flatbuffer. Returns where it starts and ends."""
        offset = end + -end % ALIGNMENT
        struct.pack_into("<Q", header, len(header) - self.offset_field, offset)
        return offset, offset + self.size


@dataclass
class _Stored:
    matrix: Matrix
    data: int  # buffer indices
    block_scales: int | None = None
    row_scales: _RowScales | None = None


@dataclass
class ModelFile:
    """Collects subgraphs, constants and weights, and writes them as one file."""

    subgraphs: list[Any] = field(default_factory=list)
    _signatures: list[Any] = field(default_factory=list)
    _buffers: list[Any] = field(default_factory=lambda: [schema.BufferT()])  # buffer 0 is empty by convention
    _constants: dict[bytes, int] = field(default_factory=dict)
    _matrices: dict[str, _Stored] = field(default_factory=dict)
    _codes: list[Any] = field(default_factory=list)
    _operators: dict[tuple[int, int], int] = field(default_factory=dict)  # the index of each code and version
    _read: dict[int, memoryview] = field(default_factory=dict)  # the weights of a file that was read, by buffer

    @classmethod
    def read(cls, content: memoryview) -> Self:
        """Open a file to change its graphs. `pieces` gives the new file, with the weights as views of `content`."""
        model = schema.ModelT.InitFromPackedBuf(content)
        file = cls(model.subgraphs, model.signatureDefs, model.buffers, _codes=model.operatorCodes)
        for index, buffer in enumerate(model.buffers):
            if buffer.offset > 1:
                file._read[index] = content[buffer.offset : buffer.offset + buffer.size]
            elif buffer.data is not None and len(buffer.data) > MAX_INLINE_BYTES:
                file._read[index] = buffer.data.data
        for index, data in file._read.items():
            file._buffers[index] = _Appended(size=len(data))
        return file

    def is_a(self, operator: Any, name: str) -> bool:
        code = self._codes[operator.opcodeIndex]
        return bool(max(code.builtinCode, code.deprecatedBuiltinCode) == getattr(schema.BuiltinOperator, name))

    def add_subgraph(self, name: str) -> int:
        self.subgraphs.append(schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name))
        return len(self.subgraphs) - 1

    def add_tensor(self, subgraph: int, shape: Sequence[int], dtype: str, **fields: Any) -> int:
        tensors = self.subgraphs[subgraph].tensors
        if any(size < 0 for size in shape):
            fields["shapeSignature"] = [max(size, -1) for size in shape]
        tensors.append(
            schema.TensorT(shape=np.abs(np.array(shape, np.int32)), type=_TYPES[dtype], hasRank=True, **fields)
        )
        return len(tensors) - 1

    def set_unit_scale(self, subgraph: int, tensor: int) -> None:
        """Give an int8 tensor the scale 1, so that dequantizing it only converts its type."""
        unit = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
        self.subgraphs[subgraph].tensors[tensor].quantization = unit

    def add_constant(self, subgraph: int, value: NDArray[Any]) -> int:
        content = value.tobytes()
        if content not in self._constants:
            self._constants[content] = self._add_buffer(schema.BufferT(np.frombuffer(content, np.uint8)))
        return self.add_tensor(subgraph, value.shape, value.dtype.name, buffer=self._constants[content])

    def add_matrix(self, subgraph: int, matrix: Matrix) -> int:
        blocks = matrix.columns // BLOCK
        if matrix.name not in self._matrices:
            stored = self._matrices[matrix.name] = _Stored(matrix, self._add_buffer(_Appended(size=matrix.data_bytes)))
            if matrix.format in ROW_FORMATS:
                stored.row_scales = _RowScales(matrix.rows)
            elif matrix.format == "int4":
                stored.block_scales = self._add_buffer(_Appended(size=matrix.rows * blocks * 2))
        stored = self._matrices[matrix.name]
        quantization = stored.row_scales
        if stored.block_scales is not None:
            scales = self.add_tensor(subgraph, (matrix.rows, blocks), "float16", buffer=stored.block_scales)
            quantization = schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=BLOCK),
            )
        fields = {"name": matrix.name, "buffer": stored.data, "quantization": quantization}
        return self.add_tensor(subgraph, (matrix.rows, matrix.columns), STORED_AS[matrix.format], **fields)

    def add_operator(
        self, subgraph: int, name: str, version: int, inputs: list[int], outputs: list[int], options: Any
    ) -> None:
        code = getattr(schema.BuiltinOperator, name)
        if (index := self._operators.setdefault((code, version), len(self._codes))) == len(self._codes):
            older = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            self._codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=older, builtinCode=code, version=version))
        operator = schema.OperatorT(opcodeIndex=index, inputs=inputs, outputs=outputs)
        if options is not None:
            kind = type(options).__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions, kind):
                operator.builtinOptions, operator.builtinOptionsType = options, getattr(schema.BuiltinOptions, kind)
            else:
                operator.builtinOptions2, operator.builtinOptions2Type = options, getattr(schema.BuiltinOptions2, kind)
        self.subgraphs[subgraph].operators.append(operator)

    def add_signature(self, key: str, subgraph: int, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        ends = [[schema.TensorMapT(name, index) for name, index in end.items()] for end in (inputs, outputs)]
        self._signatures.append(schema.SignatureDefT(*ends, signatureKey=key, subgraphIndex=subgraph))

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers)

    def write(self, file: BinaryIO, advance: Advance) -> None:
        """Write the file, holding one slice of one matrix at a time. Reports the bytes of weights written."""
        header = self._pack()
        end = len(header)

        def place(buffer: int) -> int:
            nonlocal end
            offset, end = self._buffers[buffer].place(header, end)
            return int(offset)

        def put(values: NDArray[Any], offset: int) -> int:
            file.seek(offset)
            file.write(np.ascontiguousarray(values).data)
            advance(values.nbytes)
            return offset + values.nbytes

        for stored in self._matrices.values():
            data_at = place(stored.data)
            if stored.block_scales is not None:
                scales_at = place(stored.block_scales)
            elif stored.row_scales is not None:
                scales_at = len(header) - stored.row_scales.vector + 4  # past the vector's length
            for piece in stored.matrix.slices():
                data_at = put(piece.data, data_at)
                if piece.scales is not None and stored.block_scales is not None:
                    scales_at = put(piece.scales, scales_at)
                elif piece.scales is not None:
                    header[scales_at : scales_at + piece.scales.nbytes] = piece.scales.tobytes()
                    scales_at += piece.scales.nbytes
        # XNNPACK's kernels may read a little past the end of a tensor.
        file.seek(end)
        file.write(bytes(ALIGNMENT))
        file.seek(0)
        file.write(header)

    def pieces(self) -> list[memoryview]:
        """The bytes of a file that was read, as it is now."""
        header = self._pack()
        pieces, end = [memoryview(header)], len(header)
        for index, data in self._read.items():
            offset, after = self._buffers[index].place(header, end)
            pieces += [memoryview(bytes(offset - end)), data]
            end = after
        return [*pieces, memoryview(bytes(ALIGNMENT))]

    def _add_buffer(self, buffer: Any) -> int:
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def _pack(self) -> bytearray:
        model = schema.ModelT(
            version=SCHEMA_VERSION,
            description="mobilize",
            operatorCodes=self._codes,
            subgraphs=self.subgraphs,
            buffers=self._buffers,
            signatureDefs=self._signatures,
        )
        builder = _Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytearray(builder.Output())
