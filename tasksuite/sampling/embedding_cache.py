"""A cache of a function's result for each item of a pool."""

from collections.abc import Callable

import torch
from torch import Tensor

from tasksuite.sampling.pools import Pool

BATCH_VALUE_COUNT = 2**17  # The number of input values in a batch whose activations fit in the CPU's cache.
MAX_TABLE_BYTES = 2**31  # If the table would be larger, items are recomputed on every request.
_MAX_BATCH_VALUE_COUNT = 2**23


def _get_batch_size(item_value_count: int) -> int:
    """Return the number of items to embed in one call, given the number of input values in one item.

    It is at least 32, which amortizes reading the weights, unless the activations would then be too large.
    """
    batch_size = max(32, BATCH_VALUE_COUNT // item_value_count)
    return max(1, min(batch_size, _MAX_BATCH_VALUE_COUNT // item_value_count))


class EmbeddingCache:
    """Maps item indices of a pool to their embeddings, and computes each embedding on its first request.

    Args:
        embed: A function of a batch of shape `item ...` that treats items independently.
        pool: The pool.
        device: The device of `embed` and of the cached embeddings.
    """

    def __init__(self, embed: Callable[[Tensor], Tensor], pool: Pool, device: torch.device) -> None:
        self.pool = pool
        self._embed = embed
        self._device = device
        first_item = pool.take(torch.zeros(1, dtype=torch.int64))
        first_embedding = embed(first_item.to(device))
        item_count = len(pool.items)
        self._batch_size = _get_batch_size(first_item.numel())
        self._is_caching = item_count * first_embedding.nbytes <= MAX_TABLE_BYTES
        self._table = first_embedding.new_empty(item_count if self._is_caching else 1, *first_embedding.shape[1:])
        self._table[0] = first_embedding[0]
        self._missing_mask = torch.arange(item_count) > 0

    def _embed_batch(self, item_indices: Tensor) -> Tensor:
        return self._embed(self.pool.take(item_indices).to(self._device))

    def __call__(self, item_indices: Tensor) -> Tensor:
        """Return the embeddings, of shape `*item_indices.shape ...`."""
        host_indices = item_indices.flatten().cpu()
        if not self._is_caching:
            batches = [self._embed_batch(batch_indices) for batch_indices in host_indices.split(self._batch_size)]
            return torch.cat(batches).unflatten(0, item_indices.shape)
        missing_indices = host_indices[self._missing_mask[host_indices]]
        if len(missing_indices):
            for batch_indices in missing_indices.unique().split(self._batch_size):
                self._table[batch_indices] = self._embed_batch(batch_indices)
            self._missing_mask[missing_indices] = False
        device_indices = item_indices.flatten().to(self._device, non_blocking=True)
        return self._table.index_select(0, device_indices).unflatten(0, item_indices.shape)
