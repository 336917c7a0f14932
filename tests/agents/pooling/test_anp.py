import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.predictions import Normal, mix_predictions
from tasksuite.protocol.runner import compute_training_loss, map_items

QUERY_COUNT = 3
FAMILY = ts.family("line", queries=QUERY_COUNT)
SEEDS = torch.zeros(1, dtype=torch.int64)


@pytest.fixture(scope="module")
def learner():
    return ts.learner("anp", FAMILY, {"width": 8, "latent": 2, "samples": 3, "mixture": 0})


@pytest.fixture
def episode(learner):
    return FAMILY.episodes("val", [0]).with_inputs(lambda x: map_items(learner.embed, x))


def test_training_loss_is_negative_elbo(learner, episode):
    support, query, key = episode
    state = learner.observe(learner.init(SEEDS), support)
    prior = learner.infer_latent(state)
    labelled_queries = ts.Evidence.labelled(query.x, key.y, query.mask, query.ways)
    posterior = learner.infer_latent(learner.observe(state, labelled_queries))
    distributions = torch.distributions
    kl_divergence = distributions.kl_divergence(distributions.Normal(*posterior), distributions.Normal(*prior))
    (prediction,) = learner.decode_latents(state, query, posterior.sample(ts.Stream.of("latent", SEEDS).each(1)))
    expected = (kl_divergence.sum() - prediction.log_prob(key.y).sum()) / QUERY_COUNT
    assert_close(compute_training_loss(learner, [episode], SEEDS), expected)


def test_prediction_has_one_component_per_latent_sample(learner, episode):
    state = learner.observe(learner.init(SEEDS), episode.support)
    assert len(learner.predict(state, episode.query).mean[0, 0].unique()) == learner.options.samples


def test_mixture_density_is_mean_of_component_densities():
    first_mean, second_mean, y = torch.randn(3, 1, QUERY_COUNT, 1, generator=torch.Generator().manual_seed(0))
    components = [Normal.around(first_mean), Normal.around(second_mean)]
    expected = sum(component.log_prob(y).exp() for component in components) / 2
    assert_close(mix_predictions(components).log_prob(y).exp(), expected)
