"""AdamW and Muon on a flat gradient."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tasksuite.training.optimizer import FlatOptimizer, orthogonalize_matrices
from tasksuite.training.recipe import Recipe


def test_adam_matches_torch():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(3, 4, generator=generator)
    reference_weight = nn.Parameter(weight.clone())
    optimizer = FlatOptimizer([weight], Recipe(lr=0.01, schedule="constant", weight_decay=0.3))
    reference_optimizer = torch.optim.AdamW([reference_weight], lr=0.01, weight_decay=0.3)
    for step in range(30):
        reference_weight.grad = torch.randn(3, 4, generator=generator)
        optimizer.step(reference_weight.grad.flatten(), step)
        reference_optimizer.step()
    assert_close(weight, reference_weight.detach())


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    in_singular_basis = u.T @ orthogonalize_matrices(matrix[None])[0] @ vh.T
    singular_values = in_singular_basis.diag()
    assert_close(in_singular_basis, singular_values.diag(), atol=1e-4, rtol=0)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25


def test_adam_updates_parameters_of_mixed_precision():
    weights = [torch.zeros(3, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    FlatOptimizer(weights, Recipe(lr=0.5, schedule="constant")).step(torch.ones(6), 0)
    assert [weight.tolist() for weight in weights] == [pytest.approx([-0.5] * 3)] * 2
