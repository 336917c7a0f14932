import gymnasium
import numpy as np
import pytest

import tasksuite as ts

ENV_ID = "tasksuite.environments:tasksuite/CartPole-v0"
DEFAULT_TASK = (1, 0.1, 0.5, 9.8, 10)


def create_reference_env(task):
    env = gymnasium.make("CartPole-v1").unwrapped
    if task != DEFAULT_TASK:
        env.masscart, env.masspole, env.length, env.gravity, env.force_mag = task
        env.total_mass = env.masscart + env.masspole
        env.polemass_length = env.masspole * env.length
    return env


@pytest.mark.slow
@pytest.mark.parametrize("task", [DEFAULT_TASK, (1.7, 0.06, 0.8, 6.0, -13.0)], ids=["default", "modified"])
@pytest.mark.parametrize("seed", range(10))
def test_rollout_matches_gymnasium(task, seed):
    env = gymnasium.make(ENV_ID).unwrapped
    env.reset(seed=seed, options={"task": task})
    env.action_space.seed(seed)
    reference_env = create_reference_env(task)
    reference_env.reset()
    reference_env.state = env.simulator.state[0].copy()
    terminated = False
    while not terminated:
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        expected = reference_env.step(action)
        np.testing.assert_allclose(observation, expected[0], atol=1e-6)
        assert (reward, terminated, truncated) == expected[1:4]


@pytest.mark.slow
def test_expert_balances_pole_in_every_task():
    assert ts.family("control", system="cartpole").ceiling("test", range(300)).min() == 200
