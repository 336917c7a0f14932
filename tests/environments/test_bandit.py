import gymnasium
import numpy as np
import pytest

import tasksuite as ts

ENV_ID = "tasksuite.environments:tasksuite/Bandit-v0"


def sample_arm_means(**options):
    return ts.family("bandit", **options).get_episode_tasks("test", range(4000))


def test_reward_rates_match_task_across_unseeded_resets():
    env = gymnasium.make(ENV_ID, arms=2).unwrapped
    env.reset(seed=0, options={"task": [0.1, 0.7]})
    reward_sums = np.zeros(2)
    for pull in range(4000):
        arm = pull % 2
        reward_sums[arm] += env.step(arm)[1]
        env.reset()
    assert reward_sums / 2000 == pytest.approx([0.1, 0.7], abs=0.03)


def test_probability_above_one_is_rejected():
    env = gymnasium.make(ENV_ID, arms=2).unwrapped
    with pytest.raises(ValueError, match="probability from 0 to 1"):
        env.reset(options={"task": [0.5, 1.5]})


def test_negative_action_is_rejected():
    env = gymnasium.make(ENV_ID, arms=2).unwrapped
    env.reset()
    with pytest.raises(ValueError, match="integer from 0 to 1"):
        env.step(-1)


def test_gaussian_means_and_noise_are_standard_normal():
    envs = gymnasium.make_vec(ENV_ID, 4000, kind="gaussian")
    envs.reset(seed=0)
    noise = envs.step(np.full(4000, 2))[1] - envs.tasks[:, 2]
    for values in (envs.tasks, noise):
        assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.05)


def test_correlated_arms_have_complement_of_best_probability():
    probabilities = sample_arm_means(kind="correlated", ways=4)
    sorted_probabilities = np.sort(probabilities)
    np.testing.assert_allclose(sorted_probabilities[:, :3] + sorted_probabilities[:, 3:], 1)
    assert sorted_probabilities[:, 3].mean() == pytest.approx(0.75, abs=0.01)
    assert np.bincount(probabilities.argmax(1)) / 4000 == pytest.approx(0.25, abs=0.03)


def test_lowest_and_highest_bound_arm_means():
    probabilities = sample_arm_means(lowest=0.2, highest=0.4)
    assert (probabilities.min(), probabilities.max()) == pytest.approx((0.2, 0.4), abs=1e-3)


def test_ceiling_matches_expected_maximum_of_five_uniforms():
    mean_ceiling = float(ts.family("bandit").ceiling("test", range(20_000)).mean())
    assert mean_ceiling == pytest.approx(10 * 5 / 6, abs=0.03)
