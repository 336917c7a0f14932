"""The base class of sequence learners whose memory is written one token at a time."""

from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor, nn

from tasksuite.agents.memory.row_memory import GRURowMemory
from tasksuite.agents.memory.sequence import PairedTokenLearner, SequenceOptions
from tasksuite.core.torch_compat import tree_map
from tasksuite.protocol import Spec


def _select_by_task(is_valid: Tensor, updated: Tensor, previous: Tensor) -> Tensor:
    return torch.where(is_valid.view(-1, *[1] * (updated.ndim - 1)), updated, previous)


class StepwiseLearner[Memory](PairedTokenLearner[Memory]):
    """A sequence learner that is defined by `init_memory`, `write_token` and `read_memory`.

    `Memory` must be a tuple of tensors whose first axis is the task.
    """

    def __init__(self, spec: Spec, options: SequenceOptions) -> None:
        super().__init__(spec, options, GRURowMemory)

    @abstractmethod
    def write_token(self, memory: Memory, token: Tensor) -> Memory:
        """Return `memory` after writing `token`, of shape `task width`, which holds one token per task."""

    def write_memory(self, memory: Memory, tokens: Tensor, mask: Tensor) -> Memory:
        # On a GPU, reading the mask would force a synchronisation, so every step is assumed to have padding.
        unpadded_flags = mask.all(0).tolist() if mask.is_cpu else [False] * mask.shape[1]
        for token, is_valid, is_unpadded in zip(tokens.unbind(1), mask.unbind(1), unpadded_flags, strict=True):
            updated_memory = self.write_token(memory, token)
            if is_unpadded:
                memory = updated_memory
            else:
                memory = tree_map(partial(_select_by_task, is_valid), updated_memory, memory)
        return memory

    def unroll_memory(
        self, memory: Memory, tokens: Tensor, mask: Tensor, token_rounds: Tensor, x: Tensor, query_rounds: Tensor
    ) -> Tensor:
        round_count = int(torch.cat([token_rounds, query_rounds]).max()) + 1
        token_counts = token_rounds.bincount(minlength=round_count).tolist()
        query_counts = query_rounds.bincount(minlength=round_count).tolist()
        rounds = zip(tokens.split(token_counts, 1), mask.split(token_counts, 1), x.split(query_counts, 1), strict=True)
        features = []
        for round_tokens, round_mask, round_x in rounds:
            memory = self.write_memory(memory, round_tokens, round_mask)
            features.append(self.read_memory(memory, round_x))
        return torch.cat(features, 1)


def apply_cell_to_queries(cell: nn.RNNCellBase, tokens: Tensor, *states: Tensor) -> Tensor:
    """Apply a recurrent cell to each query token independently, always from its task's state.

    Args:
        cell: An RNN, GRU or LSTM cell.
        tokens: Shape `task query feature`.
        *states: The hidden state and, for an LSTM, the cell state. Each has shape `task width`.

    Returns:
        The next hidden state of each query, of shape `task query width`.
    """
    repeated_states = tuple(state.repeat_interleave(tokens.shape[1], 0) for state in states)
    if isinstance(cell, nn.LSTMCell):
        hidden, _ = cell(tokens.flatten(0, 1), repeated_states)
    else:
        hidden = cell(tokens.flatten(0, 1), *repeated_states)
    return hidden.unflatten(0, tokens.shape[:2])
