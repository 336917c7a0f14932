"""Detects row identifiers whose order reveals the class or the target.

A measurement can be correlated with the class, so correlation is not evidence of a leak. An identifier also has a
structure that a measurement lacks: it is a counter, it follows the row order of a sorted table, or it assigns one range
to each of many classes. Its values are spread evenly, where those of a measurement cluster around each class's mean.
"""

from typing import NamedTuple

import numpy as np

MIN_ROW_COUNT = 20  # With fewer rows, only a counter without gaps is detected.
_MIN_COUNTER_LENGTH = 8
_MIN_DATE_CHANGE_COUNT = 4
_MIN_Z_SCORE = 5.0
_MANY_CLASSES = 5
_MIN_RANGE_COUNT = 8  # A measured integer can separate a few classes without overlap, but not this many.
_SORTED_PURITY = 0.9
_MIN_CLUSTERING_Z_SCORE = 2.5
_MAX_TESTED_CLASS_COUNT = 1000
_MIN_COUNTER_PURITY = 0.15  # Below this, the classes merely drift along the table.
_MAX_CYCLE_COVERAGE = 0.75  # A class that spans more of a cyclic counter's values is hardly identified by them.


class Ordering(NamedTuple):
    """How often consecutive rows of one task have the same class."""

    purity: float  # 0 for a random order, 1 if each class is one contiguous run
    z_score: float  # of the number of consecutive pairs of one class, under a random order
    class_count: float  # mean per task


def measure_ordering(class_codes: np.ndarray, task_codes: np.ndarray) -> Ordering:
    """Measure how often consecutive rows have the same class, compared with a random row order.

    Args:
        class_codes: A non-negative integer for each row. Two tasks share no code.
        task_codes: A non-negative integer for each row. The rows of a task are contiguous.

    Returns:
        The purity, which is 0 for a random order and 1 if each class is contiguous, and its z-score.
    """
    class_sizes = np.bincount(class_codes)
    task_sizes = np.bincount(task_codes)
    class_count = np.count_nonzero(class_sizes)
    expected_count = ((class_sizes[class_codes] - 1) / task_sizes[task_codes]).sum()
    max_count = len(class_codes) - class_count
    excess_count = np.count_nonzero(class_codes[1:] == class_codes[:-1]) - expected_count
    variance = expected_count * (1 - expected_count / len(class_codes))
    return Ordering(
        purity=excess_count / max(max_count - expected_count, 1),
        z_score=excess_count / max(variance, 1) ** 0.5,
        class_count=class_count / np.count_nonzero(task_sizes),
    )


def _is_counter(gaps: np.ndarray) -> bool:
    """Return whether sorted values with these `gaps` look like a counter, such as a row number.

    A counter often steps by its minimum gap, and has few ties. A measurement that dense would have many ties.
    """
    positive_gaps = gaps[gaps > 0]
    unit_gap_count = np.count_nonzero(positive_gaps < 1.01 * positive_gaps.min(initial=np.inf))
    tie_count = len(gaps) - len(positive_gaps)
    min_count = _MIN_COUNTER_LENGTH - 1 if unit_gap_count == len(gaps) else 15
    return bool(unit_gap_count >= min_count and tie_count <= unit_gap_count / 10)


def _is_monotonic(steps: np.ndarray, min_change_count: int = MIN_ROW_COUNT - 1) -> bool:
    """Return whether a sequence with the consecutive differences `steps` is almost monotonic.

    At least `min_change_count` of `steps` must be nonzero, and 98% of those must have one sign.
    """
    increase_count = np.count_nonzero(steps > 0)
    decrease_count = np.count_nonzero(steps < 0)
    change_count = increase_count + decrease_count
    return bool(change_count >= min_change_count and min(increase_count, decrease_count) <= 0.02 * change_count)


def _compute_group_steps(values: np.ndarray, group_codes: np.ndarray) -> np.ndarray:
    """Return the differences between consecutive values of the same group."""
    return np.diff(values)[group_codes[1:] == group_codes[:-1]]


def _is_clustered(values: np.ndarray, class_codes: np.ndarray) -> bool:
    """Return whether the gaps between a class's sorted values grow towards both ends, as they do around a mode.

    The gaps of identifiers and timestamps are exchangeable, so this is a permutation test on their ranks.
    """
    from scipy.stats import rankdata

    order = np.lexsort((values, class_codes))
    class_starts = np.flatnonzero(np.diff(class_codes[order])) + 1
    covariance = 0.0
    variance = 0.0
    for class_values in np.split(values[order], class_starts)[:_MAX_TESTED_CLASS_COUNT]:
        gaps = np.diff(class_values)
        if len(gaps) < 3 or not gaps.any():
            continue
        gap_ranks = rankdata((gaps / gaps.max()).round(3)) / len(gaps)  # Rounding errors must not order equal gaps.
        squared_offsets = np.linspace(-1, 1, len(gaps)) ** 2
        squared_offsets -= squared_offsets.mean()
        covariance += gap_ranks @ squared_offsets
        variance += gap_ranks.var(ddof=1) * (squared_offsets @ squared_offsets)
    return bool(variance > 0 and covariance > _MIN_CLUSTERING_Z_SCORE * variance**0.5)


def _is_cyclic_counter(values: np.ndarray, class_codes: np.ndarray) -> bool:
    """Return whether the values are row numbers modulo a period, of which each class has a contiguous part.

    Several classes then share each value, so sorting by value does not group the classes. A counter that restarts in
    every class is not of this kind: a class spans all of its values, or its high values are rare.
    """
    levels, level_codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(levels) == len(values) or not _is_counter(np.diff(levels)):
        return False
    is_uniform = (counts.max() - counts <= max(1, 0.2 * counts.max())).mean() >= 0.9
    coverage = np.bincount(class_codes)[class_codes].mean() / len(levels)
    if not is_uniform or coverage > _MAX_CYCLE_COVERAGE:
        return False
    order = np.lexsort((level_codes, class_codes))
    steps = _compute_group_steps(level_codes[order], class_codes[order])
    is_wrap = steps > len(levels) / 4  # A class that straddles the wrap has one such gap.
    return bool(len(steps) >= 2 * MIN_ROW_COUNT and ((steps == 1) | is_wrap).mean() >= 0.9 and is_wrap.mean() <= 0.2)


def reveals_class(values: np.ndarray, class_codes: np.ndarray, task_codes: np.ndarray, is_date: bool) -> bool:
    """Return whether a column is an identifier whose order reveals the class.

    Args:
        values: The finite values of the column, in row order.
        class_codes: A non-negative integer for each row. Two tasks share no code.
        task_codes: A non-negative integer for each row; all zero without tasks.
        is_date: Whether the values are timestamps.
    """
    if len(values) < _MIN_COUNTER_LENGTH:
        return False
    if _is_cyclic_counter(values, class_codes):
        return True
    # A stable sort would keep tied values grouped by class in a sorted table.
    tie_breakers = np.random.default_rng(0).permutation(len(values))
    order = np.lexsort((tie_breakers, values, task_codes))
    sorted_classes = class_codes[order]
    sorted_tasks = task_codes[order]
    ordering = measure_ordering(sorted_classes, sorted_tasks)
    gaps = _compute_group_steps(values[order], sorted_tasks)
    is_counter = _is_counter(gaps)
    if len(values) < MIN_ROW_COUNT or ordering.z_score < _MIN_Z_SCORE:
        return is_counter and ordering.purity > 0.999
    # A counter's classes can overlap in any pattern, such as that of ranks.
    if not is_counter and _is_clustered(values, class_codes):
        return False

    row_order = task_codes.argsort(stable=True)
    steps = _compute_group_steps(values[row_order], sorted_tasks)
    if _is_monotonic(steps, _MIN_DATE_CHANGE_COUNT if is_date else MIN_ROW_COUNT - 1):
        is_sorted_by_class = measure_ordering(class_codes[row_order], sorted_tasks).purity >= _SORTED_PURITY
        if is_sorted_by_class or (is_counter and ordering.purity > _MIN_COUNTER_PURITY):
            return True
    has_many_classes = ordering.class_count >= _MANY_CLASSES
    if ordering.purity < _SORTED_PURITY:
        return (is_counter or is_date) and has_many_classes and ordering.purity > 0.5
    if is_counter or is_date:
        return True
    if task_codes.any() or not has_many_classes:  # A task can define its classes as ranges of one input.
        return False
    # Row numbers have no ties, and the numbers of subjects with several rows have many. Rounding leaves some.
    has_rounding_ties = 0.05 < (gaps == 0).mean() < 0.4
    if ordering.class_count >= _MIN_RANGE_COUNT and (values % 1 == 0).all() and not has_rounding_ties:
        return True
    # A measurement that separates many classes has margins between them. One sequence that is cut into ranges has none.
    boundary_gaps = gaps[sorted_classes[1:] != sorted_classes[:-1]]
    return bool(np.median(boundary_gaps) <= 2 * gaps[gaps > 0].mean())


def reveals_target(values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether a column is a counter that numbers the rows in the order of the target.

    Args:
        values: The finite values of the column.
        targets: The target of each row.
    """
    return _is_counter(np.diff(np.sort(values))) and _is_monotonic(np.diff(targets[values.argsort()]))
