"""Rounding each weight to the nearest value of a format."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mobilize.errors import BadInputError
from mobilize.export.arrays import Floats
from mobilize.export.litert.matrix import BLOCK, Format, Packed

# XNNPACK refuses a scale that is zero or subnormal. A row that needs a smaller one holds nothing that matters.
MIN_ROW_SCALE = np.float32(1e-20)
MIN_BLOCK_SCALE = np.float32(2.0**-24)  # the least float16; it is normal once widened to bfloat16
# The step that rounds normally distributed weights to 16 levels with the least error, over their root mean square.
BEST_STEP = 0.34


def round_rows(rows: Floats, format: Format, name: str) -> Packed:
    """Round each weight to the nearest value that the format holds. May overwrite `rows`."""
    if format == "int8":
        scales = np.maximum(np.maximum(rows.max(axis=1), -rows.min(axis=1)) / np.float32(127), MIN_ROW_SCALE)
        rows /= scales[:, None]
        return Packed(np.rint(rows, out=rows).astype(np.int8), scales)
    if format == "int4-row":
        scales = int4_row_scales(rows)
        rows /= scales[:, None]
        return Packed(pack_nibbles(np.rint(rows, out=rows).clip(-8, 7).astype(np.int8)), scales)
    if format == "fp32":
        return Packed(rows)
    if (largest := max(rows.max(), -rows.min())) > np.finfo(np.float16).max:
        raise BadInputError(f"{name} holds {largest:g}, which is too large for {format}. Export with --quant int8.")
    if format == "fp16":
        return Packed(rows.astype(np.float16))
    blocks = rows.reshape(len(rows), -1, BLOCK)
    scales = block_scales(np.maximum(blocks.max(axis=2) / 7.5, blocks.min(axis=2) / -8))
    blocks /= scales[..., None]
    return Packed(pack_nibbles(np.rint(rows, out=rows).clip(-8, 7).astype(np.int8)), scales)


def int4_row_scales(rows: Floats) -> Floats:
    """Choose scales that clip a row's few largest weights, by up to a third, to give the others finer steps."""
    unclipped = np.maximum(np.abs(rows).max(axis=1) / np.float32(7.5), MIN_ROW_SCALE)
    rms = np.sqrt(np.square(rows / unclipped[:, None]).mean(axis=1))
    # Rounded, so that the order in which a processor adds doesn't reach the bundle.
    return np.asarray(unclipped * (BEST_STEP * rms).clip(2 / 3, 1).astype(np.float16))


def block_scales(wanted: Floats) -> NDArray[np.float16]:
    """The nearest scales that survive both the file's float16 and the CPU kernel's bfloat16."""
    return np.maximum(wanted, MIN_BLOCK_SCALE).astype(ml_dtypes.bfloat16).astype(np.float16)


def pack_nibbles(values: NDArray[np.int8]) -> NDArray[np.uint8]:
    nibbles = values.view(np.uint8) & 0xF
    return np.asarray(nibbles[:, 0::2] | (nibbles[:, 1::2] << 4), np.uint8)
