import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from tasksuite import Stream
from tasksuite.predictions import Categorical, Mixture, Normal

SAMPLE_COUNT = 20_000
STREAM = Stream.of("test", torch.arange(SAMPLE_COUNT))
GRID = torch.linspace(-20, 20, 20_001, dtype=torch.float64)
GRID_SPACING = 0.002

MASKED_CATEGORICAL = Categorical.among(
    torch.tensor([0.2, 0.5, 0.3, 0.9]).log().expand(1, SAMPLE_COUNT, 4), torch.tensor([[True, True, True, False]])
)
MIXTURE = Mixture(torch.tensor([0.0, 1.0]), torch.tensor([[-3.0], [2.0]]), torch.tensor([[0.5], [1.5]]))


@pytest.fixture(scope="module")
def mixture_mass():
    return MIXTURE.log_prob(GRID[:, None]).exp() * GRID_SPACING


def test_categorical_samples_only_unmasked_ways_with_their_probabilities():
    samples = MASKED_CATEGORICAL.sample(Stream(STREAM.keys[None]))
    frequencies = samples.flatten().bincount(minlength=4) / SAMPLE_COUNT
    assert_close(frequencies, torch.tensor([0.2, 0.5, 0.3, 0.0]), atol=0.01, rtol=0)


def test_categorical_point_is_the_most_likely_unmasked_way():
    assert MASKED_CATEGORICAL.log_prob(MASKED_CATEGORICAL.point())[0, 0].exp() == pytest.approx(0.5)


def test_normal_matches_scipy():
    prediction = Normal(torch.tensor([1.0]), torch.tensor([2.0]))
    assert_close(prediction.log_prob(GRID[:, None]), torch.tensor(stats.norm(1, 2).logpdf(GRID)), atol=1e-6, rtol=1e-6)


def test_mixture_density_integrates_to_one(mixture_mass):
    assert mixture_mass.sum() == pytest.approx(1, abs=1e-5)


def test_mixture_point_is_the_mean(mixture_mass):
    assert (mixture_mass * GRID).sum() == pytest.approx(MIXTURE.point().item(), abs=1e-4)


def test_mixture_samples_follow_the_density(mixture_mass):
    samples = Mixture(*(tensor.expand(SAMPLE_COUNT, *tensor.shape) for tensor in MIXTURE)).sample(STREAM)
    assert (samples < 0).double().mean().item() == pytest.approx(mixture_mass[GRID < 0].sum().item(), abs=0.01)
