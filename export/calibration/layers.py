"""Quantizing the model from first layer to last, with the original's and the quantized model's states side by side."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export.calibration.basis import Basis, round_inputs
from mobilize.export.calibration.correction import Moments, correction
from mobilize.export.calibration.gptq import Feedback, Rounded
from mobilize.export.calibration.model import Original, Site
from mobilize.export.quantize import Format

Formats = Mapping[str, Format]  # by module

BATCH_ROWS = 2
DAMPING = 0.3
INPUT_SHARE = 0.3
FIRST_TOKEN_WEIGHT = 4  # every later token attends to it, and its state is like no other


@dataclass(frozen=True)
class Quantized:
    """A site as the runtime computes it."""

    basis: Basis
    matrices: dict[str, Rounded]
    bias: Tensor | None

    @cached_property
    def weight(self) -> Tensor:
        return torch.cat([matrix.values() for matrix in self.matrices.values()])

    def __call__(self, x: Tensor) -> Tensor:
        x, integer = self.basis.inputs(x), any(m.codes.dtype == torch.int8 for m in self.matrices.values())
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


def quantize_half(model: Original, index: int, states: States, formats: Formats) -> tuple[Quantized, Quantized]:
    """Quantize the two sites of one half, and move `states` past it."""
    first, second = model.sites(index)
    half, hidden = model.half(index, first, second), model.shape.hidden

    moments = Moments.zeros(hidden, hidden, model.device)
    for x, ours in states.batches():
        seen = half.norm(ours)
        moments.add(seen, half.norm(x) - seen, states.token_weights)
    new_first = _quantize(first, moments, first.weight @ moments.errors.mT, formats)

    moments, mixed = Moments.zeros(second.weight.shape[1], hidden, model.device), []
    for x, ours in states.batches():
        after = half(x)
        mixed.append(half.mix(new_first(half.norm(ours))))
        # The next norm divides an error by the size of the state, which for a few tokens is a thousand times the rest.
        size = torch.maximum(x.norm(dim=-1, keepdim=True), after.norm(dim=-1, keepdim=True)).clamp_min(1e-6)
        moments.add(mixed[-1], after - ours - second(mixed[-1]), states.token_weights / size)
        x.copy_(after)
    new_second = _quantize(second, moments, moments.errors.mT, formats)

    for (_, ours), seen in zip(states.batches(), mixed, strict=True):
        ours += new_second(seen)
    return new_first, new_second


def quantize_head(model: Original, states: States, format: Format) -> Quantized:
    moments = Moments.zeros(model.shape.hidden, 0, model.device)
    for _, ours in states.batches():
        moments.add(model.final_norm(ours), ours[..., :0], torch.ones_like(states.token_weights))
    basis = choose_basis(moments, model.slices(model.head_name))
    feedback = Feedback.of(torch.add(*moments.hessians(basis)), DAMPING)
    parts = [feedback.round(basis.weights(rows), format) for rows in model.slices(model.head_name)]
    whole = Rounded(format, torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]))
    return Quantized(basis, {model.head_name: whole}, None)


def _quantize(site: Site, moments: Moments, errors: Tensor, formats: Formats) -> Quantized:
    basis = choose_basis(moments, site.split(site.weight).values())
    hessians = moments.hessians(basis)
    weight = basis.weights(site.weight) + correction(hessians, basis.inputs(errors))
    feedback = Feedback.of(torch.add(*hessians), DAMPING)
    matrices = {module: feedback.round(rows, formats[module]) for module, rows in site.split(weight).items()}
    return Quantized(basis, matrices, site.bias)


def choose_basis(moments: Moments, weights: Iterable[Tensor]) -> Basis:
    """Each part of the weights counts as much as any other, since a matrix of small weights matters no less."""
    energies = torch.stack([part.square().mean(0) for part in weights])
    shares = energies / energies.mean(1, keepdim=True).clamp_min(1e-30)
    return Basis.balancing(moments.energy, shares.mean(0), INPUT_SHARE)
