"""torch's recurrent kernels, computed from elementary operations. Each takes the arguments of its kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

State = tuple[Tensor, ...]  # The hidden state, followed by the cell state of an LSTM.
StepFunction = Callable[[Tensor, Tensor, State], State]  # (input projection, hidden projection, state) -> next state


def _step_lstm(input_projection: Tensor, hidden_projection: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (input_projection + hidden_projection).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _step_gru(input_projection: Tensor, hidden_projection: Tensor, state: State) -> State:
    input_reset, input_update, input_candidate = input_projection.chunk(3, -1)
    hidden_reset, hidden_update, hidden_candidate = hidden_projection.chunk(3, -1)
    candidate = (input_candidate + (input_reset + hidden_reset).sigmoid() * hidden_candidate).tanh()
    update_gate = (input_update + hidden_update).sigmoid()
    return (candidate + update_gate * (state[0] - candidate),)


def _step_tanh_rnn(input_projection: Tensor, hidden_projection: Tensor, state: State) -> State:
    return ((input_projection + hidden_projection).tanh(),)


def _step_relu_rnn(input_projection: Tensor, hidden_projection: Tensor, state: State) -> State:
    return ((input_projection + hidden_projection).relu(),)


def _to_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _run_cell(
    step_function: StepFunction,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _to_state(hx)
    state = step_function(functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _run_direction(
    step_function: StepFunction,
    x: Tensor,
    batch_sizes: list[int],
    state: State,
    weights: Sequence[Tensor],
    is_reversed: bool,
) -> tuple[Tensor, State]:
    """Run one layer in one direction. `x` is packed: time step `t` holds the first `batch_sizes[t]` sequences."""
    w_ih, w_hh, *optional_weights = weights
    w_projection = optional_weights.pop() if len(optional_weights) % 2 else None
    b_ih, b_hh = optional_weights or (None, None)
    stride = -1 if is_reversed else 1
    outputs = []
    for input_projection in functional.linear(x, w_ih, b_ih).split(batch_sizes)[::stride]:
        active_count = len(input_projection)
        is_full_batch = active_count == len(state[0])
        active_state = state if is_full_batch else tuple(tensor[:active_count] for tensor in state)
        active_state = step_function(input_projection, functional.linear(active_state[0], w_hh, b_hh), active_state)
        if w_projection is not None:
            active_state = (functional.linear(active_state[0], w_projection), active_state[1])
        outputs.append(active_state[0])
        if is_full_batch:
            state = active_state
        else:
            state = tuple(torch.cat([new, old[active_count:]]) for new, old in zip(active_state, state, strict=True))
    return torch.cat(outputs[::stride]), state


def _run_packed_layers(
    step_function: StepFunction,
    x: Tensor,
    batch_sizes: list[int],
    hx: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> State:
    """Return the last layer's outputs, followed by each tensor of the final state."""
    direction_count = 2 if bidirectional else 1
    weight_count = len(weights) // (layer_count * direction_count)
    final_states: list[State] = []
    for layer in range(layer_count):
        if layer and dropout:
            x = functional.dropout(x, dropout, training)
        outputs = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            initial_state = tuple(tensor[index] for tensor in _to_state(hx))
            layer_weights = weights[index * weight_count : (index + 1) * weight_count]
            output, final_state = _run_direction(
                step_function, x, batch_sizes, initial_state, layer_weights, is_reversed=direction == 1
            )
            outputs.append(output)
            final_states.append(final_state)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(tensors) for tensors in zip(*final_states, strict=True))


def _run_layers(step_function: StepFunction, x: Tensor, *arguments: Any) -> State:
    """Compute a multi-layer recurrent kernel such as `torch.lstm`, from the arguments of either of its overloads."""
    is_packed = not isinstance(arguments[2], bool)  # The packed overload takes `batch_sizes` first.
    if is_packed:
        return _run_packed_layers(step_function, x, arguments[0].tolist(), *arguments[1:])
    *layer_arguments, batch_first = arguments
    if batch_first:
        x = x.transpose(0, 1)
    batch_sizes = [x.shape[1]] * len(x)
    output, *final_state = _run_packed_layers(step_function, x.flatten(0, 1), batch_sizes, *layer_arguments)
    output = output.unflatten(0, x.shape[:2])
    if batch_first:
        output = output.transpose(0, 1)
    return output, *final_state


RECURRENT_KERNELS: dict[Any, Callable[..., Any]] = {
    torch.lstm: partial(_run_layers, _step_lstm),
    torch.gru: partial(_run_layers, _step_gru),
    torch.rnn_tanh: partial(_run_layers, _step_tanh_rnn),
    torch.rnn_relu: partial(_run_layers, _step_relu_rnn),
    torch.lstm_cell: partial(_run_cell, _step_lstm),
    torch.gru_cell: partial(_run_cell, _step_gru),
    torch.rnn_tanh_cell: partial(_run_cell, _step_tanh_rnn),
    torch.rnn_relu_cell: partial(_run_cell, _step_relu_rnn),
}
