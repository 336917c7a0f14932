"""A recurrent meta-learner (Hochreiter et al. 2001), which with rewards is RL² (Duan et al. 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tasksuite.agents.memory.gru import gather_states, run_linked_gru
from tasksuite.agents.memory.row_memory import GRURowMemory
from tasksuite.agents.memory.sequence import SequenceLearner, SequenceOptions
from tasksuite.agents.networks.layers import apply_to_concatenation
from tasksuite.protocol import Spec


class Recurrent(SequenceLearner[Tensor]):
    """A GRU that adapts in its hidden state (Hochreiter et al. 2001); with rewards, RL² (Duan et al. 2016).

    The memory is the hidden state, of shape `task width`. It persists across the rollouts of a task, and never across
    tasks.

    Departures from RL²:

    - A query reads the state, and updates it only once its outcome is known, so queries cannot inform each other.
    - An input and its feedback enter as the elementwise product of their embeddings, which associates them.
    - Parallel rollouts share one state, which receives their mean token at each step.
    - Each arm, or each action of a discrete state, also has a small GRU state. These share their weights, so one model
      supports any number of arms. `rows=False` gives the paper's single state, for up to `max_ways` arms.
    - Training uses PPO instead of TRPO, and the critic shares the policy's network.
    """

    @dataclass(frozen=True)
    class Options(SequenceOptions):
        pass

    def __init__(self, spec: Spec, options: Options) -> None:
        width = options.width
        super().__init__(spec, options, width, torch.mul, GRURowMemory)
        self.gru = nn.GRUCell(width, width)
        self.readout = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, width))
        self._init_associative_memory(width)

    @torch.no_grad()
    def _init_associative_memory(self, width: int) -> None:
        """Initialise the GRU as a slow moving average of its tokens, and the head as the label embedding's inverse.

        With the default initialisation, accuracy stays at chance for thousands of training steps.
        """
        self.gru.weight_ih[2 * width :] = 0.5 * torch.eye(width)
        self.gru.bias_ih[width : 2 * width] = 2.0
        if self.label_codec and self.max_ways:
            self.label_codec.head.out.weight.copy_(self.label_codec.label_embedding.weight.T * 8 / width)

    def init_memory(self, seeds: Tensor) -> Tensor:
        return self.gru.weight_hh.new_zeros(len(seeds), self.gru.hidden_size)

    def _compute_prefix_states(
        self, memory: Tensor, tokens: Tensor, mask: Tensor, prefix_lengths: Tensor | list[int]
    ) -> Tensor:
        """Return the hidden state after each prefix of `tokens`, skipping padding, with shape `task prefix width`."""
        valid_positions = mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)
        last_valid_positions = nn.functional.pad(valid_positions, (1, 0)).cummax(1).values
        states = run_linked_gru(self.gru, tokens, memory, last_valid_positions[:, :-1])
        return gather_states(states, last_valid_positions[:, prefix_lengths])

    def _compute_query_features(self, hidden: Tensor, x: Tensor) -> Tensor:
        """Combine the GRU state `hidden` with the query embeddings `x` into the input of the output head."""
        return hidden * x + apply_to_concatenation(self.readout, hidden, x)

    def write_memory(self, memory: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        if mask.shape[1] == 1:
            return torch.where(mask, self.gru(tokens[:, 0], memory), memory)
        return self._compute_prefix_states(memory, tokens, mask, [mask.shape[1]])[:, 0]

    def read_memory(self, memory: Tensor, x: Tensor) -> Tensor:
        return self._compute_query_features(memory[:, None], x)

    def unroll_memory(
        self, memory: Tensor, tokens: Tensor, mask: Tensor, token_rounds: Tensor, x: Tensor, query_rounds: Tensor
    ) -> Tensor:
        visible_counts = torch.searchsorted(token_rounds, query_rounds, right=True)
        return self._compute_query_features(self._compute_prefix_states(memory, tokens, mask, visible_counts), x)
