"""Fitting a basis (see `weights/basis.py`) to the inputs that a matrix gets."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mobilize.export.weights.basis import hadamard

MAX_SCALE = 32  # scales stay between this and its inverse, which protects a channel that was zero in calibration


@dataclass(frozen=True)
class FittedBasis:
    scale: Tensor  # what the input is multiplied by
    group: int

    @classmethod
    def balancing(cls, input_energy: Tensor, weight_energy: Tensor, share: float, group: int) -> Self:
        """Fit scales to each channel's mean square. A `share` of 1 evens out the input, and 0 the weights."""
        inputs, weights = ((e + 1e-4 * e.mean()).clamp_min(1e-30).log() / 2 for e in (input_energy, weight_energy))
        logs = (1 - share) * weights - share * inputs
        return cls((logs - logs.mean()).exp().clamp(1 / MAX_SCALE, MAX_SCALE), group)

    def inputs(self, x: Tensor) -> Tensor:
        return hadamard_rotate(x * self.scale, self.group)

    def weights(self, weight: Tensor) -> Tensor:
        return hadamard_rotate(weight / self.scale, self.group)

    def moment(self, hessian: Tensor) -> Tensor:
        """Convert a sum of x xᵀ to this basis."""
        return self.inputs(self.inputs(hessian).T)


def hadamard_rotate(x: Tensor, group: int) -> Tensor:
    """Rotate the last axis. This is its own inverse."""
    rotation = torch.from_numpy(hadamard(x.shape[-1], group)).to(x.device)
    return (x.reshape(-1, len(rotation)) @ rotation).reshape(x.shape)


def round_inputs(x: Tensor) -> Tensor:
    """Round as the CPU does before a product with integer weights: 256 levels over each token's range and zero."""
    fixed = x.detach()
    step = (fixed.amax(-1, keepdim=True).clamp_min(0) - fixed.amin(-1, keepdim=True).clamp_max(0)) / 255
    rounded = (fixed / step.clamp_min(1e-30)).round_().mul_(step)
    return x + (rounded - fixed) if x.requires_grad else rounded
