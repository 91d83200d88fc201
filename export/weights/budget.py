"""Counting the weights' bytes, and spending spare ones on the matrices that need them most."""

from collections.abc import Mapping

from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.matrix import INT4_FORMATS, Format, stored_bytes


def weight_bytes(shape: Shape, formats: Mapping[str, Format]) -> int:
    return sum(stored_bytes(m.rows, m.columns, formats[name]) for name, m in shape.matrices.items())


def upgrades(shape: Shape, formats: Mapping[str, Format], costs: Mapping[str, float], spare: int) -> dict[str, Format]:
    """The int4 matrices to store in int8: those that remove the most KLD for each byte, until `spare` is spent."""
    matrices = {name: shape.matrices[name] for name in costs if formats[name] in INT4_FORMATS}
    growth = {
        name: stored_bytes(m.rows, m.columns, "int8") - stored_bytes(m.rows, m.columns, formats[name])
        for name, m in matrices.items()
    }
    chosen = dict[str, Format]()
    for name in sorted(growth, key=lambda name: (-costs[name] / growth[name], name)):
        if growth[name] <= spare:
            spare -= growth[name]
            chosen[name] = "int8"
    return chosen
