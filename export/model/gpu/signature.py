"""The decoder in as few launches as the GPU backend allows. A block's matrices for one input become one."""

from functools import cached_property
from itertools import groupby

import numpy as np

from mobilize.export.architecture import decoder
from mobilize.export.architecture.rope import Rope
from mobilize.export.architecture.shape import Attention, Block, GatedMlp, Projection
from mobilize.export.litert.graph import Tensor
from mobilize.export.litert.matrix import INTEGER_FORMATS, Matrix
from mobilize.export.model.cache import Cache
from mobilize.export.model.gpu import composites
from mobilize.export.model.guessing.guesser import Guesser
from mobilize.export.model.signatures import Signature


class FusedSignature(Signature):
    def embedded(self) -> Tensor:
        """A workaround: the first graph also reads some rows of the head, to no effect.

        An Adreno puts each graph's new weights in a pool, with a second copy of the largest. The head would get one.
        """
        x, head = super().embedded(), self.weights.matrix(self.head.linear)
        if self.new.count != max(self.form.prefill_lengths) or self.shape.tied or head.format not in INTEGER_FORMATS:
            return x
        return x + self.g.lookup(self.new.ids, head).reshape(*x.shape) * 0

    def run_block(self, x: Tensor, block: Block) -> Tensor:
        (inputs,) = self.project(x, block.inputs)
        match block.mixer:
            case GatedMlp(activation):
                mixed = composites.gated(inputs, activation)
            case Attention() as spec:
                mixed = self.state.attention[spec].attend(*self._store(inputs, block, spec))
            case _:
                mixed = decoder.mix(self, [inputs], block)
        y: Tensor = decoder.add_output(self, x, self.project(mixed, block.output)[0], block)
        return y

    def update_block(self, x: Tensor, block: Block) -> None:
        if isinstance(block.mixer, Attention):
            self._store(self.project(x, block.inputs)[0], block, block.mixer)
        else:
            super().update_block(x, block)

    def project(self, x: Tensor, projection: Projection) -> list[Tensor]:
        """Returns all the products side by side, in one tensor."""
        x, linears = self.in_basis(x, projection), projection.linears
        alike = groupby(map(self.weights.matrix, linears), lambda matrix: matrix.format)
        y = self.g.concat([self.g.fully_connected(x, Matrix.stacked(list(each))) for _, each in alike], -1)
        if not any(linear.bias for linear in linears):
            return [y]
        return [y + np.concatenate([self.weights.vector(m.bias) if m.bias else np.zeros(m.rows) for m in linears])]

    def _store(self, qkv: Tensor, block: Block, spec: Attention) -> tuple[Tensor, Cache]:
        """Store the keys and values. Returns the queries, and the cache."""
        norms = None
        if block.q_norm and block.k_norm:
            norms = composites.HeadNorms(self.gain(block.q_norm), self.gain(block.k_norm), block.q_norm.eps)
        in_kernel = spec.rope if spec.rope and composites.kernel_turns(spec.rope) else None
        q, k, v = composites.split_heads(qkv, self._positions, spec, norms, in_kernel)
        if spec.rope and not in_kernel:
            q, k = (self._turn(each, spec.rope) for each in (q, k))
        return q, self.store(k, v, block)

    @cached_property
    def _positions(self) -> Tensor:
        return self.new.positions.reshape(1, 1, -1, 1)

    def _turn(self, x: Tensor, rope: Rope) -> Tensor:
        """RoPE, where a product with a permutation finds each channel's partner in one launch."""
        size = x.shape[-1]
        partners = np.r_[np.roll(np.arange(width := rope.width(size)), width // 2), width:size]
        cos, sin = self._angles[rope]
        return composites.times(x, np.eye(size, dtype=np.float32)[partners]) * sin + x * cos

    @cached_property
    def _angles(self) -> dict[Rope, list[Tensor]]:
        """float16 can't hold an angle, nor even a position past 2048, so the cosines and sines are looked up."""
        found = {}
        for rope, size in composites.other_ropes(self.shape).items():
            # The extra row keeps the tables' length from being the prime that the runtime replaces.
            angles = np.arange(self.form.slots + 1, dtype=np.float32)[:, None] * rope.frequencies(size)
            tables = (self.g.constant(function(angles) * rope.magnitude) for function in (np.cos, np.sin))
            cos, sin = (self.g.gather(each, self.new.positions).reshape(1, 1, self.new.count, -1) for each in tables)
            cos, sin = self.g.concat([cos, cos], 3), self.g.concat([sin * -1, sin], 3)
            unturned = np.arange(size) >= rope.width(size)
            found[rope] = [cos.padded(size) + unturned, sin.padded(size)]
        return found


class FusedGuesser(Guesser):
    """Makes no guesses either, since the GPU backend has no branches."""

    signature = FusedSignature
