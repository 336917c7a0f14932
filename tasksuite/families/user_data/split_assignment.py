"""Assigns the classes or tasks of a user's data set to splits, from its options, its layout and a run's splits."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.preprocessing_options import PreprocessingOptions
from tasksuite.readers import splitting
from tasksuite.readers.image_directory import SPLIT_NAMES
from tasksuite.readers.name_matching import match_spellings

_MIN_FOLD_COUNT = 3


def get_unit_names(examples: Examples) -> np.ndarray:
    """Return each example's task, or its class if there are no tasks. Splits are assigned by this name.

    Raises:
        UsageError: If the roles define neither classification nor regression tasks.
    """
    unit_names = examples.labels if examples.tasks is None else examples.tasks
    if unit_names is not None and (examples.labels is not None or examples.values is not None):
        return unit_names
    fix = "Set family.label for classes, or family.task and family.target for values."
    if examples.table is None or not examples.columns:
        raise UsageError(f"Nothing says what to predict in {examples.source}. {fix}")
    column_list = ", ".join(examples.table.columns[:40])
    raise UsageError(f"Say what to predict in {examples.source}. {fix} Its columns: {column_list}.")


def find_enclosing_groups(examples: Examples, rows: np.ndarray) -> dict[str, str]:
    """Return the group of each class or task if none spans two groups, and otherwise {}.

    Enclosing groups are assigned to splits as a unit. Other groups separate the support from the queries.
    """
    if examples.groups is None:
        return {}
    unit_groups = zip(get_unit_names(examples)[rows], examples.groups[rows], strict=True)
    pairs = {(name, group) for name, group in unit_groups if group}
    group_by_name = dict(pairs)
    return group_by_name if len(group_by_name) == len(pairs) else {}


def assign_splits(
    examples: Examples,
    rows: np.ndarray,
    options: PreprocessingOptions,
    enclosing_groups: Mapping[str, str],
    stored_splits: Mapping[str, list[str]],
) -> dict[str, str]:
    """Return the split of each class or task, which can be `UNUSED`.

    Args:
        examples: The data set.
        rows: The indices of its complete examples.
        options: The options that select the splits.
        enclosing_groups: The result of `find_enclosing_groups`.
        stored_splits: The names in each split of a run. They take precedence, however the data set has grown.

    Raises:
        UsageError: If the options conflict, list an unknown name, or divide a group.
    """
    names = sorted(set(get_unit_names(examples)[rows]))
    previous_splits = {
        name: split for split, stored_names in stored_splits.items() for name in match_spellings(names, stored_names)
    }
    if previous_splits.keys() >= set(names):
        return {name: previous_splits[name] for name in names}
    group_by_name = {name: enclosing_groups.get(name, name) for name in names}  # An ungrouped name is its own group.
    explicit_splits: dict[str, str] = {}
    for name, split in _read_explicit_splits(examples, rows, options, names).items():
        group = group_by_name[name]
        if explicit_splits.setdefault(group, split) != split:
            raise UsageError(f"The group {group!r} is in both {explicit_splits[group]} and {split}. Keep it in one.")
    groups = sorted(set(group_by_name.values()))
    if options.fold is None:
        should_balance = previous_splits.keys().isdisjoint(names)
        split_by_group = splitting.complete_splits(groups, explicit_splits, should_balance)
    elif options.fold >= options.folds or options.folds < _MIN_FOLD_COUNT:
        raise UsageError(
            f"family.fold must be from 0 to family.folds - 1, and family.folds at least {_MIN_FOLD_COUNT}; "
            f"got fold={options.fold} and folds={options.folds}."
        )
    else:
        split_by_group = splitting.split_by_fold(groups, options.fold, options.folds)
    split_by_group |= {group_by_name[name]: split for name, split in previous_splits.items() if name in group_by_name}
    return {name: previous_splits.get(name, split_by_group[group_by_name[name]]) for name in names}


def _read_explicit_splits(
    examples: Examples, rows: np.ndarray, options: PreprocessingOptions, names: list[str]
) -> Mapping[str, str]:
    """Return the splits that `partition`, `val` and `test` assign, or else those of the directory layout."""
    split_lists = _read_partition(examples, rows, options.partition) if options.partition else {}
    if options.val:
        split_lists["val"] = list(options.val)
    if options.test:
        split_lists["test"] = list(options.test)
    if not split_lists:
        return examples.splits
    if options.fold is not None:
        raise UsageError("family.fold makes its own splits, so leave out family.partition, val and test.")
    return splitting.match_split_lists(split_lists, names, "class" if examples.tasks is None else "task")


def _read_partition(examples: Examples, rows: np.ndarray, partition: str) -> dict[str, list[str]]:
    """Return the names in each split, from a directory of lists or from a column."""
    if Path(partition).is_absolute() and Path(partition).is_dir():
        return splitting.read_split_lists(Path(partition))
    if examples.table is None:
        raise UsageError(f"family.partition: there is no directory {partition}.")
    unit_names = get_unit_names(examples)
    cells = examples.parse_name_column(partition)
    split_lists: dict[str, list[str]] = {}
    for row in rows.tolist():
        split = SPLIT_NAMES.get(cells[row].lower())
        if split is None:
            raise UsageError(f"{examples.table.describe_row(row)}: the split {cells[row]!r} is not train, val or test.")
        split_lists.setdefault(split, []).append(unit_names[row])
    return split_lists
