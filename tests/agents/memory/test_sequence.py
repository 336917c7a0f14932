import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts

HORIZON = 3
DARK_ROOM = ts.family("dark-room", horizon=HORIZON, shots=2)


def compute_initial_log_probs(learner, episode_indices):
    """Return each task's log-probability of action 0 at the first step of the first rollout, and of the second."""
    episode = DARK_ROOM.episodes("test", episode_indices)
    predictions = ts.play(learner, episode, torch.tensor(episode_indices)).predictions
    actions = torch.zeros(len(episode_indices), 1, dtype=torch.int64)
    return predictions[0].log_prob(actions)[:, 0], predictions[HORIZON].log_prob(actions)[:, 0]


@pytest.mark.parametrize("name", ["rl2", "transformer"])
def test_memory_persists_across_rollouts_but_not_across_tasks(name):
    learner = ts.learner(name, DARK_ROOM).eval()
    first_rollout, second_rollout = compute_initial_log_probs(learner, [0, 1, 2])
    assert (first_rollout - second_rollout).abs().min() > 1e-6
    other_tasks_first_rollout, _ = compute_initial_log_probs(learner, [7, 8])
    assert_close(other_tasks_first_rollout, first_rollout[:1].expand(2))


@pytest.mark.parametrize("name", ["rl2", "transformer"])
def test_remember_false_ignores_earlier_rollouts(name):
    learner = ts.learner(name, DARK_ROOM, {"remember": False})
    first_rollout, second_rollout = compute_initial_log_probs(learner, [0, 1, 2])
    assert_close(first_rollout, second_rollout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mann", "sgdstore", "snail"])
def test_online_accuracy_rises_after_first_instance(name):
    options = {"learner.backbone": "mlp", "learner.width": 32, "train.tasks": 16, "train.val_episodes": 2}
    run = ts.train(ts.family("glyphs", online=12, ways=3), name, steps=40, options=options)
    means = {row.metric: row.mean for row in ts.evaluate(run, episodes=200)}
    elimination_accuracy = (1 / 3 + 1 / 2 + 1) / 3  # The best possible on the first instance of each class.
    assert means["accuracy@1"] < elimination_accuracy
    assert means["accuracy@4"] > 0.5
