"""The Gaussian-process family and its posterior."""

import math

import pytest
import torch
from scipy import stats

import tasksuite as ts
from tasksuite.core.memory import measure_peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["rbf", "matern", "periodic"])
def test_samples_have_the_kernel_covariance(kernel):
    family = ts.family("gp", kernel=kernel, queries=2)
    _, query, key = family.episodes("train", range(20_000))
    kernels = family.sample_kernels("train", range(20_000))
    distance = (query.x[:, 0, 0] - query.x[:, 1, 0]).abs()
    matern_distance = 5**0.5 * distance / kernels.length
    correlation = {
        "rbf": torch.exp(-(distance**2) / (2 * kernels.length**2)),
        "matern": (1 + matern_distance + matern_distance**2 / 3) * torch.exp(-matern_distance),
        "periodic": torch.exp(-2 * torch.sin(math.pi * distance / kernels.period) ** 2 / kernels.length**2),
    }[kernel]
    variance = 2 * kernels.scale**2 * (1 - correlation) + 2 * 0.02**2
    assert stats.kstest((key.y[:, 0, 0] - key.y[:, 1, 0]) / variance.sqrt(), "norm").pvalue > 0.001


@pytest.mark.slow
def test_posterior_nll_exceeds_the_oracle_by_a_tenth_of_a_nat():
    family = ts.family("gp")
    support, query, key = family.episodes("test", range(1000))
    x, y, query_x = (tensor[..., 0].double() for tensor in (support.x, support.y, query.x))
    oracle, _ = family.sample_kernels("test", range(1000)).condition(x, y, support.mask, query_x)
    (posterior_nll,) = ts.evaluate("posterior", family, episodes=1000).only("nll")
    assert posterior_nll.mean + oracle.log_prob(key.y).mean() == pytest.approx(0.10, abs=0.025)


@pytest.mark.slow
def test_posterior_memory_does_not_scale_with_the_kernel_count():
    family = ts.family("gp", shots=300)
    episode = family.episodes("test", [0])
    unchunked_bytes = 256 * 300**2 * 8
    assert measure_peak_bytes(lambda: ts.play(ts.learner("posterior", family), episode)) < unchunked_bytes / 3


def test_chunking_changes_no_episode_or_prediction(monkeypatch):
    family = ts.family("gp")
    expected = ts.play(ts.learner("posterior", family), family.episodes("test", range(3)))
    monkeypatch.setattr("tasksuite.families.gp._CHUNK_SIZE", 2000)
    actual = ts.play(ts.learner("posterior", family), family.episodes("test", range(3)))
    torch.testing.assert_close((actual.rounds, actual.predictions), (expected.rounds, expected.predictions))


def test_covariance_matrix_above_the_limit_is_refused():
    with pytest.raises(ts.UsageError, match=r"at most 12,000 points.*family\.queries=100000"):
        ts.family("gp", queries=100_000)
