"""Detects input columns that are the label or the target in another encoding."""

import numpy as np

from tasksuite.families.user_data.identifiers import MIN_ROW_COUNT

_MIN_INLIER_FRACTION = 0.9  # The other rows can hold typing errors, or a substitute for a missing value such as -999.
_MIN_CORRELATION = 0.985  # Rounding that lowers the correlation further leaves a coarse feature, not a copy.
_MAX_NEAR_MISS_FRACTION = 0.01  # Noise, unlike rounding, leaves residuals just beyond the tolerance.
_MIN_MONOTONIC_PAIR_COUNT = 100
_MIN_FILL_FRACTION = 0.03
_FLOAT32_TOLERANCE = 3e-7
_TOLERANCE_MARGIN = 0.25
_MANY_CLASSES = 5


def _count_majority_rows(keys: np.ndarray, values: np.ndarray) -> int:
    """Count the rows whose value is the most frequent one for their key. Both arrays hold non-negative integers."""
    value_count = values.max() + 1
    pairs, pair_sizes = np.unique(keys * value_count + values, return_counts=True)
    max_sizes = np.zeros(keys.max() + 1, np.int64)
    np.maximum.at(max_sizes, pairs // value_count, pair_sizes)
    return int(max_sizes.sum())


def is_label_recoding(values: np.ndarray, label_codes: np.ndarray, is_categorical: bool) -> bool:
    """Return whether a column has one value per class or, if it is categorical, a separate set of values per class.

    Args:
        values: The values of the column, none of them missing.
        label_codes: A non-negative integer for the label of each row.
        is_categorical: Whether the values are codes of categories.
    """
    row_count = len(values)
    class_count = np.count_nonzero(np.bincount(label_codes))
    if row_count < MIN_ROW_COUNT or not 2 <= class_count <= row_count // 2:
        return False
    levels, value_codes = np.unique(values, return_inverse=True)
    if not class_count <= len(levels) <= row_count // 2:
        return False
    has_many_classes = class_count >= _MANY_CLASSES
    # Errors are counted relative to the majority class, which any column predicts.
    max_error_count = 0.02 * (row_count - np.bincount(label_codes).max()) if has_many_classes else 0
    if row_count - _count_majority_rows(value_codes, label_codes) > max_error_count:
        return False
    is_one_to_one = row_count - _count_majority_rows(label_codes, value_codes) <= max_error_count
    return bool(is_one_to_one or (is_categorical and has_many_classes and len(levels) <= row_count // 4))


def find_indicated_class(values: np.ndarray, label_codes: np.ndarray) -> int | None:
    """Return the code of the class whose one-hot indicator the column is, or None."""
    is_max = values == values.max()
    if is_max.all() or not (is_max | (values == values.min())).all():
        return None
    label_code = int(label_codes[is_max.argmax()])
    return label_code if np.array_equal(is_max, label_codes == label_code) else None


def _is_rounded(values: np.ndarray, steps: np.ndarray | float) -> bool:
    """Return whether all `values` are multiples of `steps`, up to float32 precision."""
    return np.allclose((values / steps).round() * steps, values, rtol=_FLOAT32_TOLERANCE, atol=0)


def _estimate_rounding_steps(values: np.ndarray) -> np.ndarray:
    """Return the rounding step of each value: of a uniform grid, of fixed decimals or of fixed significant digits.

    `values` must have at least two distinct entries.
    """
    gaps = np.diff(np.unique(values))
    grid_step = gaps[gaps < 1.5 * gaps.min()].mean()  # A grid in other units can have been rounded again.
    multiples = gaps / grid_step
    is_grid = np.median(multiples) < 100 and np.quantile(np.abs(multiples - multiples.round()), 0.9) < 0.05
    decimal_steps = (10.0**-decimals for decimals in range(7) if _is_rounded(values, 10.0**-decimals))
    fixed_step = grid_step if is_grid else next(decimal_steps, 0.0)
    magnitudes = 10.0 ** np.floor(np.log10(np.abs(values).clip(min=1e-100)))
    for digit_count in range(2, 7):
        steps = magnitudes / 10 ** (digit_count - 1)
        if _is_rounded(values, steps):
            return np.maximum(steps, fixed_step)
    return np.full(len(values), fixed_step)


def _fit_robust_line(targets: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Fit `values` as a line in the sorted `targets` by trimmed least squares. Return slope, residuals and inliers."""
    offset = len(targets) // 2
    runs = targets[offset:] - targets[:-offset]
    rises = values[offset:] - values[:-offset]
    slope = np.median(rises[runs > 0] / runs[runs > 0])
    residuals = values - slope * targets
    residuals -= np.median(residuals)
    inlier_count = int(np.ceil(_MIN_INLIER_FRACTION * len(targets)))
    inliers = np.abs(residuals).argsort()[:inlier_count]
    centered_targets = targets - targets[inliers].mean()
    centered_values = values - values[inliers].mean()
    variance = centered_targets[inliers] @ centered_targets[inliers]
    slope = centered_targets[inliers] @ centered_values[inliers] / variance if variance else 0.0
    return float(slope), centered_values - slope * centered_targets, inliers


def is_affine_copy(values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether `values` equals `a * targets + b` up to the rounding of either column.

    Args:
        values: The finite values of an input column.
        targets: The target of each row.
    """
    if np.ptp(values) == 0 or np.ptp(targets) == 0:
        return False
    if len(values) < MIN_ROW_COUNT:  # Too few to estimate the rounding steps.
        is_collinear = len(np.unique(values)) >= 8 and np.corrcoef(values, targets)[0, 1] ** 2 > 1 - 1e-5
        return bool(is_collinear) or np.array_equal(values, targets)
    # Each distinct pair counts once, so that a frequent value such as 0 cannot supply all the inliers.
    pairs = np.unique(targets + 1j * values)
    targets = pairs.real
    values = pairs.imag
    slope, residuals, inliers = _fit_robust_line(targets, values)
    residual_std = residuals[inliers].std()
    if slope == 0 or residual_std**2 > (1 - _MIN_CORRELATION**2) * values[inliers].var():
        return False
    return _is_within_tolerance(residuals, _compute_tolerances(values, targets, slope, residual_std))


def find_offset_copy_slope(values: np.ndarray, targets: np.ndarray, task_codes: np.ndarray) -> float | None:
    """Return the slope `a` if `values` equals `a * targets + b` up to rounding, with a `b` for each task, else None.

    The offsets cancel in the differences between two rows of one task, so those are tested.

    Args:
        values: The finite values of an input column.
        targets: The target of each row.
        task_codes: A non-negative integer for the task of each row.
    """
    low_rows, high_rows = _pair_rows_within_tasks(targets, task_codes)
    if len(low_rows) < MIN_ROW_COUNT or len(np.unique(targets)) < MIN_ROW_COUNT:
        return None
    runs = targets[high_rows] - targets[low_rows]
    rises = values[high_rows] - values[low_rows]
    inlier_count = int(np.ceil(_MIN_INLIER_FRACTION * len(runs)))
    inliers = np.abs(rises - np.median(rises / runs) * runs).argsort()[:inlier_count]
    slope = float(runs[inliers] @ rises[inliers] / (runs[inliers] @ runs[inliers]))
    residuals = rises - slope * runs
    residual_variance = np.square(residuals[inliers]).mean()
    if slope == 0 or residual_variance > (1 - _MIN_CORRELATION**2) * np.square(rises[inliers]).mean():
        return None
    tolerances = _compute_tolerances(values, targets, slope, (residual_variance / 2) ** 0.5)
    # The sum of two rounding errors rarely approaches its bound, so the bound needs no margin.
    pair_tolerances = (tolerances[low_rows] + tolerances[high_rows]) / (1 + _TOLERANCE_MARGIN)
    return slope if _is_within_tolerance(residuals, pair_tolerances) else None


def _pair_rows_within_tasks(targets: np.ndarray, task_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row in the lower half of a task's targets with one in the upper half. Omit pairs of equal targets."""
    order = np.lexsort((targets, task_codes))
    sorted_tasks = task_codes[order]
    half_sizes = np.bincount(sorted_tasks)[sorted_tasks] // 2
    ranks_in_task = np.arange(len(order)) - sorted_tasks.searchsorted(sorted_tasks)
    positions = np.flatnonzero(ranks_in_task < half_sizes)
    low_rows = order[positions]
    high_rows = order[positions + half_sizes[positions]]
    is_distinct = targets[low_rows] < targets[high_rows]
    return low_rows[is_distinct], high_rows[is_distinct]


def _compute_tolerances(values: np.ndarray, targets: np.ndarray, slope: float, residual_std: float) -> np.ndarray:
    """Return the largest residual of each row that the rounding of the two columns can explain."""
    value_steps = _estimate_rounding_steps(values)
    target_steps = abs(slope) * _estimate_rounding_steps(targets)
    # Rounding leaves uniform residuals. Much smaller ones mean that a discrete input has a strong effect on the target.
    gaps = np.diff(np.unique(values))
    is_discrete = (gaps < 1.01 * gaps.min()).mean() >= 0.25
    if is_discrete and residual_std < 0.7 * value_steps.min() / 12**0.5:
        value_steps = np.zeros(len(values))
    tolerances = (value_steps + target_steps) / 2 + _FLOAT32_TOLERANCE * (np.abs(values) + np.abs(slope * targets))
    # The median term covers the error of the fitted line where the steps vary with magnitude.
    return tolerances + _TOLERANCE_MARGIN * np.median(tolerances)


def _is_within_tolerance(residuals: np.ndarray, tolerances: np.ndarray) -> bool:
    """Return whether nearly all residuals are within their tolerances, and the others are far outside."""
    is_outlier = np.abs(residuals) > tolerances
    near_miss_count = np.count_nonzero(is_outlier & (np.abs(residuals) < 2 * tolerances))
    is_noisy = near_miss_count > 2 + _MAX_NEAR_MISS_FRACTION * len(residuals)
    return bool(1 - is_outlier.mean() >= _MIN_INLIER_FRACTION and not is_noisy)


def is_monotonic_copy(values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether `values` is a strictly monotonic function of `targets`, or its logarithm up to rounding.

    Args:
        values: The finite values of an input column.
        targets: The target of each row.
    """
    pairs = np.unique(targets + 1j * values)
    if len(pairs) < _MIN_MONOTONIC_PAIR_COUNT:
        return False
    directions = np.sign(np.diff(pairs.real) * np.diff(pairs.imag))
    if abs(directions.mean()) > 0.98:
        return True
    return any(targets.min() + offset > 0 and is_affine_copy(values, np.log(targets + offset)) for offset in (0, 1))


def find_fill_values(values: np.ndarray) -> np.ndarray:
    """Return a mask that is True where `values` holds a fill value, which imputation or clipping leaves.

    The fill values are the one or two values, if any, that are far more frequent than all others.
    """
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) < MIN_ROW_COUNT:
        return np.zeros(len(values), bool)
    max_count = max(_MIN_FILL_FRACTION * len(values), 4 * np.sort(counts)[-3])
    return counts[codes] > max_count
