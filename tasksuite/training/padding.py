"""Pads batches of many sizes to a few bucket sizes, so that a few compiled graphs serve them all."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tasksuite.protocol import PER_WAY_FIELDS, Evidence, Key, Query, Round
from tasksuite.training.batch import Batch

MAX_BUCKET_COUNT = 3


class BatchSize(NamedTuple):
    """The lengths of the axes of a single-round batch that vary with the ways and shots."""

    support_count: int
    query_count: int
    way_count: int
    pool_item_count: int  # The length of the tensor in `Batch.items`.

    @staticmethod
    def from_batch(batch: Batch) -> BatchSize:
        """Return the size of the first round of `batch`."""
        support, query, _ = batch.rounds[0]
        return BatchSize(support.mask.shape[1], query.mask.shape[1], query.ways.shape[1], sum(map(len, batch.items)))

    @property
    def item_count(self) -> int:
        """The number of items in one task, as a measure of its cost."""
        return self.support_count + self.query_count


def _assign_one_bucket(sizes: set[BatchSize]) -> dict[BatchSize, BatchSize]:
    """Map each of `sizes` to their elementwise maximum."""
    if not sizes:
        return {}
    return dict.fromkeys(sizes, BatchSize(*map(max, zip(*sizes, strict=True))))


def assign_buckets(sizes: Iterable[BatchSize]) -> dict[BatchSize, BatchSize]:
    """Map each of `sizes` to the size to which it is padded.

    Each of up to `MAX_BUCKET_COUNT` buckets takes the sizes with more than half the items of the largest unassigned
    size, and the last bucket takes the rest. Sizes without a support have one additional bucket, because a learner
    may distinguish an empty support from a fully masked one.
    """
    unassigned_sizes = set(sizes)
    buckets = _assign_one_bucket({size for size in unassigned_sizes if not size.support_count})
    unassigned_sizes -= buckets.keys()
    for free_bucket_count in range(MAX_BUCKET_COUNT, 0, -1):
        if len(unassigned_sizes) <= free_bucket_count:
            break
        max_item_count = max(size.item_count for size in unassigned_sizes)
        group = {size for size in unassigned_sizes if 2 * size.item_count > max_item_count or free_bucket_count == 1}
        buckets |= _assign_one_bucket(group)
        unassigned_sizes -= group
    return buckets | {size: size for size in unassigned_sizes}


def _pad_axis(tensor: Tensor, length: int, axis: int = 1) -> Tensor:
    """Pad a mask with False, and values by repeating the last one.

    A network could turn zeros into NaN, which multiplication by a mask would not remove.
    """
    padding_shape = list(tensor.shape)
    padding_shape[axis] = length - tensor.shape[axis]
    if tensor.dtype == torch.bool or not tensor.shape[axis]:  # In regression, the way axis is empty.
        padding = tensor.new_zeros(padding_shape)
    else:
        padding = tensor.narrow(axis, -1, 1).expand(padding_shape)
    return torch.cat([tensor, padding], axis)


def _pad_message[Message: (Evidence, Query, Key)](message: Message, item_count: int, way_count: int) -> Message:
    fields = message._asdict().items()
    return type(message)(
        *[_pad_axis(field, way_count if name in PER_WAY_FIELDS else item_count) for name, field in fields]
    )


def pad_batch(batch: Batch, size: BatchSize) -> Batch:
    """Pad a single-round batch to `size`. The added items and ways are masked."""
    if size == BatchSize.from_batch(batch):
        return batch
    (round_,) = batch.rounds
    support = _pad_message(round_.support, size.support_count, size.way_count)
    query = _pad_message(round_.query, size.query_count, size.way_count)
    key = _pad_message(round_.key, size.query_count, size.way_count)
    items = tuple(_pad_axis(tensor, size.pool_item_count, axis=0) for tensor in batch.items)
    return Batch([Round(support, query, key)], batch.seeds, items)
