"""How much KLD each matrix would add in int4, from one backward pass (Kim et al., SqueezeLLM, arXiv 2306.07629).

Noise e on a matrix's output adds about (g·e)² / 2 of KLD, where g is the gradient of the log-likelihood of tokens
drawn from the model itself. The size of the noise follows from the weights, the input and error feedback.
"""

import torch
from torch import Tensor

from mobilize.export.calibration.correction import Moments
from mobilize.export.calibration.gptq import Feedback
from mobilize.export.calibration.layers import DAMPING, choose_basis
from mobilize.export.calibration.model import Original, Site
from mobilize.progress import Progress

ROWS = 12
INT4_NOISE = 0.006  # the variance of a weight's rounding error, over the mean square of its block


def measure(model: Original, tokens: Tensor, seed: int, progress: Progress) -> dict[str, float]:
    """By module."""
    tokens, costs = tokens[:ROWS], dict[str, float]()
    with progress.task("sensitivity", 3 * len(model.halves)) as advance:
        x, inputs = model.embed(tokens), []
        for index in model.halves:
            inputs.append(x.bfloat16())
            half = model.half(index, *model.sites(index))
            x = torch.cat([half(row) for row in x[:, None]])
            advance(1)
        gradient = _output_gradient(model, x, seed)
        for index in reversed(model.halves):
            costs |= _back_through(model, index, inputs.pop().float(), gradient)
            advance(2)
    return costs


def _output_gradient(model: Original, x: Tensor, seed: int) -> Tensor:
    head, generator, parts = model.read(f"{model.head_name}.weight"), torch.Generator().manual_seed(seed), []
    for row in x:
        with torch.enable_grad():
            normed = model.final_norm(row := row.clone().requires_grad_())
        chances = (normed @ head.T).softmax(-1)
        below = chances.cpu().cumsum(-1)
        drawn = torch.searchsorted(below, torch.rand(len(row), 1, generator=generator) * below[:, -1:])[:, 0]
        parts += torch.autograd.grad(normed, row, chances @ head - head[drawn.to(head.device)])
    return torch.stack(parts)


def _back_through(model: Original, index: int, x: Tensor, gradient: Tensor) -> dict[str, float]:
    """The costs of one half's modules. Moves `gradient` from its output to its input."""
    first, second = model.sites(index)
    half, seen = model.half(index, first, second), list[tuple[Tensor, ...]]()
    for row, after in zip(torch.split(x, 1), torch.split(gradient, 1), strict=True):
        with torch.enable_grad():
            normed = half.norm(row := row.clone().requires_grad_())
            mixed = half.mix(y := first(normed))
        before, at_first = torch.autograd.grad(mixed, (row, y), after @ second.weight)
        # Calibration takes such care of the first token that its huge activations would only mislead here.
        seen.append(tuple(part[0, 1:].detach() for part in (normed, at_first, mixed, after.clone())))
        after += before
    normed, at_first, mixed, at_second = map(torch.cat, zip(*seen, strict=True))
    return _costs(first, normed, at_first) | _costs(second, mixed, at_second)


def _costs(site: Site, inputs: Tensor, gradients: Tensor) -> dict[str, float]:
    moments = Moments.zeros(inputs.shape[1], 0, inputs.device)
    moments.add(inputs, inputs[:, :0], torch.ones_like(inputs[:, :1]))
    basis = choose_basis(moments, site.split(site.weight).values())
    hessian = torch.add(*moments.hessians(basis))
    left = Feedback.of(hessian, DAMPING).cost.sum() / ((1 + DAMPING) * hessian.trace() + 1e-30)
    exposure = basis.inputs(inputs).square().sum(1) @ gradients.square() / len(inputs)
    rows = INT4_NOISE / 2 * left * exposure * basis.weights(site.weight).square().mean(1)
    return {module: float(part.sum()) for module, part in site.split(rows).items()}
