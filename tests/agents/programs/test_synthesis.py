import pytest
import torch

import tasksuite as ts
from tasksuite.environments.karel.family import Karel


@pytest.mark.slow
def test_synthesis_learns_from_programs_and_never_reads_them_in_evaluation(monkeypatch):
    options = {
        "learner.width": 64,
        "train.compile": False,
        "train.lr": 0.02,
        "train.tasks": 48,
        "train.val_episodes": 4,
    }
    run = ts.train("karel", "karel-synthesis", steps=250, options=options)
    monkeypatch.setattr(type(run.learner), "training_loss", lambda *_: pytest.fail("Evaluation called training_loss."))
    accuracy = ts.evaluate(run, split="val", episodes=200)[0]
    assert accuracy.mean > 0.35
    assert accuracy.taught
    assert not accuracy.privileged

    sample_solved_episodes = Karel.solved

    def sample_with_empty_programs(*arguments):
        episode, programs = sample_solved_episodes(*arguments)
        return episode, torch.zeros_like(programs)

    monkeypatch.setattr(Karel, "solved", sample_with_empty_programs)
    assert ts.evaluate(run, split="val", episodes=200)[0].mean == accuracy.mean


def test_family_without_language_is_rejected():
    with pytest.raises(ts.UsageError, match="needs a language"):
        ts.learner("karel-synthesis", ts.family("sinusoid"))
