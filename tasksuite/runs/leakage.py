"""Detection of leakage between the data on which a run was trained and a split on which it is evaluated."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.families.user_data.overlap import Overlap, measure_overlap
from tasksuite.protocol import Family, get_capability
from tasksuite.readers.name_matching import fold_name
from tasksuite.runs.mixture import Mixture
from tasksuite.sampling.item_transforms import convert_images
from tasksuite.sampling.pool_family import PoolBacked
from tasksuite.sampling.pools import Pool
from tasksuite.spaces import Choice, is_image

# For each evaluated split, the splits of a run that must not overlap it.
_USED_SPLITS = {"val": ("train",), "test": ("train", "val"), "all": ("train", "val")}
# A name such as `0` or `user7` may denote different classes in two data sets. A word or a long code does not.
_GENERIC_NAME = re.compile(r".|\D*\d{1,4}\D*")
_MAX_COMPARED_CLASSES = 20
_MAX_COMPARED_ITEMS = 300  # per class
_THUMBNAIL_SHAPE = (1, 8, 8)


def validate_no_leakage(training_mixtures: Iterable[Mixture], test_family: Family, split: str) -> None:
    """Check that a split holds no class or task that a run was trained or validated on.

    Another partition of the same data, or a copy of the data, can put a run's training classes in its test split.

    Args:
        training_mixtures: The families of the run, and of the runs from which it inherited its backbone.
        test_family: The family to evaluate on.
        split: The split to evaluate on.

    Raises:
        UsageError: If the split shares classes or tasks with a training family, by name or by content.
    """
    test_pools = get_capability(test_family, PoolBacked)
    if test_pools is None or split not in test_family.splits + test_family.extra_splits:
        return
    for mixture in training_mixtures:
        for training_pools in _list_pool_families(mixture):
            _reject_shared_names(training_pools, test_pools, split)
            _reject_shared_content(training_pools, test_pools, split)


def list_overlap_warnings(training_mixture: Mixture, test_family: Family, split: str) -> tuple[str, ...]:
    """Return warnings about the shared names and examples that `validate_no_leakage` accepts."""
    test_pools = get_capability(test_family, PoolBacked)
    if test_pools is None:
        return ()
    shared_names: list[str] = []
    example_count = 0
    for training_pools in _list_pool_families(training_mixture):
        overlaps = _measure_overlaps(training_pools, test_pools, split)
        example_count += sum(overlap.example_count for overlap in overlaps.values())
        if _is_user_data(training_pools) and _is_user_data(test_pools):
            for names in _find_shared_names(training_pools, test_pools, split).values():
                shared_names += names
    warnings = []
    if shared_names:
        warnings.append(
            f"{len(shared_names)} names, such as {shared_names[0]!r}, are also in the run's data. Their examples "
            "differ, so they count as others that only have the same numbers."
        )
    if example_count:
        warnings.append(f"At least {example_count:,} examples of the {split} split are also in the run's data.")
    return tuple(warnings)


def get_class_names(family: PoolBacked, split: str) -> set[str]:
    """Return the names of the classes or tasks in `split`. For a user's data set, no file is read."""
    dataset = get_capability(family, HasMetadata)
    if dataset is None:
        return family.get_atomic_class_names(split) if split in family.splits else set()
    splits = family.splits if split == "all" else [split]
    return {name for split_name in splits for name in dataset.metadata.splits.get(split_name, ())}


def _list_pool_families(mixture: Mixture) -> list[PoolBacked]:
    capabilities = (get_capability(family, PoolBacked) for family in mixture.members)
    return [pool_family for pool_family in capabilities if pool_family is not None]


def _is_user_data(family: PoolBacked) -> bool:
    return get_capability(family, HasMetadata) is not None


def _get_unit_noun(family: PoolBacked) -> str:
    """Return what the classes of the family's pool are called in messages: "classes" or "tasks"."""
    return "classes" if family.spec.targets == Choice() else "tasks"


def _find_shared_names(training_family: PoolBacked, test_family: PoolBacked, split: str) -> dict[str, list[str]]:
    """Return the names in the evaluated `split` that the run used, by the split of the run that has them."""
    shared_names = {}
    for used_split in _USED_SPLITS.get(split, ()):
        used_names = get_class_names(training_family, used_split)
        # A used name may have been respelled, unless the test family still has it: `AA` and `aa` can be two classes.
        respelled_names = set(map(fold_name, used_names - get_class_names(test_family, "all")))
        test_names = get_class_names(test_family, split)
        names = sorted(name for name in test_names if name in used_names or fold_name(name) in respelled_names)
        if names:
            shared_names[used_split] = names
    return shared_names


def _is_proper_subclass(cls: type, base: type) -> bool:
    return cls is not base and issubclass(cls, base)


def _reject_shared_names(training_family: PoolBacked, test_family: PoolBacked, split: str) -> None:
    """Raise a `UsageError` if a class or task in `split` of `test_family` has the name of one that the run used.

    A generic name, such as `user7`, counts only within one data set, or if the two classes also share items.
    """
    is_same_dataset = training_family.dataset_id == test_family.dataset_id
    if not (_is_user_data(training_family) or _is_user_data(test_family)):
        # A subclass of a family usually reads the data of its base class.
        is_same_dataset |= _is_proper_subclass(type(test_family), type(training_family))
        is_same_dataset |= _is_proper_subclass(type(training_family), type(test_family))
        if training_family == test_family or not is_same_dataset:
            return
    for used_split, names in _find_shared_names(training_family, test_family, split).items():
        specific_names = [name for name in names if not _GENERIC_NAME.fullmatch(name)]
        if (
            is_same_dataset
            or specific_names
            or _has_shared_items(training_family, used_split, test_family, split, names)
        ):
            raise UsageError(
                f"{len(names)} {_get_unit_noun(test_family)} of that {split} split, such as "
                f"{(specific_names or names)[0]!r}, were in this run's {used_split} split, so the score would be too "
                "high. Test on others, or train a run with the same family options."
            )


def _measure_overlaps(training_family: PoolBacked, test_family: PoolBacked, split: str) -> dict[str, Overlap]:
    """Measure which examples of `split` also occur in each split that the run used, by the name of that split.

    The result is empty unless the families are different data sets, and at least one is a user's.
    """
    has_user_data = _is_user_data(training_family) or _is_user_data(test_family)
    has_split = split in test_family.splits + test_family.extra_splits
    if not (has_user_data and has_split) or training_family.dataset_id == test_family.dataset_id:
        return {}
    overlaps = {}
    for used_split in _USED_SPLITS.get(split, ()):
        with suppress(UsageError):  # The run's data can be absent. Its class names are still compared.
            overlaps[used_split] = measure_overlap(
                cast(Family, test_family), split, cast(Family, training_family), used_split
            )
    return overlaps


def _reject_shared_content(training_family: PoolBacked, test_family: PoolBacked, split: str) -> None:
    for used_split, overlap in _measure_overlaps(training_family, test_family, split).items():
        names = overlap.shared_names
        if names:
            raise UsageError(
                f"{len(names)} {_get_unit_noun(test_family)} of that {split} split, such as {names[0]!r}, have "
                f"examples that were in this run's {used_split} split, so the score would be too high. Test on data "
                "that the run did not use."
            )


def _extract_class_vectors(pool: Pool, name: str, are_images: bool) -> Tensor:
    """Return the first items of the class or group `name`, flattened to the shape `item feature`.

    Any regression targets are prepended to the features.

    Images become thumbnails, which match regardless of the size at which each data set decodes them.
    """
    item_indices: list[int] = []
    for class_index, class_name in enumerate(pool.names):
        if fold_name(name) in (fold_name(class_name), fold_name(class_name.split("/")[0])):
            start = int(pool.starts[class_index])
            item_indices += range(start, start + int(pool.sizes[class_index]))
    indices = torch.tensor(item_indices[:_MAX_COMPARED_ITEMS], dtype=torch.int64)
    items = pool.take(indices)
    if are_images:
        items = convert_images(items, _THUMBNAIL_SHAPE)
    vectors = items.flatten(1).float()
    return torch.cat([pool.tags["values"][indices], vectors], 1) if "values" in pool.tags else vectors


def _has_shared_items(
    training_family: PoolBacked, used_split: str, test_family: PoolBacked, split: str, names: Sequence[str]
) -> bool:
    """Return whether one of the classes `names`, which both families have, holds the same items in both."""
    are_images = is_image(training_family.spec.inputs) and is_image(test_family.spec.inputs)
    if not are_images and training_family.spec.inputs != test_family.spec.inputs:
        return False
    try:
        training_pool = training_family.get_active_pool(used_split)
    except UsageError:  # The run's data are absent, so nothing shows that the classes differ.
        return True
    for name in names[:_MAX_COMPARED_CLASSES]:
        training_vectors = _extract_class_vectors(training_pool, name, are_images)
        test_vectors = _extract_class_vectors(test_family.pool(split), name, are_images)
        width = min(training_vectors.shape[1], test_vectors.shape[1])  # Texts are padded to each pool's longest.
        distances = torch.cdist(training_vectors[:, :width], test_vectors[:, :width], p=torch.inf)
        if are_images:
            is_shared = (distances < 0.02).any()
        else:  # A row of a few categories can repeat by chance, so most rows of the smaller class must match.
            larger_axis = 1 if len(training_vectors) < len(test_vectors) else 0
            is_shared = (distances < 1e-6).any(larger_axis).float().mean() > 0.8
        if is_shared:
            return True
    return False
