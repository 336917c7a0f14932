"""Training continues unchanged after each parameter's storage is rebound, as cuDNN's `flatten_parameters` does."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.training import compiler


def train_weights(family, options, mode, rebinds_storage):
    trainer = ts.Trainer(family, "maml", options | {"train.device": "cpu", "train.tasks": 4})
    trainer.mode = mode
    torch.manual_seed(0)
    for _ in range(3):
        trainer.step()
        if rebinds_storage:
            for parameter in trainer.learner.parameters():
                parameter.data = parameter.data.clone()
    assert trainer.mode == mode
    return parameters_to_vector(trainer.learner.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "mode"),
    [
        ("sinusoid", {"train.optimiser": "muon", "train.weight_decay": 0.1}, "eager"),
        ("sinusoid", {}, "traced"),
        ("sinusoid", {}, "compiled"),
        ("navigation", {"family.horizon": 3, "train.update": "ppo"}, "eager"),
        ("navigation", {"family.horizon": 3, "train.update": "trpo"}, "eager"),
    ],
)
def test_rebound_parameters_receive_the_same_updates(family, options, mode, monkeypatch):
    # Inductor is slow, so compiled mode runs the rewritten graph without it.
    monkeypatch.setattr(compiler, "_compile_with_inductor", lambda graph, example_inputs: graph.forward)
    with torch.random.fork_rng():
        rebound_weights = train_weights(family, options, mode, rebinds_storage=True)
        assert_close(rebound_weights, train_weights(family, options, mode, rebinds_storage=False))
