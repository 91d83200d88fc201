"""Quantizing the model from first layer to last, with the original's and the quantized model's states side by side."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export.architecture import decoder
from mobilize.export.architecture.shape import Block
from mobilize.export.litert.matrix import Format
from mobilize.export.weights.basis import Rotation
from mobilize.export.weights.calibration.balancing import FittedBasis, round_inputs
from mobilize.export.weights.calibration.correction import Moments, correction
from mobilize.export.weights.calibration.gptq import Feedback, Rounded
from mobilize.export.weights.calibration.model import Original, Stacked

Formats = Mapping[str, Format]  # by the name of the weights

BATCH_ROWS = 2
DAMPING = 0.3
INPUT_SHARE = 0.3  # see `FittedBasis.balancing`
FIRST_TOKEN_WEIGHT = 4  # it counts more, because every later token attends to it and its state is like no other


@dataclass(frozen=True)
class Quantized:
    """A projection as the runtime computes it."""

    basis: FittedBasis
    matrices: dict[str, Rounded]
    bias: Tensor | None

    @cached_property
    def weight(self) -> Tensor:
        return torch.cat([matrix.values() for matrix in self.matrices.values()])

    def __call__(self, x: Tensor) -> Tensor:
        x = self.basis.inputs(x)
        integer = any(m.codes.dtype == torch.int8 for m in self.matrices.values())
        return functional.linear(round_inputs(x) if integer else x, self.weight, self.bias)


@dataclass(frozen=True)
class States:
    """The residual stream, [rows, T, hidden], of both models."""

    original: Tensor
    quantized: Tensor

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(torch.split(self.original, BATCH_ROWS), torch.split(self.quantized, BATCH_ROWS), strict=True)

    @cached_property
    def token_weights(self) -> Tensor:
        weights = torch.ones_like(self.original[0, :, :1])
        weights[0] = FIRST_TOKEN_WEIGHT
        return weights


def quantize_block(
    model: Original, spec: Block, states: States, formats: Formats, rotation: Rotation
) -> tuple[Quantized, Quantized]:
    """Quantize the two projections of a block, and move `states` past it."""
    first, second = model.stacked(spec)
    block = model.block(spec, first, second)

    moments = Moments.zeros(model.shape.hidden, model.shape.hidden, model.device)
    for x, ours in states.batches():
        seen = block.normed(ours)
        moments.add(seen, block.normed(x) - seen, states.token_weights)
    new_first = _quantize(first, moments, first.weight @ moments.errors.mT, formats, rotation)

    moments = Moments.zeros(second.weight.shape[1], model.shape.hidden, model.device)
    mixed = []
    for x, ours in states.batches():
        y = second(block.mixed(first(block.normed(x))))
        after = decoder.add_output(block, x, y, spec)
        mixed.append(block.mixed(new_first(block.normed(ours))))
        # The next norm divides an error by the size of the state, which for a few tokens is a thousand times the rest.
        size = torch.maximum(x.norm(dim=-1, keepdim=True), after.norm(dim=-1, keepdim=True)).clamp_min(1e-6)
        if spec.output_norm:  # this norm fixes the output's size, so the output can't undo earlier errors
            wanted = y
            size = size * (y.square().mean(-1, keepdim=True) + spec.output_norm.eps).sqrt()
        else:
            wanted = (after - ours) / spec.multiplier
        moments.add(mixed[-1], wanted - second(mixed[-1]), states.token_weights / size)
        x.copy_(after)
    new_second = _quantize(second, moments, moments.errors.mT, formats, rotation)

    for (_, ours), seen in zip(states.batches(), mixed, strict=True):
        ours.copy_(decoder.add_output(block, ours, new_second(seen), spec))
    return new_first, new_second


def quantize_head(model: Original, states: States, format: Format, rotation: Rotation) -> Quantized:
    (head,) = model.shape.head.linears
    moments = Moments.zeros(model.shape.hidden, 0, model.device)
    for _, ours in states.batches():
        moments.add(model.final_norm(ours), ours[..., :0], torch.ones_like(states.token_weights))
    basis = choose_basis(moments, model.slices(head), rotation.group_of(head.weight))
    feedback = Feedback.of(torch.add(*moments.hessians(basis)), DAMPING)
    parts = [feedback.round(basis.weights(rows), format) for rows in model.slices(head)]
    rounded = Rounded(format, torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]))
    return Quantized(basis, {head.weight: rounded}, None)


def _quantize(stacked: Stacked, moments: Moments, errors: Tensor, formats: Formats, rotation: Rotation) -> Quantized:
    basis = stacked_basis(moments, stacked, rotation)
    hessians = moments.hessians(basis)
    weight = basis.weights(stacked.weight) + correction(hessians, basis.inputs(errors))
    feedback = Feedback.of(torch.add(*hessians), DAMPING)
    matrices = {name: feedback.round(rows, formats[name]) for name, rows in stacked.split(weight).items()}
    return Quantized(basis, matrices, stacked.bias)


def stacked_basis(moments: Moments, stacked: Stacked, rotation: Rotation) -> FittedBasis:
    group = rotation.group_of(stacked.projection.linears[0].weight)
    return choose_basis(moments, stacked.split(stacked.weight).values(), group)


def choose_basis(moments: Moments, weights: Iterable[Tensor], group: int) -> FittedBasis:
    """Balance the inputs against the weights. Each matrix counts equally, however small its weights are."""
    energies = torch.stack([part.square().mean(0) for part in weights])
    shares = energies / energies.mean(1, keepdim=True).clamp_min(1e-30)
    return FittedBasis.balancing(moments.energy, shares.mean(0), INPUT_SHARE, group)
