"""Validation of the classification episodes that a user's sampler returns."""

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.protocol import Round
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.pools import Pool


def validate_user_sampler(family: PoolFamily, split: str, episode_count: int) -> None:
    """Check the first `episode_count` episodes of `split`, if `family.sampler` is a user's class.

    Raises:
        UsageError: If an episode has an invalid or repeated item, or labels that do not match the pool's classes.
    """
    if not family.has_user_sampler:
        return
    episodes = family.sample_indexed_episodes(split, range(episode_count))
    pool = family.get_active_pool(split)
    prefix = f"family.sampler is {type(family.dealing()).__name__}"
    defect = _find_batch_defect(episodes, pool, episode_count, family.ways)
    if defect:
        raise UsageError(f"{prefix}, whose sample_episodes {defect}")
    support, query, key = episodes
    items = torch.cat([support.x, query.x], 1)
    labels = torch.cat([support.y, key.y], 1)
    valid_mask = torch.cat([support.mask, query.mask], 1)
    for index, mask in enumerate(valid_mask):
        defect = _find_task_defect(items[index, mask], labels[index, mask], query.ways[index], pool)
        if not query.mask[index].any():
            defect = "has no queries. Sample at least one."
        if defect:
            raise UsageError(f"{prefix}, whose {split} episode {index} {defect}")


def _find_batch_defect(episodes: object, pool: Pool, episode_count: int, max_ways: int) -> str | None:
    if not isinstance(episodes, Round):
        return f"must return a Round; it returned a {type(episodes).__name__}."
    support, query, key = episodes
    for items, labels in ((support.x, support.y), (query.x, key.y)):
        has_valid_shape = items.ndim == 2 and len(items) == episode_count and labels.shape == items.shape
        if not has_valid_shape or items.dtype != torch.int64 or labels.dtype != torch.int64:
            return (
                f"must return item indices and labels as torch.int64 of shape [{episode_count}, items]; it returned "
                f"{items.dtype} {list(items.shape)} and {labels.dtype} {list(labels.shape)}."
            )
        item_count = int(pool.sizes.sum())
        invalid_items = items[(items < 0) | (items >= item_count)]
        if len(invalid_items):
            return f"must return item indices from 0 to {item_count - 1}; it returned {int(invalid_items[0])}."
    way_count = query.ways.shape[1]
    if not 1 <= way_count <= max_ways:
        return f"must return from 1 to family.ways={max_ways} ways; it returned {way_count}."
    return None


def _find_task_defect(items: Tensor, labels: Tensor, way_mask: Tensor, pool: Pool) -> str | None:
    if len(items.unique()) < len(items):
        return "repeats an item among its support and queries. Sample without replacement, as Stream.distinct does."
    if not torch.isin(labels, way_mask.nonzero()[:, 0]).all():
        return f"has the labels {labels.unique().tolist()}, but only {int(way_mask.sum())} ways."
    class_indices = pool.get_class_indices(items)
    pair_count = len((class_indices * len(way_mask) + labels).unique())
    if not pair_count == len(labels.unique()) == len(class_indices.unique()):
        return "has labels that do not correspond one to one to classes. Take each way's items from its own class."
    return None
