"""The sinusoid and line families and their posteriors."""

import math

import pytest
import torch
from scipy import stats

import tasksuite as ts


def evaluate_mse(learner, family, episode_count):
    (row,) = ts.evaluate(learner, family, episodes=episode_count).only("mse")
    return row


def test_sinusoid_parameters_have_the_published_ranges():
    support = ts.family("sinusoid").episodes("train", range(3000)).support
    basis = torch.cat([support.x.sin(), -support.x.cos()], -1)
    sine_weights, cosine_weights = torch.linalg.lstsq(basis, support.y).solution[..., 0].T
    amplitudes = sine_weights.hypot(cosine_weights)
    phases = cosine_weights.atan2(sine_weights)
    for sample, low, high in ((amplitudes, 0.1, 5), (phases, 0, math.pi), (support.x.flatten(), -5, 5)):
        assert stats.kstest(sample, stats.uniform(low, high - low).cdf).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "second_moment"),
    [("sinusoid", 4.2517), ("line", 28.0), ("sine-line", (4.2517 + 28) / 2 + 0.09), ("gp", 0.37 + 0.02**2)],
)
def test_zero_prediction_scores_the_second_moment(name, second_moment):
    row = evaluate_mse("random", name, 20_000)
    assert row.mean == pytest.approx(second_moment, abs=2 * row.ci95)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sinusoid", "line"])
def test_three_noiseless_points_determine_the_curve(name):
    assert evaluate_mse("posterior", ts.family(name, shots=3), 200).mean < 1e-3


@pytest.mark.slow
def test_posterior_mean_matches_importance_sampling_from_the_prior():
    family = ts.family("sine-line", shots=2, queries=4)
    episode = family.episodes("test", range(10))
    posterior_means = ts.play(ts.learner("posterior", family), episode).predictions[0].point()[..., 0]
    prior_stream = ts.Stream.of("prior", torch.arange(400_000)[:, None])
    for task in range(10):
        x = torch.cat([episode.support.x[task], episode.query.x[task]]).T.double()
        curves = family.evaluate_curve(prior_stream, x, prior_stream)
        weights = (-(curves[:, :2] - episode.support.y[task].T).square().sum(1) / (2 * 0.3**2)).softmax(0)
        torch.testing.assert_close(posterior_means[task], weights @ curves[:, 2:], atol=0.1, rtol=0.05)
