"""What a model costs on a phone, by arithmetic alone. `benchmarks/prediction.py` tests it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.matrix import INTEGER_FORMATS, ROW_FORMATS, Format, stored_bytes
from mobilize.export.model.forms import Form
from mobilize.export.weights.budget import weight_bytes

# Measured with LiteRT-LM 0.18.1 on a Linux host.
RUNTIME_BYTES = 88_000_000  # its code and heap, with a model of no size
TOKENIZER_RAM_BYTES = 900  # for each word of the vocabulary
TOKENIZER_FILE_BYTES = 10
GRAPH_FILE_BYTES = 19_500  # for each layer
ROTATING_FILE_BYTES, VERIFYING_FILE_BYTES = 9_000, 14_000  # what those add for each layer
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


def bundle_bytes(shape: Shape, formats: Mapping[str, Format], form: Form, text_bytes: int | None = None) -> int:
    """`text_bytes` is the size of the tokenizer and the templates. Without it, that is estimated."""
    vectors = 4 * sum(math.prod(size) for size in shape.tensors.values() if len(size) != 2)
    zero_points = 8 * sum({m.rows for name, m in shape.matrices.items() if formats[name] in ROW_FORMATS})
    graph = (GRAPH_FILE_BYTES + VERIFYING_FILE_BYTES * form.drafts) * shape.layers
    if INTEGER_FORMATS & {*formats.values()}:  # a basis needs a vector of its own unless a norm's gain can hold it
        bases = sum(4 * projection.linears[0].columns for projection in shape.projections if not projection.norm)
        graph += ROTATING_FILE_BYTES * shape.layers + HADAMARD_FILE_BYTES + bases
    graph += vectors + zero_points + form.table_bytes(shape)
    texts = text_bytes or TOKENIZER_FILE_BYTES * shape.vocabulary
    return weight_bytes(shape, formats) + graph + texts + HEADER_FILE_BYTES


def most_bundle_bytes(shape: Shape, formats: Mapping[str, Format], form: Form, text_bytes: int) -> int:
    """An upper bound, which allows for other formats' zero points and for either form's operators."""
    zero_points = 8 * sum({matrix.rows for matrix in shape.matrices.values() if formats[matrix.weight] == "int4"})
    margin = zero_points + GRAPH_FILE_BYTES * shape.layers // 2 + MARGIN_BYTES
    return bundle_bytes(shape, formats, form, text_bytes) + margin


def footprint(shape: Shape, formats: Mapping[str, Format], form: Form) -> Footprint:
    stored = {name: stored_bytes(m.rows, m.columns, formats[name]) for name, m in shape.matrices.items()}
    multiplied = [linear.weight for projection in shape.projections for linear in projection.linears]
    read = [stored[name] * (2 if formats[name] == "fp16" and form.widens_fp16 else 1) for name in multiplied]
    bundle, runtime = bundle_bytes(shape, formats, form), RUNTIME_BYTES + TOKENIZER_RAM_BYTES * shape.vocabulary
    return Footprint(
        bundle_bytes=bundle,
        kv_bytes=form.state_bytes(shape, form.context),
        peak_bytes=runtime + form.working_bytes(shape, stored, sum(read)),
        disk_bytes=bundle + sum(read),
        read_bytes=sum(read),
        head_bytes=read[-1],
    )
