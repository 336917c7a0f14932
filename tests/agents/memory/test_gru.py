import torch
from torch.testing import assert_close

from tasksuite.agents.memory.gru import run_linked_gru


def test_linked_gru_matches_gru_cell_in_values_and_gradients():
    torch.manual_seed(0)
    cell = torch.nn.GRUCell(3, 4).double()
    tokens = torch.randn(2, 6, 3, dtype=torch.float64, requires_grad=True)
    initial_state = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    previous_indices = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 0, 3]])
    states = [initial_state]
    for item in range(6):
        previous_states = torch.stack([states[previous_indices[task, item]][task] for task in range(2)])
        states.append(cell(tokens[:, item], previous_states))
    expected = torch.stack(states, 1)

    actual = run_linked_gru(cell, tokens, initial_state, previous_indices)

    assert_close(actual, expected)
    inputs = [tokens, initial_state, *cell.parameters()]
    grad_output = torch.randn_like(expected)
    assert_close(torch.autograd.grad(actual, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output))
