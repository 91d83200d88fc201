"""Building one LiteRT subgraph from operators.

A size of -N, with N above 1, is dynamic: it is set while the graph runs, and is at most N. LiteRT plans the graph again
only in a run where such a size has changed. Only the outermost graph may set one: a branch that did so would copy all
its outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, zip_longest
from types import EllipsisType
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from numpy.typing import ArrayLike

from mobilize.export.arrays import Floats
from mobilize.export.litert.flatbuffer import STORED_AS, ModelFile
from mobilize.export.litert.matrix import INTEGER_FORMATS, Matrix

Dims = tuple[int, ...]
Inputs = Sequence["Tensor | None"]
Types = Sequence[tuple[Dims, str]]  # the shapes and types of some tensors


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    index: int
    shape: Dims
    dtype: str
    outer: Tensor | None = None  # in a branch, the tensor of the graph around it that this input stands for

    __array_ufunc__ = None  # an array on the left of an operator leaves the work to the tensor

    @property
    def outermost(self) -> Tensor:
        return self.outer.outermost if self.outer else self

    def __add__(self, other: Tensor | ArrayLike) -> Tensor:
        return self.graph.binary("ADD", self, other, schema.AddOptionsT())

    def __sub__(self, other: Tensor | ArrayLike) -> Tensor:
        return self.graph.binary("SUB", self, other, schema.SubOptionsT())

    def __rsub__(self, other: ArrayLike) -> Tensor:
        return self * -1 + other

    def __mul__(self, other: Tensor | ArrayLike) -> Tensor:
        return self.graph.binary("MUL", self, other, schema.MulOptionsT())

    def __truediv__(self, other: Tensor | ArrayLike) -> Tensor:
        return self.graph.binary("DIV", self, other, schema.DivOptionsT())

    def __floordiv__(self, other: int) -> Tensor:
        return self.graph.binary("FLOOR_DIV", self, other)

    def __mod__(self, other: int) -> Tensor:
        return self.graph.binary("FLOOR_MOD", self, other)

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> Tensor:
        """A range of the last axis."""
        start, end, _ = index[1].indices(self.shape[-1])
        return self.narrow(len(self.shape) - 1, start, end - start)

    def maximum(self, other: Tensor | ArrayLike) -> Tensor:
        return self.graph.binary("MAXIMUM", self, other)

    def clip(self, low: float | None = None, high: Tensor | float | None = None) -> Tensor:
        x = self if low is None else self.maximum(low)
        return x if high is None else self.graph.binary("MINIMUM", x, high)

    def __lt__(self, other: Tensor | ArrayLike) -> Tensor:
        return self.graph.binary("LESS", self, other, dtype="bool")

    def equals(self, other: Tensor | ArrayLike) -> Tensor:
        """1 where two whole numbers are equal, and otherwise 0."""
        return 1 - self.graph.unary("ABS", self - other).clip(high=1)

    def reshape(self, *shape: int) -> Tensor:
        shape = tuple(math.prod(self.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        return self.graph.op("RESHAPE", [self, self.graph.sizes(shape)], shape)

    def transpose(self, *axes: int) -> Tensor:
        shape = tuple(self.shape[axis] for axis in axes)
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(*shape)
        return self.graph.op("TRANSPOSE", [self, self.graph.constant(axes, "int32")], shape)

    def narrow(self, axis: int, start: Tensor | int, size: int) -> Tensor:
        """`size` entries along one axis. `start` may be an int32 tensor of shape [1]."""
        return self.window({axis: (start, size)})

    def window(self, spans: Mapping[int, tuple[Tensor | int, int]]) -> Tensor:
        """Narrow several axes, each to its start and size, in one copy."""
        shape = tuple(spans[axis][1] if axis in spans else size for axis, size in enumerate(self.shape))
        if shape == self.shape:
            return self
        corner = self.graph.corner(len(shape), {axis: start for axis, (start, _) in spans.items()})
        if min(shape) > 0:
            return self.graph.op("SLICE", [self, corner, self.graph.sizes(shape)], shape)
        # With a dynamic size, LiteRT takes a SLICE to set that size anew. The starts must be constants here.
        ends = self.graph.corner(len(shape), {axis: start + size for axis, (start, size) in spans.items()})
        whole = sum(1 << axis for axis in range(len(shape)) if axis not in spans)
        options = schema.StridedSliceOptionsT(beginMask=whole, endMask=whole)
        return self.graph.op("STRIDED_SLICE", [self, corner, ends, self.graph.sizes((1,) * len(shape))], shape, options)

    def padded(self, size: int) -> Tensor:
        """Fill the last axis up to `size` with zeros."""
        if size == self.shape[-1]:
            return self
        margins = [(0, 0)] * (len(self.shape) - 1) + [(0, size - self.shape[-1])]
        return self.graph.op("PAD", [self, self.graph.constant(margins, "int32")], (*self.shape[:-1], size))

    def rotate_groups(self, rotation: Floats) -> Tensor:
        """Multiply each group of channels along the last axis by a square matrix."""
        if len(rotation) == 1:
            return self
        return self.graph.fully_connected(self.reshape(1, -1, len(rotation)), rotation).reshape(*self.shape)

    def cast(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else self.graph.op("CAST", [self], self.shape, dtype=dtype)

    def untouched(self) -> Tensor:
        """The same values as a new tensor. LiteRT copies an input that a graph returns, even onto itself."""
        return self.graph.op("BITCAST", [self], self.shape)

    def widen(self) -> Tensor:
        """Convert to float32. XNNPACK takes over a conversion from int8 only if it is a DEQUANTIZE."""
        if self.dtype != "int8":
            return self.cast("float32")
        self.graph.model.set_unit_scale(self.graph.index, self.index)
        return self.graph.op("DEQUANTIZE", [self], self.shape, dtype="float32", version=2)


def _replace(shape: Dims, axis: int, size: int) -> Dims:
    return tuple(size if index == axis % len(shape) else old for index, old in enumerate(shape))


def _broadcast(a: Dims, b: Dims) -> Dims:
    return tuple(max(pair, key=abs) for pair in zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]


class Graph:
    def __init__(self, model: ModelFile, name: str, outer: Graph | None = None, index: int | None = None) -> None:
        """A branch has an `outer` graph, and can use that graph's tensors. With `index`, add to that subgraph."""
        self.model, self.name, self.outer = model, name, outer
        self.index = model.add_subgraph(name) if index is None else index
        self.inputs: dict[str, Tensor] = {}
        self.outputs: Sequence[Tensor] = ()
        self._known: dict[object, Tensor] = {}
        self._bodies: dict[object, Graph] = {}

    @property
    def outermost(self) -> Graph:
        return self.outer.outermost if self.outer else self

    def take(self, tensor: Tensor) -> Tensor:
        """A tensor of this graph or of one around it, as a tensor of this graph."""
        if tensor.graph is self:
            return tensor
        assert self.outer, f"{self.name} can't use a tensor of {tensor.graph.name}"
        if (outer := self.outer.take(tensor)) not in self._known:
            self._known[outer] = self.input(str(len(self.inputs)), outer.shape, outer.dtype, outer)
        return self._known[outer]

    def count_to(self, count: Tensor, most: int) -> Tensor:
        """0, 1, 2 and so on, with the dynamic size `count`, which is a tensor of the outermost graph."""
        g = self.outermost
        numbers = g.constant(range(most), "int32")
        return self.take(g.op("SLICE", [numbers, g.constant([0], "int32"), count], (-most,)) if most > 1 else numbers)

    def input(self, name: str, shape: Dims, dtype: str = "float32", outer: Tensor | None = None) -> Tensor:
        index = self.model.add_tensor(self.index, shape, dtype, name=f"{self.name}_{name}")
        self.model.subgraphs[self.index].inputs.append(index)
        self.inputs[name] = Tensor(self, index, shape, dtype, outer)
        return self.inputs[name]

    def subgraph(self, name: str, like: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
        """Start a graph for an operator of this one to call. Returns it, and its inputs, which are typed as `like`."""
        g = Graph(self.model, f"{self.name}_{name}")
        return g, [g.input(str(index), tensor.shape, tensor.dtype) for index, tensor in enumerate(like)]

    def returns(self, *outputs: Tensor) -> Graph:
        self.outputs = outputs
        self.model.subgraphs[self.index].outputs = [tensor.index for tensor in outputs]
        return self

    def publish(self, outputs: dict[str, Tensor]) -> None:
        """End the graph, and make it a signature of the model."""
        self.returns(*outputs.values())
        for name, tensor in outputs.items():
            self.model.subgraphs[self.index].tensors[tensor.index].name = f"{self.name}_{name}_output"
        ends = ({name: tensor.index for name, tensor in end.items()} for end in (self.inputs, outputs))
        self.model.add_signature(self.name, self.index, *ends)

    def constant(self, value: ArrayLike, dtype: str = "float32") -> Tensor:
        array = np.asarray(value, dtype)
        key = (array.tobytes(), array.shape, dtype)
        if key not in self._known:
            self._known[key] = Tensor(self, self.model.add_constant(self.index, array), array.shape, dtype)
        return self._known[key]

    def sizes(self, shape: Dims) -> Tensor:
        return self.constant([max(size, -1) for size in shape], "int32")

    def matrix(self, matrix: Matrix) -> Tensor:
        if matrix.name not in self._known:
            self._known[matrix.name] = self._new_matrix(matrix)
        return self._known[matrix.name]

    def _new_matrix(self, matrix: Matrix) -> Tensor:
        index = self.model.add_matrix(self.index, matrix)
        return Tensor(self, index, (matrix.rows, matrix.columns), STORED_AS[matrix.format])

    def op(
        self, name: str, inputs: Inputs, shape: Dims, options: Any = None, dtype: str | None = None, version: int = 1
    ) -> Tensor:
        """Add an operator with one output, by default of its first input's type."""
        dtype = dtype or next(tensor.dtype for tensor in inputs if tensor is not None)
        return self._op(name, inputs, [(shape, dtype)], options, version)[0]

    def _op(self, name: str, inputs: Inputs, outputs: Types, options: Any, version: int = 1) -> list[Tensor]:
        results = [Tensor(self, self.model.add_tensor(self.index, *output), *output) for output in outputs]
        indices = [-1 if tensor is None else self.take(tensor).index for tensor in inputs]
        self.model.add_operator(self.index, name, version, indices, [tensor.index for tensor in results], options)
        return results

    def unary(self, name: str, x: Tensor) -> Tensor:
        return self.op(name, [x], x.shape)

    def binary(
        self, name: str, a: Tensor, b: Tensor | ArrayLike, options: Any = None, dtype: str | None = None
    ) -> Tensor:
        other = b if isinstance(b, Tensor) else self.constant(b, a.dtype)
        return self.op(name, [a, other], _broadcast(a.shape, other.shape), options, dtype)

    def reduce(self, name: str, x: Tensor, axis: int = -1) -> Tensor:
        """MEAN, SUM or REDUCE_MAX over one axis, which is kept."""
        if x.shape[axis] == 1:
            return x
        axes = self.constant([axis % len(x.shape)], "int32")
        return self.op(name, [x, axes], _replace(x.shape, axis, 1), schema.ReducerOptionsT(keepDims=True))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = _replace(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("CONCATENATION", parts, shape, schema.ConcatenationOptionsT(axis=axis % len(shape)))

    def corner(self, rank: int, starts: Mapping[int, Tensor | int]) -> Tensor:
        """The index that has `starts` along their axes and 0 along the others."""
        key = tuple(starts.get(axis, 0) for axis in range(rank))
        if len(fixed := [start for start in key if isinstance(start, int)]) == rank:
            return self.constant(fixed, "int32")
        if key not in self._known:
            parts = [self.constant(start, "int32") if isinstance(start, int) else start.reshape() for start in key]
            self._known[key] = self.op("PACK", parts, (rank,), schema.PackOptionsT(valuesCount=rank))
        return self._known[key]

    def update(self, x: Tensor, values: Tensor, starts: Mapping[int, Tensor | int]) -> Tensor:
        """`x` with `values` written at `starts` along their axes."""
        return self.op("DYNAMIC_UPDATE_SLICE", [x, values, self.corner(len(x.shape), starts)], x.shape)

    def matmul(self, a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
        """a @ b, or a @ b.T, over the last two axes. Both must be floats: with an int8 b, XNNPACK returns zeros."""
        shape = (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2 if transposed else -1])
        return self.op("BATCH_MATMUL", [a, b], shape, schema.BatchMatMulOptionsT(adjY=transposed))

    def softmax(self, x: Tensor) -> Tensor:
        return self.op("SOFTMAX", [x], x.shape, schema.SoftmaxOptionsT(beta=1.0))

    def silu(self, x: Tensor) -> Tensor:
        return x * self.unary("LOGISTIC", x)

    def gelu(self, x: Tensor) -> Tensor:
        """GELU, in its approximation by tanh."""
        return self.op("GELU", [x], x.shape, schema.GeluOptionsT(approximate=True))

    def fully_connected(self, x: Tensor, matrix: Matrix | Tensor | Floats) -> Tensor:
        """x @ matrix.T. With integer weights, the CPU rounds each row of x to int8 first."""
        weights = self.matrix(matrix) if isinstance(matrix, Matrix) else matrix
        weights = weights if isinstance(weights, Tensor) else self.constant(weights)
        if weights.dtype == "float16":
            weights = self.op("DEQUANTIZE", [weights], weights.shape, dtype="float32", version=3)
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        return self.op("FULLY_CONNECTED", [x, weights, None], (*x.shape[:-1], weights.shape[0]), options, version=5)

    def gather(self, table: Tensor, ids: Tensor, axis: int = 0) -> Tensor:
        shape = (*table.shape[:axis], *ids.shape, *table.shape[axis + 1 :])
        return self.op("GATHER", [table, ids], shape, schema.GatherOptionsT(axis=axis))

    def top(self, x: Tensor, count: int) -> list[Tensor]:
        """The largest values along the last axis, and their indices."""
        shape = _replace(x.shape, -1, count)
        return self._op("TOPK_V2", [x, self.constant(count, "int32")], [(shape, x.dtype), (shape, "int32")], None)

    def lookup(self, ids: Tensor, matrix: Matrix) -> Tensor:
        """The rows of a matrix, as float32."""
        if matrix.format not in INTEGER_FORMATS:  # the GPU backend aborts on an EMBEDDING_LOOKUP of floats
            # The table gets its own tensor. If a tied head shared the tensor, LiteRT-LM would misread float16 rows.
            return self.gather(self._new_matrix(matrix), ids).cast("float32")
        return self.op("EMBEDDING_LOOKUP", [ids, self.matrix(matrix)], (*ids.shape, matrix.columns), dtype="float32")

    def composite(
        self,
        name: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[Tensor],
        spelled_out: Callable[..., Sequence[Tensor]],
        variant: Hashable = None,
    ) -> list[Tensor]:
        """Add a named operator. A backend that doesn't know the name runs the operators that `spelled_out` writes.

        Those are written once for all calls with the same name, attributes, types and `variant`.
        """
        packed = bytes(flexbuffers.Dumps(dict(attributes)))
        if (key := (name, packed, *((x.shape, x.dtype) for x in inputs), variant)) not in self._bodies:
            body, own = self.subgraph(name, inputs)
            self._bodies[key] = body.returns(*spelled_out(*own))
        body = self._bodies[key]
        options = schema.StableHLOCompositeOptionsT(
            name=name, decompositionSubgraphIndex=body.index, compositeAttributes=np.frombuffer(packed, np.uint8)
        )
        return self._op("STABLEHLO_COMPOSITE", inputs, [(x.shape, x.dtype) for x in body.outputs], options)

    def branches(self, name: str) -> tuple[Graph, Graph]:
        """Start the two graphs for `branch`."""
        return Graph(self.model, f"{self.name}_{name}", self), Graph(self.model, f"{self.name}_not_{name}", self)

    def branch(self, condition: Tensor, then: Graph, otherwise: Graph) -> list[Tensor]:
        """Run `then` if `condition` is 1, or `otherwise` if it is 0, and return that graph's outputs."""
        inputs = list(dict.fromkeys(x.outer for g in (then, otherwise) for x in g.inputs.values() if x.outer))
        for g in (then, otherwise):
            self.model.subgraphs[g.index].inputs = [g.take(tensor).index for tensor in inputs]
        return self.choose(self.constant([0], condition.dtype) < condition, then, otherwise, inputs)

    def choose(self, condition: Tensor, then: Graph, otherwise: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run one of two subgraphs on `inputs`, by a boolean. Other operators may call the same subgraphs."""
        options = schema.IfOptionsT(thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
        return self._op("IF", [condition, *inputs], [(x.shape, x.dtype) for x in then.outputs], options)

    def loop(self, condition: Graph, body: Graph, state: Sequence[Tensor]) -> list[Tensor]:
        """Replace `state` by body(state) while condition(state) holds. Returns the tensors that the body changes.

        The unchanged outputs are declared empty. LiteRT never writes them, but would keep room for their declared size.
        """
        options = schema.WhileOptionsT(condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
        changed = [after is not before for before, after in zip(body.inputs.values(), body.outputs, strict=True)]
        types = [(x.shape if changes else (0,), x.dtype) for x, changes in zip(state, changed, strict=True)]
        return list(compress(self._op("WHILE", state, types, options), changed))
