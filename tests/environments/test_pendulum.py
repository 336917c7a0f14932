import gymnasium
import numpy as np
import pytest

import tasksuite as ts

ENV_ID = "tasksuite.environments:tasksuite/Pendulum-v0"
DEFAULT_TASK = (1, 1, 10, 1)


@pytest.mark.slow
@pytest.mark.parametrize("task", [DEFAULT_TASK, (0.6, 1.5, 12.0, -1.0)], ids=["default", "modified"])
def test_rollout_matches_gymnasium(task):
    env = gymnasium.make(ENV_ID).unwrapped
    env.reset(seed=0, options={"task": task})
    env.action_space.seed(0)
    reference_env = gymnasium.make("Pendulum-v1").unwrapped
    if task != DEFAULT_TASK:
        reference_env.m, reference_env.l, reference_env.g, _ = task
    reference_env.reset()
    reference_env.state = env.simulator.state[0].copy()
    motor_strength = task[-1]
    max_speed = 0
    for _ in range(200):
        # Pushing along the velocity exercises both the torque limit and the speed limit.
        action = env.action_space.sample().astype(float) + 2 * motor_strength * np.sign(reference_env.state[1])
        observation, reward, *_ = env.step(action)
        expected_observation, expected_reward, *_ = reference_env.step(motor_strength * action)
        assert [*observation, reward] == pytest.approx([*expected_observation, expected_reward], abs=1e-5)
        max_speed = max(max_speed, abs(observation[2]))
    assert max_speed == 8


@pytest.mark.slow
def test_expert_swings_up_in_every_task():
    family = ts.family("control", system="pendulum")
    task_stream, _ = family.streams("test", range(300))
    envs = family.simulator("test", task_stream, 1)
    expert = family.expert("test", task_stream)
    observations, _ = envs.reset(seed=0)
    for step in range(199):
        observations, *_ = envs.step(expert(observations[:, None], step)[:, 0])
    assert observations[:, 0].min() > 0.99
