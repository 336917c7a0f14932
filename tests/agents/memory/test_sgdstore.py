import torch
from torch.testing import assert_close

from tasksuite.agents.memory.sgdstore import KEY_SIZE, SGDStoreMemory, apply_sgd_step, run_storage_network


def test_sgd_step_matches_autograd():
    generator = torch.Generator().manual_seed(0)
    hidden_weight = (0.2 * torch.randn(2, KEY_SIZE + 1, 5, generator=generator)).requires_grad_()
    output_weight = (0.2 * torch.randn(2, 6, KEY_SIZE, generator=generator)).requires_grad_()
    memory = SGDStoreMemory(None, hidden_weight, output_weight)
    keys = torch.randn(2, 4, KEY_SIZE, generator=generator)
    targets = torch.randn(2, 4, KEY_SIZE, generator=generator).tanh()
    learning_rate = torch.tensor([[0.1], [0.3]])
    _, outputs = run_storage_network(memory, keys)
    loss = (outputs - targets).square().sum(-1).mean(1).sum() / 2
    hidden_gradient, output_gradient = torch.autograd.grad(loss, [hidden_weight, output_weight])

    updated_memory = apply_sgd_step(memory, keys, targets, learning_rate)

    assert_close(updated_memory.hidden_weight, hidden_weight - learning_rate[..., None] * hidden_gradient)
    assert_close(updated_memory.output_weight, output_weight - learning_rate[..., None] * output_gradient)
