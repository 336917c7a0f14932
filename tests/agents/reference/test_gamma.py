import pytest
import torch
from scipy import stats

import tasksuite as ts
from tasksuite.agents.reference.gamma import sample_gamma


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [1, 2.5, 400])
def test_samples_follow_gamma_distribution(concentration):
    samples = sample_gamma(torch.tensor(concentration), ts.Stream.of("test", torch.arange(100_000)))
    assert stats.kstest(samples.numpy(), stats.gamma(concentration).cdf).pvalue > 0.01
