"""The places where the graph meets the weight matrices."""

from mobilize.export.graph import Tensor
from mobilize.export.quantize import Weights

EMBEDDING = "model.embed_tokens"


def embed(tokens: Tensor, weights: Weights) -> Tensor:
    """[1, T] token ids to [1, T, hidden]."""
    rows = tokens.graph.lookup(tokens.reshape(-1), weights.matrix(f"{EMBEDDING}.weight"))
    return rows.reshape(1, *rows.shape)


def project(x: Tensor, weights: Weights, *modules: str) -> list[Tensor]:
    """Apply each of several linear modules to the same input."""
    results = []
    for module in modules:
        y = x.graph.fully_connected(x, weights.matrix(f"{module}.weight"))
        bias = weights.vector(f"{module}.bias")
        results.append(y if bias is None else y + bias)
    return results


def head(x: Tensor, weights: Weights, tied: bool) -> Tensor:
    """The logits for the final norm's output."""
    return project(x, weights, EMBEDDING if tied else "lm_head")[0]
