"""Samplers, which draw episodes from a pool. The inputs of their episodes are indices into that pool."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from tasksuite.core.inheritance import is_built_in
from tasksuite.core.rng import Stream
from tasksuite.protocol import Evidence, Key, Query, Round
from tasksuite.protocol.renamed_hooks import validate_hook_names
from tasksuite.sampling.pools import Pool
from tasksuite.sampling.round_assembly import create_shuffled_round, sample_padded_round, shuffle_and_pad


class Sampler(ABC):
    """The base class of episode samplers. `str(sampler)` describes its episodes in error messages.

    A subclass implements `items` and `sample_episodes`. `family.sampler` instantiates it with the keywords `ways`,
    `shots` and `queries`.

    Attributes:
        ways: The minimum number of eligible classes that a pool must have.
    """

    ways: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if not is_built_in(cls):
            validate_hook_names(cls)  # Its error is clearer than that of `ABC` about a missing `sample_episodes`.
        return super().__new__(cls)

    @property
    @abstractmethod
    def items(self) -> int:
        """The minimum number of items of an eligible class."""

    @property
    def is_nested(self) -> bool:
        """Whether an episode with more ways or shots always contains the smaller episode of the same index."""
        return True

    def get_eligible_mask(self, pool: Pool) -> Tensor:
        """Return a mask of shape `class` that is True for the classes that may be sampled."""
        return pool.sizes >= self.items

    def describe_ineligibility(self) -> str:
        """Return why a class with enough items may be ineligible, as a phrase for an error message."""
        return ""

    def describe_class_count(self, count: int) -> str:
        """Return a phrase for `count` classes of the pool, for an error message."""
        return f"{count} classes"

    def list_warnings(self, pool: Pool) -> tuple[str, ...]:
        """Return sentences about this sampler's episodes from `pool`, which results display."""
        return ()

    @abstractmethod
    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        """Sample a batch of episodes.

        Args:
            pool: The pool.
            task_stream: A stream of shape `task`, which selects the classes.
            data_stream: A stream of shape `task`, which selects and orders their items.

        Returns:
            Episodes whose inputs are item indices into `pool`, of shape `task item`.
        """

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        """Return the pool's class index for each way of the episodes that `sample_episodes` draws from these streams.

        The shape is `task way`, and -1 marks an unused way. A subclass overrides this to avoid sampling the items.
        """
        _, query, key = self.sample_episodes(pool, task_stream, data_stream)
        item_classes = torch.where(query.mask, pool.get_class_indices(query.x), -1)
        if self.ways == 1:
            return item_classes.amax(1, keepdim=True)
        return item_classes.new_full(query.ways.shape, -1).scatter_reduce(1, key.y, item_classes, "amax")


def _sample_group_classes(pool: Pool, sampler: Sampler, task_stream: Stream, count: int) -> tuple[Tensor, Tensor]:
    """Sample `count` eligible classes of one random group per task. Their random order assigns the labels.

    Returns:
        The class indices, of shape `task way`, and the number of eligible classes in each task's group, of shape
        `task`. Ways beyond that number repeat a class, and the caller must mask them.
    """
    sorted_classes, eligible_counts = pool.group_eligible_classes(sampler.get_eligible_mask(pool))
    group_scores = task_stream.fork("group").each(len(eligible_counts)).uniform()
    groups = torch.where(eligible_counts >= sampler.ways, group_scores, -1).argmax(-1)
    group_sizes = eligible_counts[groups]
    offsets = task_stream.distinct(count, group_sizes) % group_sizes[..., None]
    group_starts = eligible_counts.cumsum(0) - eligible_counts
    return sorted_classes[group_starts[groups, None] + offsets], group_sizes


def sample_eligible_classes(sampler: Sampler, pool: Pool, task_stream: Stream) -> Tensor:
    """Sample `sampler.ways` distinct eligible classes per task, uniformly from one random group of the pool.

    Args:
        sampler: The sampler, whose `get_eligible_mask` restricts the classes.
        pool: The pool.
        task_stream: A stream of shape `task`.

    Returns:
        Class indices in random order, `task way`.
    """
    return _sample_group_classes(pool, sampler, task_stream, sampler.ways)[0]


@dataclass(frozen=True)
class Even(Sampler):
    """Balanced N-way K-shot episodes. More ways or shots extend an episode and keep its queries.

    Attributes:
        ways: The number of classes.
        shots: The number of support items per class.
        queries: The number of query items per class.
    """

    ways: int
    shots: int
    queries: int

    @property
    def items(self) -> int:
        return self.shots + self.queries

    def __str__(self) -> str:
        return f"{self.ways} ways with {self.describe_class_items()}"

    def describe_class_items(self) -> str:
        """Return a phrase for the items that an episode takes from one class, for an error message."""
        return f"{self.shots} shots and {self.queries} queries"

    def sample_items(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        """Return item indices of shape `task way item`: each way's queries, followed by its shots."""
        class_indices = sample_eligible_classes(self, pool, task_stream)
        offsets = data_stream.each(self.ways).distinct(self.items, pool.sizes[class_indices])
        return pool.starts[class_indices, None] + offsets

    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        return create_shuffled_round(self.sample_items(pool, task_stream, data_stream), self.queries, data_stream)

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        return sample_eligible_classes(self, pool, task_stream)


class Aligned(Even):
    """Balanced episodes that take the same item positions from every class, such as those of the same writers."""

    def sample_items(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        class_indices = sample_eligible_classes(self, pool, task_stream)
        offsets = data_stream.distinct(self.items, pool.sizes[class_indices].amin(1))
        return pool.starts[class_indices, None] + offsets[:, None]


@dataclass(frozen=True)
class Uneven(Sampler):
    """Class-imbalanced episodes.

    The ways cycle through `shots`, and independently through `queries`. Each cycle starts at a random position, so
    that no label is favoured.

    Attributes:
        ways: The number of classes.
        shots: The cycle of support sizes per class.
        queries: The cycle of query counts per class.
    """

    ways: int
    shots: tuple[int, ...]
    queries: tuple[int, ...]

    @property
    def items(self) -> int:
        return max(self.shots) + max(self.queries)

    def __str__(self) -> str:
        return f"{self.ways} ways with up to {max(self.shots)} shots and {max(self.queries)} queries"

    def _sample_counts(self, cycle: tuple[int, ...], stream: Stream) -> tuple[Tensor, int]:
        """Return each way's count from `cycle`, of shape `task way`, and the largest possible sum over the ways.

        That sum is the padded width of every batch, so that one compiled graph is enough.
        """
        cycle_positions = (torch.arange(len(cycle))[:, None] + torch.arange(self.ways)) % len(cycle)
        counts_by_start = torch.tensor(cycle)[cycle_positions]
        return counts_by_start[stream.below(len(cycle))], int(counts_by_start.sum(1).max())

    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        shots, support_width = self._sample_counts(self.shots, task_stream.fork("shots"))
        queries, query_width = self._sample_counts(self.queries, task_stream.fork("queries"))
        class_indices = self.sample_classes(pool, task_stream, data_stream)
        return sample_padded_round(pool, class_indices, data_stream, shots, queries, support_width, query_width)

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        return sample_eligible_classes(self, pool, task_stream)


class MetaDataset(Sampler):
    """Episodes with random ways, query count and shots per class (Triantafillou et al. 2020).

    Departure: it does not follow ImageNet's hierarchy. Classes are uniform within the pool, or within one group.
    """

    ways = 5
    items = 2

    MAX_WAYS = 50
    MAX_QUERIES = 10
    MAX_SUPPORT_SIZE = 500
    MAX_CLASS_CONTRIBUTION = 100  # to the support size

    def __str__(self) -> str:
        return "Meta-Dataset's episodes"

    def _sample_ways(self, pool: Pool, task_stream: Stream) -> tuple[Tensor, Tensor]:
        """Return class indices of shape `task way`, and the number of ways in use, of shape `task 1`."""
        class_indices, available_counts = _sample_group_classes(pool, self, task_stream, self.MAX_WAYS)
        extra_way_bounds = available_counts.clamp(max=self.MAX_WAYS) - self.ways + 1
        way_counts = self.ways + task_stream.fork("ways").below(extra_way_bounds)[:, None]
        return class_indices[:, : int(way_counts.max())], way_counts

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        class_indices, way_counts = self._sample_ways(pool, task_stream)
        return torch.where(torch.arange(class_indices.shape[1]) < way_counts, class_indices, -1)

    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        """Sample padded episodes with random ways, support size and shots per class, by Meta-Dataset's algorithm."""
        class_indices, way_counts = self._sample_ways(pool, task_stream)
        max_way_count = class_indices.shape[1]
        class_sizes = pool.sizes[class_indices]
        way_mask = torch.arange(max_way_count) < way_counts

        query_limits = torch.where(way_mask, class_sizes // 2, self.MAX_QUERIES)
        query_counts = query_limits.amin(1, keepdim=True).clamp(max=self.MAX_QUERIES)
        remaining_sizes = class_sizes - query_counts

        support_fractions = task_stream.fork("budget").uniform()[:, None]
        contributions = (support_fractions * remaining_sizes.clamp(max=self.MAX_CLASS_CONTRIBUTION) + 1).floor()
        support_sizes = (contributions * way_mask).sum(1, keepdim=True).clamp(max=self.MAX_SUPPORT_SIZE)

        log_factors = task_stream.fork("share").each(max_way_count).uniform(-math.log(2), math.log(2))
        weights = class_sizes * way_mask * log_factors.exp()
        requested_shots = (weights / weights.sum(1, keepdim=True) * (support_sizes - way_counts)).floor().long() + 1

        shots = requested_shots.minimum(remaining_sizes) * way_mask
        queries = query_counts * way_mask
        return sample_padded_round(pool, class_indices, data_stream, shots, queries)


@dataclass(frozen=True)
class Valued(Sampler):
    """Episodes in which each class of the pool is one task, and the pool's tag `values` holds each item's target.

    Attributes:
        rows: A one-way sampler that selects the task and its items (table rows), such as `Even(1, shots, queries)`.
    """

    rows: Even
    ways = 1

    @property
    def items(self) -> int:
        """The number of items that a task must have for the one-way sampler `rows`."""
        return self.rows.items

    @property
    def is_nested(self) -> bool:
        """Whether an episode with more shots always contains the smaller episode, which depends on `rows`."""
        return self.rows.is_nested

    def __str__(self) -> str:
        return self.rows.describe_class_items()

    def describe_ineligibility(self) -> str:
        return self.rows.describe_ineligibility()

    def describe_class_count(self, count: int) -> str:
        """Return the phrase for `count` pool classes in an error message. An episode uses one, which is its task."""
        return "a task"

    def get_eligible_mask(self, pool: Pool) -> Tensor:
        """Return which tasks have enough items for an episode, as the one-way sampler `rows` decides."""
        return self.rows.get_eligible_mask(pool)

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        return self.rows.sample_classes(pool, task_stream, data_stream)

    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        """Sample one task's items per episode with the sampler `rows`, and take their targets from the tag `values`."""
        support, query, _ = self.rows.sample_episodes(pool, task_stream, data_stream)
        targets = pool.tags["values"]
        return Round.labelled(support.x, targets[support.x], query.x, targets[query.x])


@lru_cache(maxsize=16)
def _sort_by_verdict(pool: Pool) -> tuple[Tensor, Tensor]:
    """Return the item indices sorted by task, role and verdict, and their counts, of shape `task role verdict`.

    The verdict is an item's binary label. Role 1 holds the query candidates, which have the tag `asked`, and role 0
    holds all other items.
    """
    sort_keys = torch.repeat_interleave(pool.sizes) * 4 + pool.tags.get("asked", 0) * 2 + pool.tags["yes"]
    return sort_keys.argsort(stable=True), sort_keys.bincount(minlength=4 * len(pool.sizes)).view(-1, 2, 2)


@dataclass(frozen=True)
class Verdicts(Sampler):
    """Binary classification episodes with fixed labels, in which each class of the pool is one task.

    It reads these tags of the pool:

    - `yes`: each item's label.
    - `asked` (optional): True for the items that may be queries. The others may be in the support. Without it, at
      most half of a task's items of each label are queries.
    - `weight` (optional): the value at a task's first item is its sampling weight.

    Attributes:
        shots: The maximum number of support items per label.
        queries: The maximum number of queries per label.
        min_per_verdict: The number of items per label that an eligible task has, both for the support and the queries.
    """

    shots: int
    queries: int
    min_per_verdict: int = 1
    ways = 1

    @property
    def items(self) -> int:
        """The minimum size of a task: `min_per_verdict` items of both labels, for both the support and the queries."""
        return 4 * self.min_per_verdict

    def __str__(self) -> str:
        return "Episodes with both verdicts on each side"

    def describe_ineligibility(self) -> str:
        return "with too few of one verdict"

    def describe_class_count(self, count: int) -> str:
        return "a task"

    def get_eligible_mask(self, pool: Pool) -> Tensor:
        """Return which tasks have `min_per_verdict` items of each binary label for both the support and the queries."""
        _, counts = _sort_by_verdict(pool)
        min_counts = counts.amin((1, 2)) if "asked" in pool.tags else counts[:, 0].amin(1) // 2
        return min_counts >= self.min_per_verdict

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        """Sample one eligible task (a class of the pool) per episode, in proportion to any tag `weight`."""
        task_weights = pool.tags["weight"][pool.starts].double() if "weight" in pool.tags else 1.0
        cumulative_weights = (self.get_eligible_mask(pool) * task_weights).cumsum(0).double()
        return torch.searchsorted(cumulative_weights, task_stream.uniform() * cumulative_weights[-1])[:, None]

    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        """Sample one binary task per episode, with up to `shots` support items and `queries` queries of each label.

        A verdict is an item's binary label. If the pool has the tag `asked`, only items with that tag are queries.
        """
        sorted_items, counts = _sort_by_verdict(pool)
        verdict_stream = data_stream.each(2)
        class_indices = self.sample_classes(pool, task_stream, data_stream)[:, 0]
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        support_starts, query_starts = starts[class_indices].unbind(1)
        support_counts, query_counts = counts[class_indices].unbind(1)

        # The positions index `sorted_items`, and have the shape `task verdict item`.
        if "asked" in pool.tags:
            support_positions = support_starts[..., None] + verdict_stream.distinct(self.shots, support_counts)
            query_offsets = verdict_stream.fork("asked").distinct(self.queries, query_counts)
            query_positions = query_starts[..., None] + query_offsets
        else:
            total_counts = support_counts
            positions = support_starts[..., None] + verdict_stream.distinct(self.queries + self.shots, total_counts)
            query_counts = (total_counts // 2).clamp(max=self.queries)
            support_counts = total_counts - query_counts
            query_positions = positions[..., : self.queries]
            shot_offsets = query_counts[..., None] + torch.arange(self.shots, device=query_counts.device)
            support_positions = positions.gather(-1, shot_offsets)

        support_positions, support_y, support_mask = shuffle_and_pad(
            support_positions, support_counts, verdict_stream.fork("support"), 2 * self.shots
        )
        query_positions, query_y, query_mask = shuffle_and_pad(
            query_positions, query_counts, verdict_stream.fork("query"), 2 * self.queries
        )
        way_mask = support_mask.new_ones(len(support_y), 2)
        support = Evidence.labelled(sorted_items[support_positions], support_y, support_mask, way_mask)
        query = Query(sorted_items[query_positions], query_mask, way_mask)
        return Round(support, query, Key(query_y, query_mask.float()))
