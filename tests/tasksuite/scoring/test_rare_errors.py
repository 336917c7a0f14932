"""Intervals of nearly perfect classifiers."""

import numpy as np
import pytest

import tasksuite as ts
from tasksuite.scoring.episode_scores import EpisodeScores, average_scores, stack_seeds
from tasksuite.scoring.rare_errors import allow_for_rare_errors
from tasksuite.scoring.sampling_units import SamplingUnits
from tasksuite.scoring.statistics import compute_estimate, estimate_difference

UNITS = SamplingUnits(np.random.default_rng(0).random((400, 8)).argsort(1)[:, :5])


def create_accuracies(values):
    return allow_for_rare_errors({"accuracy": EpisodeScores.create(values, UNITS)})["accuracy"]


@pytest.mark.slow
def test_coverage_if_rare_pairs_cause_all_errors():
    """Each pair of classes is confusable with probability 0.02, and an episode has 10 pairs that cost 1/5 each."""
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(500):
        is_confusable = np.triu(rng.random((8, 8)) < 0.02, 1)
        pair_counts = is_confusable[UNITS.ids[:, :, None], UNITS.ids[:, None]].sum((1, 2))
        estimate = compute_estimate(create_accuracies(1 - pair_counts / 5))
        covered_count += abs(estimate.mean - (1 - 0.02 * 10 / 5)) <= estimate.ci95
    assert covered_count >= 450


def test_perfect_accuracy_allows_for_one_confusable_pair():
    labels = np.arange(200) // 25
    x = np.eye(8)[labels] + np.random.default_rng(0).normal(0, 0.01, (200, 8))
    (row,) = ts.evaluate("nearest", ts.family((x, labels)), split="all", episodes=100).only("accuracy")
    assert (row.mean, row.ci95_episodes) == (1, 0)
    assert row.ci95 == pytest.approx(10 / 28 / 5)


def test_limit_survives_seeds_and_averages_but_not_differences():
    perfect = create_accuracies(np.ones(400))
    assert compute_estimate(average_scores([stack_seeds([perfect] * 2), perfect])).ci95 == pytest.approx(10 / 28 / 5)
    assert estimate_difference(perfect, create_accuracies(np.full(400, 0.99))).sign == 1


def test_frequent_errors_keep_their_interval():
    values = np.random.default_rng(0).normal(0.8, 0.05, 400)
    assert compute_estimate(create_accuracies(values)) == compute_estimate(EpisodeScores.create(values, UNITS))
