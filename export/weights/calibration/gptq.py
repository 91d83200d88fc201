"""Rounding with error feedback (Frantar et al., GPTQ, arXiv 2210.17323), in the form that needs no inverse
(Chee et al., QuIP, arXiv 2307.13304).

With the input's second moment H = L Lᵀ, the output's error is |(W - Q) L|². Columns are rounded from last to first,
each after taking up what it can of the errors before it. An int4 block is rounded once for each of several scales,
feedback included, and every row keeps its best.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mobilize.errors import BadInputError
from mobilize.export.litert.matrix import BLOCK, Format
from mobilize.export.weights.rounding import MIN_BLOCK_SCALE, MIN_ROW_SCALE

CANDIDATES = torch.linspace(0.80, 1.10, 16)  # times the least scale that clips nothing
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rounded:
    format: Format
    codes: Tensor  # [rows, columns]: int8 for the integer formats
    scales: Tensor  # [rows, columns / BLOCK] for int4, else [rows, 1]

    def values(self) -> Tensor:
        return (self.codes.reshape(*self.scales.shape, -1).float() * self.scales[..., None]).flatten(1)


def damped(hessian: Tensor, share: float) -> Tensor:
    """The Cholesky factor, on the CPU, after adding a share of the mean diagonal."""
    hessian = hessian.to("cpu", copy=True)
    if not hessian.diagonal().isfinite().all():
        raise BadInputError("The model's activations overflow float32 on the calibration text. Check the checkpoint.")
    hessian.diagonal().add_(share * hessian.diagonal().mean() + 1e-20)
    return torch.as_tensor(torch.linalg.cholesky(hessian))


@dataclass(frozen=True)
class Feedback:
    order: Tensor  # whole blocks of columns, those with the largest input last
    carry: Tensor  # [j, i]: how much of column i's error column j takes up
    cost: Tensor  # of a unit of squared error that is left in each column

    @classmethod
    def of(cls, hessian: Tensor, damping: float) -> Self:
        width = math.gcd(len(hessian), BLOCK)
        blocks = hessian.diagonal().reshape(-1, width).sum(1).argsort(stable=True)
        order = (blocks[:, None] * width + torch.arange(width, device=hessian.device)).flatten()
        factor = damped(hessian[order][:, order], damping).to(hessian.device)
        return cls(order, (factor / factor.diagonal()).T.contiguous(), factor.diagonal().square())

    def round(self, weight: Tensor, format: Format) -> Rounded:
        if format in ("fp16", "fp32"):
            return Rounded(format, weight.half() if format == "fp16" else weight, torch.ones_like(weight[:, :1]))
        codes, scales = zip(*(self._round(rows, format) for rows in torch.split(weight, ROWS_AT_ONCE)), strict=True)
        return Rounded(format, torch.cat(codes), torch.cat(scales))

    def _round(self, weight: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        width, restore = math.gcd(weight.shape[1], BLOCK), self.order.argsort()
        columns = weight.T[self.order]
        errors, codes = torch.empty_like(columns), torch.empty_like(columns, dtype=torch.int8)
        row_scales, chosen = (columns.abs().amax(0, keepdim=True) / 127).clamp_min(float(MIN_ROW_SCALE)), []
        for end in range(len(columns), 0, -width):
            block = slice(end - width, end)
            wanted = torch.addmm(columns[block], self.carry[block, end:], errors[end:])
            scales, limits = (_candidates(wanted), (-8, 7)) if format == "int4" else (row_scales, (-127, 127))
            levels, scale = _best(wanted, scales, limits, self.carry[block, block], self.cost[block])
            codes[block], errors[block] = levels, columns[block] - levels * scale
            chosen.append(scale)
        kept = torch.stack(chosen[::-1])[restore[::width] // width] if format == "int4" else row_scales
        return codes[restore].T.contiguous(), kept.T.contiguous()


def storable(scales: Tensor) -> Tensor:
    """Block scales as `rounding.block_scales` leaves them."""
    return scales.clamp_min(float(MIN_BLOCK_SCALE)).bfloat16().half().float()


def _candidates(block: Tensor) -> Tensor:
    return storable(CANDIDATES.to(block.device)[:, None] * torch.maximum(block.amax(0) / 7.5, block.amin(0) / -8.5))


def _best(block: Tensor, scales: Tensor, limits: tuple[int, int], carry: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Round a [width, rows] block with each of [candidates, rows] scales. Gives each row's best levels and scale."""
    errors = (block[:, None] / scales).flatten(1)  # in steps; a row holds its weights until they are rounded
    levels, loss = torch.empty_like(errors), torch.zeros_like(errors[0])
    for j in reversed(range(len(block))):
        wanted = carry[j, j:] @ errors[j:]
        level = torch.round(wanted, out=levels[j]).clamp_(*limits)
        errors[j] -= level
        loss.addcmul_(wanted.sub_(level).square_(), cost[j])
    best = (loss.view_as(scales) * (scales / scales[0]).square()).min(0, keepdim=True).indices
    chosen = levels.view(len(block), *scales.shape).gather(1, best.expand(len(block), 1, -1))
    return chosen[:, 0], scales.gather(0, best)[0]
