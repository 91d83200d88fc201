"""Checking that a graph's guesses change no logits, and counting how many tokens a step they yield."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mobilize.base.real_prompts import PROMPT_KINDS, PromptKind, loops
from mobilize.bundle.reader import QUIET_TOKENS
from mobilize.errors import CheckFailedError
from mobilize.export.architecture.shape import Shape
from mobilize.export.arrays import Floats
from mobilize.export.fidelity.scores import score_token
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.guessing.ahead import HISTORY, MEMO, AheadGuesser
from mobilize.export.model.guessing.tree import NODES
from mobilize.export.template.chat_format import ChatFormat

# The logits are the same to the last bit where a processor's kernels add in one order for any number of rows. Elsewhere
# a last bit can tip the rounding of an activation. That costs less than the bundle's own KLD, within these bounds.
LEAST_ALLOWED_KLD, MOST_ALLOWED_KLD = 1e-7, 0.02
REPLY_TOKENS = 48


@dataclass
class Steps:
    """A runner that notes what each call of `decode` did."""

    runner: GraphRunner
    sizes: list[int] = field(default_factory=list)  # for each call, the tokens that it ran. A hit runs none.
    displaced: int = 0  # how many hits were on a node outside the slot of its position

    def decode(self, token: int) -> Floats:
        logits = self.runner.decode(token)
        *ages, _, at, numbers = self.runner.read_state(MEMO).reshape(-1, NODES)
        node = int(at.argmax())
        self.sizes.append(0 if node else int(numbers[1]))
        self.displaced += node != ages[node][0] - 1
        return logits

    def last_path(self) -> list[int]:
        """The guessed tokens that lead to the last node of the step that has just run. None after a hit."""
        *ages, tokens, _, _ = self.runner.read_state(MEMO).reshape(-1, NODES)
        return [int(token) for token in tokens[ages[self.sizes[-1] - 1] > 0][1:]] if self.sizes[-1] else []

    def begin(self, prompt: Sequence[int], quiet: bool = False) -> None:
        """Prefill a new text. With `quiet`, the graph then takes it for one that is to get no guesses."""
        self.runner.position = 0
        self.runner.prefill(prompt)
        if quiet:
            history = self.runner.read_state(HISTORY)
            history[..., :QUIET_TOKENS] = 0
            self.runner.write_state(HISTORY, history)

    def write(self, prompt: Sequence[int], stops: Collection[int], count: int) -> list[int]:
        """A greedy reply of at most `count` tokens."""
        self.begin(prompt[:-1])
        tokens = [prompt[-1]]
        while len(tokens) <= count and (token := int(self.decode(tokens[-1]).argmax())) not in stops:
            tokens.append(token)
        return tokens[1:]


@dataclass(frozen=True)
class Gain:
    """What guesses did for the greedy replies to one kind of prompt."""

    kind: PromptKind
    tokens: int
    tokens_a_step: float
    speedup: float  # over a bundle that makes none, estimated from the sizes of the steps


@dataclass(frozen=True)
class Trial:
    guesser: AheadGuesser
    shape: Shape
    chat: ChatFormat
    context: int

    @property
    def prompts(self) -> list[tuple[PromptKind, list[int]]]:
        """The first few of each kind that fit. A drafter is judged on chat, so it gets more of those."""
        counts = {"chat": 2 if len(self.guesser.sources) == 1 else 6, "copy": 1}
        fitting = [each for each in self.chat.prompts if len(each[1]) + REPLY_TOKENS <= self.context]
        return [each for kind in PROMPT_KINDS for each in [p for p in fitting if p[0] == kind][: counts[kind]]]

    def run(self, runner: GraphRunner, prompt: Sequence[int]) -> list[int]:
        """The size of each step of one reply, with 0 for a hit. Nothing, if the reply loops."""
        steps = Steps(runner)
        return [] if loops(steps.write(prompt, self.chat.stops, REPLY_TOKENS)) else steps.sizes

    def gains(self, replies: Sequence[list[int]]) -> Iterator[Gain]:
        """`replies` has what `run` gave for each of the prompts."""
        costs = self.guesser.step_costs(self.shape, 0) + self.guesser.round_cost(self.shape)
        for kind in PROMPT_KINDS:
            sizes = [
                size for (own, _), reply in zip(self.prompts, replies, strict=True) if own == kind for size in reply
            ]
            if steps := [costs[size - 1] for size in sizes if size]:
                yield Gain(
                    kind, len(sizes), round(len(sizes) / len(steps), 2), round(float(len(sizes) / sum(steps)), 2)
                )


def require_same_logits(runner: GraphRunner, words: Sequence[int], own_kld: float) -> None:
    """Follow a few steps to the last guess of each, and then feed the same text with no guesses.

    The text is made of `words`, so that one phrase has gone on in two ways, and the tree branches.
    """
    distinct = list(dict.fromkeys(words))
    start, phrase, first, second = (distinct[a:b] for a, b in ((0, 4), (4, 8), (8, 10), (10, 12)))
    prompt = [*start, *phrase, *first, *phrase, *second, *phrase[:-1]]
    guessed, plain = Steps(runner), Steps(runner)
    guessed.begin(prompt)
    reply, actual = [], []
    for given in (phrase[-1], *phrase):
        actual.append(guessed.decode(given))
        path = guessed.last_path()
        actual += map(guessed.decode, path)
        reply += [given, *path]
    plain.begin(prompt, quiet=True)
    expected = [plain.decode(token) for token in reply]
    if 0 not in guessed.sizes or set(plain.sizes) != {1}:
        raise _fault("The graph makes no guess in a text that repeats itself, or guesses where it mustn't")
    kld = np.mean([score_token(*pair, 0).kld for pair in zip(expected, actual, strict=True)])
    if not np.isfinite(actual).all() or kld > np.clip(2 * own_kld, LEAST_ALLOWED_KLD, MOST_ALLOWED_KLD):
        raise _fault(f"The logits of guessed tokens differ from those of plain steps, with a KLD of {kld:.2g}")


def _fault(what: str) -> CheckFailedError:
    return CheckFailedError(f"{what}, so no bundle was written. That is a fault in mobilize. --draft none avoids it.")
