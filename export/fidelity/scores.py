"""The statistics of llama.cpp's llama-perplexity, which compare two models' predictions token by token."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobilize.base.estimate import Estimate, mean
from mobilize.export.arrays import Floats

Doubles = NDArray[np.float64]


class TokenScore(NamedTuple):
    reference_loss: float  # the negative log-likelihood of the token that follows, in nats
    loss: float
    kld: float
    same_top: bool


@dataclass(frozen=True)
class Fidelity:
    tokens: int
    reference_perplexity: Estimate
    perplexity: Estimate
    perplexity_change: Estimate  # as a share of the reference's
    kld_mean: Estimate
    kld_median: Estimate
    kld_p95: Estimate
    kld_p99: Estimate
    top1_agreement: Estimate


def score_token(reference: Floats, logits: Floats, following: int) -> TokenScore:
    (p, log_p), (_, log_q) = _softmax(reference), _softmax(logits)
    kld = float(np.einsum("i,i", p, log_p - log_q))
    kld = math.inf if math.isnan(kld) else max(0.0, kld)
    return TokenScore(-log_p[following], -log_q[following], kld, bool(reference.argmax() == logits.argmax()))


def _softmax(logits: Floats) -> tuple[Doubles, Doubles]:
    shifted = logits.astype(np.float64) - logits.max()
    weights = np.exp(shifted)
    total = weights.sum()
    return weights / total, shifted - math.log(total)


def summarize(scores: Doubles) -> Fidelity:
    """Summarize an array that has a `TokenScore` in each row."""
    reference_loss, loss, kld, same_top = scores.T
    ratio = _exp(mean(loss - reference_loss))
    return Fidelity(
        tokens=len(scores),
        reference_perplexity=_exp(mean(reference_loss)),
        perplexity=_exp(mean(loss)),
        perplexity_change=Estimate(ratio.value - 1, ratio.error),
        kld_mean=mean(kld),
        kld_median=_quantile(kld, 0.5),
        kld_p95=_quantile(kld, 0.95),
        kld_p99=_quantile(kld, 0.99),
        top1_agreement=mean(same_top),
    )


def _exp(estimate: Estimate) -> Estimate:
    value = math.exp(min(estimate.value, 600))  # a ruined bundle still gets a figure that JSON can hold
    return Estimate(value, value * estimate.error)


def _quantile(values: Doubles, share: float) -> Estimate:
    """Estimate a quantile. Its error is half the gap between the values one standard deviation of rank to each side."""
    deviation = math.sqrt(share * (1 - share) / len(values))
    low, middle, high = np.quantile(values, np.clip([share - deviation, share, share + deviation], 0, 1))
    return Estimate(float(middle), float(high - low) / 2)
