"""Intervals over episodes and seeds, paired differences, and multiple testing."""

import numpy as np
import pytest
from scipy import stats

from tasksuite.scoring.episode_scores import EpisodeScores, average_scores
from tasksuite.scoring.statistics import compute_estimate, estimate_difference, estimate_ratio, select_significant


def estimate_array(values):
    return compute_estimate(EpisodeScores.create(values))


def estimate_array_difference(first, second):
    return estimate_difference(EpisodeScores.create(first), EpisodeScores.create(second))


def simulate_scores(rng, seed_count, seed_std, episode_count=200):
    """Return scores with a true mean of 0, and random effects of the seed, the episode and their interaction."""
    seed_effects = seed_std * rng.normal(size=(seed_count, 1))
    episode_effects = rng.normal(size=episode_count)
    return seed_effects + episode_effects + 0.5 * rng.normal(size=(seed_count, episode_count))


def simulate_equal_learners(rng):
    """Return the scores of two equally good learners with three seeds, on the same episodes."""
    episode_effects = 5 * rng.normal(size=300)
    return [episode_effects + 0.002 * rng.normal(size=(3, 1)) + 0.1 * rng.normal(size=(3, 300)) for _ in range(2)]


def assert_nominal_coverage_of_zero(estimates):
    assert 0.93 <= np.mean([estimate.sign == 0 for estimate in estimates]) <= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize("seed_std", [0, 0.1, 0.3, 3])
def test_interval_over_seeds_has_nominal_coverage(seed_count, seed_std):
    rng = np.random.default_rng(seed_count)
    assert_nominal_coverage_of_zero(estimate_array(simulate_scores(rng, seed_count, seed_std)) for _ in range(4000))


@pytest.mark.slow
def test_interval_of_one_seed_has_nominal_coverage():
    rng = np.random.default_rng(0)
    assert_nominal_coverage_of_zero(estimate_array(rng.binomial(25, 0.9, (1, 200)) / 25 - 0.9) for _ in range(4000))


def test_seed_and_episode_variation_are_reported_separately():
    estimate = estimate_array(simulate_scores(np.random.default_rng(0), 200, 0.3, 2000))
    assert estimate.sd_seeds == pytest.approx(0.3, rel=0.15)
    assert estimate.ci95_episodes == pytest.approx(1.96 / 2000**0.5, rel=0.05)


def test_one_seed_has_no_seed_standard_deviation():
    assert estimate_array(np.ones((1, 5))).sd_seeds is None


@pytest.mark.slow
def test_difference_of_equal_learners_has_nominal_coverage():
    rng = np.random.default_rng(0)
    assert_nominal_coverage_of_zero(estimate_array_difference(*simulate_equal_learners(rng)) for _ in range(3000))


def test_pairing_detects_difference_smaller_than_unpaired_interval():
    first, second = simulate_equal_learners(np.random.default_rng(0))
    assert estimate_array(first).ci95 > 0.5
    assert estimate_array_difference(first + 0.05, second).sign == 1


def test_single_seed_pairs_with_every_seed_on_common_episodes():
    estimate = estimate_array_difference(np.array([[2.0, 3], [4, 5]]), np.array([[1.0, 2, 100]]))
    assert (estimate.mean, estimate.seeds, estimate.episodes) == (2, 2, 2)


def test_average_counts_every_episode_of_each_cell():
    cells = [EpisodeScores.create(np.array([1.0, 3])), EpisodeScores.create(np.array([0.0, 0, 12]))]
    assert average_scores(cells).mean() == 3


def test_ratio_divides_the_means():
    numerator = EpisodeScores.create(np.array([1.0, 2, 6]))
    assert estimate_ratio(numerator, EpisodeScores.create(np.array([4.0, 5, 9]))).mean == pytest.approx(0.5)


def test_p_value_matches_t_test():
    values = np.random.default_rng(0).normal(0.5, size=12)
    assert estimate_array(values).p_value == pytest.approx(stats.ttest_1samp(values, 0).pvalue)


@pytest.mark.parametrize(
    ("p_values", "expected"),
    [
        ({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005}, {"a", "d"}),
        ({"a": 0.016, "b": 0.024, "c": 0.049}, {"a", "b", "c"}),  # Bonferroni rejects only the first.
        ({"a": 0.03, "b": 0.04}, set()),  # The procedure stops at the first failure.
    ],
)
def test_holm_procedure_steps_down(p_values, expected):
    assert select_significant(p_values) == expected
