"""The meta-learner LSTM: MAML whose update rule is a recurrent network."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tasksuite.agents.gradient.maml import MAML
from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.agents.gradient.task_map import Weights
from tasksuite.core.errors import UsageError
from tasksuite.options import Count
from tasksuite.protocol import Spec

_LOG_RANGE = 10.0  # Magnitudes down to exp(-_LOG_RANGE) are encoded by their logarithm.


def encode_log_and_sign(values: Tensor) -> Tensor:
    """Return the scaled log magnitude and the sign of `values`, of shape `2 ...` (Andrychowicz et al. 2016)."""
    log_magnitude = values.abs().clamp(min=math.exp(-_LOG_RANGE)).log() / _LOG_RANGE
    sign = (values * math.exp(_LOG_RANGE)).clamp(-1, 1)
    return torch.stack([log_magnitude, sign])


class MetaLSTM(MAML):
    """Learns the update rule, as the gates of an LSTM whose cell state is the weights (Ravi and Larochelle 2017).

    One small LSTM is shared by all weights, and reads a weight's gradient and the loss. As in the paper, the
    meta-gradient does not pass through those. Departures: the input gate is scaled so that it starts at `inner_lr`;
    the LSTM's state is reset for each batch of evidence; and the head and batch norm are as in `maml`.
    """

    @dataclass(frozen=True)
    class Options(MAMLOptions):
        inner_steps: Count = 3
        first_order: bool = True
        width: Count = 4
        """The hidden size of the LSTM."""

    options: Options
    pads = True

    def __init__(self, spec: Spec, options: Options) -> None:
        if not options.first_order or options.inner_loss == "learned":
            raise UsageError(
                "meta-lstm takes no derivative of a gradient, so it needs learner.first_order=true and "
                f"learner.inner_loss=likelihood; got {options.first_order} and {options.inner_loss}."
            )
        super().__init__(spec, options)
        self.cell = nn.Linear(4 + options.width, 4 * options.width)
        self.gates = nn.Linear(options.width + 3, 2)  # the forget gate and the input gate of the weights
        self.gates.weight.data *= 0.01
        self.gates.bias.data = torch.tensor([6.0, 0.0])  # It starts as gradient descent.

    def update_weights(
        self, weights: Weights, gradients: Weights, loss: Tensor, step: int, optimizer_state: Weights
    ) -> tuple[Weights, Weights]:
        width = self.options.width
        updated_weights = {}
        updated_state = {}
        for name, weight in weights.items():
            # Tensors are `feature weight`, because the CPU vectorises along the last axis.
            values = weight.flatten()
            gradient = gradients[name].flatten()
            state = optimizer_state[name] if name in optimizer_state else values.new_zeros(2 * width + 2, len(values))
            hidden, cell, update_gates = state.split([width, width, 2])
            loss_features = encode_log_and_sign(loss)[:, None].expand(-1, len(values))
            lstm_inputs = torch.cat([encode_log_and_sign(gradient), loss_features, hidden])
            preactivations = self.cell.weight @ lstm_inputs + self.cell.bias[:, None]
            input_gate, forget_gate, output_gate, candidate = preactivations.chunk(4)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
            gate_inputs = torch.cat([hidden, values[None], update_gates])
            update_gates = (self.gates.weight @ gate_inputs + self.gates.bias[:, None]).sigmoid()
            step_size = 2 * self.get_learning_rate(name, step) * update_gates[1]
            updated_weights[name] = (update_gates[0] * values - step_size * gradient).view_as(weight)
            updated_state[name] = torch.cat([hidden, cell, update_gates])
        return updated_weights, updated_state
