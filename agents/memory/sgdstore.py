"""sgdstore (Nichol 2017): a memory that is a neural network, written by gradient descent."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.memory.sequence import SequenceOptions
from tasksuite.agents.memory.stepwise import StepwiseLearner, apply_cell_to_queries
from tasksuite.options import Count
from tasksuite.protocol import Spec

KEY_SIZE = 32  # The size of the storage network's inputs (keys) and of its outputs (targets).
READ_KEY_COUNT = 2  # The number of keys that each query looks up.


class SGDStoreMemory(NamedTuple):
    """The controller's state, and the two layers of the storage network. The last row of a weight is its bias."""

    controller_state: Tensor  # task width
    hidden_weight: Tensor  # task (KEY_SIZE + 1) unit
    output_weight: Tensor  # task (unit + 1) KEY_SIZE


def _append_bias_input(x: Tensor) -> Tensor:
    return nn.functional.pad(x, (0, 1), value=1.0)


def run_storage_network(memory: SGDStoreMemory, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Apply each task's two-layer storage network to `keys`, of shape `task key KEY_SIZE`.

    Returns:
        The hidden activations, of shape `task key unit`, and the outputs, of shape `task key KEY_SIZE`.
    """
    activations = (_append_bias_input(keys) @ memory.hidden_weight).tanh()
    outputs = (_append_bias_input(activations) @ memory.output_weight).tanh()
    return activations, outputs


def apply_sgd_step(memory: SGDStoreMemory, keys: Tensor, targets: Tensor, learning_rate: Tensor) -> SGDStoreMemory:
    """Take one gradient step on half the squared error of the storage network, averaged over the keys.

    Backpropagation is written out, so that autograd can differentiate through the step.

    Args:
        memory: The storage network of each task.
        keys: Shape `task key KEY_SIZE`.
        targets: Shape `task key KEY_SIZE`.
        learning_rate: Shape `task 1`.

    Returns:
        `memory` with updated weights.
    """
    activations, outputs = run_storage_network(memory, keys)
    output_deltas = (outputs - targets) * (1 - outputs.square()) * (learning_rate[..., None] / keys.shape[1])
    hidden_deltas = output_deltas @ memory.output_weight[:, :-1].mT * (1 - activations.square())
    return memory._replace(
        hidden_weight=torch.baddbmm(memory.hidden_weight, _append_bias_input(keys).mT, hidden_deltas, alpha=-1),
        output_weight=torch.baddbmm(memory.output_weight, _append_bias_input(activations).mT, output_deltas, alpha=-1),
    )


class SGDStore(StepwiseLearner[SGDStoreMemory]):
    """A controller that stores each item in a small network by one step of gradient descent (Nichol 2017).

    The controller outputs the keys, their targets and the learning rate. A prediction depends on the controller only
    through the keys with which it queries the storage network.

    Departures from the original:

    - A label is presented with its input, and a query takes no gradient step.
    - The controller is one tanh layer. Its output includes the token, so it need not learn to copy that.
    """

    @dataclass(frozen=True)
    class Options(SequenceOptions):
        keys: Count = 4
        """Number of key-target pairs written for each item, which is the batch size of the gradient step."""
        units: Count = 128
        """Number of hidden units of the storage network."""

    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        width = options.width
        self.controller = nn.RNNCell(width, width)
        self.read_head = nn.Linear(2 * width, READ_KEY_COUNT * KEY_SIZE)
        self.write_head = nn.Linear(2 * width, 2 * options.keys * KEY_SIZE)
        self.learning_rate_head = nn.Linear(2 * width, 1)
        self.initial_hidden_weight = nn.Parameter(torch.randn(KEY_SIZE + 1, options.units) / KEY_SIZE**0.5)
        self.initial_output_weight = nn.Parameter(torch.randn(options.units + 1, KEY_SIZE) * 0.1 / options.units**0.5)
        self.out = nn.Sequential(nn.Linear(READ_KEY_COUNT * KEY_SIZE, width), nn.Tanh())
        self._init_associative_memory(width // 2)

    @torch.no_grad()
    def _init_associative_memory(self, half_width: int) -> None:
        """Initialise all keys as one projection of a token's input, and all targets as one projection of its label."""
        key_projection = nn.init.orthogonal_(torch.empty(KEY_SIZE, half_width))
        target_projection = nn.init.orthogonal_(torch.empty(KEY_SIZE, half_width))
        out_weight = self.out.get_parameter("0.weight")
        for weight in (self.read_head.weight, self.write_head.weight, self.learning_rate_head.weight, out_weight):
            weight.mul_(0.1)
        self.read_head.weight[:, :half_width] += key_projection.repeat(READ_KEY_COUNT, 1)
        key_weight, target_weight = self.write_head.weight.chunk(2)
        key_weight[:, :half_width] += key_projection.repeat(self.options.keys, 1)
        target_weight[:, half_width : 2 * half_width] += 0.5 * target_projection.repeat(self.options.keys, 1)
        out_weight[half_width:] += target_projection.T.repeat(1, READ_KEY_COUNT)
        self.learning_rate_head.bias.fill_(math.log(1 / self.options.units))

    def init_memory(self, seeds: Tensor) -> SGDStoreMemory:
        task_count = len(seeds)
        return SGDStoreMemory(
            controller_state=self.initial_hidden_weight.new_zeros(task_count, self.options.width),
            hidden_weight=self.initial_hidden_weight.expand(task_count, -1, -1),
            output_weight=self.initial_output_weight.expand(task_count, -1, -1),
        )

    def write_token(self, memory: SGDStoreMemory, token: Tensor) -> SGDStoreMemory:
        controller_state = self.controller(token, memory.controller_state)
        controller_output = torch.cat([token, controller_state], -1)
        keys, raw_targets = self.write_head(controller_output).unflatten(-1, (-1, KEY_SIZE)).chunk(2, 1)
        targets = raw_targets.tanh()
        learning_rate = self.learning_rate_head(controller_output).clamp(max=0).exp()
        return apply_sgd_step(memory._replace(controller_state=controller_state), keys, targets, learning_rate)

    def read_memory(self, memory: SGDStoreMemory, x: Tensor) -> Tensor:
        tokens = self.create_query_tokens(x)
        controller_states = apply_cell_to_queries(self.controller, tokens, memory.controller_state)
        keys = self.read_head(torch.cat([tokens, controller_states], -1))  # task query (READ_KEY_COUNT KEY_SIZE)
        _, outputs = run_storage_network(memory, keys.reshape(len(x), -1, KEY_SIZE))
        return self.out(outputs.view_as(keys))
