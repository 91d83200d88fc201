"""Spending bytes on the matrices that need them most."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mobilize.bundle import BACKENDS
from mobilize.export import transformer
from mobilize.export.chat_format import ChatFormat
from mobilize.export.quantize import Floats, Format, Matrix, hadamard, stored_bytes
from mobilize.shape import Shape

MARGIN_BYTES = 200_000  # for the manifest, the runtime's metadata, and the padding of each section


def weight_bytes(shape: Shape, formats: Mapping[str, Format]) -> int:
    sizes = shape.tensors()
    return sum(stored_bytes(sizes[name][0], sizes[name][1], format) for name, format in formats.items())


def upgrades(shape: Shape, formats: Mapping[str, Format], costs: Mapping[str, float], spare: int) -> list[str]:
    """The int4 matrices to store in int8: those that remove the most KLD for each byte, until `spare` is spent."""
    sizes, chosen = shape.tensors(), []
    extra = {
        name: stored_bytes(sizes[name][0], sizes[name][1], "int8")
        - stored_bytes(sizes[name][0], sizes[name][1], "int4")
        for name in costs
        if formats[name] == "int4"
    }
    for name in sorted(extra, key=lambda name: (-costs[name] / extra[name], name)):
        if extra[name] <= spare:
            spare -= extra[name]
            chosen.append(name)
    return [name for name in formats if name in chosen]


def bundle_bytes(shape: Shape, formats: Mapping[str, Format], chat: ChatFormat) -> int:
    """A bound on a calibrated bundle's size. It holds for any cap and backend, so all of them share their weights."""
    graphs = (transformer.build(shape, _Outline(shape, formats), backend, 8192) for backend in BACKENDS)
    zero_points = 8 * sum({rows for rows, _ in shape.projections().values()})  # come with the first int8 of a height
    texts = len(zlib.compress(chat.tokenizer)) + 3 * len(chat.source_template)
    return max(graph.size() for graph in graphs) + zero_points + texts + MARGIN_BYTES


@dataclass(frozen=True)
class _Outline:
    """Weights of the right sizes, with every vector that calibration may add. No two are equal, or they'd be shared."""

    shape: Shape
    formats: Mapping[str, Format]

    def matrix(self, name: str) -> Matrix:
        rows, columns = self._sizes[name]
        return Matrix(name, rows, columns, self.formats[name], lambda: iter(()))

    def vector(self, name: str) -> Floats | None:
        module, _, kind = name.rpartition(".")
        size = self._sizes[name] if name in self._sizes else self._sizes[f"{module}.weight"][1:]
        if kind.endswith("rotation"):
            return hadamard(size[0])
        scaled = kind == "output_scale" or (kind == "input_scale" and module.endswith(("o_proj", "down_proj")))
        return np.full(size, zlib.crc32(name.encode()), np.float32) if scaled or name in self._sizes else None

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return self.shape.tensors()
