"""The learners that generate examples define valid distributions, and their samples follow them."""

from itertools import product

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol.runner import map_tensors

AUTOREGRESSIVE_LEARNERS = ["cnp", "attention", "maml"]


def create_perturbed_learner(name, family, **options):
    """Return a small learner with noise added to every weight, so that no zero weight hides a dependency."""
    if name not in ("kde", "random"):
        options |= {"filters": 8, "depth": 3}
    learner = ts.learner(name, family, options).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in learner.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return learner


def predict_images(name, task_count=1, queries=1, **family_options):
    """Return a perturbed learner's prediction for two-shot glyphs, and the target images."""
    family = ts.family("glyphs", generate=True, shots=2, queries=queries, **family_options)
    transcript = ts.play(create_perturbed_learner(name, family), family.episodes("test", range(task_count)))
    return transcript.predictions[0], transcript.rounds[0].key.y


def expand_items(prediction, item_count):
    return map_tensors(lambda field: field.expand(-1, item_count, *field.shape[2:]), prediction)


def enumerate_images(shape, levels):
    """Return every possible image, with shape `1 image channel height width`."""
    return torch.tensor(list(product(range(levels), repeat=shape.numel())), dtype=torch.uint8).view(1, -1, *shape)


def compute_pixel_products(images, levels):
    values = images.flatten(1) / (levels - 1)
    return (values[:, :, None] * values[:, None]).flatten(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*AUTOREGRESSIVE_LEARNERS, "unconditional", "kde", "random"])
@pytest.mark.parametrize(("image", "levels"), [("1x3x3", 2), ("1x2x2", 5), ("3x1x2", 3)])
@torch.no_grad()
def test_probabilities_sum_to_one_and_match_sample_moments(name, image, levels):
    prediction, y = predict_images(name, image=image, levels=levels)
    all_images = enumerate_images(y.shape[2:], levels)
    probabilities = expand_items(prediction, all_images.shape[1]).log_prob(all_images).exp()[0]
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-4)
    samples = expand_items(prediction, 4000).sample(ts.Stream.of("test", torch.arange(4000)[None]))[0]
    expected_moments = probabilities @ compute_pixel_products(all_images[0], levels)
    assert_close(compute_pixel_products(samples, levels).mean(0), expected_moments, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", AUTOREGRESSIVE_LEARNERS)
@torch.no_grad()
def test_pixel_depends_only_on_preceding_pixels(name):
    height, width = 6, 7
    pixel_count = height * width
    prediction, y = predict_images(name, image=f"3x{height}x{width}")
    pixels = torch.arange(pixel_count)
    flipped_images = y.expand(-1, pixel_count, -1, -1, -1).flatten(3).clone()  # Image `i` has pixel `i` flipped.
    flipped_images[0, pixels, :, pixels] = 1 - flipped_images[0, pixels, :, pixels]

    outputs = prediction.compute_outputs(y)
    flipped_outputs = expand_items(prediction, pixel_count).compute_outputs(
        flipped_images.unflatten(3, (height, width))
    )

    is_affected = (flipped_outputs - outputs)[0].flatten(1, 2).abs().amax(-1) > 1e-5  # flipped_pixel predicted_pixel
    assert not is_affected.tril().any()
    assert is_affected.diagonal(width).all()  # the pixel below
    has_right_neighbour = pixels[:-1] % width < width - 1
    assert is_affected.diagonal(1)[has_right_neighbour].all()


@pytest.mark.parametrize("name", AUTOREGRESSIVE_LEARNERS)
@torch.no_grad()
def test_cached_sampling_matches_one_full_pass_per_pixel(name):
    prediction, y = predict_images(name, task_count=2, queries=2, image="3x6x9", levels=4)
    space = prediction.decoder.space
    stream = ts.Stream.of("test", torch.arange(4).view(2, 2))
    noise = space.sample_noise(stream)
    expected = torch.zeros_like(y)
    for row, column in product(range(6), range(9)):
        noisy_outputs = prediction.compute_outputs(expected) + noise
        expected[..., row, column] = space.select_pixels(noisy_outputs[:, :, row, column])
    assert len(expected.unique()) == 4
    assert torch.equal(prediction.sample(stream), expected)


@torch.no_grad()
def test_statistician_log_prob_is_marked_lower_bound():
    family = ts.family("glyphs", generate=True, image="1x2x2", queries=16)
    learner = create_perturbed_learner("neural-statistician", family)
    sample_count = 300
    prediction = ts.play(learner, family.episodes("test", [0] * sample_count)).predictions[0]
    all_images = enumerate_images(torch.Size([1, 2, 2]), 2).expand(sample_count, -1, -1, -1, -1)
    assert 0 < prediction.log_prob(all_images).mean(0).exp().sum() < 1
    results = ts.evaluate(learner, family, episodes=2)
    assert results[0].bound
    assert "(bound)" in str(results)


@pytest.mark.parametrize("inner_loss", ["likelihood", "learned"])
def test_maml_meta_gradient_through_decoder_matches_finite_difference(inner_loss):
    family = ts.family("glyphs", generate=True, image="1x5x5", shots=2, queries=2)
    learner = create_perturbed_learner("maml", family, inner_loss=inner_loss).double()
    episode = family.episodes("test", range(2))
    parameters = list(learner.parameters())
    weights = parameters_to_vector(parameters).detach()

    def compute_log_likelihood(flat_weights):
        vector_to_parameters(flat_weights, parameters)
        return ts.play(learner, episode).predictions[0].log_prob(episode.key.y).sum()

    direction = torch.randn(len(weights), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    gradients = torch.autograd.grad(compute_log_likelihood(weights), parameters, materialize_grads=True)
    derivative = torch.cat([gradient.flatten() for gradient in gradients]) @ direction
    difference = compute_log_likelihood(weights + 1e-6 * direction) - compute_log_likelihood(weights - 1e-6 * direction)
    assert difference.item() / 2e-6 == pytest.approx(derivative.item(), rel=1e-4)


@pytest.mark.parametrize(("name", "ignores_support"), [("unconditional", True), ("cnp", False)])
def test_only_unconditional_learner_ignores_support(name, ignores_support):
    family = ts.family("glyphs", generate=True, image="1x6x6")
    rows = ts.evaluate(create_perturbed_learner(name, family), family, shots=[0, 1, 4], episodes=3).only("nll")
    distinct_scores = {round(row.mean, 4) for row in rows}
    assert (len(distinct_scores) == 1) == ignores_support


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnp", "kde", "neural-statistician"])
def test_learned_density_lies_between_true_and_unconditional_densities(name):
    run = ts.train("density-2d", name, steps=150, shots=10, options={"train.val_episodes": 10})
    nll = ts.evaluate(run, episodes=300)[0]
    true_nll = run.family.ceiling("test", range(300)).mean()
    assert true_nll < nll.mean < 3.1 - nll.ci95  # Without a support, the best is about 3.15.
