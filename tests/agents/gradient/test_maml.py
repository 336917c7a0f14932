"""MAML's inner loop and meta-gradient, against closed forms, finite differences and stock PyTorch."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol.runner import compute_training_loss, map_tensors

GLYPHS = ts.family("glyphs", ways=3, queries=2)
SINUSOID = ts.family("sinusoid")


def list_trainable_parameters(learner):
    return [parameter for parameter in learner.parameters() if parameter.requires_grad]


def compute_loss(learner, episode):
    return compute_training_loss(learner, [episode], torch.arange(len(episode.query.x)))


def compute_meta_gradient(learner, episode):
    loss = compute_loss(learner, episode)
    return torch.autograd.grad(loss, list_trainable_parameters(learner), materialize_grads=True)


def create_small_conv_network():
    return nn.Sequential(nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4), nn.ReLU())


@pytest.mark.parametrize("step_count", [1, 3])
@pytest.mark.parametrize("name", ["maml", "fomaml"])
def test_meta_gradient_of_quadratic_matches_closed_form(name, step_count):
    # With zero inputs the prediction is the bias b, and each step multiplies b - y by 1 - 2 * inner_lr.
    learner = ts.learner(name, SINUSOID, {"backbone": "identity", "inner_lr": 0.1, "inner_steps": step_count})
    zeros = torch.zeros(1, 1, 1)
    contraction = 0.8**step_count
    adapted_bias = 2 + contraction * (learner.network.head.out.bias.item() - 2)
    _, bias_gradient = compute_meta_gradient(learner, ts.Round.labelled(zeros, zeros + 2, zeros, zeros + 5))
    expected = 2 * (adapted_bias - 5) * (contraction if name == "maml" else 1)
    assert bias_gradient.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "conv4", "head": "learned", "inner_steps": 2},
        {"backbone": "conv4-item", "inner_steps": 2, "head_lr": 0.05},
    ],
    ids=["support statistics", "zero head"],
)
def test_meta_gradient_matches_finite_difference(options):
    learner = ts.learner("maml", GLYPHS, options).double()
    episode = GLYPHS.episodes("train", range(2))
    episode = map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, episode)
    generator = torch.Generator().manual_seed(0)
    # The noise breaks ties in max-pooling.
    episode = episode.with_inputs(lambda x: x + 0.1 * torch.randn(x.shape, generator=generator))
    parameters = list_trainable_parameters(learner)
    initial_vector = parameters_to_vector(parameters).detach()
    gradient = torch.cat([tensor.flatten() for tensor in compute_meta_gradient(learner, episode)])
    direction = torch.randn(initial_vector.shape, generator=generator).double()
    losses = []
    for step_size in (1e-10, -1e-10):
        vector_to_parameters(initial_vector + step_size * direction, parameters)
        losses.append(compute_loss(learner, episode).item())
    assert (losses[0] - losses[1]) / 2e-10 == pytest.approx((gradient @ direction).item(), rel=1e-3)


@pytest.mark.parametrize("head", ["zero", "learned"])
def test_adaptation_equals_sgd_on_stock_module(head):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())
    options = {"backbone": backbone, "head": head, "inner_steps": 3, "transductive": True}
    if head == "learned":
        options["max_ways"] = 3
    learner = ts.learner("maml", GLYPHS, options)
    episode = GLYPHS.episodes("test", [0])
    network = nn.Sequential(deepcopy(backbone), nn.Linear(256, 3))
    for name, parameter in network[1].named_parameters():
        parameter.data = learner.network.head.out.get_parameter(name).clone() if head == "learned" else parameter * 0
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(episode.support.x[0]), episode.support.y[0], reduction="sum").backward()
        optimizer.step()
    assert_close(ts.play(learner, episode).predictions[0].logits[0], network(episode.query.x[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("create_backbone", [lambda: "conv4", create_small_conv_network], ids=["built-in", "user"])
def test_batch_norm_is_not_transductive_by_default(create_backbone):
    assert ts.check_learner("maml", [GLYPHS], {"backbone": create_backbone(), "head_lr": 0.01})


def test_transductive_batch_norm_marks_results():
    learner = ts.learner("maml", GLYPHS, {"backbone": create_small_conv_network(), "transductive": True})
    results = ts.evaluate(learner, GLYPHS, episodes=2)
    assert results[0].transductive
    assert "maml (transductive)" in str(results)


def test_empty_support_gives_meta_gradient_of_zero_steps():
    learner = ts.learner("maml", SINUSOID, {"inner_steps": 2})
    episode = SINUSOID.episodes("train", range(2))
    episode = episode._replace(support=episode.support._replace(mask=torch.zeros_like(episode.support.mask)))
    actual = compute_meta_gradient(learner, episode)
    learner.options = type(learner.options)(inner_steps=0)
    assert_close(actual, compute_meta_gradient(learner, episode))


def measure_saved_bytes(name, step_count):
    """Return the size of the tensors that the graph of the outer loss stores."""
    learner = ts.learner(name, SINUSOID, {"inner_steps": step_count, "inner_lr": 1e-4})
    loss = compute_loss(learner, SINUSOID.episodes("train", range(4)))
    sizes_by_address = {}
    pending_nodes = [loss.grad_fn]
    visited_nodes = set()
    while pending_nodes:
        node = pending_nodes.pop()
        saved_values = [getattr(node, attribute) for attribute in dir(node) if attribute.startswith("_saved_")]
        sizes_by_address |= {value.data_ptr(): value.nbytes for value in saved_values if torch.is_tensor(value)}
        new_nodes = {parent for parent, _ in node.next_functions if parent is not None} - visited_nodes
        visited_nodes |= new_nodes
        pending_nodes += new_nodes
    return sum(sizes_by_address.values())


@pytest.mark.slow
def test_only_second_order_memory_grows_with_steps():
    assert measure_saved_bytes("fomaml", 50) == measure_saved_bytes("fomaml", 1)
    assert measure_saved_bytes("maml", 10) > 3 * measure_saved_bytes("maml", 1)


def test_training_skips_frozen_weights_and_tolerates_unused_ones():
    backbone = nn.Sequential(nn.Linear(1, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 8))
    backbone[1].unused = nn.Linear(2, 2)
    trained = ts.train(SINUSOID, "maml", steps=5, options={"learner.backbone": backbone}).learner.network.encoder
    assert torch.equal(trained[0].weight, backbone[0].weight)
    assert not torch.equal(trained[2].weight, backbone[2].weight)


def test_inner_clip_shortens_only_steps_above_the_limit():
    episode = SINUSOID.episodes("train", range(8))

    def compute_step_norms(max_norm):
        learner = ts.learner("maml", SINUSOID, {"inner_clip": max_norm, "inner_lr": 1.0})
        weights = learner.observe(learner.init(torch.arange(8)), episode.support).weights
        steps = [(weight - learner.network.get_parameter(name)).flatten(1) for name, weight in weights.items()]
        return torch.cat(steps, 1).norm(dim=1)

    unclipped_norms = compute_step_norms(None)
    limit = unclipped_norms.median().item()
    assert_close(compute_step_norms(limit), unclipped_norms.clamp(max=limit))


def test_by_cost_multiplies_step_by_absolute_mean_reward():
    family = ts.family("navigation", horizon=5, shots=4)
    unscaled, scaled = (
        ts.play(
            ts.learner("maml", family, {"head": "zero", "by_cost": by_cost}).eval(), family.episodes("test", range(6))
        )
        for by_cost in (False, True)
    )
    cost = -torch.cat([step.key.reward for step in unscaled.rounds[:5]], 1).mean(1)
    assert not unscaled.predictions[0].point().any()
    assert unscaled.predictions[5].point().abs().min() > 0
    # From a zero head the policy is linear in the step, and both rollouts restart at the origin.
    assert_close(scaled.predictions[5].point(), unscaled.predictions[5].point() * cost[:, None, None])
