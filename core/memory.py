"""What a model of a given shape costs on a phone, by arithmetic alone. `benchmarks/prediction.py` tests it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mobilize.shape import Shape

Precision = Literal["f32", "f16", "int8"]

APP_RAM_SHARE = 0.5  # Android ends apps long before RAM is full

# Measured with LiteRT-LM 0.18.1 on a Linux host.
RUNTIME_BYTES = 68_000_000  # its code and heap, with a model of no size
TOKENIZER_RAM_BYTES = 900  # for each word of the vocabulary
TOKENIZER_FILE_BYTES = 10
LOOKED_UP_BYTES = 20_000_000  # the pages of the embedding that a chat touches
GRAPH_FILE_BYTES = 22_000  # for each layer
HEADER_FILE_BYTES = 80_000


@dataclass(frozen=True)
class Footprint:
    bundle_bytes: int
    kv_bytes: int  # of a full context
    peak_bytes: int  # resident, with a warm weight cache
    disk_bytes: int  # the bundle, and the weight cache that the first load writes
    read_bytes: int  # of weights, for each token that is decoded
    head_bytes: int  # the output head's part of that


def kv_bytes_per_token(shape: Shape, kv: Precision) -> int:
    vector = {"f32": 4 * shape.head_dim, "f16": 2 * shape.head_dim, "int8": shape.head_dim + 1}[kv]
    return 2 * shape.layers * shape.kv_heads * vector


def footprint(
    shape: Shape, stored: Mapping[str, int], *, context: int, slots: int, prefill: int, kv: Precision, gpu: bool
) -> Footprint:
    """`stored` has the bytes of each matrix with its scales, and `prefill` the longest prefill in tokens."""
    sizes, table = shape.tensors(), "model.embed_tokens.weight"
    head = table if shape.tied else "lm_head.weight"
    multiplied = [name for name in stored if name != table or shape.tied]
    # The CPU widens 16-bit weights to float32, and keeps both.
    halves = [name for name in multiplied if not gpu and stored[name] == 2 * math.prod(sizes[name])]
    read = {name: stored[name] * (2 if name in halves else 1) for name in multiplied}

    vectors = 4 * sum(size[0] for size in sizes.values() if len(size) == 1)
    zero_points = 8 * sum({sizes[name][0] for name in stored if stored[name] == sizes[name][0] * (sizes[name][1] + 4)})
    graph = GRAPH_FILE_BYTES * shape.layers + vectors + zero_points
    bundle = sum(stored.values()) + graph + TOKENIZER_FILE_BYTES * shape.vocabulary + HEADER_FILE_BYTES

    cache, mask = kv_bytes_per_token(shape, kv) * slots, 4 * prefill * slots
    peak = RUNTIME_BYTES + TOKENIZER_RAM_BYTES * shape.vocabulary + cache + mask
    if gpu:  # it holds every weight, a second cache to write to, and a prefill's scores before and after the softmax
        peak += sum(stored.values()) + cache + 2 * shape.heads * mask
    else:
        peak += sum(read.values()) + sum(stored[name] for name in halves) + min(stored[table], LOOKED_UP_BYTES)
    return Footprint(
        bundle_bytes=bundle,
        kv_bytes=kv_bytes_per_token(shape, kv) * context,
        peak_bytes=peak,
        disk_bytes=bundle + sum(read.values()),
        read_bytes=sum(read.values()),
        head_bytes=read[head],
    )
