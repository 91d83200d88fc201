"""Choosing a basis for every integer matrix from the weights alone.

The scales need the size of each input channel. It is estimated by passing variances through the decoder, as if all
channels were independent.
"""

from collections.abc import Mapping

import numpy as np

from mobilize.export.architecture import decoder
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, Norm, Projection, Shape, ShortConv
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor
from mobilize.export.litert.matrix import INTEGER_FORMATS, Format
from mobilize.export.weights.basis import Basis
from mobilize.progress import Advance

MAX_SCALE = 8  # scales stay between this and its inverse, since the estimate can be far off for a single channel
SAMPLED_ROWS = 4096  # of the embedding or the head, which are too large to read whole for an estimate

# A channel's scale is column^w / input^x, from the root mean squares of its weights and its input. These are (x, w).
# In theory both are 1/2. The last two pairs were tuned on SmolLM2, where large columns tend to get large inputs.
AFTER_NORM, AFTER_MIXER, HEAD = (0.5, 0.5), (0.5, 0.25), (0.25, -0.25)


def estimate_bases(
    shape: Shape, tensors: Tensors, formats: Mapping[str, Format], group: int, advance: Advance
) -> dict[str, Basis]:
    """Return the basis of each integer matrix, by its name. `advance` gets one step for each block."""
    ops = _Variances(tensors)
    scales = dict[Projection, Floats]()
    residual = _column_energy(tensors[shape.embedding.weight]) * shape.embedding_multiplier**2
    for block in shape.blocks:
        assert block.inputs.norm is not None
        normed = ops.norm(residual, block.inputs.norm)
        inputs, columns = ops.measure(normed, block.inputs)
        scales[block.inputs] = _scale(normed, columns, *AFTER_NORM)
        mixed = decoder.mix(ops, inputs, block).ravel()
        (output,), columns = ops.measure(mixed, block.output)
        scale = _scale(mixed, columns, *AFTER_MIXER)
        scales[block.output] = scale / scale.max()  # no norm bounds this input, and a GPU's float16 could overflow
        output = ops.norm(output, block.output_norm) if block.output_norm else output
        residual = residual + output.ravel() * block.multiplier**2
        advance(1)
    gains = ops.norm(np.ones_like(residual), shape.norm)
    scales[shape.head] = _scale(gains, _column_energy(tensors[shape.head.linears[0].weight]), *HEAD)
    return {
        linear.weight: Basis(scale, group)
        for projection, scale in scales.items()
        if any(formats[linear.weight] in INTEGER_FORMATS for linear in projection.linears)
        for linear in projection.linears
    }


def _scale(inputs: Floats, columns: Floats, x: float, w: float) -> Floats:
    logs = (w * np.log(_floored(columns)) - x * np.log(_floored(inputs))) / 2
    # Rounded, so that the last bits of a processor's log and exp don't reach the bundle.
    return np.asarray(np.exp(logs - logs.mean()).clip(1 / MAX_SCALE, MAX_SCALE).astype(np.float16), np.float32)


def _floored(energies: Floats) -> Floats:
    return np.asarray(energies + 1e-4 * energies.mean() + 1e-30)


def _column_energy(table: WeightTensor) -> Floats:
    """The mean square of each column, over an evenly spaced sample of the rows."""
    rows = range(0, table.shape[0], max(1, table.shape[0] // SAMPLED_ROWS))
    return np.asarray(sum(np.square(table.rows(row, 1)[0], dtype=np.float64) for row in rows) / len(rows))


class _Variances:
    """The decoder's operations on the variance of each channel."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def measure(self, x: Floats, projection: Projection) -> tuple[list[Floats], Floats]:
        """Return the variances of each matrix's outputs, and each column's energy, with all matrices weighted alike."""
        weighting = (x / _floored(x).mean()).astype(np.float32)
        outputs, shares = [], []

        def sums(rows: Floats) -> tuple[Floats, Floats]:
            squares = np.square(rows, out=rows)
            return squares @ weighting, np.ones(len(rows), np.float32) @ squares

        for linear in projection.linears:
            by_row, by_column = zip(*self.tensors[linear.weight].map_slices(sums), strict=True)
            outputs.append(np.concatenate(by_row, dtype=np.float64).reshape(1, 1, -1) * x.mean())
            shares.append((energy := np.array(by_column, np.float64).sum(0)) / _floored(energy).mean())
        return outputs, np.mean(shares, 0)

    def project(self, x: Floats, projection: Projection) -> list[Floats]:
        return self.measure(self.norm(x, projection.norm) if projection.norm else x, projection)[0]

    def norm(self, x: Floats, norm: Norm) -> Floats:
        return np.asarray(x / _floored(x).mean() * np.square(norm.gain(self.tensors[norm.weight].read())))

    def activate(self, x: Floats, activation: str) -> Floats:
        return x

    def rope(self, x: Floats, rope: Rope) -> Floats:
        return x

    def convolve(self, x: Floats, conv: ShortConv) -> Floats:
        return np.asarray(x * np.square(self.tensors[conv.weight].read()).sum((1, 2)))

    def store(self, k: Floats, v: Floats, block: Block) -> Floats:
        return v

    def attend(self, q: Floats, cache: Floats, attention: Attention) -> Floats:
        return cache.repeat(attention.heads // attention.kv_heads, 2)
