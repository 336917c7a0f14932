"""A linked GRU, in which each item has a link: the index of the earlier hidden state that it updates.

The links skip padding, and let one pass run many interleaved sequences. The backward pass is written by hand, because
on a CPU autograd's overhead between steps dominates the time of a narrow GRU.

With `h` the previous state, and `i` and `s` the affine maps of the input and of `h`, a step is that of `nn.GRUCell`:

    reset, update = sigmoid(i_gates + s_gates)
    candidate = tanh(i_candidate + reset * s_candidate)
    next_h = (1 - update) * candidate + update * h
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class _LinkedGRUFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input_terms: Tensor, initial_state: Tensor, links: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        """Run a GRU in which each item's step continues from the earlier hidden state that `links` selects.

        It returns the initial state and the state after each item, of shape `(1 + item) task width`.

        Args:
            ctx: The autograd context.
            input_terms: `x @ weight_ih.T + bias_ih` for each input `x`, of shape `item task (3 width)`.
            initial_state: Shape `task width`.
            links: Shape `item task`: the index in `result.flatten(0, 1)` of the state that each step continues from.
            weight: The cell's `weight_hh`.
            bias: The cell's `bias_hh`.
        """
        item_count, task_count, _ = input_terms.shape
        width = initial_state.shape[1]
        states = input_terms.new_empty(item_count + 1, task_count, width)
        states[0] = initial_state
        flat_states = states.view(-1, width)
        transposed_weight = weight.T.contiguous()
        previous_states = input_terms.new_empty(item_count, task_count, width)
        candidates = torch.empty_like(previous_states)
        gates = input_terms.new_empty(item_count, task_count, 2 * width)
        state_terms = torch.empty_like(input_terms)
        state_gate_terms, state_candidate_terms = state_terms.split(2 * width, -1)

        # One `unbind` per tensor is much faster than indexing it at every step.
        sequences = (
            *(links, previous_states, states[1:]),
            *input_terms.split(2 * width, -1),
            *(state_terms, state_gate_terms, state_candidate_terms),
            *(gates, *gates.chunk(2, -1), candidates),
        )
        for step in zip(*(sequence.unbind() for sequence in sequences), strict=True):
            link, h, next_h, i_gates, i_candidate, s, s_gates, s_candidate, step_gates, reset, update, candidate = step
            torch.index_select(flat_states, 0, link, out=h)
            torch.addmm(bias, h, transposed_weight, out=s)
            torch.add(i_gates, s_gates, out=step_gates).sigmoid_()
            torch.addcmul(i_candidate, reset, s_candidate, out=candidate)
            candidate.mul_(2).sigmoid_().mul_(2).sub_(1)  # Equals tanh, and is several times faster.
            torch.lerp(candidate, h, update, out=next_h)
        ctx.save_for_backward(links, weight, previous_states, gates, candidates, state_candidate_terms)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate the GRU through time, adding each step's gradient to the state that it continued from."""
        links, weight, previous_states, gates, candidates, state_candidate_terms = ctx.saved_tensors
        resets, updates = gates.chunk(2, -1)
        grad_states = grad_states.clone(memory_format=torch.contiguous_format)
        flat_grad_states = grad_states.view(-1, grad_states.shape[-1])

        # Elementwise derivatives of the next state with respect to the pre-activation terms.
        input_candidate_derivatives = (1 - updates) * (1 - candidates * candidates)
        state_candidate_derivatives = input_candidate_derivatives * resets
        reset_derivatives = state_candidate_derivatives * state_candidate_terms * (1 - resets)
        update_derivatives = (previous_states - candidates) * updates * (1 - updates)
        # `item task 3 width`. The loop scales it in place into the gradient of the state terms.
        grad_terms = torch.stack([reset_derivatives, update_derivatives, state_candidate_derivatives], 2)
        flat_grad_terms = grad_terms.flatten(2)

        sequences = (links, grad_states[1:], grad_states[1:, :, None], updates, grad_terms, flat_grad_terms)
        for step in zip(*(sequence.unbind()[::-1] for sequence in sequences), strict=True):
            link, grad_next_h, broadcast_grad_next_h, update, grad_s, flat_grad_s = step
            grad_s.mul_(broadcast_grad_next_h)
            flat_grad_states.index_add_(0, link, (grad_next_h * update).addmm_(flat_grad_s, weight))
        grad_weight = flat_grad_terms.flatten(0, 1).T @ previous_states.flatten(0, 1)
        grad_bias = flat_grad_terms.sum((0, 1))
        # The gradient of the input terms differs only in the candidate's part, so it reuses the buffer.
        torch.mul(input_candidate_derivatives, grad_states[1:], out=grad_terms[:, :, 2])
        return flat_grad_terms, grad_states[0], None, grad_weight, grad_bias


def run_linked_gru(cell: nn.GRUCell, tokens: Tensor, initial_state: Tensor, previous_indices: Tensor) -> Tensor:
    """Apply `cell` to each token and to the earlier hidden state that `previous_indices` selects for that token.

    Args:
        cell: Supplies the weights.
        tokens: Shape `task item feature`.
        initial_state: Shape `task width`.
        previous_indices: Shape `task item`: an index into the second axis of the result, at most the item's index.

    Returns:
        Shape `task (1 + item) width`: `initial_state`, followed by the state after each item. It has no second
        derivative.
    """
    task_count = len(initial_state)
    input_terms = nn.functional.linear(tokens.transpose(0, 1), cell.weight_ih, cell.bias_ih)
    links = previous_indices.T * task_count + torch.arange(task_count, device=initial_state.device)
    states = _LinkedGRUFunction.apply(input_terms, initial_state, links.contiguous(), cell.weight_hh, cell.bias_hh)
    return states.transpose(0, 1)


def gather_states(states: Tensor, indices: Tensor) -> Tensor:
    """Return `states[task, indices[task, ...]]` by `index_select`, whose forward and backward passes are both fast.

    Args:
        states: Shape `task state width`.
        indices: Shape `task ...`.

    Returns:
        Shape `task ... width`.
    """
    task_indices = torch.arange(len(states), device=indices.device).view(-1, *[1] * (indices.ndim - 1))
    flat_indices = (indices + task_indices * states.shape[1]).flatten()
    return states.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)
