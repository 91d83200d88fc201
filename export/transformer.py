"""A Llama-family decoder as LiteRT signatures: `prefill_N` fills the cache, and `decode` also gives logits."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mobilize.export import rope
from mobilize.export.attention import Attention, TiledAttention, WholeAttention
from mobilize.export.cache import TILE, Cache
from mobilize.export.flatbuffer import Model
from mobilize.export.graph import Dims, Graph, Tensor
from mobilize.export.linear import embed, head, project
from mobilize.export.quantize import Weights
from mobilize.memory import Precision
from mobilize.shape import Shape

# The runtime cuts a prompt into these lengths, longest first, and pads what is left to the shortest.
PREFILL_LENGTHS = (128, 32)


@dataclass(frozen=True)
class Layout:
    """What all the signatures share."""

    backend: str
    slots: int
    kv: Precision  # a GPU graph declares float32, and the runtime narrows the cache along with the activations


@dataclass(frozen=True)
class Step:
    """What the layers of one signature share."""

    g: Graph
    shape: Shape
    weights: Weights
    backend: str
    attention: Attention
    cos: Tensor
    sin: Tensor


def block(s: Step, x: Tensor, layer: str, cache: Cache, cache_only: bool) -> tuple[Tensor, Cache]:
    h = rms_norm(s, x, f"{layer}.input_layernorm")
    if cache_only:
        k, v = project(h, s.weights, f"{layer}.self_attn.k_proj", f"{layer}.self_attn.v_proj")
    else:
        q, k, v = project(h, s.weights, *(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
    k = rotate(s, k, f"{layer}.self_attn.k_norm")
    cache = s.attention.store(cache, k, v.reshape(*k.shape))
    if cache_only:
        return x, cache
    attended = s.attention.attend(rotate(s, q, f"{layer}.self_attn.q_norm") * s.shape.head_dim**-0.5, cache)
    x = x + project(attended, s.weights, f"{layer}.self_attn.o_proj")[0]
    h = rms_norm(s, x, f"{layer}.post_attention_layernorm")
    gate, up = project(h, s.weights, f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
    return x + project(s.g.silu(gate) * up, s.weights, f"{layer}.mlp.down_proj")[0], cache


def rotate(s: Step, x: Tensor, norm: str) -> Tensor:
    """Split [1, T, heads * D] into heads, and turn each pair of channels by its token's position."""
    half = s.shape.head_dim // 2
    x = x.reshape(1, x.shape[1], -1, 2 * half)
    if s.shape.qk_norm:
        x = rms_norm(s, x, norm)
    return x * s.cos + s.g.concat([x.narrow(3, half, half), x.narrow(3, 0, half)], 3) * s.sin


def rms_norm(s: Step, x: Tensor, module: str) -> Tensor:
    def normalize(x: Tensor, gain: Tensor) -> Tensor:
        return x * x.graph.unary("RSQRT", x.graph.reduce("MEAN", x * x) + s.shape.norm_eps) * gain

    values = s.weights.vector(f"{module}.weight")
    assert values is not None
    gain = s.g.constant(values)
    if s.backend == "cpu":
        return normalize(x, gain)
    # Spelled out in ops, the squares overflow a GPU's float16 without an error. Its own kernel is safe.
    body = Graph(s.g.model, f"{s.g.name}_{module}")
    body.returns(normalize(body.input("x", x.shape), body.input("gain", gain.shape)))
    return s.g.composite("odml.rms_norm", {"epsilon": s.shape.norm_eps}, body, x, gain)


def turns(positions: Tensor, shape: Shape, layout: Layout) -> list[Tensor]:
    """The cosine and the sine of each token's angles, as [1, T, 1, D / 2]."""
    g, frequencies, gain = positions.graph, rope.frequencies(shape.rope, shape.head_dim), rope.magnitude(shape.rope)
    if (layout.backend, layout.kv) != ("gpu", "f16"):
        angles = positions.reshape(1, -1, 1, 1).cast("float32") * frequencies
        return [g.unary(name, angles) * gain for name in ("COS", "SIN")]
    # float16 can't hold an angle, nor even a position past 2048, so they are looked up. The extra row keeps the
    # tables' length from being the prime that the runtime replaces.
    table = np.arange(layout.slots + 1, dtype=np.float32)[:, None] * frequencies
    rows = (g.gather(g.constant(function(table) * gain), positions) for function in (np.cos, np.sin))
    return [row.reshape(1, -1, 1, len(frequencies)) for row in rows]


def signature(model: Model, shape: Shape, weights: Weights, layout: Layout, length: int | None) -> None:
    """Add `prefill_<length>`, or `decode` for a length of None."""
    g, count = Graph(model, f"prefill_{length}" if length else "decode"), length or 1
    tokens, positions = g.input("tokens", (1, count), "int32"), g.input("input_pos", (count,), "int32")
    mask = g.input("mask", (1, 1, count, layout.slots))
    gpu = layout.backend == "gpu"
    attention = WholeAttention(shape, positions, mask) if gpu else TiledAttention(shape, positions, mask, layout.kv)
    caches = [attention.cache_input(index) for index in range(shape.layers)]

    cos, sin = turns(positions, shape, layout)
    s = Step(g, shape, weights, layout.backend, attention, g.concat([cos, cos], 3), g.concat([sin * -1, sin], 3))

    x, outputs = embed(tokens, weights), dict[str, Tensor]()
    for index, cache in enumerate(caches):
        # A prefill gives no logits, so its last layer stops once the keys and values are stored.
        x, cache = block(s, x, f"model.layers.{index}", cache, cache_only=bool(length) and index == shape.layers - 1)
        outputs |= {f"kv_cache_k_{index}": cache.keys, f"kv_cache_v_{index}": cache.values}
    if not length:
        outputs["logits"] = head(rms_norm(s, x, "model.norm"), weights, shape.tied)
    g.publish(outputs)


def cache_slots(backend: str, context: int, tensors: Iterable[Dims]) -> int:
    """The length of the cache for a cap of `context` tokens, in a model with tensors of these shapes."""
    if backend == "cpu":
        # Whole tiles, with room for the padding of a prefill that ends at the cap.
        return -(-(context + min(PREFILL_LENGTHS)) // TILE) * TILE
    # At load, the runtime replaces a prime length, and its multiples, with the cap that the app asks for.
    sizes = {size for dims in tensors for size in dims}
    return next(
        n for n in itertools.count(context + 1) if all(n % d for d in range(2, n)) and all(s % n for s in sizes)
    )


def build(shape: Shape, weights: Weights, backend: str, context: int, kv: Precision = "f32") -> Model:
    model, layout = Model(), Layout(backend, cache_slots(backend, context, shape.tensors().values()), kv)
    for length in (*(length for length in PREFILL_LENGTHS if length <= context), None):
        signature(model, shape, weights, layout, length)
    return model
