"""Base classes of families that sample their episodes from a pool."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Protocol, Self, TypeGuard, runtime_checkable

import torch
from pydantic import Field
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.inheritance import list_user_classes
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, PositiveFraction, Ratio, list_non_default_options
from tasksuite.protocol import EpisodeSizeError, Family, Indices, Round, Spec
from tasksuite.sampling.dirichlet import Dirichlet
from tasksuite.sampling.plan import SamplingPlan
from tasksuite.sampling.pools import Pool, partition_labelled_items, select_classes
from tasksuite.sampling.sampler_option import BUILT_IN_SAMPLERS, SamplerOption, create_user_sampler
from tasksuite.sampling.samplers import Even, MetaDataset, Sampler, Uneven
from tasksuite.sampling.unit_ids import compute_unit_ids

_RATIO_OPTIONS = ("shot_ratio", "query_ratio")
_SIZE_OPTIONS = ("ways", "shots", "queries", *_RATIO_OPTIONS)


@runtime_checkable
class PoolBacked(Protocol):
    """The capability of a family that has a pool for each split. `Pooled` implements and documents its members."""

    @property
    def spec(self) -> Spec: ...
    @property
    def splits(self) -> tuple[str, ...]: ...
    @property
    def extra_splits(self) -> tuple[str, ...]: ...
    @property
    def dataset_id(self) -> object:
        """A value that is equal for families in which equal class names denote the same classes."""

    @property
    def has_pool_episodes(self) -> bool: ...
    def pool(self, split: str) -> Pool: ...
    def dealing(self) -> Sampler:
        """Return the episode sampler."""

    def get_active_pool(self, split: str) -> Pool:
        """Return `pool(split)` after any options that restrict it."""

    def get_atomic_class_names(self, split: str) -> set[str]:
        """Return the class names of `split` for leakage checks, with any union of classes expanded."""

    def get_source_name(self, name: str) -> str:
        """Return the name of the class from which the class `name` is derived, as by a rotation."""

    def sample_indexed_episodes(self, split: str, indices: Indices) -> Round: ...


@runtime_checkable
class ClassPoolBacked(PoolBacked, Protocol):
    """The capability of a family that samples several of its pool's classes per episode, as `PoolFamily` does."""

    @property
    def ways(self) -> int: ...
    @property
    def queries(self) -> int: ...
    @property
    def train_classes(self) -> int | None: ...
    @property
    def labelled(self) -> float:
        """The fraction of each training class whose labels episodes may reveal."""


@dataclass(frozen=True)
class Pooled(Family):
    """A family whose episodes a sampler draws from a pool. Each class of the pool may be a complete task.

    A subclass implements `spec`, `pool` and `dealing`. Evaluation then embeds each item once.
    """

    @abstractmethod
    def pool(self, split: str) -> Pool:
        """Return the items of `split`. It is called often, so cache the result. A learner never receives it."""

    @abstractmethod
    def dealing(self) -> Sampler:
        """Return the episode sampler, such as `samplers.Valued` or `samplers.Verdicts`."""

    @property
    def has_pool_episodes(self) -> bool:
        """Whether the inputs are unmodified pool items. By default it is False if a subclass overrides `episodes`."""
        return type(self).episodes is Pooled.episodes

    @property
    def dataset_id(self) -> object:
        """A value that is equal for families in which equal class names denote the same classes.

        The default is the class that is highest in the hierarchy among the subclasses that define `pool`.
        """
        return next(cls for cls in reversed(type(self).__mro__) if "pool" in vars(cls) and cls is not Pooled)

    def get_atomic_class_names(self, split: str) -> set[str]:
        """Return the class names of `split`, for leakage checks.

        A family whose classes are unions of smaller classes, which other options evaluate, returns those instead.
        """
        return set(self.get_active_pool(split).names)

    @staticmethod
    def get_source_name(name: str) -> str:
        """Map classes that derive from the same items, such as rotations of a character, to one name.

        Such classes have the same labelled items and are one sampling unit.
        """
        return name

    def augment_items(self, x: Tensor, stream: Stream) -> Tensor:
        """Apply training augmentation to `x`, of shape `class item ...`. The items of a class must remain one class."""
        return x

    def get_active_pool(self, split: str) -> Pool:
        """Return the pool from which episodes are sampled: `pool(split)` after any options that restrict it."""
        return self.pool(split)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        """Return the plan for sampling episodes as pool indices, or None unless `has_pool_episodes`."""
        if not self.has_pool_episodes:
            return None
        sampler = self.dealing()
        pool = self.get_active_pool(split)
        return SamplingPlan(pool, sampler, sampler.sample_episodes, self.augment_items, allows_subpools=False)

    def validate_split(self, split: str) -> dict[str, int]:
        super().validate_split(split)
        return validate_class_sizes(self.get_active_pool(split), self.dealing(), f"the {split} split")

    def get_caveat(self, split: str) -> str:
        """Return the caveat of the split's pool."""
        return self.pool(split).caveat

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor | None:
        """Return the unit IDs of each episode's classes, of shape `episode way`. See `HasSamplingUnits`."""
        return self.get_pool_units(self.get_active_pool(split), split, indices)

    def get_pool_units(self, pool: Pool, split: str, indices: Indices) -> Tensor:
        """Return the unit IDs, as in `get_sampling_units`, of the episodes that the sampler draws from `pool`."""
        sampler = self.dealing()
        sample_classes = type(sampler).sample_classes
        user_classes = list_user_classes(type(sampler))
        if user_classes and not any("sample_classes" in vars(cls) for cls in user_classes):
            sample_classes = Sampler.sample_classes  # An inherited shortcut would ignore the subclass's overrides.
        class_indices = sample_classes(sampler, pool, *self.streams(split, indices))
        return torch.where(class_indices < 0, -1, compute_unit_ids(pool, self.get_source_name)[class_indices])

    def sample_indexed_episodes(self, split: str, indices: Indices) -> Round:
        """Return the episodes with each input replaced by its index in `get_active_pool(split)`."""
        self.validate_split(split)
        return self.dealing().sample_episodes(self.get_active_pool(split), *self.streams(split, indices))

    def episodes(self, split: str, indices: Indices) -> Round:
        return self.sample_indexed_episodes(split, indices).with_inputs(self.get_active_pool(split).take)


@dataclass(frozen=True)
class PoolFamily(Pooled):
    """N-way K-shot classification episodes from a pool. A subclass implements `spec` and `pool`."""

    # Training may sample the episodes on a GPU, because sampling uses only `Stream` and tensor operations.
    supports_device_sampling: ClassVar[bool] = True

    ways: Count = 5
    """Number of classes in an episode."""
    queries: Count = 5
    """Number of query items per class."""
    shot_ratio: Ratio = field(default=(1,), kw_only=True)
    """Class imbalance of the support. With `1,3,7`, the classes cycle through 1, 3 and 7 times `shots`, from a random
    start. Batches are padded."""
    query_ratio: Ratio = field(default=(1,), kw_only=True)
    """Class imbalance of the queries: multiples of `queries`, in the format of `shot_ratio`."""
    sampler: SamplerOption = field(default="fixed", kw_only=True)
    """`fixed` uses the given sizes. `dirichlet` divides the ways x queries among the classes in random proportions, as
    Veilleux et al. (2021) do. `meta-dataset` samples each episode's ways (5 to 50), queries and imbalanced shots as
    Triantafillou et al. (2020) do, so it takes no size options. On Omniglot it stays within one alphabet. It does not
    follow ImageNet's hierarchy. Your own sampler is a `file.py:Name`, a class or a registered name."""
    concentration: Annotated[float, Field(ge=1e-6, le=1e6)] = field(
        default=2.0, kw_only=True, metadata={"requires": ("sampler", "dirichlet")}
    )
    """With `sampler=dirichlet`, the Dirichlet parameter of each class. A lower value gives more imbalanced queries."""
    train_classes: Count | None = field(default=None, kw_only=True)
    """Number of training classes to use, or None for all. A smaller number selects a subset of a larger one."""
    labelled: PositiveFraction = field(default=1.0, kw_only=True)
    """Fraction of each training class that may be labelled. Unlabelled items come from the rest. The other splits are
    not partitioned."""

    def __post_init__(self) -> None:
        if self.sampler == "fixed":
            return
        if self.sampler != "meta-dataset":
            for name in _RATIO_OPTIONS:
                if getattr(self, name) != (1,):
                    raise UsageError(f"family.{name} needs family.sampler=fixed; got {self.sampler}. Remove one.")
            return
        conflicting_names = set(_SIZE_OPTIONS).intersection(list_non_default_options(self))
        if conflicting_names:
            raise UsageError(
                "With family.sampler=meta-dataset, each episode's numbers of classes and examples are random, so "
                f"leave out family.{min(conflicting_names)}. To choose them, set family.sampler=fixed."
            )

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if not usage.is_training:
            yield Unused("train_classes", "labelled", reason="it applies only to the train split")
        if self.sampler == "meta-dataset":
            yield Unused(*_SIZE_OPTIONS, reason="Meta-Dataset's sampler draws each episode's sizes")
        elif self.sampler != "fixed":
            yield Unused(*_RATIO_OPTIONS, reason="it applies only to family.sampler=fixed")
        if self.sampler != "dirichlet":
            yield Unused("concentration", reason="it applies only to family.sampler=dirichlet")

    @property
    def has_user_sampler(self) -> bool:
        """Whether the option `sampler` refers to a class other than the built-in choices."""
        return self.sampler not in BUILT_IN_SAMPLERS

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the sampler's warnings about the episodes of `split`."""
        if self.sampler == "fixed":
            return ()
        try:
            self.validate_split(split)
        except UsageError:  # The split has no episodes, which sampling from it reports.
            return ()
        return self.dealing().list_warnings(self.get_active_pool(split))

    @property
    def size(self) -> tuple[int | None, int | None]:
        return (None, None) if self.sampler == "meta-dataset" else (self.ways, self.shots)

    @property
    def max_ways(self) -> int | None:
        """The largest number of classes in an episode."""
        return MetaDataset.MAX_WAYS if self.sampler == "meta-dataset" else self.ways

    def with_size(self, ways: Count | None = None, shots: Natural | None = None) -> Self:
        if self.sampler == "meta-dataset" and (ways, shots) != (None, None):
            raise UsageError(
                "With family.sampler=meta-dataset, each episode has a random number of classes (ways) and of examples "
                "per class (shots), so give no ways or shots. To choose them, set family.sampler=fixed."
            )
        return super().with_size(ways, shots)

    def get_active_pool(self, split: str) -> Pool:
        """Return the split's pool. For the train split, `train_classes` and `labelled` restrict it."""
        pool = self.pool(split)
        if split != "train":
            return pool
        if self.train_classes is not None:
            pool = _sample_class_subset(pool, self.train_classes)
        if self.labelled != 1:
            pool = partition_labelled_items(pool, self.labelled, self.get_source_name)
        return pool

    def dealing(self) -> Sampler:
        if self.sampler == "meta-dataset":
            return MetaDataset()
        if self.sampler == "dirichlet":
            return Dirichlet(self.ways, self.shots, self.queries, self.concentration)
        if self.has_user_sampler:
            return create_user_sampler(self.sampler, self.ways, self.shots, self.queries)
        if self.shot_ratio == self.query_ratio == (1,):
            return Even(self.ways, self.shots, self.queries)
        shots = tuple(self.shots * multiple for multiple in self.shot_ratio)
        queries = tuple(self.queries * multiple for multiple in self.query_ratio)
        return Uneven(self.ways, shots, queries)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        plan = super().get_sampling_plan(split)
        if plan is None:
            return None
        return plan._replace(allows_subpools=self.sampler == "fixed" and self.train_tasks is None)


def _sample_class_subset(pool: Pool, class_count: int) -> Pool:
    """Return a pool of `class_count` classes. The selection is fixed, and a smaller one is a subset of a larger one."""
    available_count = len(pool.names)
    if class_count > available_count:
        raise UsageError(
            f"family.train_classes is {class_count}, but there are {available_count} training classes. Lower it."
        )
    class_indices = Stream.of("classes", 0).each(available_count).order()[:class_count]
    return select_classes(pool, tuple(pool.names[index] for index in class_indices.tolist()))


def validate_class_sizes(pool: Pool, sampler: Sampler, location: str) -> dict[str, int]:
    """Check that `pool` has enough eligible classes for one episode of `sampler`.

    Args:
        pool: The pool.
        sampler: The sampler.
        location: The name of the pool in the error message, such as "the test split".

    Returns:
        The item count of each ineligible class.

    Raises:
        EpisodeSizeError: If no group has `sampler.ways` eligible classes.
    """
    eligible_mask = sampler.get_eligible_mask(pool)
    if eligible_mask.dtype != torch.bool or eligible_mask.shape != pool.sizes.shape:
        raise UsageError(
            f"{type(sampler).__name__}.get_eligible_mask must return torch.bool of shape {list(pool.sizes.shape)}, "
            f"one entry per class; it returned {eligible_mask.dtype} of shape {list(eligible_mask.shape)}."
        )
    _, eligible_counts = pool.group_eligible_classes(eligible_mask)
    available_count = int(eligible_counts.max())
    excluded_indices = (~eligible_mask).nonzero()[:, 0].tolist()
    excluded_classes = {pool.names[index]: int(pool.sizes[index]) for index in excluded_indices}
    if available_count >= sampler.ways:
        return excluded_classes

    if pool.groups is not None:
        location = f"the largest group of {location}"
    if not excluded_classes:
        cause = f"{sampler.ways} ways requested, but {location} has {available_count} classes."
        raise EpisodeSizeError(cause, "Lower the ways.")

    name, size = max(excluded_classes.items(), key=lambda entry: entry[1])
    if size < sampler.items:
        reason = f"are too small: {name!r} has {size}"
    else:
        reason = f"do not fit: {name!r} has {size}, {sampler.describe_ineligibility()}"
    if pool.unlabelled_sizes is not None:
        reason += " that may be labelled, unless you raise family.labelled"
    cause = (
        f"{sampler} need {sampler.describe_class_count(sampler.ways)} of {sampler.items} items, but {location} has "
        f"{available_count}. {len(excluded_classes)} {reason}."
    )
    size_names = "the shots, the ways" if sampler.ways > 1 else "the shots"
    raise EpisodeSizeError(cause, f"Lower {size_names} or family.queries.")


def samples_pool_items(family: Family) -> TypeGuard[Pooled]:
    """Return whether the inputs of `family` are unmodified items of its own pool. It is False for a wrapper."""
    return isinstance(family, PoolBacked) and family.has_pool_episodes


def samples_pool_classes(family: Family) -> TypeGuard[PoolFamily]:
    """Return whether `family` samples several classes per episode from its own pool, with unmodified inputs."""
    return isinstance(family, ClassPoolBacked) and family.has_pool_episodes
