"""BOIL adapts the backbone under a fixed, meta-learned head."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.gradient.boil import BOIL
from tasksuite.protocol.runner import compute_training_loss

GLYPHS = ts.family("glyphs", ways=3, shots=2, queries=1)
LINES = ts.family("line", queries=4)


def test_loss_and_meta_gradient_equal_an_explicit_inner_loop():
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(784, 4, bias=False), nn.Tanh())
    learner = ts.learner(BOIL, GLYPHS, {"backbone": backbone, "inner_steps": 2, "inner_lr": 0.1})
    parameters = list(learner.parameters())
    weight, head_weight, head_bias = parameters
    support, query, key = episode = GLYPHS.episodes("val", [0])

    def compute_cross_entropy(weight, x, y):
        features = functional.linear(x[0].flatten(1), weight).tanh()
        return functional.cross_entropy(functional.linear(features, head_weight[:3], head_bias[:3]), y[0])

    for _ in range(2):
        inner_loss = 3 * compute_cross_entropy(weight, support.x, support.y)  # It is summed over the 3 ways.
        weight = weight - 0.1 * torch.autograd.grad(inner_loss, weight, create_graph=True)[0]
    expected = compute_cross_entropy(weight, query.x, key.y)
    actual = compute_training_loss(learner, [episode], torch.arange(1))
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (GLYPHS, {"head": "auto"}, "starts each task at zero"),
        (LINES, {"head": "zero"}, "starts each task at zero"),
        (LINES, {"backbone": "identity"}, "backbone has no trainable parameter"),
        (LINES, {"backbone": nn.Linear(1, 4).requires_grad_(False)}, "backbone has no trainable parameter"),
        (LINES, {"head_lr": 0.1}, "does not adapt the head"),
        (ts.family("bandit"), {}, "needs inputs with class labels or numeric targets"),
        (ts.family("density-2d"), {}, "needs inputs with class labels or numeric targets"),
    ],
)
def test_invalid_configuration_is_refused(family, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.learner(BOIL, family, options)


@pytest.mark.slow
def test_backbone_frozen_by_the_trainer_is_refused(tmp_path):
    ts.train(LINES, "maml", steps=1, out=tmp_path / "run", options={"train.val_episodes": 2}, progress=False)
    with pytest.raises(ts.UsageError, match=r"backbone has no trainable parameter.*train\.frozen"):
        ts.Trainer(LINES, BOIL, {"train.start": str(tmp_path / "run"), "train.frozen": True})


@pytest.mark.slow
def test_traced_gradient_equals_eager_gradient():
    trainer = ts.Trainer(LINES, BOIL, {"train.tasks": 2, "train.device": "cpu"})
    expected = trainer.strategies[0].compute_gradient(0)
    trainer.mode = "traced"
    assert_close(trainer.strategies[0].compute_gradient(0), expected, atol=1e-5, rtol=1e-4)
    assert trainer.mode == "traced"
