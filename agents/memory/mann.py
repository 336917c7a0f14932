"""Memory-augmented neural networks (Santoro et al. 2016)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tasksuite.agents.memory.sequence import SequenceOptions
from tasksuite.agents.memory.stepwise import StepwiseLearner, apply_cell_to_queries
from tasksuite.core.errors import UsageError
from tasksuite.options import Count, Fraction
from tasksuite.protocol import Spec


class MANNMemory(NamedTuple):
    hidden: Tensor  # task width; the controller's hidden state
    cell: Tensor  # task width; the controller's cell state
    matrix: Tensor  # task slot width; the external memory
    usage_weights: Tensor  # task slot
    read_weights: Tensor  # task head slot; those of the previous step


class MANN(StepwiseLearner[MANNMemory]):
    """Memory-augmented neural network: an LSTM controller with an external memory (Santoro et al. 2016).

    It reads by cosine similarity, and writes by least recently used access (LRUA): a learned gate interpolates between
    the previous read weights and the least-used slots, which are cleared first.

    Departures from the paper:

    - A label is presented with its input, and not one step later. A query reads the memory and never writes to it.
    - A key is the token plus a projection of the controller's state, so it starts close to the token.
    - The key strength (inverse temperature) is learned.

    Raises:
        UsageError: If `options.heads` exceeds `options.slots`.
    """

    @dataclass(frozen=True)
    class Options(SequenceOptions):
        slots: Count = 128
        """Number of rows of the external memory. A larger support set overwrites its earlier examples."""
        heads: Count = 1
        """Number of read heads, each of which also writes one slot per step."""
        decay: Fraction = 0.99
        """Decay factor of the usage weights, the paper's gamma."""

    options: Options

    def __init__(self, spec: Spec, options: Options) -> None:
        if options.heads > options.slots:
            raise UsageError(
                f"learner.slots must be at least learner.heads={options.heads}, because each head writes a slot of its "
                f"own; got {options.slots}."
            )
        super().__init__(spec, options)
        width = options.width
        self.controller = nn.LSTMCell(width, width)
        self.key = nn.Linear(width, options.heads * width)
        self.gate = nn.Linear(width, options.heads)
        self.out = nn.Linear((1 + options.heads) * width, width)
        self.log_sharpness = nn.Parameter(torch.tensor(2.5))  # The log of the key strength.
        nn.init.constant_(self.gate.bias, -4.0)
        self.out.weight.data *= 0.1

    def init_memory(self, seeds: Tensor) -> MANNMemory:
        options = self.options
        task_count = len(seeds)
        new_zeros = self.log_sharpness.new_zeros
        return MANNMemory(
            hidden=new_zeros(task_count, options.width),
            cell=new_zeros(task_count, options.width),
            matrix=new_zeros(task_count, options.slots, options.width),
            usage_weights=new_zeros(task_count, options.slots),
            read_weights=new_zeros(task_count, options.heads, options.slots),
        )

    def _compute_keys(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Return one memory key per head, of shape `... head width`. Both arguments have shape `... width`."""
        return tokens[..., None, :] + self.key(hidden).unflatten(-1, (self.options.heads, -1))

    def _compute_read_weights(self, keys: Tensor, matrix: Tensor) -> Tensor:
        """Return the softmax of the cosine similarities between keys and memory rows, of shape `task key slot`."""
        projections = nn.functional.normalize(keys, dim=-1) @ matrix.mT
        cosines = projections * (matrix.square().sum(-1) + 1e-6).rsqrt()[:, None]
        return (self.log_sharpness.exp() * cosines).softmax(-1)

    def write_token(self, memory: MANNMemory, token: Tensor) -> MANNMemory:
        hidden, cell = self.controller(token, (memory.hidden, memory.cell))
        keys = self._compute_keys(token, hidden)
        least_used_slots = memory.usage_weights.argsort(dim=1, stable=True)[:, : self.options.heads]
        least_used_weights = nn.functional.one_hot(least_used_slots, self.options.slots).to(token.dtype)
        write_weights = least_used_weights.lerp(memory.read_weights, self.gate(hidden).sigmoid()[..., None])
        cleared_matrix = memory.matrix * (1 - least_used_weights.sum(1))[..., None]
        matrix = torch.baddbmm(cleared_matrix, write_weights.mT, keys)
        read_weights = self._compute_read_weights(keys, matrix)
        usage_weights = self.options.decay * memory.usage_weights + (read_weights + write_weights).sum(1)
        return MANNMemory(hidden, cell, matrix, usage_weights.detach(), read_weights)

    def read_memory(self, memory: MANNMemory, x: Tensor) -> Tensor:
        tokens = self.create_query_tokens(x)
        hidden = apply_cell_to_queries(self.controller, tokens, memory.hidden, memory.cell)
        keys = self._compute_keys(tokens, hidden)  # task query head width
        read_weights = self._compute_read_weights(keys.flatten(1, 2), memory.matrix)
        read_vectors = (read_weights @ memory.matrix).view_as(keys)
        return read_vectors.mean(2) + self.out(torch.cat([hidden, read_vectors.flatten(2)], -1))
