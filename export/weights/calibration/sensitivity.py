"""How much KLD each matrix would add in int4, from one backward pass (Kim et al., SqueezeLLM, arXiv 2306.07629).

Noise e on a matrix's output adds about (g·e)² / 2 of KLD, where g is the gradient of the log-likelihood of tokens
drawn from the model itself. The size of the noise follows from the weights, the input and error feedback.
"""

import torch
from torch import Tensor

from mobilize.export.architecture import decoder
from mobilize.export.architecture.shape import Block
from mobilize.export.weights.basis import Rotation
from mobilize.export.weights.calibration.correction import Moments
from mobilize.export.weights.calibration.gptq import Feedback
from mobilize.export.weights.calibration.layers import DAMPING, stacked_basis
from mobilize.export.weights.calibration.model import Original, Stacked
from mobilize.progress import Progress

ROWS = 12
INT4_NOISE = 0.006  # the variance of a weight's rounding error, over the mean square of its block


def measure(model: Original, tokens: Tensor, rotation: Rotation, seed: int, progress: Progress) -> dict[str, float]:
    """Estimate the KLD that each matrix would add in int4, by the matrix's name."""
    costs = dict[str, float]()
    inputs = []
    with progress.task("sensitivity", 3 * len(model.shape.blocks)) as advance:
        x = model.embed(tokens[:ROWS])
        for spec in model.shape.blocks:
            inputs.append(x.bfloat16())
            block = model.block(spec, *model.stacked(spec))
            x = torch.cat([block(row) for row in x[:, None]])
            advance(1)
        gradient = _output_gradient(model, x, seed)
        for spec in reversed(model.shape.blocks):
            costs |= _back_through(model, spec, inputs.pop().float(), gradient, rotation)
            advance(2)
    return costs


def _output_gradient(model: Original, x: Tensor, seed: int) -> Tensor:
    head = model.read(model.shape.head.linears[0].weight)
    generator = torch.Generator().manual_seed(seed)
    parts = list[Tensor]()
    for row in x:
        with torch.enable_grad():
            normed = model.final_norm(row := row.clone().requires_grad_())
        chances = (normed @ head.T).softmax(-1)
        below = chances.cpu().cumsum(-1)
        drawn = torch.searchsorted(below, torch.rand(len(row), 1, generator=generator) * below[:, -1:])[:, 0]
        parts += torch.autograd.grad(normed, row, chances @ head - head[drawn.to(head.device)])
    return torch.stack(parts)


def _back_through(model: Original, spec: Block, x: Tensor, gradient: Tensor, rotation: Rotation) -> dict[str, float]:
    """Return the costs of one block's matrices, and move `gradient` in place from the block's output to its input."""
    first, second = model.stacked(spec)
    block = model.block(spec, first, second)
    seen = list[tuple[Tensor, ...]]()
    for row, after in zip(torch.split(x, 1), torch.split(gradient, 1), strict=True):
        with torch.enable_grad():
            normed = block.normed(row := row.clone().requires_grad_())
            mixed = block.mixed(y := first(normed))
            output = second(mixed.detach()).requires_grad_()
            (at_second,) = torch.autograd.grad(decoder.add_output(block, row, output, spec), output, after)
        before, at_first = torch.autograd.grad(mixed, (row, y), at_second @ second.weight)
        # The first token is left out: its activations are huge, and calibration corrects them separately.
        seen.append(tuple(part[0, 1:].detach() for part in (normed, at_first, mixed, at_second.clone())))
        after += before  # `at_second` may share its memory with `after`
    normed, at_first, mixed, at_second = map(torch.cat, zip(*seen, strict=True))
    return _costs(first, normed, at_first, rotation) | _costs(second, mixed, at_second, rotation)


def _costs(stacked: Stacked, inputs: Tensor, gradients: Tensor, rotation: Rotation) -> dict[str, float]:
    moments = Moments.zeros(inputs.shape[1], 0, inputs.device)
    moments.add(inputs, inputs[:, :0], torch.ones_like(inputs[:, :1]))
    basis = stacked_basis(moments, stacked, rotation)
    hessian = torch.add(*moments.hessians(basis))
    left = Feedback.of(hessian, DAMPING).cost.sum() / ((1 + DAMPING) * hessian.trace() + 1e-30)
    exposure = basis.inputs(inputs).square().sum(1) @ gradients.square() / len(inputs)
    rows = INT4_NOISE / 2 * left * exposure * basis.weights(stacked.weight).square().mean(1)
    return {name: float(part.sum()) for name, part in stacked.split(rows).items()}
