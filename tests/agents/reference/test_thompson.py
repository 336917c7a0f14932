import numpy as np
import pytest
from scipy import stats

import tasksuite as ts


@pytest.mark.slow
def test_return_matches_numpy_simulation():
    rng = np.random.default_rng(0)
    tasks = np.arange(100_000)
    success_probabilities = rng.random((len(tasks), 5))
    successes = np.zeros_like(success_probabilities)
    failures = np.zeros_like(success_probabilities)
    for _ in range(10):
        arms = rng.beta(1 + successes, 1 + failures).argmax(1)
        is_failure = rng.random(len(tasks)) > success_probabilities[tasks, arms]
        successes[tasks, arms] += ~is_failure
        failures[tasks, arms] += is_failure
    row = ts.evaluate("thompson", "bandit", episodes=20_000)[0]
    assert row.mean == pytest.approx(successes.sum(1).mean(), abs=2 * row.ci95)


@pytest.mark.parametrize(
    ("kind", "samples", "expected_frequency"),
    [
        ("bernoulli", 1, 3 / 4),  # The probability that Beta(3, 1) exceeds a uniform variable.
        ("bernoulli", 3, stats.binom.sf(1, 3, 3 / 4)),
        ("gaussian", 1, stats.norm.cdf(2 / 3 / np.sqrt(1 / 3 + 1))),
    ],
)
def test_arm_frequency_matches_posterior(kind, samples, expected_frequency, create_evidence, select_actions):
    learner = ts.learner("thompson", ts.family("bandit", kind=kind), {"samples": samples})
    arms = select_actions(learner, create_evidence(20_000, [0, 0], [1, 1], ways=2))
    assert (arms == 0).float().mean().item() == pytest.approx(expected_frequency, abs=0.01)
