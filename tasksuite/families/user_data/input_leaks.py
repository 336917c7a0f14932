"""Refuses input columns that reveal the label or the target."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tasksuite.core.errors import UsageError
from tasksuite.families.leak_reporting import report_leak
from tasksuite.families.time_leaks import measure_target_overlap
from tasksuite.families.user_data import identifiers, target_copies
from tasksuite.families.user_data.columns import TablePreprocessor, read_column
from tasksuite.families.user_data.contents import encode_values, read_matrix
from tasksuite.families.user_data.examples import Examples

_MAX_UNSCREENED_WIDTH = 64  # The columns of a wider array are first screened on a sample of its rows.
_SAMPLE_CLASS_COUNT = 16
_SAMPLE_CLASS_SIZE = 32
_MAX_COPY_ROW_COUNT = 5000  # A copy of the target is as evident in a sample.
_MAX_OFFSET_TEST_TASK_SIZE = 50  # rows
_UNIT_SLOPE_TOLERANCE = 0.02
_MIN_LAGGED_FRACTION = 0.3
_MIN_DISTINCT_FRACTION = 0.25


class _Column(NamedTuple):
    name: str | int  # An array's column has an index.
    kind: str  # number, date or category
    values: np.ndarray  # float64 with NaN for a missing value; a category is its rank in natural order


class _Leak(NamedTuple):
    column: _Column
    reason: str
    alternative: str = ""  # The text of another fix.
    is_ambiguous: bool = False  # Legitimate inputs often look the same, so it gives a warning.


def validate_inputs(examples: Examples, rows: np.ndarray, preprocessor: object, is_support: bool = False) -> list[str]:
    """Refuse an input column that is a revealing row identifier, a recoded label or a copy of the target.

    Args:
        examples: A table, or arrays with one vector per example. Other inputs have no columns to test.
        rows: The indices of the examples in use, in ascending order.
        preprocessor: The fitted preprocessor, which selects the input columns of a table.
        is_support: Whether the examples are the support of a predictor, and not the source of episodes.

    Returns:
        A warning for each suspect column that is not refused.

    Raises:
        UsageError: If a column reveals the label or the target. The message names the column and the fix.
    """
    matrix = read_matrix(examples)
    if examples.kind == "columns" and isinstance(preprocessor, TablePreprocessor):
        input_count = len(preprocessor.columns)
        trusted_names = {examples.inputs.find_column(name) for name in examples.trusted}
        columns = _read_table_columns(examples, rows, preprocessor)
        columns = (column for column in columns if examples.inputs.find_column(column.name) not in trusted_names)
        fix = "Name it in family.ignore"
    elif matrix is not None:
        input_count = matrix.shape[1]
        columns = _read_array_columns(examples, rows, matrix)
        columns = (column for column in columns if str(column.name) not in examples.trusted)
        fix = "Remove it from the inputs"
    else:
        return []
    if is_support and input_count == 1:  # The only input of one task can determine its target.
        return []
    task_codes = np.zeros(len(rows), np.int64) if examples.tasks is None else encode_values(examples.tasks[rows])
    if examples.labels is not None:
        is_only_column = input_count == 1 and len(examples.columns) <= 1
        leaks = _find_label_leaks(columns, encode_values(examples.labels[rows]), task_codes, is_only_column, is_support)
    elif examples.values is not None:
        is_shuffled = not is_support and examples.times is None and examples.groups is None
        leaks = _find_target_leaks(columns, examples.values[rows], task_codes, is_shuffled, input_count == 1)
    else:
        return []
    warnings: dict[str | int, str] = {}
    for column, reason, alternative, is_ambiguous in leaks:
        subject = f"The column {column.name!r} of {examples.source}"
        if is_ambiguous:
            warnings.setdefault(column.name, f"{subject} may leak the target: {reason}.")
        else:
            override = "If it is a legitimate input, name it in family.trusted."
            report_leak(f"{subject} leaks the target: {reason}.", f"{fix}{alternative}. {override}")
    return list(warnings.values())


def validate_trusted_columns(examples: Examples) -> None:
    """Raise a UsageError unless each name in `family.trusted` is an input column of the table or array."""
    matrix = read_matrix(examples)
    for name in examples.trusted:
        if examples.kind == "columns":
            is_input = examples.inputs.resolve_column(name) in examples.columns
        else:
            is_input = matrix is not None and name in map(str, range(matrix.shape[1]))
        if not is_input:
            raise UsageError(
                f"family.trusted={name} is not an input column of {examples.source}. "
                "Give the name of a table's input column, or the index of a vector's entry."
            )


def _split_digits(text: str) -> list[str | int]:
    """Split `text` into strings and integers, as a natural sort key."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,100})", text))]


def _read_table_columns(examples: Examples, rows: np.ndarray, preprocessor: TablePreprocessor) -> Iterator[_Column]:
    """Yield each input column's values in `rows` as floats. A category becomes its rank in natural sort order."""
    for column in preprocessor.columns:
        values = read_column(examples, column.name, column.kind)[rows]
        if column.kind == "category":
            categories = sorted(set(values) - {""}, key=lambda text: (_split_digits(text), text))
            ranks = {category: rank for rank, category in enumerate(categories)}
            values = np.array([ranks.get(value, np.nan) for value in values], np.float64)
        yield _Column(column.name, column.kind, values)


def _read_array_columns(examples: Examples, rows: np.ndarray, matrix: np.ndarray) -> Iterator[_Column]:
    is_wide = matrix.shape[1] > _MAX_UNSCREENED_WIDTH
    for index in _screen_columns(examples, rows, matrix) if is_wide else range(matrix.shape[1]):
        yield _Column(index, "number", matrix[rows, index].astype(np.float64))


def _screen_columns(examples: Examples, rows: np.ndarray, matrix: np.ndarray) -> list[int]:
    """Return the columns that are strongly associated with the label or the target on a sample of the rows."""
    rows = np.random.default_rng(0).permutation(rows)
    if examples.labels is None:
        rows = rows[: _SAMPLE_CLASS_COUNT * _SAMPLE_CLASS_SIZE]
        targets = np.empty((len(rows), 0)) if examples.values is None else examples.values[rows]
        order = matrix[rows].argsort(0)
        centered_ranks = order.argsort(0) - (len(rows) - 1) / 2
        target_ranks = targets.argsort(0).argsort(0) - (len(rows) - 1) / 2
        covariances = np.abs(target_ranks.T @ centered_ranks).max(0, initial=0)
        return np.flatnonzero(covariances >= 0.5 * np.square(centered_ranks[:, 0]).sum()).tolist()
    label_codes = encode_values(examples.labels[rows])
    members = [np.flatnonzero(label_codes == code)[:_SAMPLE_CLASS_SIZE] for code in range(_SAMPLE_CLASS_COUNT)]
    selected = np.sort(np.concatenate(members))
    sample = matrix[rows[selected]]
    sorted_labels = label_codes[selected][sample.argsort(0, stable=True)]
    agreements = (sorted_labels[1:] == sorted_labels[:-1]).mean(0)
    random_agreement = np.square(np.bincount(label_codes[selected]) / len(selected)).sum()
    is_binary = ((sample == sample.min(0)) | (sample == sample.max(0))).all(0)
    return np.flatnonzero(is_binary | (agreements > random_agreement + 0.25 * (1 - random_agreement))).tolist()


def _select_known_rows(column: _Column) -> np.ndarray:
    """Return the indices of the rows whose value is neither missing nor a substitute for a missing value."""
    known_rows = np.flatnonzero(np.isfinite(column.values))
    return known_rows[~target_copies.find_fill_values(column.values[known_rows])]


def _find_label_leaks(
    columns: Iterator[_Column], label_codes: np.ndarray, task_codes: np.ndarray, is_only_column: bool, is_support: bool
) -> Iterator[_Leak]:
    """Yield each column that reveals the label.

    A table's only input column is a deliberate choice, and a real attribute often determines the few classes of a
    support. So an identifier in the first case and a recoding in the second are ambiguous.
    """
    label_count = label_codes.max() + 1
    class_codes = np.unique(task_codes * label_count + label_codes, return_inverse=True)[1]
    indicated_classes = set[int]()
    for column in columns:
        is_categorical = column.kind == "category"
        is_known = np.isfinite(column.values)
        values = column.values[is_known]
        if is_known.mean() >= 0.5:
            if target_copies.is_label_recoding(values, label_codes[is_known], is_categorical):
                yield _Leak(column, "it is a recoding of the label", is_ambiguous=is_support)
                continue
            indicated_class = target_copies.find_indicated_class(values, label_codes[is_known])
            if indicated_class is not None and len(values) >= max(identifiers.MIN_ROW_COUNT, 2 * label_count):
                indicated_classes.add(indicated_class)
                if len(indicated_classes) >= max(2, label_count - 1):
                    reason = "it is part of a one-hot encoding of the label"
                    yield _Leak(column, reason, ", with the rest of that encoding", is_support)
        rows = _select_known_rows(column)
        is_ordered = not is_categorical or values.max(initial=0) + 1 >= 0.9 * len(values)
        is_date = column.kind == "date"
        if is_ordered and identifiers.reveals_class(column.values[rows], class_codes[rows], task_codes[rows], is_date):
            alternative = ", or in family.time if the support must precede the queries" if is_date else ""
            yield _Leak(column, "it orders the rows by class, as a row identifier does", alternative, is_only_column)


def _is_lagged_target(values: np.ndarray, targets: np.ndarray, task_rows: list[np.ndarray]) -> bool:
    """Return whether `values` holds the targets of other rows of the same task."""
    task_targets = [targets[rows] for rows in task_rows]
    # If a task's targets often repeat, an input can match them by taking its values from the same short list.
    if sum(len(np.unique(group)) for group in task_targets) < _MIN_DISTINCT_FRACTION * sum(map(len, task_rows)):
        return False
    other_values = np.where(values == targets, np.nan, values)
    return measure_target_overlap(task_targets, [other_values[rows] for rows in task_rows]) > _MIN_LAGGED_FRACTION


def _find_target_leaks(
    columns: Iterator[_Column], targets: np.ndarray, task_codes: np.ndarray, is_shuffled: bool, is_only_column: bool
) -> Iterator[_Leak]:
    """Yield each column that reveals a target. `is_shuffled` says that any row of a task can be in the support.

    Noise-free lines with one slope are a legitimate task family, so a copy with an offset for each task is
    ambiguous unless it has the target's unit, as a change from a baseline does, and there are other inputs.
    """
    task_rows = np.split(task_codes.argsort(stable=True), np.bincount(task_codes).cumsum()[:-1])[:200]
    offset_test_rows = np.concatenate([rows[:_MAX_OFFSET_TEST_TASK_SIZE] for rows in task_rows])
    has_tasks = task_codes.any()  # Within one task, the target can be any function of an input.
    for column in columns:
        rows = _select_known_rows(column)
        if column.kind == "category" or len(rows) == 0:
            continue
        sample_size = min(len(rows), _MAX_COPY_ROW_COUNT)
        sampled_rows = np.random.default_rng(0).choice(rows, sample_size, replace=False)
        sampled_values = column.values[sampled_rows]
        offset_rows = np.intersect1d(offset_test_rows, rows, assume_unique=True)
        offset_values = column.values[offset_rows]
        for target in targets.T:
            if target_copies.is_affine_copy(sampled_values, target[sampled_rows]):
                yield _Leak(column, "it is the target, up to its unit and rounding")
            if has_tasks and identifiers.reveals_target(column.values[rows], target[rows]):
                yield _Leak(column, "it numbers the rows in the order of the target")
            if has_tasks and target_copies.is_monotonic_copy(sampled_values, target[sampled_rows]):
                yield _Leak(column, "it is one monotonic function of the target in all tasks")
            offset_test_data = offset_values, target[offset_rows], task_codes[offset_rows]
            slope = target_copies.find_offset_copy_slope(*offset_test_data) if has_tasks else None
            if slope is not None:
                is_ambiguous = is_only_column or abs(abs(slope) - 1) > _UNIT_SLOPE_TOLERANCE
                yield _Leak(column, "it is the target plus an offset for each task", is_ambiguous=is_ambiguous)
            if is_shuffled and _is_lagged_target(column.values, target, task_rows):
                alternative = ", or set family.time so that the support precedes the queries"
                yield _Leak(column, "it contains the targets of other rows, as a lagged time series does", alternative)
