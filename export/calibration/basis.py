"""A basis for a matrix's input in which both the input and the weights round well.

Scaling each channel moves its size from the input to the weights (Xiao et al., SmoothQuant, arXiv 2211.10438). A
Hadamard rotation of each group of channels then spreads the outliers that are left (Ashkboos et al., QuaRot,
arXiv 2404.00456). Neither changes the product.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mobilize.export.quantize import hadamard

MAX_SCALE = 32  # and its inverse the least, so that a channel that was silent in calibration can still speak


@dataclass(frozen=True)
class Basis:
    scale: Tensor  # what the input is multiplied by

    @classmethod
    def balancing(cls, input_energy: Tensor, weight_energy: Tensor, share: float) -> Self:
        """From each channel's mean square. A `share` of 1 evens out the input, and 0 the weights."""
        inputs, weights = (
            (energy + 1e-4 * energy.mean()).clamp_min(1e-30).log() / 2 for energy in (input_energy, weight_energy)
        )
        logs = (1 - share) * weights - share * inputs
        return cls((logs - logs.mean()).exp().clamp(1 / MAX_SCALE, MAX_SCALE))

    def inputs(self, x: Tensor) -> Tensor:
        return rotate(x * self.scale)

    def weights(self, weight: Tensor) -> Tensor:
        return rotate(weight / self.scale)

    def moment(self, hessian: Tensor) -> Tensor:
        """The sum of x xᵀ, for inputs in this basis."""
        return self.inputs(self.inputs(hessian).T)


def rotate(x: Tensor) -> Tensor:
    """Rotate the last axis. This is its own inverse."""
    rotation = torch.from_numpy(hadamard(x.shape[-1])).to(x.device)
    return (x.reshape(-1, len(rotation)) @ rotation).reshape(x.shape)


def round_inputs(x: Tensor) -> Tensor:
    """What the CPU runtime does before a product with integer weights: 256 levels over each token's range and zero."""
    fixed = x.detach()
    step = (fixed.amax(-1, keepdim=True).clamp_min(0) - fixed.amin(-1, keepdim=True).clamp_max(0)) / 255
    rounded = (fixed / step.clamp_min(1e-30)).round_().mul_(step)
    return x + (rounded - fixed) if x.requires_grad else rounded
