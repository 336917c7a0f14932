"""Adjusts the episode sizes of a default recipe to the family's data, and to the sizes that the user set."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.options import parse_sizes, replace_options
from tasksuite.protocol import Family, is_online
from tasksuite.runs import factory
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.training.cells import supports_subpools
from tasksuite.training.recipe import Recipe
from tasksuite.wrappers.chain import accepts_option, list_overridden_options

_MAX_TASKS_WITHOUT_SUBPOOL = 4


def _can_fill_episodes(family: Family) -> bool:
    try:
        family.validate_split("train")
    except UsageError:
        return False
    return True


def _count_eligible_classes(family: Family, sizes: Mapping[str, Any]) -> Tensor:
    """Count, in each group, the training classes with enough items for `sizes`. The result is empty without a pool."""
    if get_sampling_plan(family, "train") is None:
        return torch.zeros(0)
    max_sizes = {key: max(size, default=0) if isinstance(size, list) else size for key, size in sizes.items()}
    plan = get_sampling_plan(factory.build_family(family, **max_sizes), "train")
    if plan is None:
        return torch.zeros(0)
    _, class_counts = plan.pool.group_eligible_classes(plan.sampler.get_eligible_mask(plan.pool))
    return class_counts


def _fit_shots_and_queries(
    default_sizes: Mapping[str, Any], family: Family, user_keys: Collection[str]
) -> tuple[dict[str, Any], Tensor]:
    """Return the default `shots` and `queries` that suit `family`, and the eligible class counts at those sizes."""
    has_fixed_sizes = family.size[1] is not None
    sizes = {key: size for key, size in default_sizes.items() if has_fixed_sizes and key not in user_keys}
    class_counts = _count_eligible_classes(family, sizes)
    family_class_counts = _count_eligible_classes(family, {})
    if class_counts.sum() < family_class_counts.sum():  # The default sizes would exclude small classes.
        sizes = {}
        class_counts = family_class_counts
    plan = get_sampling_plan(family, "train")
    if plan is None:
        if "queries" in sizes and accepts_option(family, "queries"):
            largest_cell = family.with_size(shots=max(parse_sizes(sizes.get("shots", family.shots))))
            if not _can_fill_episodes(factory.build_family(largest_cell, queries=sizes["queries"])):
                del sizes["queries"]  # The family's tasks have too few examples.
    elif plan.pool.unlabelled_sizes is not None and "queries" not in user_keys and not class_counts.any():
        sizes = {"queries": 1}  # The classes have too few labelled items for more.
        class_counts = _count_eligible_classes(family, sizes)
    return sizes, class_counts


def _count_available_ways(family: Family, class_counts: Tensor) -> int | None:
    """Return the largest number of ways that a typical training episode can have, or None without a pool.

    An episode draws its classes from one group, such as an alphabet, and `class_counts` holds the number of eligible
    classes in each group. The result is their median, minus the distractor classes that an episode needs.
    """
    if not len(class_counts):
        return None
    plan = get_sampling_plan(family, "train")
    family_ways, _ = family.size
    distractor_count = plan.sampler.ways - family_ways if plan and family_ways else 0
    return int(class_counts.median()) - distractor_count


def fit_default_sizes(
    defaults: Mapping[str, Any], family: Family, family_options: Mapping[str, Any], train_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Adjust `ways`, `shots`, `queries`, `pool` and `tasks` in a recipe's defaults.

    A default size is dropped if the user set that option on the family, or if the data are too small for it.

    Args:
        defaults: The `train` options from `recipes.toml`.
        family: The family to train on.
        family_options: The `family` options that the user set.
        train_options: The `train` options that the user set. The caller applies them afterwards.

    Returns:
        The adjusted defaults.
    """
    options = dict(defaults)
    user_keys = {*list_overridden_options(family), *family_options}
    if is_online(family):
        options = {key: value for key, value in options.items() if key not in ("ways", "shots", "queries")}
    if isinstance(options.get("shots"), list):
        options["shots"] = [shots for shots in options["shots"] if _can_fill_episodes(family.with_size(shots=shots))]
    default_sizes: dict[str, Any] = {key: options.pop(key) for key in ("shots", "queries") if key in options}
    sizes, class_counts = _fit_shots_and_queries(default_sizes, family, user_keys)
    options |= sizes
    if not supports_subpools(family) and options.pop("pool", 0):
        options["tasks"] = min(options["tasks"], _MAX_TASKS_WITHOUT_SUBPOOL)  # Each task is now embedded separately.

    default_ways = options.pop("ways", None)
    family_ways, family_shots = family.size
    if family_shots is None:  # Each episode samples its own sizes, which are large.
        return options | {"tasks": 1}
    if not (default_ways and family_ways):
        return options
    ways = family_ways
    user_ways = replace_options(Recipe(), train_options, "train").ways
    available_ways = _count_available_ways(family, class_counts)
    if user_ways:
        ways = max(user_ways)
    elif "ways" not in user_keys and available_ways is not None:
        ways = max(family_ways, min(default_ways, available_ways))
        options["ways"] = ways
    if "pool" in options:
        options["tasks"] = max(1, round(options["tasks"] * default_ways / ways))  # Preserves a step's query count.
    return options
