"""Refuses a family that would forecast a time series from its future."""

import numpy as np

from tasksuite.families.function_base import YieldsExamples
from tasksuite.families.leak_reporting import report_leak
from tasksuite.families.time_leaks import (
    find_overlap_span,
    has_lagged_target,
    has_similar_windows,
    measure_target_overlap,
)
from tasksuite.protocol import Episode, Family, Round, get_capability
from tasksuite.sampling.pool_family import samples_pool_items
from tasksuite.spaces import Choice

_MIN_OVERLAP_FRACTION = 0.02
_MAX_INPUT_ENTRIES = 2048  # of one example, for the lag test
_MAX_TARGET_ENTRIES = 16


def validate_time_order(family: Family, split: str, episode: Episode) -> None:
    """Raise an error if the support inputs of `family` contain query targets, which is look-ahead leakage.

    Args:
        family: A family without wrappers.
        split: The name of the split.
        episode: A batch of its episodes. A function family is sampled directly instead.

    Raises:
        UsageError: If the support can contain examples that follow a query in time.
    """
    function_family = get_capability(family, YieldsExamples)
    if function_family is not None:
        if function_family.yields_pairs:
            _validate_function(function_family, split)
    elif isinstance(episode, Round) and not samples_pool_items(family) and episode.key.y.is_floating_point():
        targets = [y[mask].numpy() for y, mask in zip(episode.key.y, episode.query.mask, strict=True)]
        inputs = [x[mask].numpy() for x, mask in zip(episode.support.x, episode.support.mask, strict=True)]
        if measure_target_overlap(targets, inputs) > _MIN_OVERLAP_FRACTION:
            report_leak(
                f"In the episodes of {type(family).__name__}, query targets appear in the support inputs.",
                "For a time series, take the support from before the first query.",
            )


def _select_entries(sequences: np.ndarray, max_count: int) -> np.ndarray:
    """Flatten each example of `sequences`, of shape `task example ...`, and keep at most `max_count` entries.

    Half of them are taken from the start of the example, and half from its end.
    """
    entries = sequences.reshape(*sequences.shape[:2], -1)
    if entries.shape[2] <= max_count:
        return entries
    return np.concatenate([entries[..., : max_count // 2], entries[..., -max_count // 2 :]], 2)


def _validate_function(family: YieldsExamples, split: str) -> None:
    """Report a leak if a generator function yields a time series whose support would follow its queries."""
    name = family.function_name
    inputs, targets = family.sample_sequences(split)
    if inputs.shape[1] < 2:
        return
    has_values = not isinstance(family.spec.targets, Choice)
    input_entries = _select_entries(inputs, _MAX_INPUT_ENTRIES)
    target_entries = _select_entries(targets, _MAX_TARGET_ENTRIES)
    is_forward = has_values and has_lagged_target(input_entries, target_entries)
    is_backward = has_values and has_lagged_target(input_entries[:, ::-1], target_entries[:, ::-1])
    if family.is_time_ordered:
        if is_backward and not is_forward:  # A periodic series is both.
            report_leak(
                f"{name} has ordered=True, but its inputs contain the targets of the examples that it yields later, "
                "so query targets appear in the support inputs.",
                "Yield the oldest example first.",
            )
        return
    is_small = inputs[0, 0].size <= _MAX_INPUT_ENTRIES
    half = inputs.shape[1] // 2
    has_floats = has_values and targets.dtype.kind == "f"
    overlap = measure_target_overlap(list(targets[:, :half]), list(inputs[:, half:])) if has_floats else 0.0
    if is_forward or is_backward or overlap > _MIN_OVERLAP_FRACTION:
        reason = "query targets appear in the support inputs"
    elif find_overlap_span(inputs) is not None or (is_small and has_similar_windows(inputs)):
        reason = "consecutive inputs are overlapping windows, and the support follows the queries"
    else:
        return
    report_leak(
        f"In the episodes of {name}, {reason}, so a series would be forecast from its future.",
        "Yield the examples in time order, and decorate the function with @ts.tasks(ordered=True).",
    )
