"""Corrections to how litert-torch 0.10.0 exports a layer with a running state, such as Qwen3.5's gated delta net.

LiteRT-LM treats such a state as it does a cache of keys and values. To rewind a chat, it only sets the position, and
the state stays as the last token left it. So the graph itself clears the state at position 0, and fails at any other
position than the one that the state has reached. Only litert-torch's child process imports this module.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from litert_torch.fx_infra import decomp
from litert_torch.generative.export_hf.core import exportable_module as modules
from torch import Tensor

CHUNK = 64  # tokens; inverting a chunk's matrix takes time that grows with the cube of this
Method = Callable[..., Any]


def apply(on_gpu: bool) -> None:
    decoder = modules.LiteRTExportableModuleForDecoderOnlyLM
    decoder.adapt_inputs = _with_padding_by_position(decoder.adapt_inputs)
    decoder.get_sample_kv_cache = _with_room_for_a_position(decoder.get_sample_kv_cache)
    prefill = modules.LiteRTExportableModuleForDecoderOnlyLMPrefill
    for step in (prefill, modules.LiteRTExportableModuleForDecoderOnlyLMGenerate):
        step.forward = _guarded(step.forward, on_gpu)
    # Only LiteRT-LM has a kernel for this custom operator, so a graph with it could be neither checked nor evaluated.
    decomp.add_pre_convert_decomp(torch.ops.litert_torch.gated_delta_update.default, gated_delta_rule)


def _is_real(positions: Tensor) -> Tensor:
    """Which tokens aren't padding. The runtime gives padding the position 0, which only a first token really has."""
    return (positions > 0) | (torch.arange(len(positions), dtype=torch.int32) == 0)


def _with_padding_by_position(adapt_inputs: Method) -> Method:
    """Recognize padding by its position. litert-torch goes by its token, which may also be a word or end a turn."""

    def adapted(self: Any, tokens: Any, embeddings: Any, positions: Tensor, *rest: Any, **named: Any) -> Any:
        inputs = adapt_inputs(self, tokens, embeddings, positions, *rest, **named)
        return inputs | {"valid_mask": _is_real(positions)[None]}

    return adapted


def _running(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if hasattr(layer, "conv_states")]


def _with_room_for_a_position(get_sample_kv_cache: Method) -> Method:
    """Add a column to the first layer's convolution state, to hold the position that the state has reached."""

    def widened(self: Any, config: Any) -> Any:
        inputs, shapes = get_sample_kv_cache(self, config)
        for layer in _running(inputs["kv_cache"])[:1]:
            layer.conv_states = torch.nn.functional.pad(layer.conv_states, (0, 1))
        return inputs, shapes

    return widened


def _guarded(forward: Method, on_gpu: bool) -> Method:
    @wraps(forward)
    def guarded(self: Any, tokens: Tensor, input_pos: Tensor, kv_cache: Any, *rest: Any, **named: Any) -> Any:
        if not (layers := _running(kv_cache)):
            return forward(self, tokens, input_pos, kv_cache, *rest, **named)
        start = input_pos[:1].float()
        column = layers[0].conv_states[:, :, -1:]
        goes_on = start.clamp(max=1)
        lost = (column[0, 0] - start).abs().clamp(max=1) * goes_on
        layers[0].conv_states = layers[0].conv_states[:, :, :-1]
        for layer in layers:
            layer.conv_states = layer.conv_states * goes_on
            if layer.recurrent_states is not None:
                layer.recurrent_states = layer.recurrent_states * goes_on
        outputs = forward(self, tokens, input_pos, kv_cache, *rest, **named)
        reached = (start + _is_real(input_pos).float().sum()) * (1 - lost)  # once lost, 0 until a chat starts
        first = _running(outputs["kv_cache"])[0]
        zeros = column.abs().clamp(max=0)  # a constant would become a BROADCAST_TO, which the GPU backend lacks
        first.conv_states = torch.cat([first.conv_states, zeros + reached], 2)
        if (logits := outputs.get("logits")) is not None:  # as `Form.stop_if` does
            outputs["logits"] = logits * (1 - lost) if on_gpu else torch.ops.tfl.gather(logits, lost.int(), 0)
        return outputs

    return guarded


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor, mode: int = 0
) -> tuple[Tensor, Tensor]:
    """The outputs and the new state, in the chunked form of Yang et al., "Gated Delta Networks" (2024).

    `q`, `k` and `v` are [1, heads, tokens, D], `beta` and `log_decay` [1, heads, tokens], and `state` [1, heads, D, D].
    No product has a constant on one side, which the quantizer would take for a weight.
    """
    if (group := v.shape[1] // k.shape[1]) > 1:
        q, k = (torch.cat([x] * group, 2).reshape(1, -1, *x.shape[2:]) for x in (q, k))
    outputs = []
    for start in range(0, v.shape[2], CHUNK):
        parts = (x[:, :, start : start + CHUNK] for x in (q, k, v, beta[..., None], log_decay[..., None]))
        output, state = _chunk(state, *parts)
        outputs.append(output)
    return torch.cat(outputs, 2), state


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    count = v.shape[2]
    both = torch.cat([q, k], 2)
    causal = torch.ge(*_places(count)).float()
    total = (log_decay.mT * causal).sum(3, keepdim=True)
    # The decay from the column's token to the row's. For one token, the GPU would refuse a tensor minus itself.
    decay = (total - total.mT).clamp(max=0).exp() * causal if count > 1 else causal[None, None]
    from_state = both @ state
    scores = both @ k.mT
    updates = beta * (v - total.exp() * from_state[:, :, count:])
    if count > 1:
        updates = _inverse(beta * scores[:, :, count:] * decay) @ updates
    output = total.exp() * from_state[:, :, :count] + (scores[:, :, :count] * decay) @ updates
    return output, state * total[:, :, -1:].exp() + (k.mT * decay[:, :, -1:]) @ updates


def _inverse(matrix: Tensor) -> Tensor:
    """Invert the identity plus `matrix` below its diagonal. Each step joins the inverses of two diagonal blocks."""
    row, column = _places(count := matrix.shape[-1])

    def blocks(size: int) -> Tensor:
        return ((row / size).floor() == (column / size).floor()).float()

    below = matrix * (row > column).float()
    inverse = blocks(1) - below * blocks(2)
    for level in range(1, (count - 1).bit_length()):
        inverse = inverse - inverse @ (below * (blocks(2 << level) - blocks(1 << level))) @ inverse
    return inverse


def _places(count: int) -> tuple[Tensor, Tensor]:
    """The row and the column of each entry of a square matrix."""
    places = torch.arange(count, dtype=torch.float32)
    return places[:, None], places[None, :]
