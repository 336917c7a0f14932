"""Assembles the item indices that a sampler selects into a `Round`, with shuffled queries and padding."""

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.protocol import Evidence, Key, Query, Round
from tasksuite.sampling.pools import Pool


def create_shuffled_round(items: Tensor, query_count: int, data_stream: Stream) -> Round:
    """Create a classification episode in which the support and the queries are each shuffled.

    Args:
        items: Item indices, of shape `task way item`.
        query_count: The number of leading items of each way that are queries. The others are the support.
        data_stream: A stream of shape `task`.

    Returns:
        The episode, whose labels are the indices along the way axis.
    """
    way_count = items.shape[1]
    way_stream = data_stream.each(way_count)

    def shuffle_items(way_items: Tensor, stream_name: str) -> tuple[Tensor, Tensor]:
        # Without shuffling, an item's position would reveal its label.
        items_per_way = way_items.shape[-1]
        order = Stream(way_stream.fork(stream_name).each(items_per_way).keys.flatten(1)).order()
        return way_items.flatten(1).gather(1, order), order // max(1, items_per_way)

    support_x, support_y = shuffle_items(items[..., query_count:], "support")
    query_x, query_y = shuffle_items(items[..., :query_count], "query")
    return Round.labelled(support_x, support_y, query_x, query_y, way_count)


def shuffle_and_pad(
    items: Tensor, counts: Tensor, way_stream: Stream, width: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the first `counts` items of each way, and shuffle them into one sequence per task, padded to `width`.

    `items` has the shape `task way item`, and `counts` the shape `task way`. A `width` of None is the longest length.

    Returns:
        The items, their labels and their validity mask, each of shape `task width`.
    """
    max_count = items.shape[-1]
    valid_mask = torch.arange(max_count, device=items.device) < counts[..., None]
    sort_keys = torch.where(valid_mask, way_stream.each(max_count).keys, torch.iinfo(torch.int64).max)
    valid_counts = valid_mask.sum((1, 2))[:, None]
    positions = torch.arange(int(valid_counts.max()) if width is None else width, device=items.device)
    # Padding repeats the task's own items, so that it does not distort batch normalization statistics in training.
    order = sort_keys.flatten(1).argsort(-1).gather(1, positions % valid_counts.clamp(min=1))
    return items.flatten(1).gather(1, order), order // max(1, max_count), positions < valid_counts


def create_padded_round(
    support_items: Tensor,
    shots: Tensor,
    query_items: Tensor,
    queries: Tensor,
    data_stream: Stream,
    widths: tuple[int | None, int | None] = (None, None),
) -> Round:
    """Create a shuffled episode of the first `shots` and `queries` (`task way`) of the items (`task way item`).

    The support and the queries are padded to `widths`. Every way is valid, even one without items.
    """
    way_stream = data_stream.each(shots.shape[1])
    way_mask = torch.ones_like(shots, dtype=torch.bool)
    x, y, support_mask = shuffle_and_pad(support_items, shots, way_stream.fork("support"), widths[0])
    query_x, query_y, query_mask = shuffle_and_pad(query_items, queries, way_stream.fork("query"), widths[1])
    support = Evidence.labelled(x, y, support_mask, way_mask)
    return Round(support, Query(query_x, query_mask, way_mask), Key(query_y, query_mask.float()))


def sample_padded_round(
    pool: Pool,
    class_indices: Tensor,
    data_stream: Stream,
    shots: Tensor | int,
    queries: Tensor | int,
    support_width: int | None = None,
    query_width: int | None = None,
) -> Round:
    """Sample shuffled classification episodes with any number of shots and queries per class, without replacement.

    Args:
        pool: The pool.
        class_indices: The class of each way, `task way`.
        data_stream: A stream of shape `task`.
        shots: The support size of each way. It broadcasts to `task way`.
        queries: The query count of each way. It broadcasts to `task way`. A way with no items at all is masked.
        support_width: The size to which the support is padded. None is the largest in the batch.
        query_width: The same for the queries.

    Returns:
        Episodes whose inputs are item indices, and whose labels are the indices along the way axis.

    Raises:
        UsageError: If a count is negative or not an integer, or exceeds the size of its class or the padded width.
    """
    shots = torch.as_tensor(shots).expand_as(class_indices)
    queries = torch.as_tensor(queries).expand_as(class_indices)
    _validate_counts("shots", shots, support_width)
    _validate_counts("queries", queries, query_width)
    item_counts = shots + queries
    class_sizes = pool.sizes[class_indices]
    overflow_mask = item_counts > class_sizes
    if overflow_mask.any():
        class_index = int(class_indices[overflow_mask][0])
        raise UsageError(
            f"The sampler requests {int(item_counts[overflow_mask][0])} shots and queries of class "
            f"{pool.names[class_index]!r}, which has {int(pool.sizes[class_index])} items. Raise the sampler's `items`."
        )
    offsets = data_stream.each(class_indices.shape[1]).distinct(int(item_counts.max()), class_sizes)
    item_indices = pool.starts[class_indices, None] + offsets

    def select_range(starts: Tensor, counts: Tensor) -> Tensor:
        positions = torch.arange(max(1, int(counts.max())))
        return item_indices.gather(-1, (starts[..., None] + positions) * (positions < counts[..., None]))

    support_items = select_range(queries, shots)
    query_items = select_range(torch.zeros_like(queries), queries)
    widths = support_width, query_width
    support, query, key = create_padded_round(support_items, shots, query_items, queries, data_stream, widths)
    way_mask = item_counts > 0
    return Round(support._replace(ways=way_mask), query._replace(ways=way_mask), key)


def _validate_counts(name: str, counts: Tensor, width: int | None) -> None:
    if counts.is_floating_point() or counts.min() < 0:
        raise UsageError(f"{name} must be non-negative integers; got {counts.dtype} from {counts.min().item()}.")
    if width is not None and counts.sum(1).max() > width:
        raise UsageError(f"An episode has {int(counts.sum(1).max())} {name}, but the width is {width}. Raise it.")
