import gymnasium
import numpy as np
import pytest

import tasksuite as ts

ENV_ID = "tasksuite.environments:tasksuite/Navigation-v0"


def test_zero_actions_return_minus_mean_distance_per_step():
    family = ts.family("navigation")
    envs = family.simulator("test", family.streams("test", range(20_000))[0], 1)
    envs.reset(seed=0)
    zero_actions = np.zeros((20_000, 2))
    returns = sum(envs.step(zero_actions)[1] for _ in range(family.longest))
    assert returns.mean() == pytest.approx(-100 * (2**0.5 + np.arcsinh(1)) / 6, abs=0.3)  # -38.3


@pytest.fixture
def two_step_env():
    env = gymnasium.make(ENV_ID, horizon=2)
    env.reset(seed=0, options={"task": [0.2, -0.055]})
    return env


def test_action_is_clipped_to_maximum_step_size(two_step_env):
    position, reward, terminated, truncated, _ = two_step_env.step(np.array([5, -0.05]))
    assert [*position, reward] == pytest.approx([0.1, -0.05, -np.hypot(0.1, 0.005)])
    assert (terminated, truncated) == (False, False)


def test_reaching_goal_at_horizon_terminates_without_truncation(two_step_env):
    two_step_env.step(np.array([5, -0.05]))
    assert two_step_env.step(np.array([0.1, 0]))[1:4] == (pytest.approx(-0.005), True, False)


def test_goals_are_uniform_between_inner_and_outer_squares():
    goals = ts.family("navigation", beyond=0.5, reach=1.0).get_episode_tasks("test", range(4000))
    max_norms = np.abs(goals).max(1)
    assert max_norms.min() >= 0.5
    assert max_norms.max() <= 1
    assert (max_norms < 0.75).mean() == pytest.approx((0.75**2 - 0.5**2) / (1 - 0.5**2), abs=0.03)
