"""Samplers that keep the support and the queries apart by group or by time, to prevent leakage between them."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream, create_numpy_generator
from tasksuite.sampling.pools import Pool
from tasksuite.sampling.samplers import Even

_MAX_ATTEMPTS = 200


def _split_tag_by_class(pool: Pool, tag: str) -> list[np.ndarray]:
    """Return the per-item values `pool.tags[tag]` as one array per class."""
    return np.split(pool.tags[tag].numpy(), pool.starts[1:].tolist())


@lru_cache(maxsize=16)
def _get_class_groups(pool: Pool) -> np.ndarray:
    """Return `pool.groups`, or zeros without it. Only classes with the same value can share an episode."""
    return np.zeros(len(pool.names), int) if pool.groups is None else pool.groups.numpy()


def _get_item_indices(pool: Pool, class_index: int) -> np.ndarray:
    return int(pool.starts[class_index]) + np.arange(int(pool.sizes[class_index]))


class Partition(NamedTuple):
    """The item indices of one class that may be queries, and those that may be in the support."""

    query_candidates: np.ndarray
    support_candidates: np.ndarray


@dataclass(frozen=True)
class PartitioningSampler(Even):
    """A sampler that partitions each class's items into support and query candidates, separately for each episode."""

    @property
    def is_nested(self) -> bool:
        """False: the partition depends on the ways and shots, so a larger episode need not contain a smaller one."""
        return False

    @abstractmethod
    def sample_partitions(
        self, pool: Pool, task_rng: np.random.Generator, data_rng: np.random.Generator
    ) -> list[Partition]:
        """Sample the classes of one episode, and return the partition of each, in label order."""

    def sample_items(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        episodes = []
        for task_key, data_key in zip(task_stream.keys.tolist(), data_stream.keys.tolist(), strict=True):
            data_rng = create_numpy_generator(data_key)
            way_items = []
            for partition in self.sample_partitions(pool, create_numpy_generator(task_key), data_rng):
                query_items = data_rng.permutation(partition.query_candidates)[: self.queries]
                support_items = data_rng.permutation(partition.support_candidates)[: self.shots]
                way_items.append(np.concatenate([query_items, support_items]))
            episodes.append(way_items)
        return torch.from_numpy(np.array(episodes))

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        first_query_indices = []
        for task_key, data_key in zip(task_stream.keys.tolist(), data_stream.keys.tolist(), strict=True):
            task_rng = create_numpy_generator(task_key)
            partitions = self.sample_partitions(pool, task_rng, create_numpy_generator(data_key))
            first_query_indices.append([partition.query_candidates[0] for partition in partitions])
        return pool.get_class_indices(torch.tensor(first_query_indices))


def _find_subset(sizes: np.ndarray, min_sum: int, max_sum: int) -> list[int] | None:
    """Return the indices of a subset of `sizes` whose sum is within the bounds, or None. It prefers low indices."""
    if min_sum <= 0:
        return [] if max_sum >= 0 else None
    subset_by_sum: dict[int, list[int]] = {0: []}
    for index, size in enumerate(sizes.tolist()):
        for subset_sum, subset in list(subset_by_sum.items()):
            if min_sum <= subset_sum + size <= max_sum:
                return [*subset, index]
            if subset_sum + size < min_sum:
                subset_by_sum.setdefault(subset_sum + size, [*subset, index])
    return None


class _ItemGroups(NamedTuple):
    """The values of the tag `group` within one class."""

    ids: np.ndarray  # group
    item_groups: np.ndarray  # item; an index into `ids`
    sizes: np.ndarray  # group


@lru_cache(maxsize=16)
def _list_item_groups(pool: Pool) -> list[_ItemGroups]:
    """Return, for each class, the distinct item groups (such as subjects), each item's group and the group sizes."""
    return [
        _ItemGroups(*np.unique(group_ids, return_inverse=True, return_counts=True))
        for group_ids in _split_tag_by_class(pool, "group")
    ]


@dataclass(frozen=True)
class ByGroup(PartitioningSampler):
    """Episodes in which items with the same tag `group` are all in the support or all queries, across classes."""

    def describe_class_items(self) -> str:
        return f"{super().describe_class_items()}, from different groups,"

    def describe_ineligibility(self) -> str:
        return "in groups that cannot be divided between the support and the queries"

    @lru_cache(maxsize=64)  # noqa: B019
    def get_eligible_mask(self, pool: Pool) -> Tensor:
        """Return which classes have groups that can be divided to supply both `shots` and `queries` items."""
        query_subsets = [
            _find_subset(groups.sizes, self.queries, int(groups.sizes.sum()) - self.shots)
            for groups in _list_item_groups(pool)
        ]
        return torch.tensor([subset is not None for subset in query_subsets])

    def sample_partitions(
        self, pool: Pool, task_rng: np.random.Generator, data_rng: np.random.Generator
    ) -> list[Partition]:
        """Sample the classes of an episode, and split each so that no item group, such as a subject, is on both sides.

        The sides are the support and the queries. All classes come from one group of `Pool.groups`.
        """
        eligible_classes = np.flatnonzero(self.get_eligible_mask(pool).numpy())
        class_groups = _get_class_groups(pool)[eligible_classes]
        usable_class_groups = np.flatnonzero(np.bincount(class_groups) >= self.ways)
        for _ in range(_MAX_ATTEMPTS):
            class_group = usable_class_groups[task_rng.integers(len(usable_class_groups))]
            partitions: list[Partition] = []
            is_query_by_group: dict[int, bool] = {}
            for class_index in task_rng.permutation(eligible_classes[class_groups == class_group]).tolist():
                groups = _list_item_groups(pool)[class_index]
                query_group_mask = self._assign_groups(groups, is_query_by_group, data_rng)
                if query_group_mask is None:
                    continue
                is_query_by_group |= zip(groups.ids.tolist(), query_group_mask.tolist(), strict=True)
                item_indices = _get_item_indices(pool, class_index)
                query_mask = query_group_mask[groups.item_groups]
                partitions.append(Partition(item_indices[query_mask], item_indices[~query_mask]))
                if len(partitions) == self.ways:
                    return [partitions[way] for way in task_rng.permutation(self.ways)]
        raise UsageError(
            f"No episode of {self} was found in {_MAX_ATTEMPTS} attempts, because the classes share their groups. "
            "Lower the ways, the shots or family.queries."
        )

    def _assign_groups(
        self, groups: _ItemGroups, is_query_by_group: dict[int, bool], rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return a mask of the class's groups that supply queries, or None if no assignment has enough items.

        Groups in `is_query_by_group` keep their assignment. The others are assigned at random, or by a subset-sum
        search if that leaves too few shots or queries.
        """
        sizes = groups.sizes
        assignments = np.array([is_query_by_group.get(group_id, -1) for group_id in groups.ids.tolist()])
        unassigned_mask = assignments < 0
        query_mask = assignments > 0
        random_mask = np.where(unassigned_mask, rng.random(len(assignments)) < 0.5, query_mask)
        if sizes[random_mask].sum() >= self.queries and sizes[~random_mask].sum() >= self.shots:
            return random_mask

        unassigned_indices = rng.permutation(np.flatnonzero(unassigned_mask))
        min_added_count = self.queries - sizes[query_mask].sum()
        max_added_count = min(sizes[unassigned_indices].sum(), sizes[~query_mask].sum() - self.shots)
        subset = _find_subset(sizes[unassigned_indices], min_added_count, max_added_count)
        if subset is None:
            return None
        query_mask[unassigned_indices[subset]] = True
        return query_mask


class _Cutoffs(NamedTuple):
    """For each class, the times that leave enough items for the support before them and for the queries after them."""

    lower_bounds: np.ndarray  # inclusive
    upper_bounds: np.ndarray  # exclusive
    preferred: np.ndarray  # The time nearest the class's median that suits enough classes, or NaN if there is none.


@dataclass(frozen=True)
class ByTime(PartitioningSampler):
    """Episodes in which every support item precedes every query.

    The tags `first` and `last` are the earliest and the latest timestamp of each item's group.
    """

    def describe_class_items(self) -> str:
        return f"{super().describe_class_items()}, the shots all earlier,"

    def describe_ineligibility(self) -> str:
        return "at times that no cutoff separates into the support and the queries"

    @lru_cache(maxsize=64)  # noqa: B019
    def _compute_cutoffs(self, pool: Pool) -> _Cutoffs:
        """Find the range of times at which each class can be split into an earlier support and later queries."""
        lower_bounds, upper_bounds, medians, preferred = np.full((4, len(pool.names)), np.nan)
        class_times = zip(_split_tag_by_class(pool, "first"), _split_tag_by_class(pool, "last"), strict=True)
        for class_index, (start_times, end_times) in enumerate(class_times):
            if len(start_times) < self.items:
                continue
            sorted_end_times = np.sort(end_times)
            lower_bounds[class_index] = sorted_end_times[self.shots - 1] if self.shots else -1e300
            upper_bounds[class_index] = np.sort(start_times)[-self.queries]
            first_half = sorted_end_times[: (len(sorted_end_times) + 1) // 2]
            valid_times = first_half[first_half < upper_bounds[class_index]]
            medians[class_index] = valid_times.max(initial=lower_bounds[class_index])

        divisible_classes = np.flatnonzero(lower_bounds < upper_bounds)
        class_groups = _get_class_groups(pool)[divisible_classes]
        for class_group in np.unique(class_groups):
            class_indices = divisible_classes[class_groups == class_group]
            times = np.union1d(lower_bounds[class_indices], medians[class_indices])
            started_counts = np.sort(lower_bounds[class_indices]).searchsorted(times, "right")
            ended_counts = np.sort(upper_bounds[class_indices]).searchsorted(times, "right")
            usable_times = times[started_counts - ended_counts >= self.ways]
            for class_index in class_indices:
                median = medians[class_index]
                position = usable_times.searchsorted(median)
                candidates = [
                    time
                    for time in usable_times[max(0, position - 1) : position + 1]
                    if lower_bounds[class_index] <= time < upper_bounds[class_index]
                ]
                preferred[class_index] = min(candidates, key=lambda time: abs(time - median), default=np.nan)
        return _Cutoffs(lower_bounds, upper_bounds, preferred)

    def get_eligible_mask(self, pool: Pool) -> Tensor:
        """Return which classes have a cutoff time that is valid for at least `ways` classes, including themselves."""
        return torch.from_numpy(~np.isnan(self._compute_cutoffs(pool).preferred))

    def sample_partitions(
        self, pool: Pool, task_rng: np.random.Generator, data_rng: np.random.Generator
    ) -> list[Partition]:
        lower_bounds, upper_bounds, preferred = self._compute_cutoffs(pool)
        class_groups = _get_class_groups(pool)
        eligible_classes = np.flatnonzero(~np.isnan(preferred))
        # A random anchor class sets the episode's cutoff, so that every eligible class occurs in some episode.
        anchor_class = eligible_classes[task_rng.integers(len(eligible_classes))]
        cutoff = preferred[anchor_class]
        is_compatible = (
            (lower_bounds[eligible_classes] <= cutoff)
            & (cutoff < upper_bounds[eligible_classes])
            & (class_groups[eligible_classes] == class_groups[anchor_class])
            & (eligible_classes != anchor_class)
        )
        other_classes = task_rng.choice(eligible_classes[is_compatible], self.ways - 1, replace=False)
        partitions = []
        for class_index in task_rng.permutation([anchor_class, *other_classes]):
            item_indices = _get_item_indices(pool, class_index)
            start_times = pool.tags["first"].numpy()[item_indices]
            end_times = pool.tags["last"].numpy()[item_indices]
            partitions.append(Partition(item_indices[start_times > cutoff], item_indices[end_times <= cutoff]))
        return partitions
