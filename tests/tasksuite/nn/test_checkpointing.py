"""Activation checkpointing of a network's blocks."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tasksuite.nn.checkpointing import checkpoint_blocks


class CountingLinear(nn.Linear):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return super().forward(x)


def compute_gradients(network, loss):
    return torch.autograd.grad(loss, list(network.parameters()))


def test_blocks_are_recomputed_with_same_gradient():
    network = nn.Sequential(CountingLinear(3, 4), nn.Tanh(), CountingLinear(4, 1))
    network[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    x = torch.ones(5, 3)
    with checkpoint_blocks([network]):
        loss = network(x).sum()
    gradients = compute_gradients(network, loss)
    assert (network[0].call_count, network[2].call_count) == (2, 2)
    assert_close(gradients, compute_gradients(network, network(x).sum()))


def test_error_in_block_restores_grad_mode_and_removes_hooks():
    network = nn.Sequential(CountingLinear(3, 4))
    with pytest.raises(RuntimeError, match="shapes"), checkpoint_blocks([network]):
        network(torch.ones(5, 2))
    assert torch.is_grad_enabled()
    network[0].call_count = 0
    compute_gradients(network, network(torch.ones(5, 3)).sum())
    assert network[0].call_count == 1
