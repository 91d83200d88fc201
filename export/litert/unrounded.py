"""Products with integer weights, without the CPU's rounding of their input to int8.

No option of LiteRT turns that off. XNNPACK's flag against it leaves the product to a kernel that rounds more coarsely.
"""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph, Tensor
from mobilize.export.litert.matrix import Matrix


def unrounded_product(x: Tensor, matrix: Matrix | Tensor) -> Tensor:
    """x @ matrix.T, where the error of the CPU's rounding of `x` to 256 levels is multiplied too, as a second row."""
    g = x.graph
    span = g.reduce("REDUCE_MAX", x).clip(0) + g.reduce("REDUCE_MAX", x * -1).clip(0)
    step = (span * (1 / 255)).clip(1e-20)
    rounded = g.unary("ROUND", x / step) * step
    return g.reduce("SUM", g.fully_connected(g.concat([rounded, x - rounded], 0), matrix), 0)


def as_on_a_gpu(content: memoryview) -> list[memoryview]:
    """The pieces of a .tflite file that computes on the CPU what the given one computes on a GPU in float32."""
    model = ModelFile.read(content)
    for index, subgraph in enumerate(model.subgraphs):
        g = Graph(model, "", index=index)
        operators, subgraph.operators = subgraph.operators or [], []
        for operator in operators:
            if model.is_a(operator, "FULLY_CONNECTED") and _rounds(operator, subgraph.tensors):
                _spell_out(g, operator)
                subgraph.operators[-1].outputs = operator.outputs
            else:
                subgraph.operators.append(operator)
    return model.pieces()


def _rounds(product: Any, tensors: list[Any]) -> bool:
    x, weights = (tensors[index].type for index in product.inputs[:2])
    fused = product.builtinOptions and product.builtinOptions.fusedActivationFunction
    return x == schema.TensorType.FLOAT32 and weights in (schema.TensorType.INT8, schema.TensorType.INT4) and not fused


def _spell_out(g: Graph, product: Any) -> None:
    tensors = g.model.subgraphs[g.index].tensors
    y, x, weights, *bias = (
        Tensor(g, int(index), tuple(map(int, tensors[index].shape)), "float32")
        for index in (*product.outputs, *product.inputs)
        if index >= 0
    )
    result = unrounded_product(x.reshape(1, -1, weights.shape[1]), weights)
    sum(bias, result).reshape(*y.shape)
