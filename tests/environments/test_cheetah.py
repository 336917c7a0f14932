import gymnasium
import numpy as np
import pytest
import torch

import tasksuite as ts

pytest.importorskip("mujoco")
ENV_ID = "tasksuite.environments:tasksuite/Cheetah-v0"


@pytest.mark.slow
@pytest.mark.parametrize(("goal", "task"), [("direction", 1), ("direction", -1), ("velocity", 0.7)])
def test_step_matches_gymnasium_dynamics_and_published_reward(goal, task):
    env = gymnasium.make(ENV_ID, goal=goal).unwrapped
    reference_env = gymnasium.make("HalfCheetah-v5").unwrapped
    env.reset(seed=0, options={"task": task})
    reference_env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (100, 6)):
        # The dynamics are chaotic, so every step is compared from the same state.
        reference_env.set_state(*np.split(env.simulator.state[0], 2))
        observation, reward, *_ = env.step(action)
        expected_observation, *_, info = reference_env.step(action)
        goal_reward = task * info["x_velocity"] if goal == "direction" else -abs(info["x_velocity"] - task)
        assert observation == pytest.approx(expected_observation, abs=1e-4)
        assert reward == pytest.approx(goal_reward - 0.05 * action @ action, abs=1e-4)


def test_initial_states_have_gymnasium_reset_noise():
    observations, _ = gymnasium.make_vec(ENV_ID, 2000).reset(seed=0)
    positions, velocities = np.split(observations, [8], 1)
    assert (positions.min(), positions.max(), velocities.std()) == pytest.approx((-0.1, 0.1, 0.1), abs=0.003)


@pytest.mark.slow
def test_trajectory_is_independent_of_thread_count(monkeypatch):
    def compute_final_observations(thread_count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
        envs = gymnasium.make_vec(ENV_ID, 7)
        envs.reset(seed=0)
        for actions in np.random.default_rng(0).uniform(-1, 1, (30, 7, 6)):
            observations, *_ = envs.step(actions)
        return observations

    assert np.array_equal(compute_final_observations(1), compute_final_observations(3))


def test_slowest_and_fastest_bound_target_velocities():
    velocities = ts.family("cheetah", goal="velocity", slowest=2, fastest=3).get_episode_tasks("test", range(1000))
    assert (velocities.min(), velocities.max()) == pytest.approx((2, 3), abs=0.02)


def test_velocity_range_requires_velocity_goal():
    with pytest.raises(ts.UsageError, match="goal=velocity"):
        ts.family("cheetah", fastest=3)


def test_direction_goal_warns_that_splits_share_tasks():
    family = ts.family("cheetah")
    assert set(family.get_episode_tasks("test", range(20))) == {-1, 1}
    assert "same two tasks" in family.notes("test")[0]
