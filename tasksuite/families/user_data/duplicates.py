"""Finds examples that are copies of each other.

Images and texts do not repeat by chance. A row of numbers is a copy only if it has continuous values and an
independent row would be unlikely to equal it, or if it has so many discrete values that no other row could.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tasksuite.families.user_data.contents import (
    MAX_LEVEL_COUNT,
    Contents,
    encode_values,
    hash_columns,
    is_too_large,
    read_contents,
    round_to_float32,
    truncate_digests,
)
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_digests import compute_byte_digests, compute_pixel_digests

_MIN_RESOLUTION = 30  # steps in the range of a continuous column
_MIN_DISCRETE_BITS = 80  # Discrete columns can be redundant, so they must hold far more information than chance needs.
_MIN_DISCRETE_COLUMN_COUNT = 32
_MIN_MATCH_LIMIT = 1e-3  # A repeat with fewer expected matches is always a copy.
_MATCH_LIMIT_RATIO = 0.2  # A repeat is a copy if chance explains less than this fraction of the observed repeats.


class ExampleSubset(NamedTuple):
    """Some rows of a data set."""

    examples: Examples
    rows: np.ndarray


def find_first_indices(keys: np.ndarray) -> np.ndarray:
    """Return, for each key, the index of its first occurrence."""
    _, first_indices, codes = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[codes]


def _estimate_match_probabilities(values: np.ndarray) -> np.ndarray | None:
    """Return the probability that an independent value equals each value, or None if the column is discrete."""
    _, first_indices, codes, counts = np.unique(
        round_to_float32(values), return_index=True, return_inverse=True, return_counts=True
    )
    levels = values[first_indices]
    levels = levels[np.isfinite(levels)].astype(np.float64)
    if len(levels) <= max(2, min(MAX_LEVEL_COUNT, len(values) // 2)):
        return None
    resolution = (levels[-1] - levels[0]) / np.diff(levels).min()
    if resolution < _MIN_RESOLUTION:
        return None
    return np.maximum((counts[codes] - 1) / len(values), 1 / resolution)


def _count_information_bits(columns: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Return the self-information of each of `rows`, if the columns were independent."""
    bit_counts = np.zeros(len(rows))
    for values in columns:
        _, codes, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
        bit_counts -= np.log2(counts[codes] / len(rows))
    return bit_counts


def _find_unlikely_repeats(
    keys: np.ndarray, columns: Sequence[np.ndarray], candidate_counts: np.ndarray, distinct_rows: np.ndarray
) -> np.ndarray:
    """Return, for each row, the index of the first row with the same key, or its own if the match may be chance.

    Args:
        keys: The digest of each row.
        columns: The numeric columns that the keys cover.
        candidate_counts: For each row, the number of rows that it could have matched.
        distinct_rows: The rows that estimate each column's distribution. They include the first row of each key.
    """
    row_indices = np.arange(len(keys))
    first_indices = find_first_indices(keys)
    repeated_rows = np.unique(first_indices[first_indices != row_indices])
    if len(repeated_rows) == 0:
        return row_indices
    repeated_fraction = len(repeated_rows) / np.count_nonzero(first_indices == row_indices)
    match_limit = max(_MIN_MATCH_LIMIT, _MATCH_LIMIT_RATIO * repeated_fraction)
    expected_matches = candidate_counts.astype(np.float64)
    for values in columns:
        probabilities = _estimate_match_probabilities(values[distinct_rows])
        if probabilities is not None:
            expected_matches[distinct_rows] *= probabilities
        if expected_matches[repeated_rows].max() < match_limit:
            break
    if expected_matches[repeated_rows].max() >= match_limit and len(columns) >= _MIN_DISCRETE_COLUMN_COUNT:
        expected_matches[distinct_rows[_count_information_bits(columns, distinct_rows) >= _MIN_DISCRETE_BITS]] = 0
    return np.where(expected_matches[first_indices] < match_limit, first_indices, row_indices)


def _find_point_masses(keys: np.ndarray, unit_codes: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose value, such as all zeros, recurs in several classes or tasks.

    Such a row is a frequent value, and not a duplicate. The mask is all False if many distinct rows recur in this way.
    """
    first_indices = find_first_indices(keys)
    distinct_rows = np.unique(find_first_indices(hash_columns([keys, unit_codes], len(keys))))
    unit_counts = np.bincount(first_indices[distinct_rows], minlength=len(keys))
    is_widespread = unit_counts >= np.clip(len(np.unique(unit_codes)), 2, 3)
    is_exceptional = is_widespread.sum() <= 1 + 0.01 * np.count_nonzero(unit_counts)
    return is_widespread[first_indices] & is_exceptional


def _find_original_indices(
    contents: Contents, labels: np.ndarray | None, tasks: np.ndarray | None, targets: np.ndarray | None
) -> np.ndarray:
    """Return the index of the first copy of each row. All arguments have one entry per row."""
    row_count = len(contents.digests)
    target_columns = [] if targets is None else list(targets.T)
    label_codes = np.zeros(row_count, np.int64) if labels is None else encode_values(labels)
    task_codes = np.zeros(row_count, np.int64) if tasks is None else encode_values(tasks)
    # Two tasks can judge the same item, and a repeated measurement has the same inputs and another target.
    is_numeric = contents.columns is not None
    unit_codes = task_codes * (label_codes.max() + 1) + label_codes
    if is_numeric:
        columns = [*(contents.columns or ()), *target_columns]
        unit_keys = hash_columns([contents.digests, unit_codes, *target_columns], row_count)
        distinct_rows = np.unique(find_first_indices(unit_keys))
        unit_indices = find_first_indices(unit_codes)
        unit_sizes = np.bincount(unit_indices[distinct_rows], minlength=row_count)[unit_indices]
        originals = _find_unlikely_repeats(unit_keys, columns, unit_sizes, distinct_rows)
    else:
        columns = target_columns
        originals = find_first_indices(hash_columns([contents.digests, task_codes], row_count))
        distinct_rows = np.unique(originals)

    if targets is not None:  # Only continuous targets show that two tasks hold one measurement.
        is_comparable = any(_estimate_match_probabilities(values) is not None for values in target_columns)
    elif tasks is not None:  # Tasks that judge shared items disagree on some.
        is_comparable = (label_codes == label_codes[find_first_indices(contents.digests)]).all()
    else:
        is_comparable = True
    keys = hash_columns([contents.digests, *target_columns], row_count)
    if is_comparable and columns:
        if is_numeric:
            candidate_counts = np.full(row_count, len(distinct_rows))
        else:  # An image or a text can match only the rows that have the same one.
            content_indices = find_first_indices(contents.digests)
            candidate_counts = np.bincount(content_indices)[content_indices]
        distinct_rows = np.union1d(distinct_rows, find_first_indices(keys))
        originals = _find_unlikely_repeats(keys, columns, candidate_counts, distinct_rows)[originals]
    return np.where(_find_point_masses(keys, unit_codes), np.arange(row_count), originals) if is_numeric else originals


def _select_rows(values: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[rows]


def find_originals(examples: Examples, rows: np.ndarray, preprocessor: object, decode: bool = True) -> np.ndarray:
    """Find the first copy of each example.

    Args:
        examples: The data set.
        rows: The indices of the examples to compare, in order of priority.
        preprocessor: The fitted preprocessor, which selects the input columns of a table.
        decode: As for `read_contents`.

    Returns:
        For each of `rows`, the first of `rows` that is a copy of it, which can be itself.
    """
    contents = read_contents(examples, preprocessor, decode)
    if len(np.unique(contents.digests)) == len(contents.digests):
        return rows
    columns = None if contents.columns is None else [values[rows] for values in contents.columns]
    labels, tasks, targets = (_select_rows(role, rows) for role in (examples.labels, examples.tasks, examples.values))
    return rows[_find_original_indices(Contents(contents.digests[rows], columns), labels, tasks, targets)]


def find_shared_rows(
    first: ExampleSubset, second: ExampleSubset, preprocessor: object
) -> tuple[np.ndarray, np.ndarray]:
    """Find the examples of one data set that are copies of examples of another.

    Args:
        first: The reference examples.
        second: The examples to look up. Their class and task names need not match those of `first`.
        preprocessor: A preprocessor that fits both.

    Returns:
        The rows of `second` that are copies, and the row of `first` that each one copies.
    """
    subsets = first, second
    no_rows = np.zeros(0, np.int64)
    can_decode = not any(is_too_large(subset.examples) for subset in subsets)
    if first.examples.kind != second.examples.kind or not (can_decode or first.examples.kind == "files"):
        return no_rows, no_rows
    columns = None
    if first.examples.kind == "files":  # One call selects the same digest for both.
        files = [subset.examples.inputs[row] for subset in subsets for row in subset.rows]
        digests = truncate_digests(compute_pixel_digests(files) if can_decode else compute_byte_digests(files))
    else:
        first_contents, second_contents = (
            read_contents(subset.examples, preprocessor, skip_ids=False) for subset in subsets
        )
        digests = np.concatenate([first_contents.digests[first.rows], second_contents.digests[second.rows]])
        if not np.isin(second_contents.digests, first_contents.digests).any():
            return no_rows, no_rows
        if first_contents.columns is not None and second_contents.columns is not None:
            pairs = zip(first_contents.columns, second_contents.columns, strict=True)
            columns = [np.concatenate([left[first.rows], right[second.rows]]) for left, right in pairs]
    sides = np.repeat([0, 1], [len(first.rows), len(second.rows)])
    if first.examples.values is not None and second.examples.values is not None:
        targets = np.concatenate([first.examples.values[first.rows], second.examples.values[second.rows]])
        originals = _find_original_indices(Contents(digests, columns), None, sides, targets)
    else:
        originals = _find_original_indices(Contents(digests, columns), sides, None, None)
    originals = originals[len(first.rows) :]
    is_shared = originals < len(first.rows)
    return second.rows[is_shared], first.rows[originals[is_shared]]
