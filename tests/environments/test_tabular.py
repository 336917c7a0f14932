import gymnasium
import numpy as np
import pytest

import tasksuite as ts

ENV_ID = "tasksuite.environments:tasksuite/TabularMDP-v0"


def evaluate_mean_return(learner):
    return ts.evaluate(learner, "tabular-mdp", episodes=1000, progress=False)[0].mean


def compute_mean_ceiling(episode_count, **options):
    return float(ts.family("tabular-mdp", **options).ceiling("test", range(episode_count)).mean())


def test_rewards_and_transitions_are_independent_samples_from_task():
    task = np.tile([0.0, 1, 0, 0], (3, 2, 1))
    task[0, 1] = 2.5, 0.2, 0.5, 0.3
    envs = gymnasium.make_vec(ENV_ID, 5000, states=3, actions=2)
    initial_states, _ = envs.reset(seed=0, options={"task": [task] * 5000})
    assert not initial_states.any()
    states, rewards, *_ = envs.step(np.ones(5000, int))
    assert np.bincount(states) / 5000 == pytest.approx([0.2, 0.5, 0.3], abs=0.025)
    assert (rewards.mean(), rewards.std()) == pytest.approx((2.5, 1), abs=0.05)
    assert abs(np.corrcoef(states, rewards)[0, 1]) < 0.05


def test_unnormalized_probabilities_are_rejected():
    with pytest.raises(ValueError, match="probability of each next state"):
        gymnasium.make(ENV_ID, states=2, actions=1).reset(options={"task": np.ones((2, 1, 3))})


@pytest.mark.slow
def test_random_policy_returns_prior_mean():
    assert evaluate_mean_return("random") == pytest.approx(100, abs=2)


@pytest.mark.slow
def test_oracle_return_matches_value_iteration():
    assert evaluate_mean_return("oracle") == pytest.approx(compute_mean_ceiling(1000), abs=1.5)


@pytest.mark.slow
def test_optimal_policy_exceeds_greedy_return():
    greedy_reward = 1 + 1.16296  # 1 plus the expected maximum of five standard normals.
    assert compute_mean_ceiling(2000, shots=1, horizon=1) == pytest.approx(greedy_reward, abs=0.05)
    assert compute_mean_ceiling(2000, shots=1, horizon=10) > 10 * greedy_reward + 0.15
