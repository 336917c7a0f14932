"""Row memory: one small state vector (row) per state-action pair. Rows share weights, so any number works."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from tasksuite.agents.memory.gru import run_linked_gru

ROW_SIZE = 16


class RowMemory(nn.Module, ABC):
    """The update rule of a row, which is the memory vector of one state-action pair.

    A row starts at zero, and changes only when its action is taken in its state.
    """

    @abstractmethod
    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Return `rows`, of shape `task ROW_SIZE`, after an update with `tokens`, of shape `task feature`.

        A row is the memory vector of one state-action pair.
        """

    @abstractmethod
    def run_sequence(self, tokens: Tensor, keys: Tensor, previous_indices: Tensor) -> Tensor:
        """Apply a sequence of tokens to their rows, starting from empty rows.

        A row is the memory vector of one state-action pair.

        Args:
            tokens: Shape `task item feature`.
            keys: Shape `task item`: the row that each token updates.
            previous_indices: Shape `task item`: the index in the result of that row's previous value.

        Returns:
            Shape `task (1 + item) ROW_SIZE`: an empty row, followed by each item's row after its update.
        """


class GRURowMemory(RowMemory):
    """Keeps the memory vector (row) of each state-action pair as the hidden state of a GRU."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(input_size, ROW_SIZE)
        with torch.no_grad():
            self.cell.weight_ih.normal_()[: 2 * ROW_SIZE] *= 0.1
            # Chrono initialisation, with time scales from 1 to 100 updates (Tallec and Ollivier 2018).
            self.cell.bias_ih[ROW_SIZE : 2 * ROW_SIZE] = torch.linspace(0, 4.5, ROW_SIZE)

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        return self.cell(tokens, rows)

    def run_sequence(self, tokens: Tensor, keys: Tensor, previous_indices: Tensor) -> Tensor:
        return run_linked_gru(self.cell, tokens, tokens.new_zeros(len(tokens), ROW_SIZE), previous_indices)


class AttentionRowMemory(RowMemory):
    """Keeps the memory vector (row) of each state-action pair as a mean of its tokens' values and one zero vector.

    After `n` tokens, the last element of a row is their total attention weight, `n / (n + 1)`.
    """

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.value = nn.Linear(input_size, ROW_SIZE - 1)
        nn.init.normal_(self.value.weight)

    def _compute_values(self, tokens: Tensor) -> Tensor:
        """Return the attention values of `tokens`, with a constant 1 appended that sums the attention weights."""
        return nn.functional.pad(self.value(tokens), (0, 1), value=1.0)

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Update the running means `rows` with one new token each.

        After `n` tokens, a row is the mean of their attention values and one zero vector, and its last element is
        `n / (n + 1)`. The count is recovered from that element, so it needs no separate state.
        """
        old_token_weight = 1 - rows[:, -1:]  # 1 / (n + 1)
        new_token_weight = old_token_weight / (1 + old_token_weight)  # 1 / (n + 2)
        return rows.lerp(self._compute_values(tokens), new_token_weight)

    def run_sequence(self, tokens: Tensor, keys: Tensor, previous_indices: Tensor) -> Tensor:
        """Return a zero vector, and then for each token the running mean of the values of the tokens with its key."""
        attention_mask = (keys[:, :, None] == keys[:, None]).tril().to(tokens.dtype)  # task item item
        rows = attention_mask @ self._compute_values(tokens) / (1 + attention_mask.sum(-1, keepdim=True))
        return nn.functional.pad(rows, (0, 0, 1, 0))


class KeyIndex:
    """Finds the latest item with a given key by binary search, for many keys at once.

    Args:
        keys: Shape `task item`: non-negative integers.
    """

    def __init__(self, keys: Tensor) -> None:
        self._stride = keys.shape[1] + 1
        # A sentinel key of -1 sorts first, so every search has a predecessor.
        padded_keys = nn.functional.pad(keys, (1, 0), value=-1)
        key_position_codes = padded_keys * self._stride + torch.arange(self._stride, device=keys.device)
        self._sorted_codes = key_position_codes.sort(1).values

    def find_latest(self, keys: Tensor, prefix_lengths: Tensor) -> Tensor:
        """Return the 1-based index of the last item with each key, or 0 if there is none.

        Args:
            keys: Shape `task ...`: the keys to look up.
            prefix_lengths: The number of leading items to search. It broadcasts against `keys`.
        """
        key_codes = keys * self._stride
        upper_bounds = (key_codes + prefix_lengths).flatten(1)
        predecessor_indices = torch.searchsorted(self._sorted_codes, upper_bounds, right=True) - 1
        predecessor_codes = self._sorted_codes.gather(1, predecessor_indices).view_as(key_codes)
        return (predecessor_codes - key_codes).clamp(min=0)
