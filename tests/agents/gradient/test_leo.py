"""LEO's two inner loops and the terms of its loss."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core.rng import Stream
from tasksuite.protocol.runner import compute_training_loss
from tasksuite.runs.factory import build_learner

SEEDS = torch.arange(2)


def test_code_is_adapted_through_the_decoder_and_then_the_weights():
    family = ts.family("glyphs", ways=3, shots=2, queries=1)
    learner = ts.learner("leo", family, {"backbone": "mlp", "latent": 8, "latent_steps": 1, "weight_steps": 1}).eval()
    support = family.episodes("val", [0]).with_inputs(lambda x: learner.embed(x[0])[None]).support
    (initial_codes,), (codes,), (weights,), _ = learner.adapt_with_seeds(support, SEEDS[:1])
    x = support.x[0] / 40**0.5
    decoder = learner.decoder.weight

    def compute_gradient(weights):
        return ((x @ weights.T).softmax(1) - torch.eye(3)[support.y[0]]).T @ x / len(x)

    def clip_gradient(gradient):
        return gradient / (1 + gradient.square().sum() / 100).sqrt()

    assert_close(codes, initial_codes - 0.3 * clip_gradient(compute_gradient(initial_codes @ decoder.T) @ decoder))
    assert_close(weights, codes @ decoder.T - 0.003 * clip_gradient(compute_gradient(codes @ decoder.T)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "option_name", ["relation", "stochastic", "latent_steps", "weight_steps", "kl", "anchor", "orthogonality"]
)
def test_each_component_changes_the_loss(option_name):
    family = ts.family("sine-line")
    options = {"backbone": "identity", "kl": 1, "anchor": 1}
    rounds = [family.episodes("val", range(2))]
    full_loss = compute_training_loss(build_learner("leo", family, options), rounds, SEEDS)
    ablated_loss = compute_training_loss(build_learner("leo", family, options | {option_name: 0}), rounds, SEEDS)
    assert full_loss != ablated_loss


def test_loss_of_several_samples_scores_their_mixture():
    family = ts.family("line", queries=4)
    options = {"backbone": "identity", "kl": 0, "anchor": 0, "orthogonality": 0}
    rounds = [family.episodes("val", [0])]
    single_learner = ts.learner("leo", family, options | {"samples": 1})
    sample_seeds = Stream(SEEDS[0]).each(3).keys
    sample_losses = torch.stack([compute_training_loss(single_learner, rounds, seed[None]) for seed in sample_seeds])
    actual = compute_training_loss(ts.learner("leo", family, options | {"samples": 3}), rounds, SEEDS[:1])
    assert_close(actual, (np.log(3) - (-4 * sample_losses).logsumexp(0)) / 4)
