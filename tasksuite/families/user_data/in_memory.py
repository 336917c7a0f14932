"""Examples from Python objects: data frames, arrays, tensors, lists, dicts and torch data sets."""

import os
import reprlib
from collections.abc import Mapping, Sized
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.containers import KEY_ROLES, unpack_container
from tasksuite.families.user_data.datasets import to_numpy
from tasksuite.families.user_data.examples import ColumnRoles, Examples, reject_roles
from tasksuite.families.user_data.tables import create_table_examples
from tasksuite.readers.image_files import create_file_entry, is_image_name
from tasksuite.readers.table import convert_frame
from tasksuite.readers.table_schema import NameFormat

SOURCE = "the data in memory"


def read_examples_from_object(
    data: Any, role_values: Mapping[str, Any], roles: ColumnRoles, answer_role: str | None
) -> Examples:
    """Return the examples in a Python object.

    Args:
        data: The inputs, with or without their labels or targets.
        role_values: The roles that were given as one value for each example.
        roles: The roles that name columns or keys.
        answer_role: The role of a pair's second element: `label`, `target`, or `either` to decide by its dtype.
            None for queries.

    Raises:
        UsageError: There are no examples, or a role's values do not match them.
    """
    reject_roles(roles, ["class_depth"], "a directory or zip of images")
    reject_roles(roles, ["tab"], "a workbook")
    role_values = dict(role_values)
    has_answers = answer_role is not None and not {"label", "target"} & role_values.keys()
    inputs, answers, has_keys, has_two_inputs, warnings = unpack_container(data, roles, has_answers)
    if has_two_inputs and answer_role is not None:
        raise UsageError("Each item is a tuple of several inputs. Concatenate them into one array or text.")
    if not isinstance(inputs, Sized) or len(inputs) == 0:
        raise UsageError(f"There are no examples in this {type(data).__name__}. Give arrays, a data frame or a list.")
    if not has_keys and not isinstance(inputs, pd.DataFrame):
        reject_roles(roles, KEY_ROLES, "the columns of a table, or the keys of dict items")
    elif not has_keys and answers is not None:
        reject_roles(roles, ["label", "target"], "data that come without their labels or targets")
    if answers is not None and answer_role == "either":
        answer_role = "target" if _convert_role("label", answers).dtype.kind == "f" else "label"
    if answers is not None and answer_role is not None:
        role_values[answer_role] = answers
    if isinstance(inputs, pd.DataFrame):
        _validate_row_order(inputs, role_values)
        frame = inputs.set_axis(inputs.columns.to_flat_index(), axis=1)
    else:
        frame = pd.DataFrame(index=range(len(inputs)))
    role_columns: dict[str, Any] = {}
    name_formats = {}
    for role, values in role_values.items():
        columns = _create_role_columns(role, _convert_role(role, values), len(frame))
        frame = frame.assign(**columns)
        role_columns[role] = tuple(columns) if role == "target" else f"({role})"
        if role in ("label", "task", "group"):
            name_formats[f"({role})"] = NameFormat(is_explicit=True, is_case_sensitive=True)
    if isinstance(inputs, pd.DataFrame):
        table = convert_frame(frame)
        if answer_role is None and len(table) < len(frame):  # The answers would not line up with the rows.
            raise UsageError(f"{len(frame) - len(table)} rows of the queries are empty. Drop them: dropna(how='all').")
        return create_table_examples(table, replace(roles, **role_columns), Path.cwd(), name_formats)
    reject_roles(roles, ["task", "group", "time", "file", "categorical"], "the columns of a table")
    examples = Examples(SOURCE, "arrays", (), str)
    if role_columns:
        table = convert_frame(frame)
        if len(table) < len(frame):
            missing_count = len(frame) - len(table)
            raise UsageError(f"Every example needs its {' and '.join(role_columns)}, but {missing_count} lack it.")
        examples = create_table_examples(table, ColumnRoles(**role_columns), Path.cwd(), name_formats)
    examples = replace(examples, source=SOURCE, describe_row="item {}".format, columns=(), trusted=roles.trusted)
    examples.warnings += warnings
    return _attach_inputs(examples, inputs)


def _validate_row_order(frame: pd.DataFrame, role_values: Mapping[str, Any]) -> None:
    """Refuse a series whose index is a permutation of the frame's: pairing by position and by index then differ."""
    for role, values in role_values.items():
        if not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(frame.index):
            continue
        if len(values) == len(frame) and set(values.index) == set(frame.index):
            raise UsageError(
                f"The {role} has the data frame's index in another order. Pass y.loc[x.index] to pair them by index, "
                "or y.to_numpy() to pair them by position."
            )


def _convert_role(role: str, values: Any) -> np.ndarray:
    """Return the per-example `values` of `role`, such as the labels, as an array. Ragged values are a UsageError."""
    values = to_numpy(values)
    is_object_array = isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    if not (isinstance(values, list | tuple) or is_object_array):
        return np.asarray(values)
    items = [list(item) if isinstance(item, set | frozenset) else to_numpy(item) for item in values]
    try:
        array = np.asarray(items) if not any(isinstance(item, str) for item in items) else None
    except ValueError:
        raise _create_shape_error(role, "its items have different lengths") from None
    if array is not None:
        return array
    # A string dtype would turn NaN into the name `nan`, and pad every name to the longest.
    if any(isinstance(item, list | tuple | np.ndarray) and np.ndim(item) for item in items):
        raise _create_shape_error(role, "some items are lists")
    return np.array(items, object)


def _create_shape_error(role: str, problem: str) -> UsageError:
    if role == "target":
        return UsageError(f"Every example needs the same number of values in its target, but {problem}.")
    message = f"Every example needs exactly one {role}, but {problem}."
    if role == "label":
        message += " Convert one-hot rows with argmax. For several labels, make each a task of yes and no."
    return UsageError(message)


def _create_role_columns(role: str, values: np.ndarray, row_count: int) -> dict[str, np.ndarray]:
    """Convert the per-example `values` of a role, such as `label`, to table columns named `(ROLE)` or `(ROLE I)`."""
    if values.ndim == 0 or len(values) != row_count:
        raise UsageError(
            f"There are {row_count:,} inputs, but the {role} has the shape {list(values.shape)}. "
            f"Give one {role} for each input."
        )
    if role != "target" and values.size != row_count:
        raise _create_shape_error(role, f"the {role} has the shape {list(values.shape)}")
    if role == "label" and values.dtype.kind == "f" and (np.nan_to_num(values) % 1).any():
        raise UsageError(
            "These labels have fractions. For values, give `target`, and the `task` of each example. `label` is for "
            "class names or integers."
        )
    columns = values.reshape(row_count, -1).T
    if len(columns) == 1:
        return {f"({role})": columns[0]}
    return {f"({role} {index})": column for index, column in enumerate(columns)}


def _attach_inputs(examples: Examples, inputs: Any) -> Examples:
    """Return `examples` with `inputs`, whose kind is detected as arrays, paths of image files or texts."""
    if not isinstance(inputs[0], str | PathLike):
        return replace(examples, kind="arrays", inputs=inputs)
    items = [inputs[index] for index in range(len(inputs))]
    has_path_objects = any(isinstance(item, PathLike) for item in items)
    for index, item in enumerate(items):
        if not isinstance(item, str | PathLike):
            others = "paths" if has_path_objects else "text"
            raise UsageError(
                f"Item {index} is {reprlib.repr(item)}, but the others are {others}. All inputs must have one type."
            )
    if has_path_objects or (all(map(is_image_name, items)) and any(map(os.path.exists, items))):
        files = [create_file_entry(Path(item)) for item in items]
        return replace(examples, kind="files", inputs=files, describe_row=lambda index: str(files[index]))
    return replace(examples, kind="texts", inputs=[item.strip() for item in items])
