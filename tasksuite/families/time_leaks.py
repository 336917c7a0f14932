"""Detects time series whose inputs contain the targets of other examples."""

from collections.abc import Sequence

import numpy as np

_MIN_MATCH_COUNT = 6
_MAX_STRIDE = 256
_MAX_LAG = 16
_MIN_OVERLAP_LENGTH = 2
_MIN_WINDOW_SIMILARITY = 0.8


def _count_matches(sorted_values: np.ndarray, probes: np.ndarray, tolerance: float) -> int:
    """Count the `probes` that are within `tolerance` of some element of `sorted_values`."""
    starts = sorted_values.searchsorted(probes - tolerance, "left")
    ends = sorted_values.searchsorted(probes + tolerance, "right")
    return int(np.count_nonzero(ends > starts))


def measure_target_overlap(targets: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> float:
    """Estimate the fraction of target values that also occur in the inputs of the same task, beyond chance.

    Rounded values can be equal by chance. The chance level is estimated by also matching each target plus and minus
    one rounding step.

    Args:
        targets: For each task, its target values in any shape.
        inputs: For each task, its input values in any shape.

    Returns:
        A fraction from 0 to 1, which is 0 unless the excess of matches is significant.
    """
    task_targets = [np.unique(values[np.isfinite(values)]).astype(np.float64) for values in targets]
    levels, task_counts = np.unique(np.concatenate(task_targets), return_counts=True)
    if len(levels) < _MIN_MATCH_COUNT:
        return 0.0
    # A value that many tasks share, such as 0, is no information about one of them.
    common_levels = levels[task_counts > max(1, len(targets) / 4)]
    step = np.diff(levels).min()
    match_count = 0
    control_count = 0.0
    target_count = 0
    for distinct_targets, task_inputs in zip(task_targets, inputs, strict=True):
        probes = np.setdiff1d(distinct_targets, common_levels, assume_unique=True)
        sorted_inputs = np.sort(task_inputs, axis=None).astype(np.float64)
        match_count += _count_matches(sorted_inputs, probes, step / 100)
        control_count += _count_matches(sorted_inputs, np.concatenate([probes - step, probes + step]), step / 100) / 2
        target_count += len(probes)
    if match_count < 2 * control_count + 4 * control_count**0.5 + _MIN_MATCH_COUNT:
        return 0.0
    return (match_count - control_count) / (target_count - control_count)


def find_overlap_span(sequences: np.ndarray) -> int | None:
    """Detect that consecutive examples are overlapping windows of one series.

    Args:
        sequences: Consecutive examples of several tasks, of shape `task example ...`.

    Returns:
        The number of examples after which two windows no longer overlap, or None if consecutive ones do not.
    """
    for axis in range(2, sequences.ndim):
        windows = np.moveaxis(sequences, axis, 2)
        width = windows.shape[2]
        for stride in range(1, min(width, _MAX_STRIDE + 1)):
            overlap = windows[:, :-1, stride:]
            is_shifted = np.array_equal(overlap[0, 0], windows[0, 1, :-stride]) and np.array_equal(
                overlap, windows[:, 1:, :-stride]
            )
            # Constant entries, such as padding, are equal under any shift.
            if is_shifted and (overlap[:, 1:] != overlap[:, :-1]).sum() >= 4 * len(windows):
                return -(-width // stride)
    return None


def _correlate_windows(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean cosine similarity of paired windows, both of shape `task example step ...`."""
    first = first.reshape(first.shape[0] * first.shape[1], -1)
    second = second.reshape(first.shape)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(((first * second).sum(1) / norms.clip(min=1e-300)).mean())


def has_similar_windows(sequences: np.ndarray) -> bool:
    """Return whether consecutive examples overlap up to noise, a per-window normalization and the direction of time.

    Args:
        sequences: Consecutive examples of several tasks, of shape `task example ...`.
    """
    control_lag = sequences.shape[1] // 2
    for axis in range(2, sequences.ndim):
        steps = np.diff(np.moveaxis(sequences, axis, 2).astype(np.float64), axis=2)
        for stride in range(1, min(steps.shape[2] - _MIN_OVERLAP_LENGTH, _MAX_LAG) + 1):
            for directed_steps in (steps, steps[:, :, ::-1]):
                tails = directed_steps[:, :, stride:]
                heads = directed_steps[:, :, :-stride]
                if _correlate_windows(tails[:, :-1], heads[:, 1:]) < _MIN_WINDOW_SIMILARITY:
                    continue
                # Independent examples that share a smooth shape are as similar at any lag.
                if _correlate_windows(tails[:, :-control_lag], heads[:, control_lag:]) < _MIN_WINDOW_SIMILARITY / 2:
                    return True
    return False


def has_lagged_target(inputs: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether an input entry is the target of another example, up to a scale and a per-task offset.

    Args:
        inputs: The inputs of consecutive examples, of shape `task example entry`.
        targets: Their targets, of shape `task example entry`.
    """
    # Differences remove the level of each task, which would correlate the inputs and targets of any two examples.
    input_steps = np.diff(inputs.astype(np.float64), axis=1)
    target_steps = np.diff(targets.astype(np.float64), axis=1)
    for lag in range(1, min(_MAX_LAG, input_steps.shape[1] // 2) + 1):
        later_inputs = input_steps[:, lag:].reshape(-1, inputs.shape[2])
        lagged_targets = target_steps[:, :-lag].reshape(-1, targets.shape[2])
        lagged_targets = lagged_targets[:, np.count_nonzero(lagged_targets, axis=0) >= 32]
        later_inputs = later_inputs - later_inputs.mean(0)
        lagged_targets = lagged_targets - lagged_targets.mean(0)
        norms = np.outer(np.linalg.norm(lagged_targets, axis=0), np.linalg.norm(later_inputs, axis=0))
        if (np.abs(lagged_targets.T @ later_inputs) > 0.9999 * norms + 1e-9).any():
            return True
    return False
