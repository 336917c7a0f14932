import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import tasksuite as ts
from tasksuite.runs.fingerprints import collect_rounds

SMALL_FAMILY_OPTIONS = {
    "bandit": {},
    "tabular-mdp": {"shots": 3, "horizon": 4},
    "dark-room": {"shots": 2, "side": 4},
    "navigation": {"shots": 2, "queries": 2, "horizon": 5},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", SMALL_FAMILY_OPTIONS)
def test_env_passes_gymnasium_checker(name):
    check_env(ts.TrialEnv(name, **SMALL_FAMILY_OPTIONS[name]), skip_render_check=True)


def serialize_rollouts(values):
    """Reorder `(batch step) rollout ...`, with two batches, as `(batch rollout) step ...`."""
    return values.unflatten(0, (2, -1)).transpose(1, 2).flatten(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_FAMILY_OPTIONS)
def test_rewards_match_family_episode_under_same_actions(name):
    family = ts.family(name, **SMALL_FAMILY_OPTIONS[name])
    rounds = collect_rounds(family, "test", [5])
    actions = torch.stack([step.key.y[0] for step in rounds])
    expected_rewards = torch.stack([step.key.reward[0] for step in rounds])
    expected_return = expected_rewards.sum()
    if family.updates:  # Two batches of two parallel rollouts, which TrialEnv runs in sequence.
        actions = serialize_rollouts(actions)
        expected_rewards = serialize_rollouts(expected_rewards)
        expected_return = expected_rewards[2:].sum() / 2

    env = ts.TrialEnv(family, "test")
    env.reset(options={"index": 5})
    observations, rewards, terminated, truncated, _ = zip(*map(env.step, actions.flatten(0, 1).numpy()), strict=True)
    np.testing.assert_allclose(np.stack(observations)[:, -2], expected_rewards.flatten(), rtol=1e-5)
    assert sum(rewards) == pytest.approx(float(expected_return))
    assert terminated == (False,) * (len(terminated) - 1) + (True,)
    assert not any(truncated)


def test_observation_contains_previous_action_reward_and_done_flag():
    env = ts.TrialEnv("dark-room", horizon=2, shots=2)
    assert env.reset(seed=0)[0].tolist() == [4, 4, 0, 0, 0, 0, 0, 0, 0]
    observation, reward, *_ = env.step(1)
    assert observation.tolist() == [5, 4, 0, 1, 0, 0, 0, reward, 0]
    observation, reward, terminated, *_ = env.step(3)
    assert observation.tolist() == [4, 4, 0, 0, 0, 1, 0, reward, 1]
    assert not terminated
    assert env.reset()[0].tolist() == [4, 4, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("pay_practice", "reward_weight"), [(False, 0), (True, 0.5)])
def test_adaptation_step_clips_action_and_weights_reward(pay_practice, reward_weight):
    env = ts.TrialEnv("navigation", shots=2, pay_practice=pay_practice)
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.array([3.0, -0.5]))
    np.testing.assert_allclose(observation[:4], [0.1, -0.05, 1, -0.5])
    assert observation[-2] < 0
    assert reward == pytest.approx(reward_weight * observation[-2])


def test_seed_determines_sequence_of_tasks():
    env = ts.TrialEnv("bandit")

    def sample_indices(seed):
        return [env.reset(seed=reset_seed)[1]["index"] for reset_seed in (seed, None, None)]

    indices = sample_indices(0)
    assert sample_indices(0) == indices
    assert len({*indices, *sample_indices(1)}) == 6


def test_family_without_environment_is_rejected():
    with pytest.raises(ts.UsageError, match="sinusoid has none"):
        ts.TrialEnv("sinusoid")


def test_wrapper_option_is_rejected():
    with pytest.raises(ts.UsageError, match=r"does not apply family\.input_noise"):
        ts.TrialEnv("navigation", input_noise=0.1)


@pytest.fixture(scope="module")
def one_pull_env():
    return ts.TrialEnv("bandit", shots=1)


@pytest.mark.parametrize(("options", "message"), [({"task": 1}, "index"), ({"index": -1}, "must be an integer from 0")])
def test_invalid_reset_options_are_rejected(one_pull_env, options, message):
    with pytest.raises(ts.UsageError, match=message):
        one_pull_env.reset(options=options)


@pytest.mark.parametrize("action", [5, -1, 0.5, [1]], ids=str)
def test_invalid_action_is_rejected(one_pull_env, action):
    one_pull_env.reset(seed=0)
    with pytest.raises(ts.UsageError, match="is not in Discrete"):
        one_pull_env.step(action)


def test_step_after_trial_requires_reset(one_pull_env):
    one_pull_env.reset(seed=0)
    one_pull_env.step(0)
    with pytest.raises(gymnasium.error.ResetNeeded):
        one_pull_env.step(0)
