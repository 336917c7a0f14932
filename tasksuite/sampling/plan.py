"""The pool fast path: episodes as pool indices, so that each item is embedded once however many episodes use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.protocol import Family, Round
from tasksuite.sampling.pools import Pool
from tasksuite.sampling.samplers import Sampler


@dataclass(frozen=True, eq=False)
class _LazyNames(Sequence[str]):
    """The names of selected classes. They are looked up on access, because that synchronizes with a GPU."""

    all_names: Sequence[str]
    class_indices: Tensor

    def __len__(self) -> int:
        return len(self.class_indices)

    def __getitem__(self, index: Any) -> Any:
        return self.all_names[int(self.class_indices[index])]


@dataclass(frozen=True, eq=False)
class _Subpool(Pool):
    """A pool that takes `group_count` from its parent, because computing it synchronizes with a GPU."""

    parent_group_count: int = 1

    @cached_property
    def group_count(self) -> int:
        return self.parent_group_count


class SamplingPlan(NamedTuple):
    """How a family samples the episodes of one split from a pool.

    Attributes:
        pool: The pool.
        sampler: The sampler, which determines the eligible classes.
        sample_episodes: Maps a pool, a task stream and a data stream to episodes whose inputs are indices into that
            pool. It applies the sampler and then the wrappers' transforms. Online and active wrappers make it return
            their own episode type instead of a `Round`.
        augment_items: The training augmentation, a function of items of shape `class item ...` and a stream.
        allows_subpools: Whether training may sample its episodes from the result of `sample_subpool`.
        unlabelled_count: The number of items that an episode takes from each class's unlabelled partition.
    """

    pool: Pool
    sampler: Sampler
    sample_episodes: Callable[[Pool, Stream, Stream], Round]
    augment_items: Callable[[Tensor, Stream], Tensor]
    allows_subpools: bool
    unlabelled_count: int = 0

    def load_episodes(self, task_stream: Stream, data_stream: Stream) -> Round:
        """Sample single-round episodes from `pool`, with items in place of their indices."""
        return self.sample_episodes(self.pool, task_stream, data_stream).with_inputs(self.pool.take)

    def with_transform(self, transform: Callable[[Round, Pool, Stream], Any]) -> SamplingPlan:
        """Return a plan that applies `transform(episode, pool, data_stream)` to each batch that it samples."""

        def sample_episodes(pool: Pool, task_stream: Stream, data_stream: Stream) -> Any:
            return transform(self.sample_episodes(pool, task_stream, data_stream), pool, data_stream)

        return self._replace(sample_episodes=sample_episodes)

    def sample_subpool(self, stream: Stream, class_count: int, augment: bool) -> Pool:
        """Sample a small pool for one training step, in which each class has only the items that an episode needs.

        Args:
            stream: A scalar random stream.
            class_count: The maximum number of classes. It is raised to the sampler's ways if it is lower.
            augment: Whether to apply `augment_items`.

        Returns:
            A pool whose items are loaded and transformed.
        """
        pool = self.pool
        item_count = self.sampler.items
        eligible_indices, groups, usable_positions = pool.find_eligible_classes(item_count, self.sampler.ways)
        # The group's rank is the integer part of the sort key, so that complete groups are selected first.
        group_ranks = stream.fork("group").each(pool.group_count).order()[groups]
        sort_keys = group_ranks + stream.each(len(eligible_indices)).uniform()
        positions = usable_positions[sort_keys[usable_positions].argsort()[: max(class_count, self.sampler.ways)]]
        class_indices = eligible_indices[positions]

        offsets = stream.fork("item").each(len(class_indices)).distinct(item_count, pool.sizes[class_indices])
        item_indices = pool.starts[class_indices, None] + offsets
        if pool.unlabelled_sizes is not None and self.unlabelled_count:
            class_stream = stream.fork("spare").each(len(class_indices))
            offsets = class_stream.distinct(self.unlabelled_count, pool.unlabelled_sizes[class_indices])
            item_indices = torch.cat([item_indices, pool.unlabelled_starts[class_indices, None] + offsets], 1)

        x = pool.take(item_indices)
        if augment:
            x = self.augment_items(x, stream.fork("vary"))
        if self.unlabelled_count:
            items = torch.cat([x[:, :item_count].flatten(0, 1), x[:, item_count:].flatten(0, 1)])
            unlabelled_sizes = torch.full_like(class_indices, self.unlabelled_count)
        else:
            items = x.flatten(0, 1)
            unlabelled_sizes = None
        return _Subpool(
            items=items,
            sizes=torch.full_like(class_indices, item_count),
            names=_LazyNames(pool.names, class_indices),
            groups=groups[positions],
            unlabelled_sizes=unlabelled_sizes,
            parent_group_count=pool.group_count,
        )


@runtime_checkable
class HasSamplingPlan(Protocol):
    """A family whose episodes can be sampled as indices into a pool."""

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        """Return the plan for `split`, or None if the inputs are not unmodified pool items."""


def get_sampling_plan(family: Family, split: str) -> SamplingPlan | None:
    """Return the plan for `split`, or None if the family's inputs are not unmodified pool items.

    Unlike `get_capability`, it does not search the wrapper chain: an inner family's plan would skip the wrapper.
    """
    return family.get_sampling_plan(split) if isinstance(family, HasSamplingPlan) else None
