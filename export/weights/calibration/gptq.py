"""Rounding with error feedback (Frantar et al., GPTQ, arXiv 2210.17323), in the form that needs no inverse
(Chee et al., QuIP, arXiv 2307.13304).

With the input's second moment H = L Lᵀ, the output's error is |(W - Q) L|². Columns are rounded from last to first, and
each is first adjusted to cancel what it can of the errors so far. An int4 block is rounded with each of several scales,
and every row keeps the scale with the least error. For int4-row, the same choice is made for the whole row.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mobilize.errors import BadInputError
from mobilize.export.litert.matrix import BLOCK, Format
from mobilize.export.weights.rounding import MIN_BLOCK_SCALE, MIN_ROW_SCALE, int4_row_scales

CANDIDATES = torch.linspace(0.80, 1.10, 16)  # times the least scale that clips nothing
ROW_CANDIDATES = torch.tensor([0.94, 1.0, 1.07, 1.15])  # times the scale that plain rounding would take
ROWS_AT_ONCE = 4096
_INT4 = (-8, 7)

Limits = tuple[int, int]


@dataclass(frozen=True)
class Rounded:
    format: Format
    codes: Tensor  # [rows, columns]: int8 for the integer formats
    scales: Tensor  # [rows, columns / BLOCK] for int4, else [rows, 1]

    def values(self) -> Tensor:
        return (self.codes.reshape(*self.scales.shape, -1).float() * self.scales[..., None]).flatten(1)


def damped(hessian: Tensor, share: float) -> Tensor:
    """Add a share of the mean diagonal to the diagonal, and return the Cholesky factor, on the CPU."""
    hessian = hessian.to("cpu", copy=True)
    if not hessian.diagonal().isfinite().all():
        raise BadInputError("The model's activations overflow float32 on the calibration text. Check the checkpoint.")
    hessian.diagonal().add_(share * hessian.diagonal().mean() + 1e-20)
    return torch.as_tensor(torch.linalg.cholesky(hessian))


@dataclass(frozen=True)
class Feedback:
    order: Tensor  # of the columns. Blocks stay whole, and those with the largest input come last.
    carry: Tensor  # [j, i]: how much of column i's error is added to column j
    cost: Tensor  # for each column, the loss from a unit of squared error that is left in it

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
        if format == "int4":
            return self._sweep(weight, None, _INT4)[:2]
        if format == "int8":
            return self._sweep(weight, (weight.abs().amax(1) / 127).clamp_min(float(MIN_ROW_SCALE)), (-127, 127))[:2]
        plain = torch.from_numpy(int4_row_scales(weight.cpu().numpy())).to(weight.device)
        tried = (ROW_CANDIDATES.to(weight.device)[:, None] * plain).flatten()
        codes, scales, loss = self._sweep(weight.repeat(len(ROW_CANDIDATES), 1), tried, _INT4)
        best = loss.view(-1, len(weight)).argmin(0) * len(weight) + torch.arange(len(weight), device=weight.device)
        return codes[best], scales[best]

    def _sweep(self, weight: Tensor, row_scales: Tensor | None, limits: Limits) -> tuple[Tensor, Tensor, Tensor]:
        """Round every column. Returns the codes, scales and rows' losses. Without `row_scales`, blocks choose them."""
        width = math.gcd(weight.shape[1], BLOCK)
        columns = weight.T[self.order]
        errors, codes = torch.empty_like(columns), torch.empty_like(columns, dtype=torch.int8)
        loss = torch.zeros_like(weight[:, 0])
        chosen = []
        for end in range(len(columns), 0, -width):
            block = slice(end - width, end)
            wanted = torch.addmm(columns[block], self.carry[block, end:], errors[end:])
            scales = _candidates(wanted) if row_scales is None else row_scales[None]
            levels, scale, lost = _best(wanted, scales, limits, self.carry[block, block], self.cost[block])
            codes[block] = levels
            errors[block] = columns[block] - levels * scale
            chosen.append(scale)
            loss += lost
        restore = self.order.argsort()
        kept = torch.stack(chosen[::-1])[restore[::width] // width] if row_scales is None else row_scales[None]
        return codes[restore].T.contiguous(), kept.T.contiguous(), loss


def storable(scales: Tensor) -> Tensor:
    """Round block scales as `rounding.block_scales` does."""
    return scales.clamp_min(float(MIN_BLOCK_SCALE)).bfloat16().half().float()


def _candidates(block: Tensor) -> Tensor:
    return storable(CANDIDATES.to(block.device)[:, None] * torch.maximum(block.amax(0) / 7.5, block.amin(0) / -8.5))


def _best(block: Tensor, scales: Tensor, limits: Limits, carry: Tensor, cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round a [width, rows] block with each of [candidates, rows] scales. Gives the best levels, scale and loss."""
    errors = (block[:, None] / scales).flatten(1)  # in steps. A row holds weights at first, and errors once rounded.
    levels = torch.empty_like(errors)
    loss = torch.zeros_like(errors[0])
    for j in reversed(range(len(block))):
        wanted = carry[j, j:] @ errors[j:]
        level = torch.round(wanted, out=levels[j]).clamp_(*limits)
        errors[j] -= level
        loss.addcmul_(wanted.sub_(level).square_(), cost[j])
    least, best = (loss.view_as(scales) * (scales / scales[0]).square()).min(0, keepdim=True)
    chosen = levels.view(len(block), *scales.shape).gather(1, best.expand(len(block), 1, -1))
    return chosen[:, 0], scales.gather(0, best)[0], least[0] * scales[0].square()
