"""Semi-supervised episodes (Ren et al. 2018), made by sampling an enlarged episode and removing some of its labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Natural
from tasksuite.protocol import (
    EpisodeSizeError,
    Evidence,
    Family,
    Indices,
    Key,
    Query,
    Round,
    concatenate_items,
    map_item_fields,
)
from tasksuite.sampling.item_transforms import hash_items
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.sampling.pools import Pool, select_classes
from tasksuite.wrappers.base import FamilyWrapper
from tasksuite.wrappers.requirements import BALANCED_CLASSES, has_balanced_classes

_SIZE_REMEDY = "Lower family.unlabelled or family.distractors."


def _select_items[Message: (Evidence, Query)](message: Message, mask: Tensor) -> Message:
    """Return the items where `mask`, of shape `task item`, is True. All tasks must select the same number."""
    return map_item_fields(lambda tensor: tensor[mask].unflatten(0, (len(mask), -1)), message)


def _rank_within_class(labels: Tensor, way_count: int, priority_mask: Tensor) -> Tensor:
    """Return each item's zero-based rank among the items of its class. Those in `priority_mask` rank first."""
    class_mask = labels[..., None] == torch.arange(way_count)
    priority_counts = (class_mask & priority_mask[..., None]).cumsum(1)
    other_counts = (class_mask & ~priority_mask[..., None]).cumsum(1)
    counts = torch.where(priority_mask[..., None], priority_counts, other_counts + priority_counts[:, -1:])
    return counts.gather(-1, labels[..., None])[..., 0] - 1


def _assemble_round(
    enlarged_round: Round, way_count: int, labelled_mask: Tensor, unlabelled_x: Tensor, data_stream: Stream
) -> Round:
    """Build a semi-supervised episode from the first `way_count` ways of `enlarged_round`.

    Args:
        enlarged_round: The episode that also has the distractor classes.
        way_count: The number of ways without distractors.
        labelled_mask: Shape `task item`, True for the support items that keep their labels.
        unlabelled_x: The unlabelled inputs, of shape `task item ...`.
        data_stream: A random stream of shape `task`.
    """
    support, query, key = enlarged_round
    # Without shuffling, an unlabelled item's position would reveal its class.
    order = data_stream.fork("unlabelled order").each(unlabelled_x.shape[1]).order()
    unlabelled_x = unlabelled_x[torch.arange(len(order))[:, None], order]
    way_mask = query.ways[:, :way_count]
    labelled_support = _select_items(support, labelled_mask)._replace(
        ways=way_mask, descriptions=support.descriptions[:, :way_count]
    )
    query_mask = key.y < way_count
    return Round(
        concatenate_items([labelled_support, Evidence.from_unlabelled(unlabelled_x, way_mask)]),
        _select_items(query, query_mask)._replace(ways=way_mask),
        Key(*(tensor[query_mask].view(len(query_mask), -1) for tensor in key)),
    )


@dataclass(frozen=True, kw_only=True)
class UnlabelledWrapper(FamilyWrapper):
    """Adds unlabelled items of each way, and of distractor classes, to the support.

    With groups or timestamps, they come from the support's side of the partition. If the pool has an unlabelled
    partition (`family.labelled` below 1), they come from that partition.
    """

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        unlabelled: Natural = 0
        """Number of unlabelled support items per class (semi-supervised episodes)."""
        distractors: Natural = 0
        """Number of additional classes that each add `unlabelled` unlabelled items. These items are not marked, and no
        query belongs to their classes."""

        def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
            if not self.unlabelled:
                reason = "distractors come only as unlabelled items, and family.unlabelled is 0"
                yield Unused("distractors", reason=reason)

    options: Options

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        return None if has_balanced_classes(family) else BALANCED_CLASSES

    @classmethod
    def is_enabled(cls, options: Options) -> bool:
        return options.unlabelled > 0

    @classmethod
    def list_disabled_warnings(cls, options: Options) -> tuple[str, ...]:
        return ("With no unlabelled items, there are no distractors.",) if options.distractors else ()

    @property
    def _way_count(self) -> int:
        way_count = self.base.size[0]
        assert way_count is not None, "`find_missing_requirement` accepts only families with fixed ways."
        return way_count

    @property
    def _class_count(self) -> int:
        """The number of classes in an episode, including the distractor classes."""
        return self._way_count + self.options.distractors

    def get_source(self, split: str) -> Family:
        """Return `base` with the distractors as extra ways, and the unlabelled items as extra shots."""
        plan = get_sampling_plan(self.base, split)
        has_unlabelled_part = plan is not None and plan.pool.unlabelled_sizes is not None
        extra_shots = 0 if has_unlabelled_part else self.options.unlabelled
        return self.base.with_size(self._class_count, self.shots + extra_shots)

    def _find_small_classes(self, pool: Pool) -> dict[str, int]:
        """Return the total item count of each class whose unlabelled partition is too small."""
        if pool.unlabelled_sizes is None:
            return {}
        total_sizes = (pool.sizes + pool.unlabelled_sizes).tolist()
        class_indices = (pool.unlabelled_sizes < self.options.unlabelled).nonzero()[:, 0].tolist()
        return {pool.names[index]: total_sizes[index] for index in class_indices}

    def validate_split(self, split: str) -> dict[str, int]:
        self.base.validate_split(split)
        source = self.get_source(split)
        request = (
            f"{self.options.unlabelled} unlabelled items for each of {self._way_count} ways and "
            f"{self.options.distractors} distractors"
        )
        try:
            excluded_classes = source.validate_split(split)
        except UsageError as error:  # `base` is valid, so the enlarged size is the cause.
            cause = error.cause if isinstance(error, EpisodeSizeError) else str(error)
            raise EpisodeSizeError(
                f"{request} do not fit. Counted among the shots and ways: {cause}", _SIZE_REMEDY
            ) from None

        plan = get_sampling_plan(source, split)
        if plan is None or plan.pool.unlabelled_sizes is None:
            return excluded_classes
        if not plan.sampler.is_nested:
            raise UsageError(
                "family.labelled cannot be combined with family.unlabelled on data with groups or times, because the "
                "never-labelled items could not be restricted to the support's side. Remove family.labelled."
            )
        unlabelled_sizes = plan.pool.unlabelled_sizes
        eligible_mask = plan.sampler.get_eligible_mask(plan.pool) & (unlabelled_sizes >= self.options.unlabelled)
        _, eligible_counts = plan.pool.group_eligible_classes(eligible_mask)
        available_count = int(eligible_counts.max())
        if available_count < self._class_count:
            raise EpisodeSizeError(
                f"{request} need {self._class_count} classes with that many items that are never labelled, but the "
                f"{split} split has {available_count}. A class has up to {int(unlabelled_sizes.max())} under "
                "family.labelled.",
                _SIZE_REMEDY,
            )
        return excluded_classes | self._find_small_classes(plan.pool)

    def _remove_labels(self, enlarged_round: Round, supervised_round: Round, data_stream: Stream) -> Round:
        """Remove the labels of the extra shots. Items that are also in `supervised_round` keep theirs."""
        support = enlarged_round.support
        if not (support.mask.all() and enlarged_round.query.mask.all()):
            raise UsageError("family.unlabelled needs episodes with the same shots and queries for every class.")
        supervised_hashes = hash_items(supervised_round.support.x, 2)
        is_supervised_item = (hash_items(support.x, 2)[..., None] == supervised_hashes[:, None]).any(-1)
        ranks = _rank_within_class(support.y, self._class_count, is_supervised_item)
        labelled_mask = (ranks < self.shots) & (support.y < self._way_count)
        unlabelled_x = _select_items(support, ranks >= self.shots).x
        return _assemble_round(enlarged_round, self._way_count, labelled_mask, unlabelled_x, data_stream)

    def _add_unlabelled_indices(self, enlarged_round: Round, pool: Pool, data_stream: Stream) -> Round:
        """Add indices from the unlabelled partition of `pool` to an episode of pool indices."""
        assert pool.unlabelled_sizes is not None
        support, query, key = enlarged_round
        class_indices = torch.zeros(len(key.y), self._class_count, dtype=torch.int64)
        class_indices.scatter_(1, key.y, pool.get_class_indices(query.x))
        way_stream = data_stream.fork("unlabelled").each(self._class_count)
        offsets = way_stream.distinct(self.options.unlabelled, pool.unlabelled_sizes[class_indices])
        item_indices = (pool.unlabelled_starts[class_indices, None] + offsets).flatten(1)
        return _assemble_round(enlarged_round, self._way_count, support.y < self._way_count, item_indices, data_stream)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        """Return the pool and the function that sample semi-supervised episodes as item indices, or None without one.

        An episode is sampled with extra ways and shots, whose support items then become unlabelled. If the pool has an
        unlabelled partition, the unlabelled items come from that partition instead.
        """
        enlarged_plan = get_sampling_plan(self.get_source(split), split)
        supervised_plan = get_sampling_plan(self.base, split)
        if enlarged_plan is None or supervised_plan is None:
            return None

        def sample_episodes(pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
            enlarged_round = enlarged_plan.sample_episodes(pool, task_stream, data_stream)
            if pool.unlabelled_sizes is not None:
                return self._add_unlabelled_indices(enlarged_round, pool, data_stream)
            supervised_round = supervised_plan.sample_episodes(pool, task_stream, data_stream)
            return self._remove_labels(enlarged_round, supervised_round, data_stream)

        pool = enlarged_plan.pool
        small_classes = self._find_small_classes(pool)
        if 0 < len(small_classes) < len(pool.names):
            pool = select_classes(pool, tuple(name for name in pool.names if name not in small_classes))
        unlabelled_count = 0 if pool.unlabelled_sizes is None else self.options.unlabelled
        return enlarged_plan._replace(pool=pool, sample_episodes=sample_episodes, unlabelled_count=unlabelled_count)

    def episodes(self, split: str, indices: Indices) -> Round:
        task_stream, data_stream = self.streams(split, indices)
        plan = self.get_sampling_plan(split)
        if plan is not None:
            self.validate_split(split)
            return plan.load_episodes(task_stream, data_stream)
        enlarged_round = self.get_source(split).episodes(split, indices)
        supervised_round = self.base.episodes(split, indices)
        if not (isinstance(enlarged_round, Round) and isinstance(supervised_round, Round)):
            raise UsageError("family.unlabelled needs episodes with one support and one set of queries.")
        return self._remove_labels(enlarged_round, supervised_round, data_stream)
