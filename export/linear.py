"""The places where the graph meets the weight matrices.

Calibrated weights expect their input in another basis: each channel scaled, then each group of channels rotated.
They say so with the vectors `MODULE.input_scale` and `MODULE.input_rotation`. A table that is also the head is
stored in that basis too, and `output_rotation` and `output_scale` bring its rows back.
"""

from mobilize.export.graph import Tensor
from mobilize.export.quantize import Floats, Weights

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


def embed(tokens: Tensor, weights: Weights) -> Tensor:
    """[1, T] token ids to [1, T, hidden]."""
    rows = tokens.graph.lookup(tokens.reshape(-1), weights.matrix(f"{EMBEDDING}.weight"))
    x = _rotate(rows.reshape(1, *rows.shape), weights.vector(f"{EMBEDDING}.output_rotation"))
    return _scale(x, weights.vector(f"{EMBEDDING}.output_scale"))


def project(x: Tensor, weights: Weights, *modules: str) -> list[Tensor]:
    """Apply each of several linear modules to the same input. They share one basis."""
    x = _scale(x, weights.vector(f"{modules[0]}.input_scale"))
    x = _rotate(x, weights.vector(f"{modules[0]}.input_rotation"))
    results = []
    for module in modules:
        y = x.graph.fully_connected(x, weights.matrix(f"{module}.weight"))
        bias = weights.vector(f"{module}.bias")
        results.append(y if bias is None else y + bias)
    return results


def head(x: Tensor, weights: Weights, tied: bool) -> Tensor:
    """The logits for the final norm's output."""
    return project(x, weights, EMBEDDING if tied else HEAD)[0]


def _scale(x: Tensor, scale: Floats | None) -> Tensor:
    return x if scale is None else x * scale


def _rotate(x: Tensor, rotation: Floats | None) -> Tensor:
    return x if rotation is None else x.rotate(rotation)
