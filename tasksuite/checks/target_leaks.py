"""Checks that a query's input does not contain its target."""

import numpy as np
import torch
from torch import Tensor

from tasksuite.checks.report import InvariantError
from tasksuite.families.function_base import YieldsExamples
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.families.user_data.columns import TablePreprocessor
from tasksuite.families.user_data.family import get_input_metadata
from tasksuite.protocol import Family, get_base_family, get_capability
from tasksuite.protocol.targets import Mask, Outline
from tasksuite.runs.fingerprints import collect_rounds
from tasksuite.sampling.pool_family import samples_pool_items
from tasksuite.spaces import Choice

_EXACT_CORRELATION = 1 - 1e-9
_NEAR_CORRELATION = 0.99
_NEAR_CORRELATION_WITHIN_TASK = 0.95
_MIN_NEAR_ROW_COUNT = 32
_MAX_MASK_ENTRIES = 256
_MAX_CHUNK_SIZE = 2**22  # correlations computed at once


def check_query_inputs(family: Family, episode_count: int) -> None:
    """Check that no input entry is a copy of a target entry.

    A scaled or shifted copy fails for any family. A noisy, monotonic or linearly mixed copy fails unless the family is
    a data set, whose measurements can be strongly correlated, or an ordered series, whose lags are.

    Args:
        family: A family with a fixed support and queries.
        episode_count: The number of test episodes to sample.

    Raises:
        InvariantError: If an input reveals the target.
    """
    (episode,) = collect_rounds(family, "test", range(episode_count))
    mask = episode.query.mask
    task_indices = mask.nonzero()[:, 0]
    inputs = episode.query.x[mask].reshape(len(task_indices), -1).double()
    targets = episode.key.y[mask].reshape(len(task_indices), -1).double()
    is_mask = isinstance(family.spec.targets, Mask | Outline)
    if is_mask:  # A pixel that is rarely set can match one of many inputs by chance.
        set_counts = (targets != targets.median(0).values).sum(0)
        targets = targets[:, set_counts >= min(8, len(targets) // 4)]
        targets = targets[:, :: 1 + targets.shape[1] // _MAX_MASK_ENTRIES]
    _reject_exact_copy(family, inputs, targets)

    generator_family = get_capability(family, YieldsExamples)
    is_time_ordered = generator_family is not None and generator_family.is_time_ordered
    if is_mask or is_time_ordered or get_capability(family, HasMetadata) is not None:
        return
    base = get_base_family(family)
    has_classes = isinstance(base.spec.targets, Choice)
    if not (has_classes and samples_pool_items(base)):  # A pool's items cannot depend on permuted labels.
        _reject_near_copy(inputs, targets, task_indices)
    if has_classes and generator_family is not None and generator_family.yields_pairs:
        # Episodes permute the labels, which hides a copy of the function's own label.
        raw_inputs, raw_labels = generator_family.sample_sequences("test", episode_count)
        labels = torch.from_numpy(np.unique(raw_labels.ravel(), return_inverse=True)[1])
        task_indices = torch.arange(episode_count).repeat_interleave(raw_labels.shape[1])
        _reject_near_copy(
            torch.from_numpy(raw_inputs).view(len(labels), -1).double(), labels[:, None].double(), task_indices
        )


def _standardize(columns: Tensor) -> Tensor:
    """Center each column and scale it to unit length. A constant column becomes zero."""
    is_constant = columns.amin(0) == columns.amax(0)
    return torch.nn.functional.normalize(columns - columns.mean(0), dim=0, eps=1e-300) * ~is_constant


def _find_correlated_pairs(inputs: Tensor, targets: Tensor, min_correlation: float) -> list[tuple[int, int]]:
    """Return the (input, target) column indices for each target column that correlates with an input column."""
    standardized_inputs = _standardize(inputs)
    pairs: list[tuple[int, int]] = []
    for target_indices in torch.arange(targets.shape[1]).split(max(1, _MAX_CHUNK_SIZE // inputs.shape[1])):
        correlations, input_indices = (_standardize(targets[:, target_indices]).T @ standardized_inputs).abs().max(1)
        is_correlated = correlations > min_correlation
        pairs += zip(input_indices[is_correlated].tolist(), target_indices[is_correlated].tolist(), strict=True)
    return pairs


def _reject_exact_copy(family: Family, inputs: Tensor, targets: Tensor) -> None:
    pairs = _find_correlated_pairs(inputs, targets, _EXACT_CORRELATION) if targets.numel() else []
    if not pairs:
        return
    input_index = pairs[0][0]
    preprocessor = get_input_metadata(family).inputs
    consequence = "gives its target in every task, so a learner needs no support"
    if isinstance(preprocessor, TablePreprocessor):
        raise InvariantError(
            f"The column {preprocessor.get_column_name(input_index)!r} {consequence}. Name it in family.ignore."
        )
    raise InvariantError(f"Entry {input_index} of a query's input {consequence}. Take it out of the input.")


def _center_within_tasks(values: Tensor, task_indices: Tensor) -> Tensor:
    task_sizes = task_indices.bincount().clamp(min=1)
    return values - (task_indices.bincount(values) / task_sizes)[task_indices]


def _is_near_copy(values: Tensor, targets: Tensor, task_indices: Tensor) -> bool:
    """Return whether one line predicts `targets` from `values` nearly as well as a separate line for each task."""
    values = _standardize(values)
    targets = _standardize(targets)
    correlation = float(values @ targets)
    if abs(correlation) <= _NEAR_CORRELATION:
        return False
    centered_values = _center_within_tasks(values, task_indices)
    centered_targets = _center_within_tasks(targets, task_indices)
    if centered_targets.norm() < 1e-9:  # The target is constant within a task.
        return True
    # Tasks at very different levels correlate any input and target that share the level.
    if abs(_standardize(centered_values) @ _standardize(centered_targets)) < _NEAR_CORRELATION_WITHIN_TASK:
        return False
    squared_lengths = task_indices.bincount(centered_values.square())
    slopes = task_indices.bincount(centered_values * centered_targets) / squared_lengths.clamp(min=1e-300)
    task_error = (centered_targets - slopes[task_indices] * centered_values).square().sum()
    degrees_of_freedom = (task_indices.bincount() - 2).clamp(min=0).sum()
    shared_variance = (1 - correlation**2) / len(values)
    return bool(shared_variance < 1e-9 / len(values) or task_error >= 0.5 * shared_variance * degrees_of_freedom)


def _rank_columns(columns: Tensor) -> Tensor:
    rows = columns.T.contiguous()
    return torch.searchsorted(rows.sort().values, rows).T.double()


def _reject_near_copy(inputs: Tensor, targets: Tensor, task_indices: Tensor) -> None:
    """Raise `InvariantError` if an input column, its ranks or a linear combination of columns nearly equals a target.

    Equality is up to a scale and an offset that all tasks share.
    """
    if len(inputs) < _MIN_NEAR_ROW_COUNT:
        return
    consequence = "nearly gives its target in every task, so a learner needs no support. Take it out of the input."
    for transform in (torch.clone, _rank_columns):
        input_columns = transform(inputs)
        target_columns = transform(targets)
        for input_index, target_index in _find_correlated_pairs(input_columns, target_columns, _NEAR_CORRELATION):
            target = target_columns[:, target_index]
            # A few outliers can correlate two columns by chance.
            has_no_outliers = _standardize(target).square().topk(4).values.sum() < 0.9
            if has_no_outliers and _is_near_copy(input_columns[:, input_index], target, task_indices):
                raise InvariantError(f"Entry {input_index} of a query's input {consequence}")
    if 1 < inputs.shape[1] <= len(inputs) // 10:
        design = _standardize(inputs)
        selected_targets = _standardize(targets[:, :_MAX_MASK_ENTRIES])
        predictions = design @ torch.linalg.lstsq(design, selected_targets, driver="gelsd").solution
        for prediction, target in zip(predictions.T, selected_targets.T, strict=True):
            if _is_near_copy(prediction, target, task_indices):
                raise InvariantError(f"One linear combination of the entries of a query's input {consequence}")
