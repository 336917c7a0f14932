"""MAML++ has per-step learning rates and normalization parameters, and an annealed multi-step loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.gradient.maml_plus_plus import MAMLPlusPlus
from tasksuite.protocol.runner import compute_training_loss

LINES = ts.family("line", queries=4)
GLYPHS = ts.family("glyphs", ways=3, shots=2, queries=1)
EPISODE = LINES.episodes("val", [0])


def create_backbone():
    backbone = nn.Sequential(nn.Linear(1, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())
    backbone[0].weight.data = torch.tensor([[0.5], [-1.0], [0.2]])
    return backbone


def create_perturbed_learner(**options):
    """Return a learner whose learning rates and normalization parameters differ between all 3 steps."""
    learner = ts.learner(MAMLPlusPlus, LINES, {"backbone": create_backbone(), "inner_steps": 3, **options}).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in (*learner.rate_multipliers.parameters(), *learner.norm_offsets.parameters()):
        parameter.data += torch.randn(parameter.shape, generator=generator)
    return learner


def run_explicit_inner_loop(learner, steps):
    """Return the query predictions of `EPISODE` after each of `steps`, which index the per-step parameters."""
    linear_weight, scale, shift, *head = learner.network.parameters()
    weights = [linear_weight, *head]
    support_x, support_y, query_x = (x[0].double() for x in (EPISODE.support.x, EPISODE.support.y, EPISODE.query.x))

    def predict_values(weights, step, x):
        variance, mean = torch.var_mean(support_x @ weights[0].T, 0, correction=0)
        scale_offset, shift_offset = learner.norm_offsets[step]
        normalized = (x @ weights[0].T - mean) / (variance + 1e-5).sqrt()
        return functional.linear((normalized * (scale + scale_offset) + shift + shift_offset).tanh(), *weights[1:])

    predictions = []
    for step in steps:
        loss = functional.mse_loss(predict_values(weights, step, support_x), support_y)
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        rates = 0.01 * learner.rate_multipliers[step]
        weights = [weight - rate * gradient for weight, rate, gradient in zip(weights, rates, gradients, strict=True)]
        predictions.append(predict_values(weights, step, query_x))
    return predictions


def create_double_episode():
    support, query, key = EPISODE.with_inputs(torch.Tensor.double)
    return ts.Round(support._replace(y=support.y.double()), query, key._replace(y=key.y.double()))


@pytest.mark.parametrize(
    ("progress", "step_weights"),
    [(0.0, [1 / 3, 1 / 3, 1 / 3]), (0.05, [1 / 6, 1 / 6, 2 / 3]), (0.5, [0.01, 0.01, 0.98])],
)
def test_meta_gradient_equals_that_of_an_explicit_inner_loop(progress, step_weights):
    learner = create_perturbed_learner()
    learner.set_training_progress(progress)
    episode = create_double_episode()
    losses = [functional.mse_loss(values, episode.key.y[0]) for values in run_explicit_inner_loop(learner, range(3))]
    expected = sum(weight * loss for weight, loss in zip(step_weights, losses, strict=True))
    actual = compute_training_loss(learner, [episode], torch.arange(1))
    parameters = list(learner.parameters())
    assert_close(
        torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters), atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("steps", [[0], [0, 1, 2], [0, 1, 2, 2, 2]])
def test_evaluation_uses_the_parameters_of_each_test_step(steps):
    learner = create_perturbed_learner(test_steps=len(steps)).eval()
    support, query, _ = create_double_episode()
    actual = learner.predict(learner.observe(learner.init(torch.arange(1)), support), query).point()[0]
    assert_close(actual, run_explicit_inner_loop(learner, steps)[-1], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("family", [LINES, GLYPHS], ids=["values", "classes"])
def test_untrained_learner_without_norms_equals_maml(family):
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(family.episodes("val", [0]).query.x[0, 0].numel(), 4))
    actual, expected = (
        ts.play(ts.learner(name, family, {"backbone": backbone, "inner_steps": 3}), family.episodes("val", range(2)))
        for name in (MAMLPlusPlus, "maml")
    )
    assert_close(actual.predictions, expected.predictions)


@pytest.mark.parametrize("backbone", ["conv4", "conv4-item"])
def test_norms_of_built_in_backbones_are_per_step_and_not_adapted(backbone):
    learner = ts.learner(MAMLPlusPlus, GLYPHS, {"backbone": backbone})
    expected = {f"encoder.{block}.norm.{name}" for block in range(4) for name in ("weight", "bias")}
    assert learner.get_step_parameters(0).keys() == expected
    assert expected.isdisjoint(learner.get_adapted_shapes())


def test_frozen_norms_have_no_per_step_parameters():
    learner = create_perturbed_learner()
    learner.network.encoder.requires_grad_(False)
    assert learner.get_step_parameters(1) == {}


def test_anneal_fraction_with_one_inner_step_is_refused():
    with pytest.raises(ts.UsageError, match=r"anneal_fraction has no effect"):
        ts.learner(MAMLPlusPlus, LINES, {"inner_steps": 1, "anneal_fraction": 0.5})


def test_trainer_anneals_the_loss():
    trainer = ts.Trainer(LINES, MAMLPlusPlus, {"learner.anneal_fraction": 0.5, "train.steps": 4, "train.tasks": 2})
    early_weights = []
    for _ in range(3):
        trainer.step()
        early_weights.append(float(trainer.learner.early_weight))
    assert early_weights == pytest.approx([0.5, 0.25, 0.015])


@pytest.mark.slow
def test_traced_gradient_follows_the_annealing():
    options = {"learner.backbone": create_backbone(), "train.tasks": 2, "train.device": "cpu"}
    trainer = ts.Trainer(LINES, MAMLPlusPlus, options)
    trainer.mode = "traced"
    initial_gradient = trainer.strategies[0].compute_gradient(0)
    trainer.learner.set_training_progress(0.5)
    actual = trainer.strategies[0].compute_gradient(0)
    assert trainer.mode == "traced"
    assert not torch.allclose(actual, initial_gradient)
    trainer.mode = "eager"
    assert_close(actual, trainer.strategies[0].compute_gradient(0), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["density-2d", "karel"])
def test_rates_get_a_finite_gradient_on_other_targets(family):
    trainer = ts.Trainer(family, MAMLPlusPlus, {"train.tasks": 1})
    trainer.step()
    trainer.step()
    assert all(
        multipliers.isfinite().all() and (multipliers != 1).any() for multipliers in trainer.learner.rate_multipliers
    )
