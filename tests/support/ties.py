"""Telling a near tie between two tokens from a fault, where two greedy texts differ."""

import numpy as np

NEAR_TIE = 0.3  # between two logits. int8 activations move them by about half of this.


def worst_choice(runner, prompt, written):
    """How far below the best logit the worst of the written tokens is. A near tie gives little, and a fault a lot."""
    runner.position = 0
    runner.prefill(prompt[:-1])
    logits = np.array([*map(runner.decode, [prompt[-1], *written[:-1]])])
    return (logits.max(1) - logits[range(len(written)), written]).max()
