"""Training the guesser to give the model's own next-token distribution, on text that the model wrote."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from mobilize.errors import BadInputError
from mobilize.export.weights.calibration.model import Original
from mobilize.export.weights.calibration.sampling import Rows
from mobilize.export.weights.calibration.store import Arrays
from mobilize.export.weights.guesser import matrix_sizes

EPOCHS, BATCH, WARM_UP_STEPS = 10, 512, 50
LEARNING_RATE = 1.0  # over the hidden size
DECAY, DROPOUT = 0.1, 0.1
REGRESSION = 10  # the weight of the distance between hidden states, against the cross-entropy
HELD_OUT, LEAST_EXAMPLES = 0.04, 256
IDS_PER_USE = 5000  # tokenizers give common tokens low ids, so an id lower by this much counts as one more use


class Trainer:
    """An example is a place in the text where the model chose a token, and then chose the next."""

    def __init__(self, model: Original, rows: Rows, hidden: Tensor, barred: Collection[int], seed: int) -> None:
        """`hidden` is the head's input after each token of a row but the last. `barred` tokens are of no use."""
        self.model, self.seed, self.steps_done, sizes = model, seed, 0, matrix_sizes(model.shape)
        used, chosen = torch.unique(rows.tokens[:, 1:], return_inverse=True)
        self.hidden, self.chosen, self.embeddings = hidden.to(model.device), chosen.to(model.device), model.embed(used)
        places = (rows.own[:, 1:-1] & rows.own[:, 2:]).nonzero()
        if len(places) < LEAST_EXAMPLES:
            raise BadInputError(
                f"The model's replies give only {len(places)} tokens to train a drafter on, since the prompts fill "
                "the rest. Raise --draft-tokens, or use --draft lookup."
            )
        self.examples, self.held_out = places.tensor_split([int(len(places) * (1 - HELD_OUT))])
        self.steps = -(-EPOCHS * len(self.examples) // BATCH)

        uses = rows.tokens[rows.own].bincount(minlength=model.shape.vocabulary).float()
        uses[sorted(barred)] = -torch.inf
        self.tokens = (uses - torch.arange(len(uses)) / IDS_PER_USE).topk(sizes["words"][0]).indices
        self.words = model.rows(model.shape.head.linears[0], self.tokens)

        generator = torch.Generator().manual_seed(seed)
        states, embeddings = self._take(self._draw(16 * BATCH, generator))[0].chunk(2, 1)
        self.mean = torch.cat([states.mean(0), embeddings.mean(0)])
        self.spread = torch.cat([states.std(0), embeddings.std().expand_as(states[0])]).clamp_min(1e-6)
        self.weights = {
            name: (torch.randn(size, generator=generator) / (3 * size[1]) ** 0.5).to(model.device).requires_grad_()
            for name, size in sizes.items()
            if name != "words"
        }
        self.optimizer = torch.optim.AdamW(self.weights.values(), betas=(0.9, 0.95), weight_decay=DECAY, fused=True)

    def _draw(self, count: int, generator: torch.Generator) -> Tensor:
        return self.examples[torch.randint(len(self.examples), (count,), generator=generator)]

    def _take(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The guesser's inputs, and the hidden states that it should predict."""
        row, step = places.T
        inputs = torch.cat([self.hidden[row, step].float(), self.embeddings[self.chosen[row, step]]], 1)
        return inputs, self.hidden[row, step + 1].float()

    def _predict(self, inputs: Tensor, kept: Tensor | float = 1) -> Tensor:
        x, weights, size = (inputs - self.mean) / self.spread * kept, self.weights, self.model.shape.hidden
        y = torch.cat([x, functional.silu(x @ weights["gate"].T) * (x @ weights["up"].T)], 1) @ weights["down"].T
        return torch.addcmul(self.mean[:size], y, self.spread[:size])

    def step(self) -> None:
        """What is drawn depends on the step alone, so a run that is resumed gives the same weights."""
        generator = torch.Generator().manual_seed(self.seed * self.steps + self.steps_done)
        inputs, following = self._take(self._draw(BATCH, generator))
        kept = (torch.rand(inputs.shape, generator=generator) > DROPOUT).to(inputs) / (1 - DROPOUT)
        chances, spread = (following @ self.words.T).softmax(1), self.spread[: following.shape[1]]
        with torch.enable_grad():
            predicted = self._predict(inputs, kept)
            loss = functional.cross_entropy(predicted @ self.words.T, chances)
            distance = functional.smooth_l1_loss(predicted / spread, following / spread)
            torch.autograd.backward(loss + REGRESSION * distance)
        share = min(1, (self.steps_done + 1) / WARM_UP_STEPS) * (1 - self.steps_done / self.steps)
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE / self.model.shape.hidden * share
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps_done += 1

    def accuracy(self) -> float:
        """On the held-out text, the share of guesses that are the model's likeliest token."""
        head, right = self.model.read(self.model.shape.head.linears[0].weight), 0
        for inputs, following in map(self._take, torch.split(self.held_out, BATCH)):
            guesses = self.tokens[(self._predict(inputs) @ self.words.T).argmax(1).cpu()]
            right += int((guesses == (following @ head.T).argmax(1).cpu()).sum())
        return right / len(self.held_out)

    def guesser(self) -> Arrays:
        """For `Guesser`. What all of `words` share changes no ranking, and would only make its rounding coarser."""
        words, size = self.words - self.words.mean(0), self.words.shape[1]
        folded = {"words": words * self.spread[:size], "bias": words @ self.mean[:size], "tokens": self.tokens.int()}
        return _arrays(self.weights | folded | {"mean": self.mean, "scale": 1 / self.spread})

    def snapshot(self) -> Arrays:
        states = {name: self.optimizer.state[weight] for name, weight in self.weights.items()}
        return _arrays(self.weights | {f"{name}.{key}": states[name][key] for name in states for key in states[name]})

    def resume(self, snapshot: Arrays) -> None:
        for key, array in snapshot.items():
            (name, _, part), value = key.partition("."), torch.tensor(array, device=self.model.device)
            if part:
                self.optimizer.state[self.weights[name]][part] = value
            else:
                self.weights[name].data = value
        self.steps_done = int(snapshot["down.step"])


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
