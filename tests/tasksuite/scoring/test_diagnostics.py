"""Calibration, the worst tenth, sensitivity to support order, and the common score."""

import numpy as np
import pytest
import torch
from scipy import stats

import tasksuite as ts
from tasksuite.predictions import Categorical, Mixture, Normal
from tasksuite.protocol.metrics import ACCURACY, MSE
from tasksuite.protocol.runner import Transcript
from tasksuite.scoring import diagnostics
from tasksuite.scoring.statistics import compute_ci95


def evaluate_means(*args, **kwargs):
    return {row.metric: row.mean for row in ts.evaluate(*args, **kwargs, all_metrics=True)}


def compute_calibration_error(prediction, y):
    x = torch.zeros(*y.shape[:2], 1)
    transcript = Transcript([ts.Round.labelled(x, y, x, y)], [prediction])
    return diagnostics.compute_calibration_error(diagnostics.compute_calibration_gaps(transcript)).mean()


def assert_nominal_coverage(samples, expected_mean):
    is_covered = [abs(sample.mean() - expected_mean) < compute_ci95(sample) for sample in samples]
    assert 0.93 <= np.mean(is_covered) <= 0.97


def test_calibration_of_classes_is_expected_calibration_error():
    # Half the predictions have confidence 0.9 and accuracy 0.5. The others have confidence 0.7 and accuracy 1.
    probabilities = torch.tensor([[[0.9, 0.1], [0.7, 0.3]]] * 2)
    error = compute_calibration_error(Categorical(probabilities.log()), torch.tensor([[0, 0], [1, 0]]))
    assert error == pytest.approx(0.5 * 0.4 + 0.5 * 0.3)


@pytest.mark.parametrize("predicted_std", [1.0, 0.5])
def test_calibration_of_values_is_mean_coverage_error(predicted_std):
    y = ts.Stream.of("y", torch.arange(400)).each(100).normal().float()[..., None]
    normal = Normal(torch.zeros_like(y), torch.full_like(y, predicted_std))
    duplicated_parameters = (parameter[:, :, None].expand(-1, -1, 2, -1) for parameter in normal)
    equivalent_mixture = Mixture(torch.zeros(400, 100, 2), *duplicated_parameters)
    levels = np.linspace(0.1, 0.9, 9)
    coverage = 2 * stats.norm.cdf(predicted_std * stats.norm.ppf(0.5 + levels / 2)) - 1
    for prediction in (normal, equivalent_mixture):
        assert compute_calibration_error(prediction, y) == pytest.approx(np.abs(coverage - levels).mean(), abs=0.005)


@pytest.mark.parametrize(("metric", "expected"), [(ACCURACY, 4.5), (MSE, 94.5)])
def test_worst_tenth_is_mean_of_worst_scores(metric, expected):
    scores = torch.randperm(100, generator=torch.Generator().manual_seed(0)).double()
    assert diagnostics.compute_worst_tenth(scores, metric).mean() == pytest.approx(expected)


def test_worst_tenth_interval_has_nominal_coverage():
    simulations = torch.tensor(np.random.default_rng(0).normal(size=(2000, 1000)))
    samples = [diagnostics.compute_worst_tenth(scores, MSE).numpy() for scores in simulations]
    assert_nominal_coverage(samples, stats.norm.pdf(stats.norm.ppf(0.9)) / 0.1)


def test_order_metric_distinguishes_permutation_invariant_learner():
    family = ts.family("sinusoid")
    assert evaluate_means(ts.learner("transformer", family), family, episodes=20)["order"] < 1e-10
    assert evaluate_means(ts.learner("recurrent", family), family, episodes=20)["order"] > 1e-5


@pytest.mark.parametrize("family", ["glyphs", "sine-line", "bandit"])
def test_common_score_of_random_is_zero(family):
    assert evaluate_means("random", family, episodes=100)["score"] == pytest.approx(0, abs=1e-9)


def test_common_score_of_exact_prediction_is_one():
    assert evaluate_means("posterior", "line", episodes=50)["score"] == pytest.approx(1, abs=1e-6)


def test_common_score_at_noise_ceiling_is_one():
    means = evaluate_means("posterior", ts.family("line", noise=2), shots=200, episodes=100)
    assert means["score"] == pytest.approx(1, abs=0.02)


def test_common_score_rescales_accuracy():
    means = evaluate_means("nearest", "glyphs", ways=4, episodes=50)
    assert means["score"] == pytest.approx((means["accuracy"] - 1 / 4) / (3 / 4))


@pytest.mark.slow
def test_common_score_rescales_return():
    means = evaluate_means("thompson", "bandit", episodes=20_000)
    random_return = 5
    best_arm_return = 10 * 5 / 6  # Ten pulls of the best of five uniform arms.
    expected = (means["return"] - random_return) / (best_arm_return - random_return)
    assert means["score"] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_common_score_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    family = ts.family("line")
    baseline_errors = torch.tensor(rng.exponential(4, (2000, 500)))
    learner_errors = baseline_errors * torch.tensor(rng.uniform(0, 0.6, (2000, 500)))
    samples = [
        diagnostics.compute_common_score({"mse": errors}, baseline_scores, family, "test").numpy()
        for errors, baseline_scores in zip(learner_errors, baseline_errors, strict=True)
    ]
    assert_nominal_coverage(samples, 0.7)
