"""The parts that a bundle's graph is made of, and what they cost on a phone, by arithmetic alone.

`benchmarks/prediction.py` compares these figures with measured ones.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.matrix import INTEGER_FORMATS, ROW_FORMATS, Format, stored_bytes
from mobilize.export.model.forms import Form
from mobilize.export.model.guessing.guesser import Guesser
from mobilize.export.model.head import Head
from mobilize.export.model.signatures import Model
from mobilize.export.weights.budget import weight_bytes
from mobilize.export.weights.stream import Weights

# Measured with LiteRT-LM 0.18.1 on a Linux host.
RUNTIME_BYTES = 88_000_000  # its code and heap, without a model
TOKENIZER_RAM_BYTES = 900  # for each word of the vocabulary
TOKENIZER_FILE_BYTES = 10
GRAPH_FILE_BYTES = 19_500  # for each layer
ROTATING_FILE_BYTES = 9_000  # what a change of basis adds to each layer
HADAMARD_FILE_BYTES = 4 * 128 * 128
HEADER_FILE_BYTES = 80_000
MARGIN_BYTES = 150_000  # for padding and the manifest


@dataclass(frozen=True)
class Footprint:
    bundle_bytes: int
    kv_bytes: int  # of a full context
    peak_bytes: int  # resident, with a warm weight cache
    disk_bytes: int  # the bundle, and the weight cache that the first load writes
    read_bytes: int  # of weights, for each token that is decoded
    head_bytes: int  # the output head's part of that
    gpu_bytes: int  # the part of the peak that a GPU's driver holds


@dataclass(frozen=True)
class Design:
    """All that decides a bundle's graph except the weights, so `plan` has one too."""

    shape: Shape
    form: Form
    head: Head
    guesser: Guesser

    def graph(self, weights: Weights) -> ModelFile:
        return self.guesser.graph(Model(self.shape, weights, self.form, self.head))

    def bundle_bytes(self, formats: Mapping[str, Format], text_bytes: int | None = None) -> int:
        """Predict the file's size. `text_bytes` is that of the tokenizer and the templates, or None to estimate it."""
        shape = self.shape
        vectors = 4 * sum(math.prod(size) for size in shape.tensors.values() if len(size) != 2)
        zero_points = 8 * sum({m.rows for name, m in shape.matrices.items() if formats[name] in ROW_FORMATS})
        graph = GRAPH_FILE_BYTES * shape.layers + self.form.file_bytes(shape) + self.guesser.file_bytes(shape)
        if INTEGER_FORMATS & {*formats.values()}:  # a basis needs a vector of its own unless a norm's gain can hold it
            bases = sum(4 * projection.linears[0].columns for projection in shape.projections if not projection.norm)
            graph += ROTATING_FILE_BYTES * shape.layers + HADAMARD_FILE_BYTES + bases
        texts = text_bytes or TOKENIZER_FILE_BYTES * shape.vocabulary
        return weight_bytes(shape, formats) + vectors + zero_points + graph + texts + HEADER_FILE_BYTES

    def most_bundle_bytes(self, formats: Mapping[str, Format], text_bytes: int) -> int:
        """An upper bound on the file's size. It allows for the zero points of int4 matrices that move to int8."""
        zero_points = 8 * sum({m.rows for name, m in self.shape.matrices.items() if formats[name] == "int4"})
        margin = zero_points + GRAPH_FILE_BYTES * self.shape.layers // 2 + MARGIN_BYTES
        return self.bundle_bytes(formats, text_bytes) + margin

    def footprint(self, formats: Mapping[str, Format]) -> Footprint:
        shape, form = self.shape, self.form
        stored = {name: stored_bytes(m.rows, m.columns, formats[name]) for name, m in shape.matrices.items()}
        read = step_bytes(shape, form, self.head, formats)
        guessing = self.guesser.weight_bytes
        bundle = self.bundle_bytes(formats)
        peak = RUNTIME_BYTES + TOKENIZER_RAM_BYTES * shape.vocabulary + form.working_bytes(shape, stored, read)
        peak += guessing + self.guesser.state_bytes(shape, form)
        state = form.state_bytes(shape, form.context)
        head = self.head.read_bytes(formats, form)
        return Footprint(bundle, state, peak, bundle + read + guessing, read, head, form.gpu_bytes(shape, stored))


def step_bytes(shape: Shape, form: Form, head: Head, formats: Mapping[str, Format]) -> int:
    """The bytes of weights that one step of decoding reads."""
    layers = sum(form.read_bytes(linear, formats[linear.weight]) for linear in shape.block_matrices)
    return layers + head.read_bytes(formats, form)
