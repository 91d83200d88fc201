"""The statistics, against values worked out by hand and against repeated sampling."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mobilize.export.fidelity.scores import score_token, summarize

logits = arrays(np.float32, 6, elements=st.floats(-1000, 1000, width=32))


def test_one_token():
    score = score_token(np.log(np.float32([0.6, 0.4])), np.log(np.float32([0.25, 0.75])) + 7, following=1)
    kld = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75)
    assert score == pytest.approx((-math.log(0.4), -math.log(0.75), kld, False), rel=1e-5)


@given(logits, logits)
def test_any_logits_give_finite_figures_and_equal_ones_give_zero(reference, other):
    assert score_token(reference, reference, 0)[2:] == (0, True)
    fidelity = summarize(np.array([score_token(reference, other, token) for token in range(6)]))
    assert np.isfinite([fidelity.perplexity.value, fidelity.perplexity.error, fidelity.kld_p99.value]).all()
    assert fidelity.kld_mean.value >= 0


def test_a_summary():
    kld = np.arange(101) / 100
    fidelity = summarize(np.stack([np.full(101, math.log(10)), np.full(101, math.log(11)), kld, kld < 0.5], 1))
    names = ("reference_perplexity", "perplexity", "perplexity_change", "kld_mean", "kld_median", "kld_p95", "kld_p99")
    assert [getattr(fidelity, name).value for name in names] == pytest.approx([10, 11, 0.1, 0.5, 0.5, 0.95, 0.99])
    assert fidelity.top1_agreement.value == pytest.approx(50 / 101)


@pytest.mark.parametrize(
    "name", ["perplexity", "perplexity_change", "kld_mean", "kld_median", "kld_p95", "top1_agreement"]
)
def test_standard_errors_match_the_spread_of_repeated_runs(name):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(300):
        loss = rng.exponential(2, 2000)
        scores = [loss, loss + rng.normal(0.1, 0.2, 2000), rng.exponential(0.1, 2000), rng.random(2000) < 0.9]
        estimates.append(getattr(summarize(np.stack(scores, 1)), name))
    assert np.mean([e.error for e in estimates]) == pytest.approx(np.std([e.value for e in estimates]), rel=0.15)
