"""Telling a near tie between two tokens from a fault, where two greedy texts differ."""

import numpy as np

NEAR_TIE = 0.3  # between two logits. int8 activations move them by about half of this.
LIKELY = 20  # tokens. Where none of these fits a text, it is spelt by the letter.


def worst_choice(runner, prompt, written):
    """How far below the best logit the worst of the written tokens is. A near tie gives little, and a fault a lot."""
    runner.position = 0
    runner.prefill(prompt[:-1])
    logits = np.array([*map(runner.decode, [prompt[-1], *written[:-1]])])
    return (logits.max(1) - logits[range(len(written)), written]).max()


def as_written(runner, prompt, text, engine):
    """The tokens in which the model would most likely write a text. A tokenizer may split it in another way."""
    runner.position, written, fed = 0, [], len(prompt) - 1
    runner.prefill(prompt[:fed])
    while len(so_far := engine.detokenize(written)) < len(text):
        *_, logits = map(runner.decode, [*prompt, *written][fed:])
        fed = len(prompt) + len(written)
        longer = ((token, engine.detokenize([*written, token])) for token in np.argsort(-logits)[:LIKELY].tolist())
        fitting = ([token] for token, new in longer if new != so_far and text.startswith(new[: len(text)]))
        written += next(fitting, None) or engine.tokenize(text[len(so_far)])
    return written
