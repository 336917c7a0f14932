"""Cross-domain episodes, whose support and queries come from two families with the same class names."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.protocol import Family, Indices, Round, get_base_family
from tasksuite.protocol.capabilities import get_warnings
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.sampling.pool_family import PoolFamily, samples_pool_classes, validate_class_sizes
from tasksuite.sampling.pools import Pool, select_classes
from tasksuite.sampling.samplers import Even, Uneven
from tasksuite.wrappers.base import FamilyWrapper
from tasksuite.wrappers.requirements import can_convert_images


class _MatchedPools(NamedTuple):
    """Two pools with the same classes in the same order, and the sizes of the classes that were excluded."""

    support_pool: Pool
    query_pool: Pool
    excluded_classes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class CrossDomainWrapper(FamilyWrapper):
    """Replaces the queries with items of the same classes from `query_family`.

    It has no sampling plan, because its episodes index two pools. An `InputWrapper` around it converts the queries to
    the input space of the support.
    """

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        query_from: str | None = None
        """Cross-domain episodes, for a family with a pool: another family or a user's data set that supplies the
        queries, matched by class name. Classes that it does not have are excluded."""

    options: Options
    query_family: PoolFamily = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        support_spec = self.base.spec
        query_spec = self.query_family.spec
        is_convertible = can_convert_images(support_spec) and can_convert_images(query_spec)
        if query_spec.inputs != support_spec.inputs and not is_convertible:
            raise UsageError(
                f"family.query_from has inputs in {query_spec.inputs}, but this family has inputs in "
                f"{support_spec.inputs}. Choose a family with the same input space."
            )

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        is_supported = samples_pool_classes(family) and type(family.dealing()) in (Even, Uneven)
        return None if is_supported else "classes drawn from a pool by family.sampler=fixed"

    @classmethod
    def validate_combination(cls, option_names: Collection[str]) -> None:
        if "unlabelled" in option_names:
            raise UsageError(
                "family.unlabelled cannot be combined with family.query_from, because the unlabelled items could come "
                "from either domain. Remove one of them."
            )

    @property
    def _support_family(self) -> PoolFamily:
        return cast(PoolFamily, get_base_family(self))

    def _get_query_split(self, split: str) -> str:
        """Return the split of `query_family` that supplies the queries of `split`."""
        if "all" in self.query_family.extra_splits:
            return "all"
        return split if split in self.query_family.splits else self.query_family.splits[-1]

    def get_query_pool(self, split: str) -> Pool:
        """Return the pool of `query_family` that supplies the queries of `split`, with all its classes."""
        return self.query_family.pool(self._get_query_split(split))

    def _match_pools(self, split: str) -> _MatchedPools:
        """Restrict the support pool and the query pool to the classes that have enough items in both."""
        support_pool = self._support_family.get_active_pool(split)
        query_pool = self.get_query_pool(split)
        query_size_by_name = dict(zip(query_pool.names, query_pool.sizes.tolist(), strict=True))
        query_sizes = support_pool.sizes.new_tensor([query_size_by_name.get(name, 0) for name in support_pool.names])
        excluded_classes = validate_class_sizes(
            replace(support_pool, sizes=support_pool.sizes.minimum(query_sizes)),
            self._support_family.dealing(),
            location=f"the {split} split, in common with {self.options.query_from},",
        )
        names = tuple(name for name in support_pool.names if name not in excluded_classes)
        return _MatchedPools(select_classes(support_pool, names), select_classes(query_pool, names), excluded_classes)

    def validate_split(self, split: str) -> dict[str, int]:
        self.base.validate_split(split)
        return self._match_pools(split).excluded_classes

    def episodes(self, split: str, indices: Indices) -> Round:
        task_stream, data_stream = self.streams(split, indices)
        self.base.validate_split(split)
        plan = get_sampling_plan(self.base, split)
        assert plan is not None, "`find_missing_requirement` accepts only families with a pool."
        support_pool, query_pool, _ = self._match_pools(split)
        # With equal groups and streams, both calls sample the same classes under the same labels.
        query_pool = replace(query_pool, groups=support_pool.groups)
        support, _, _ = plan.sample_episodes(support_pool, task_stream, data_stream)
        _, query, key = plan.sample_episodes(query_pool, task_stream, data_stream)
        return Round(support.with_inputs(support_pool.take), query.with_inputs(query_pool.take), key)

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor:
        """Return the IDs of each episode's classes or groups, among the classes that both families have."""
        return self._support_family.get_pool_units(self._match_pools(split).support_pool, split, indices)

    def get_caveat(self, split: str) -> str:
        return self.base.get_split_info(split).caveat or self.get_query_pool(split).caveat

    def notes(self, split: str) -> tuple[str, ...]:
        """Return the distinct data warnings of both families."""
        query_warnings = get_warnings(self.query_family, self._get_query_split(split))
        return tuple(dict.fromkeys((*get_warnings(self.base, split), *query_warnings)))
