"""The decoder's small operations, spelled out in operators."""

from typing import NamedTuple

from mobilize.export.architecture.rope import Rope
from mobilize.export.litert.graph import Tensor


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * x.graph.unary("RSQRT", x.graph.reduce("MEAN", x * x) + eps) * gain


def activate(x: Tensor, activation: str) -> Tensor:
    return {"silu": x.graph.silu, "gelu": x.graph.gelu}[activation](x)


class Angles(NamedTuple):
    """What RoPE multiplies a head's channels by, and what it multiplies their partners by."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, rope: Rope, head_dim: int) -> "Angles":
        """`positions` has four axes, and the last has one entry."""
        g = positions.graph
        angles = positions.cast("float32") * rope.frequencies(head_dim)
        cos, sin = (g.unary(name, angles) * rope.magnitude for name in ("COS", "SIN"))
        return Angles(g.concat([cos, cos], 3), g.concat([sin * -1, sin], 3))

    def turn(self, x: Tensor) -> Tensor:
        g, width = x.graph, self.cos.shape[-1]
        partners = g.concat([x[..., width // 2 : width], x[..., : width // 2]], 3)
        turned = x[..., :width] * self.cos + partners * self.sin
        return turned if width == x.shape[-1] else g.concat([turned, x[..., width:]], 3)
