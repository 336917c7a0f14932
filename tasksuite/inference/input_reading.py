"""Reads a predictor's support and queries, using the column roles of its run."""

from collections.abc import Mapping, Sequence, Sized
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.array_items import is_channels_last
from tasksuite.families.user_data.array_preprocessor import ArrayPreprocessor
from tasksuite.families.user_data.data_source import read_examples, select_array_roles
from tasksuite.families.user_data.examples import ColumnRoles, Examples, InheritedRoles
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.preprocessors import Preprocessor
from tasksuite.options import as_dict, replace_options
from tasksuite.protocol import Family, ReadsFiles, get_capability
from tasksuite.readers.image_files import is_image_name, list_files

_OPTIONAL_ROLES = ("task", "group", "time", "ignore", "categorical")  # A support may lack these columns of a run.


def override_roles(roles: ColumnRoles, overrides: Mapping[str, Any]) -> ColumnRoles:
    """Return `roles`, updated with those `overrides` that are column names. Arrays of values are skipped."""
    array_roles = select_array_roles(overrides)
    column_roles = {role: value for role, value in overrides.items() if role not in array_roles}
    return replace_options(roles, column_roles, "family")


def get_verdict_names(targets: Space[Any] | None) -> tuple[str, ...]:
    """Return the two class names of a `Verdict` space, or an empty tuple for any other space."""
    return targets.names if isinstance(targets, spaces.Verdict) else ()


def read_support(
    source: Any,
    roles: ColumnRoles,
    overrides: Mapping[str, Any],
    family: Family | None,
    input_columns: Sequence[str] = (),
) -> Examples:
    """Read labelled examples.

    Args:
        source: A path or a Python object.
        roles: The run's column roles.
        overrides: The roles that the user set for this support. Their columns must exist.
        family: Determines whether a pair's second element is labels or targets. With None, its dtype does.
        input_columns: The known input columns, which identify a table's header.

    Raises:
        UsageError: If the source cannot be read, or has no labels or targets.
    """
    targets = family.spec.targets if family else None
    reader = get_capability(family, ReadsFiles) if family else None
    if reader is not None:
        if overrides:
            raise UsageError(f"family.{min(overrides)} has no effect on a support in this family's own layout.")
        return Examples.from_given(source, reader.read(source, answered=True), get_verdict_names(targets))
    answer_role = "label" if isinstance(targets, spaces.Choice) else "target"
    roles = override_roles(roles, overrides)
    array_roles = select_array_roles(overrides)
    inherited_roles = InheritedRoles(
        **as_dict(roles),
        absent=tuple(role for role in _OPTIONAL_ROLES if role not in overrides),
        input_columns=tuple(input_columns),
        overridden=tuple(overrides.keys() - array_roles.keys()),
    )
    examples = read_examples(source, array_roles, inherited_roles, answer_role if family else "either")
    if roles.task and examples.tasks is None:
        examples.warnings.append(
            f"{examples.source} has no column {roles.task!r}, so all its rows are taken as one task."
        )
    if examples.labels is None and examples.target_count == 0:
        message = f"Say what to predict in {examples.source}, with family.label or family.target."
        if examples.table is not None and examples.columns:
            message += f" Its columns: {', '.join(examples.table.columns[:40])}."
        raise UsageError(message)
    return examples


def read_targets(examples: Examples, rows: np.ndarray, target_space: Space[Any]) -> Tensor:
    """Return the regression targets of the examples at the indices `rows`, normalized and shaped for `target_space`.

    Raises:
        UsageError: If the examples have a different number of target values than `target_space`.
    """
    if examples.given and examples.given.y is not None:
        return examples.given.y[rows]
    assert examples.values is not None
    targets = torch.from_numpy(examples.values[rows])
    template = spaces.create_dummy_batch(target_space, 1)
    if targets.shape[1] != template.numel():
        raise UsageError(
            f"A target has {template.numel()} values in this run, but {targets.shape[1]} in {examples.source}. Check "
            "family.target."
        )
    if isinstance(target_space, spaces.Scaled):
        targets = (targets - target_space.mean) / target_space.scale
    return targets.to(template.dtype).reshape(-1, *template.shape[1:])


def is_empty_source(source: Any) -> bool:
    """Return whether `source` is an empty collection, or a directory without image files."""
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            return not any(is_image_name(file.name) for file in list_files(path))
    return isinstance(source, Sized) and len(source) == 0


def _is_single_input(shape: tuple[int, ...], preprocessor: Preprocessor) -> bool:
    """Return whether an array of `shape` can only be one input, and not a batch of them."""
    if isinstance(preprocessor, ImagePreprocessor):
        return len(shape) == 2 or is_channels_last(shape) or (shape == preprocessor.shape and shape[0] != 3)
    return isinstance(preprocessor, ArrayPreprocessor) and shape == preprocessor.shape


def read_queries(
    source: Any, roles: ColumnRoles, task: Any, input_columns: Sequence[str], preprocessor: Preprocessor
) -> Examples:
    """Read examples that need no label or target.

    Args:
        source: A path or a Python object. An array that has the shape of one input is one query.
        roles: The run's column roles.
        task: None, or the task of each query.
        input_columns: The known input columns, which identify a table's header.
        preprocessor: The predictor's preprocessor, which gives the shape of one input.

    Raises:
        UsageError: If the source cannot be read.
    """
    shape = tuple(source.shape) if isinstance(source, np.ndarray | Tensor) else ()
    if shape and _is_single_input(shape, preprocessor):
        source = source[None]
    optional_roles = (*_OPTIONAL_ROLES, "label", "target")
    inherited_roles = InheritedRoles(**as_dict(roles), absent=optional_roles, input_columns=tuple(input_columns))
    examples = read_examples(source, {} if task is None else {"task": task}, inherited_roles, None)
    expects_rgb = isinstance(preprocessor, ImagePreprocessor) and preprocessor.shape[0] == 3
    if expects_rgb and len(shape) == 3 and shape[0] == len(examples) == 3:
        examples.warnings.append(f"The shape {list(shape)} is read as 3 grey images. For one RGB image, pass [x].")
    return examples
