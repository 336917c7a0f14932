import numpy as np
import pytest
from scipy import optimize, stats

import tasksuite as ts
from tasksuite.agents.reference.gittins import TABLE_SIZE, compute_index_table, compute_optimistic_bonuses


@pytest.mark.slow
def test_discounted_indices_match_published_table():
    indices = compute_index_table(80, discount=0.9).indices[-1, [0, 1, 2, 9], [0, 1, 2, 1]]
    assert indices.tolist() == pytest.approx([0.7029, 0.6346, 0.6010, 0.8695], abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("successes", "failures", "horizon"), [(0, 0, 1), (0, 0, 2), (3, 1, 30), (0, 0, 300), (40, 3, 250)]
)
def test_finite_horizon_indices_match_root_finding(successes, failures, horizon):
    def compute_advantage(retirement_reward):
        advantages = np.zeros(horizon + 1)  # by the number of further successes
        for pull_count in reversed(range(horizon)):
            means = (1 + successes + np.arange(pull_count + 1)) / (2 + successes + failures + pull_count)
            values = advantages.clip(0)
            advantages = means - retirement_reward + means * values[1:] + (1 - means) * values[:-1]
        return advantages[0]

    table = compute_index_table(300)
    expected = optimize.brentq(compute_advantage, 0, 1)
    assert table.indices[table.rows[horizon - 1], successes, failures] == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("failures", "expected_arm"), [(2, 0), (TABLE_SIZE, 1)])
def test_index_beyond_table_is_posterior_mean(failures, expected_arm, create_evidence, select_actions):
    learner = ts.learner("gittins", ts.family("bandit", ways=2, shots=300))
    rewards = [1] * (TABLE_SIZE + 5) + [0] * failures
    assert select_actions(learner, create_evidence(1, [0] * len(rewards), rewards, ways=2)).item() == expected_arm


def test_gaussian_bonuses_solve_fixed_point_equation():
    z = compute_optimistic_bonuses(10_000).double().numpy()
    assert z == pytest.approx(np.arange(10_000) * (stats.norm.pdf(z) - z * stats.norm.sf(z)), abs=1e-4)
