"""Moving a matrix so that it undoes the errors made before it (Arai and Ichikawa, QEP, arXiv 2504.09629).

The move is a ridge regression of the error on the quantized model's input. A regression also fits noise, so it is
shortened to the length that does best on text that it wasn't fitted to.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mobilize.export.weights.calibration.balancing import FittedBasis
from mobilize.export.weights.calibration.gptq import damped

RIDGE = 0.3
HELD_OUT = 4  # every fourth batch is held out of the trial fit


@dataclass
class Moments:
    """Sums over tokens, for the batches that are fitted and for those held out."""

    inputs: Tensor  # [2, columns, columns]: x xᵀ
    errors: Tensor  # [2, columns, outputs]: x errorᵀ
    batches: int = 0

    @classmethod
    def zeros(cls, columns: int, outputs: int, device: torch.device) -> Self:
        return cls(torch.zeros(2, columns, columns, device=device), torch.zeros(2, columns, outputs, device=device))

    def add(self, x: Tensor, error: Tensor, weights: Tensor) -> None:
        self.batches += 1
        fold = int(self.batches % HELD_OUT == 0)
        middle = x.shape[-1] // 2
        x, error = (x * weights).flatten(0, -2), (error * weights).flatten(0, -2)
        self.inputs[fold, :, :middle].addmm_(x.T, x[:, :middle])  # `hessians` fills in the upper right
        self.inputs[fold, middle:, middle:].addmm_(x[:, middle:].T, x[:, middle:])
        self.errors[fold].addmm_(x.T, error)

    @property
    def energy(self) -> Tensor:
        return self.inputs.diagonal(dim1=1, dim2=2).sum(0)

    def hessians(self, basis: FittedBasis) -> tuple[Tensor, Tensor]:
        fitted, held = (basis.moment(part.tril() + part.tril(-1).T) for part in self.inputs)
        return fitted, held


def correction(hessians: tuple[Tensor, Tensor], errors: Tensor) -> Tensor:
    """What to add to the weights, [outputs, columns]. `errors` is [2, outputs, columns], in the hessians' basis."""
    fitted, held = hessians

    def regress(hessian: Tensor, error: Tensor) -> Tensor:
        return torch.cholesky_solve(error.T.cpu(), damped(hessian, RIDGE)).T.to(error.device)

    trial = regress(fitted, errors[0])
    length = ((trial * errors[1]).sum() / (trial @ held * trial).sum()).nan_to_num(0).clamp(0, 1)
    return length * regress(fitted + held, errors.sum(0))
