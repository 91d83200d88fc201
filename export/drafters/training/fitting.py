"""Fitting the head to the examples. It learns the model's distributions, a few turns deep, from its own states."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mobilize.export.architecture.shape import Linear
from mobilize.export.drafters.training.examples import STEPS_A_DEVIATION, has_fast_bfloat16, norm
from mobilize.export.model.guessing.trained import LISTED, TAP_MEAN, TAP_SCALE, TOKEN_MEAN, TrainedHead
from mobilize.export.weights.calibration.model import Original
from mobilize.export.weights.calibration.store import Arrays

BATCHES = (512, 256, 128)  # the examples that are followed for one turn, for two, and for three
TEMPERATURE = 0.7  # of the distributions that are learned. The head's chances then suit greedy and sampled replies.
LEARNING_RATE, SCORES_RATE, WEIGHT_DECAY, WARM_UP_STEPS = 2e-3, 2e-4, 0.05, 30
DROPOUT = 0.1
SAMPLED = 20_000  # examples, for the statistics that the head starts from


class Examples:
    """The recorded rows, end to end. A place is an index into them."""

    def __init__(self, parts: Sequence[Arrays], weights: Sequence[int], device: torch.device) -> None:
        """Each part counts as often as its weight says. Its arrays are taken out of it, to save memory."""
        sizes = torch.tensor([part["drawn"].size for part in parts])
        self._part = torch.arange(len(parts)).repeat_interleave(sizes)
        self._taps = [torch.from_numpy(part.pop("taps")).flatten(0, 1) for part in parts]
        self._first = sizes.cumsum(0) - sizes
        self._mean, self._step = (
            torch.stack([torch.from_numpy(part[key]) for part in parts]) for key in ("mean", "step")
        )
        for part in parts:
            part["drawn"][:, -len(BATCHES) :] = False  # no example may run into the next row
        self.tokens, self.drawn, self.likeliest, self.logits = (
            torch.cat([torch.from_numpy(part[key]).flatten(0, 1) for part in parts]).to(device)
            for key in ("tokens", "drawn", "likeliest", "logits")
        )
        usable = (self.drawn & self.drawn.roll(-1)).cpu()
        self.places = torch.arange(len(usable)).repeat_interleave(usable * torch.tensor(weights)[self._part])
        self.mean = self._mean.mean(0).to(device)
        self.scale = 1 / (self._step.square().mean(0).sqrt() * STEPS_A_DEVIATION).to(device)

    def taps(self, places: Tensor) -> Tensor:
        parts = self._part[places]
        rows = zip(parts.tolist(), (places - self._first[parts]).tolist(), strict=True)
        rounded = torch.stack([self._taps[part][row] for part, row in rows])
        return (rounded * self._step[parts] + self._mean[parts]).to(self.mean.device)

    def chances(self, places: Tensor) -> Tensor:
        """Those of the likeliest tokens."""
        return (self.logits[places].float() / TEMPERATURE).softmax(-1)


class Fitting:
    """The head's weights in torch, and their optimizer. Each step depends only on these and on its number."""

    def __init__(self, head: TrainedHead, model: Original, examples: Examples, passes: float) -> None:
        self.head, self.examples, self.device = head, examples, model.device
        self.steps = max(1, int(passes * len(examples.places) / BATCHES[0]))
        self._random = torch.Generator().manual_seed(0)
        shuffles = (torch.randperm(len(examples.places), generator=self._random) for _ in range(int(passes) + 1))
        self._order = examples.places[torch.cat(list(shuffles))]

        table = torch.cat(list(model.slices(model.shape.embedding)))
        self.token_mean = table.mean(0) * model.shape.embedding_multiplier
        self._embeddings = (table * model.shape.embedding_multiplier - self.token_mean).bfloat16()
        scores = head.linears["scores"]
        chances = examples.chances(examples.places).flatten()
        mass = table.new_zeros(len(table)).index_add_(0, examples.likeliest[examples.places].flatten(), chances)
        self.listed = mass.topk(scores.rows - 1).indices
        self._entry = torch.full((len(table),), scores.rows - 1, device=self.device)
        self._entry[self.listed] = torch.arange(len(self.listed), device=self.device)

        self.weights = {linear.weight: self._uniform(linear) for linear in head.linears.values()}
        for name in ("skip", "down"):
            self.weights[head.linears[name].weight] *= 0.1
        output = table if model.shape.tied else torch.cat(list(model.slices(model.shape.lm_head)))
        self._start_scores(output[self.listed] * model.gain(model.shape.norm), mass[self.listed])
        groups = [self._group(name, weight.requires_grad_()) for name, weight in self.weights.items()]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def _uniform(self, linear: Linear) -> Tensor:
        values = torch.rand(linear.rows, linear.columns, generator=self._random)
        return ((2 * values - 1) / math.sqrt(linear.columns)).to(self.device)

    def _start_scores(self, output: Tensor, mass: Tensor) -> None:
        """Start from the model's own head, cut down to the directions in which common tokens' logits vary most."""
        scores = self.head.linears["scores"]
        finals = self.examples.taps(self._order[:SAMPLED])[:, -output.shape[1] :].cpu()
        output, shares = output.cpu(), (mass.sqrt() / mass.sqrt().sum()).cpu()[:, None]
        output = (output - (output * shares).sum(0)) / TEMPERATURE
        variances, axes = torch.linalg.eigh(finals.T.cov())
        whitened = output @ (axes * variances.clamp_min(1e-4 * variances.mean()).sqrt())
        sizes, directions = (x[..., -scores.columns :] for x in torch.linalg.eigh(whitened.T @ (whitened * shares)))
        spreads = sizes.clamp_min(1e-6 * sizes.mean()) ** 0.25  # that a state's channels are to have
        rows = whitened @ directions / (spreads / spreads.square().mean().sqrt())
        usual = output @ finals.mean(0)
        assert scores.bias
        self.weights[scores.weight] = functional.pad(rows, (0, 0, 0, 1)).to(self.device)
        self.weights[scores.bias] = torch.cat([usual, usual.logsumexp(0, keepdim=True)]).to(self.device)

    def _group(self, name: str, weight: Tensor) -> dict[str, object]:
        scores = self.head.linears["scores"]
        rate = SCORES_RATE if name == scores.weight else LEARNING_RATE
        return {"params": [weight], "rate": rate, "weight_decay": WEIGHT_DECAY * (not name.startswith(scores.name))}

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = functional.linear(x, self.weights[linear.weight])
        return y.float() + self.weights[linear.bias] if linear.bias else y

    def norm(self, x: Tensor) -> Tensor:
        return norm(x)

    def concat(self, parts: list[Tensor]) -> Tensor:
        return self._thinned(torch.cat(parts, -1))

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def _thinned(self, x: Tensor) -> Tensor:
        """Dropout, with this object's own random numbers."""
        kept = torch.rand(x.shape, generator=self._random) >= DROPOUT
        return x * kept.to(x.device) / (1 - DROPOUT)

    def step(self, number: int) -> None:
        self._random.manual_seed(number)
        examples = self.examples
        places = self._order[number * BATCHES[0] :][: BATCHES[0]]
        loss = torch.zeros((), device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, has_fast_bfloat16(self.device)):
            taps = (examples.taps(places) - examples.mean) * examples.scale
            state = self.linear(self._thinned(taps), self.head.linears["start"])
            for depth, count in enumerate(BATCHES):
                at = places[:count].to(self.device) + depth
                state, scores = self.head.turn(self, state[:count], self._embeddings[examples.tokens[at]].float())
                likeliest = scores.log_softmax(-1).gather(1, self._entry[examples.likeliest[at + 1]])
                loss -= (likeliest * examples.chances(at + 1) * examples.drawn[at + 1, None]).sum() / BATCHES[0]
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1)
        for group in self._optimizer.param_groups:
            group["lr"] = group["rate"] * min((number + 1) / WARM_UP_STEPS, 1 - number / self.steps)
        self._optimizer.step()

    def snapshot(self) -> Arrays:
        moments = {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in self._optimizer.state[weight].items()
        }
        return _arrays(self.weights | moments)

    def restore(self, arrays: Arrays) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(torch.from_numpy(arrays[name]))
            moments = {key.partition("/")[2]: value for key, value in arrays.items() if key.startswith(f"{name}/")}
            self._optimizer.state[weight] = {key: torch.tensor(value).to(self.device) for key, value in moments.items()}

    def result(self) -> Arrays:
        """The tensors that `TrainedHead` reads."""
        vectors = {TAP_MEAN: self.examples.mean, TAP_SCALE: self.examples.scale, TOKEN_MEAN: self.token_mean}
        return _arrays(self.weights | vectors | {LISTED: self.listed.float()})


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
