from functools import cache

import pytest
import torch

import tasksuite as ts
from tasksuite.agents.reference.optimal import (
    MAX_BELIEF_COUNT,
    compute_max_horizon,
    compute_optimal_return,
    solve_bandit,
)


@pytest.mark.parametrize(
    ("arm_count", "horizon", "expected"),
    [(5, 10, 6.660), (10, 10, 6.714), (50, 10, 6.714), (1, 30, 15), (2, 2, 13 / 12)],
)
def test_optimal_return_matches_known_value(arm_count, horizon, expected):
    assert compute_optimal_return(arm_count, horizon) == pytest.approx(expected, abs=5e-4)


@cache
def compute_value_recursively(beta_parameters, horizon):
    """Return the optimal expected return of arms whose posteriors have these pairs of Beta parameters."""
    if horizon == 0:
        return 0
    action_values = []
    for arm, (alpha, beta) in enumerate(beta_parameters):
        preceding_arms = beta_parameters[:arm]
        later_arms = beta_parameters[arm + 1 :]
        success_value = compute_value_recursively((*preceding_arms, (alpha + 1, beta), *later_arms), horizon - 1)
        failure_value = compute_value_recursively((*preceding_arms, (alpha, beta + 1), *later_arms), horizon - 1)
        action_values.append((alpha * (1 + success_value) + beta * failure_value) / (alpha + beta))
    return max(action_values)


def test_optimal_return_matches_recursion_over_ordered_arms():
    assert compute_optimal_return(3, 8) == pytest.approx(compute_value_recursively(((1, 1),) * 3, 8), abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("arm_count", [5, 50])
def test_policy_achieves_optimal_return(arm_count):
    row = ts.evaluate("optimal", "bandit", ways=arm_count, episodes=5000)[0]
    assert row.mean == pytest.approx(compute_optimal_return(arm_count, 10), abs=1.5 * row.ci95)


@pytest.mark.slow
def test_max_horizon_is_largest_within_belief_limit():
    horizon = compute_max_horizon(2)
    belief_count = len(solve_bandit(2, horizon, torch.device("cpu")).keys)
    assert belief_count <= MAX_BELIEF_COUNT < belief_count * ((horizon + 1) / horizon) ** 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 10_000}, "at most 21 pulls of 5 arms"),
        ({"kind": "correlated"}, "independent arms"),
        ({"kind": "gaussian"}, "pay 0 or 1"),
        ({"lowest": 0.5}, "uniform from 0 to 1"),
    ],
)
def test_unsupported_bandit_is_rejected(options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.learner("optimal", ts.family("bandit", **options))
