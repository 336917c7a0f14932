import gymnasium
import pytest
import torch

import tasksuite as ts

FAMILY_OPTIONS = {"ways": 1, "shots": 400}


def collect_rewards(episode):
    learner = ts.learner("random", ts.family("bandit", **FAMILY_OPTIONS))
    return torch.cat([step.key.reward for step in ts.play(learner, episode).rounds], 1)


@pytest.fixture(scope="module")
def trial():
    return ts.family("bandit", **FAMILY_OPTIONS).episodes("test", range(20))


@pytest.fixture(scope="module")
def rewards(trial):
    return collect_rewards(trial)


@pytest.mark.slow
def test_restarted_trial_repeats_rewards(trial, rewards):
    assert torch.equal(collect_rewards(trial), rewards)


@pytest.mark.slow
def test_draw_option_resamples_rewards_but_not_tasks(rewards):
    resampled_rewards = collect_rewards(ts.family("bandit", draw=1, **FAMILY_OPTIONS).episodes("test", range(20)))
    assert not torch.equal(resampled_rewards, rewards)
    assert (rewards.mean(1) - resampled_rewards.mean(1)).abs().max() < 0.12 < rewards.mean(1).std()


def test_next_step_autoreset_is_rejected(monkeypatch):
    family = ts.family("bandit")
    monkeypatch.setattr(type(family), "simulator", lambda *_: gymnasium.make_vec("tasksuite/Bandit-v0", 1, "sync"))
    with pytest.raises(ValueError, match="SAME_STEP"):
        family.episodes("test", [0]).start()
