import math

import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol import get_true_distribution


def test_out_of_range_lines_keep_consistent_targets():
    support, query, key = ts.family("line", input_range=2, shift=2, amplitude=3).episodes("test", range(200))
    assert -10 < support.x.min() < -9.9
    assert support.x.max() < 10 < query.x.min()
    assert 29.9 < query.x.max() < 30
    coefficients = torch.linalg.lstsq(torch.cat([support.x, torch.ones_like(support.x)], -1), support.y).solution
    assert_close(query.x * coefficients[:, :1] + coefficients[:, 1:], key.y, atol=0.01, rtol=1e-3)
    assert 8.5 < coefficients.abs().max() <= 9.001


def test_amplitude_rescales_the_true_density_and_its_ceiling():
    family = ts.family("density-2d", amplitude=3)
    expected = ts.family("density-2d").ceiling("test", range(4)) + 2 * math.log(3)
    log_density = get_true_distribution(family, "test", range(4)).log_prob(family.episodes("test", range(4)).key.y)
    assert_close(-log_density.mean(1).double(), expected, rtol=1e-4, atol=1e-4)
    assert_close(family.ceiling("test", range(4)), expected)
