"""Compares the examples of two families by content, when at least one is a user's data set."""

from collections import Counter
from typing import NamedTuple

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.duplicates import ExampleSubset, find_shared_rows
from tasksuite.families.user_data.family import UserDataFamily
from tasksuite.families.user_data.image_matching import match_images
from tasksuite.protocol import Family, get_capability
from tasksuite.sampling.pool_family import ClassPoolBacked
from tasksuite.sampling.pools import Pool
from tasksuite.spaces import is_image

_MIN_SHARED_FRACTION = 0.25  # of a class's examples; a data set can have stray copies under other classes


class Overlap(NamedTuple):
    """The examples of one split that another family also has."""

    example_count: int = 0
    shared_names: tuple[str, ...] = ()  # the classes or tasks of which a substantial part is shared


def _summarize_overlap(compared_names: list[str], matched_names: list[str]) -> Overlap:
    """Count the matched examples, and list the classes in which at least 2 and `_MIN_SHARED_FRACTION` match.

    Each argument holds one class or task name per example: of all that were compared, and of those that matched.
    """
    sizes = Counter(compared_names)
    counts = Counter(matched_names)
    shared_names = [name for name, count in counts.items() if count >= max(2, _MIN_SHARED_FRACTION * sizes[name])]
    return Overlap(len(matched_names), tuple(sorted(shared_names)))


def _compare_image_pools(pool: Pool, reference: Pool) -> Overlap:
    """Find the images in a sample of `pool` that also occur in `reference`, and summarize them by class."""
    class_indices, is_matched = match_images(pool, reference)
    names = [pool.names[index] for index in class_indices.tolist()]
    return _summarize_overlap(names, [pool.names[index] for index in class_indices[is_matched].tolist()])


def _select_split(family: UserDataFamily, split: str) -> ExampleSubset:
    return ExampleSubset(family.collection.examples, family.collection.get_rows(split))


def _has_shared_items(family: UserDataFamily) -> bool:
    """Return whether several tasks of `family` can label the same item, so that equal inputs are not a leak."""
    examples = family.collection.examples
    return examples.tasks is not None and examples.labels is not None


def _has_same_columns(first: UserDataFamily, second: UserDataFamily) -> bool:
    """Return whether the preprocessor of `first` can read `second`."""
    has_same_targets = len(first.metadata.scaling or ()) == len(second.metadata.scaling or ())
    return has_same_targets and first.metadata.inputs == second.metadata.inputs


def measure_overlap(family: Family, split: str, reference: Family, reference_split: str) -> Overlap:
    """Find the examples of `split` that `reference_split` of another family contains, under any class name.

    Args:
        family: A family without wrappers.
        split: One of its splits.
        reference: Another family without wrappers.
        reference_split: One of its splits.

    Returns:
        The overlap, which is empty if the inputs of the two cannot be compared.

    Raises:
        UsageError: If the data of either family cannot be read.
    """
    pool_family = get_capability(family, ClassPoolBacked)
    reference_pool_family = get_capability(reference, ClassPoolBacked)
    if pool_family is None or reference_pool_family is None:
        return Overlap()
    dataset = get_capability(family, UserDataFamily)
    reference_dataset = get_capability(reference, UserDataFamily)
    datasets = [member for member in (dataset, reference_dataset) if member is not None]
    if any(map(_has_shared_items, datasets)):
        return Overlap()
    has_values = any(member.is_regression for member in datasets)
    if is_image(family.spec.inputs) and is_image(reference.spec.inputs) and not has_values:
        return _compare_image_pools(pool_family.pool(split), reference_pool_family.get_active_pool(reference_split))
    if dataset is None or reference_dataset is None or not _has_same_columns(reference_dataset, dataset):
        return Overlap()
    subset = _select_split(dataset, split)
    reference_subset = _select_split(reference_dataset, reference_split)
    shared_rows, _ = find_shared_rows(reference_subset, subset, reference_dataset.metadata.inputs)
    unit_names = dataset.collection.unit_names
    return _summarize_overlap(unit_names[subset.rows].tolist(), unit_names[shared_rows].tolist())


def validate_query_source(base: Family, source: Family) -> None:
    """Refuse a `family.query_from` that has copies of the support's examples.

    Args:
        base: The family that supplies the support.
        source: The family that supplies the queries.

    Raises:
        UsageError: If a query could be in its own support.
    """
    support_dataset = get_capability(base, UserDataFamily)
    query_dataset = get_capability(source, UserDataFamily)
    if support_dataset is not None and query_dataset is not None:
        _validate_disjoint_datasets(support_dataset, query_dataset)
    elif support_dataset is not None:
        _validate_disjoint_classes(support_dataset, source)
    elif query_dataset is not None:
        _validate_disjoint_classes(query_dataset, base)


def _validate_disjoint_datasets(support_dataset: UserDataFamily, query_dataset: UserDataFamily) -> None:
    """Raise a UsageError if the data set of the queries holds copies of examples of the support's data set."""
    if support_dataset.path == query_dataset.path:  # An episode then takes different items for the two sides.
        return
    copies, originals = find_shared_rows(
        _select_split(support_dataset, "all"), _select_split(query_dataset, "all"), support_dataset.metadata.inputs
    )
    if len(copies):
        raise UsageError(
            f"{len(copies):,} queries could be in their own support: {query_dataset.examples.describe_row(copies[0])} "
            f"is {support_dataset.examples.describe_row(originals[0])}. Remove the copies from one side."
        )


def _validate_disjoint_classes(dataset: UserDataFamily, other_family: Family) -> None:
    for split in other_family.splits:
        shared_names = measure_overlap(dataset, "all", other_family, split).shared_names
        if shared_names:
            raise UsageError(
                f"Queries could be in their own support: family.query_from and the family have the same images of "
                f"{len(shared_names)} classes, such as {shared_names[0]!r}. Remove the copies from one side."
            )
