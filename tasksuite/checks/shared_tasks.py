"""Checks that the splits of a function family share no task or class.

Two tests complement each other. Task signatures are exact, but must separate the random draws that define a task
from those that sample its data. Statistical summaries need no such separation, and also find a class that different
tasks share.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasksuite.checks.report import InvariantError
from tasksuite.families.function_base import YieldsExamples
from tasksuite.families.task_signatures import MAX_SEPARABILITY, TaskSample, measure_separability
from tasksuite.spaces import Choice

_SIGNATURE_COUNT = 512  # tasks per split
_SUMMARY_TASK_COUNT = 96
_SUMMARY_LENGTH = 32  # examples per task or class
_LABELLED_TASK_COUNT = 24
_LABELLED_LENGTH = 128  # examples per task that has several classes
_MAX_SAMPLE_SIZE = 2**24  # values per split
_MIN_EXAMPLE_COUNT = 8
_MAX_COMPARED_PAIRS = 64
_NEAR_RATIO = 3
_MIN_SUMMARY_OVERLAP = 0.25  # A smaller overlap can consist of distinct tasks that are too similar to separate.
_ADVICE = (
    "If they come from a fixed list, give each split its own part of it: a function can take the argument `split`."
)


class _Summary(NamedTuple):
    """An estimate of the parameters of one task or class."""

    estimate: Tensor  # parameter
    squared_error: float  # the expected squared distance of `estimate` from its true value
    examples: Tensor  # example entry


def check_function_splits(family: YieldsExamples) -> None:
    """Check that no two splits draw the same tasks or classes.

    Args:
        family: A function family.

    Raises:
        InvariantError: If two splits share more tasks or classes than two samples of a very large set would.
    """
    samples = {
        split: TaskSample(family.bind_function(split), family.get_task_keys(split, _SIGNATURE_COUNT))
        for split in family.splits
    }
    noun = "tasks" if family.yields_pairs else "classes"
    for split, other_split in combinations(family.splits, 2):
        _reject_overlap(samples[other_split].measure_overlap(samples[split]), noun, split, other_split)
    has_labels = family.yields_pairs and isinstance(family.spec.targets, Choice)
    if not has_labels and all(sample.has_repeats() for sample in samples.values()):
        return  # The signatures identify the tasks, and are exact.
    summaries = {split: _summarize_split(family, split) for split in family.splits}
    noun = "classes" if isinstance(family.spec.targets, Choice) else "tasks"
    for split, other_split in combinations(family.splits, 2):
        _reject_overlap(_measure_summary_overlap(summaries[other_split], summaries[split]), noun, split, other_split)


def _reject_overlap(fraction: float, noun: str, split: str, other_split: str) -> None:
    if fraction:
        raise InvariantError(
            f"{split} and {other_split} share {noun}: {fraction:.0%} of those drawn for {other_split}. {_ADVICE}"
        )


def _summarize_split(family: YieldsExamples, split: str) -> list[_Summary]:
    """Sample tasks of `split`, and estimate each class's mean input or each regression task's coefficients."""
    has_classes = isinstance(family.spec.targets, Choice)
    has_labels = has_classes and family.yields_pairs
    length = _LABELLED_LENGTH if has_labels else _SUMMARY_LENGTH
    max_task_count = _MAX_SAMPLE_SIZE // (length * int(np.prod(family.spec.inputs.shape or ())))
    task_count = max(4, min(_LABELLED_TASK_COUNT if has_labels else _SUMMARY_TASK_COUNT, max_task_count))
    inputs, targets = family.sample_sequences(split, task_count, length)
    if inputs.shape[1] < _MIN_EXAMPLE_COUNT:
        return []
    x = torch.from_numpy(inputs).reshape(*inputs.shape[:2], -1).double()
    if not has_classes:
        y = torch.from_numpy(targets).reshape(*targets.shape[:2], -1).double()
        return _fit_regressions(x, y)
    classes = [x[task][targets[task] == label] for task in range(task_count) for label in np.unique(targets[task])]
    return [
        _Summary(examples.mean(0), float(examples.var(0).sum()) / len(examples), examples)
        for examples in classes
        if len(examples) >= _MIN_EXAMPLE_COUNT
    ]


def _fit_regressions(x: Tensor, y: Tensor) -> list[_Summary]:
    """Summarize each task by its least-squares coefficients: of a cubic in one input, or of a line in several."""
    features = torch.cat([x, x**2, x**3], 2) if x.shape[2] == 1 else x
    design = torch.cat([torch.ones_like(x[..., :1]), features], 2)
    example_count, feature_count = design.shape[1:]
    if example_count < 2 * feature_count:
        return []
    inverse = torch.linalg.pinv(design)
    coefficients = inverse @ y
    noise_variances = (design @ coefficients - y).square().sum((1, 2)) / (example_count - feature_count)
    squared_errors = noise_variances * inverse.square().sum((1, 2))
    examples = torch.cat([x, y], 2)
    return list(map(_Summary, coefficients.flatten(1), squared_errors.tolist(), examples, strict=True))


def _compute_distance_ratios(
    estimates: Tensor, errors: Tensor, other_estimates: Tensor, other_errors: Tensor
) -> Tensor:
    """Return each squared distance, divided by its expected value for two estimates of the same parameters.

    `errors` and `other_errors` hold the expected squared error of each estimate.
    """
    distances = torch.cdist(estimates, other_estimates, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.square() / (errors[:, None] + other_errors)


def _average_estimates(is_member: Tensor, estimates: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of the estimates that each row of `is_member` selects, and its expected squared error."""
    weights = is_member.double() / is_member.sum(1, keepdim=True).clamp(min=1)
    return weights @ estimates, weights.square() @ errors.double()


def _measure_summary_overlap(summaries: list[_Summary], others: list[_Summary]) -> float:
    """Return the fraction of one split's tasks or classes, `summaries`, that are also in another's, `others`.

    Each is summarized by an estimate of its parameters, and two match if their distance is within the estimation error.
    The result is 0 if distinct but similar tasks could explain the matches.
    """
    if not summaries or not others:
        return 0.0
    estimates = torch.stack([summary.estimate for summary in summaries])
    other_estimates = torch.stack([summary.estimate for summary in others])
    errors = torch.tensor([summary.squared_error for summary in summaries])
    other_errors = torch.tensor([summary.squared_error for summary in others])
    rounding_error = 1e-10 * estimates.square().sum(1).mean()
    errors = errors + rounding_error
    ratios = _compute_distance_ratios(estimates, errors, other_estimates, other_errors)
    is_near = ratios < _NEAR_RATIO
    near_count = int(is_near.sum())
    # For continuous parameters, twice the radius holds at least twice the pairs. For a finite set, it adds few.
    ring_count = int((ratios < 4 * _NEAR_RATIO).sum()) - near_count
    if near_count < 20 or ring_count > 0.3 * near_count or is_near.double().mean() > 0.4:
        return 0.0
    # Averaging all the draws of a task separates similar tasks that two single draws do not.
    within_ratios = _compute_distance_ratios(estimates, errors, estimates, errors)
    means, mean_errors = _average_estimates(within_ratios < 4 * _NEAR_RATIO, estimates, errors)
    other_means, other_errors = _average_estimates(ratios < 4 * _NEAR_RATIO, other_estimates, other_errors)
    is_shared = (means - other_means).square().sum(1) < _NEAR_RATIO * (mean_errors + other_errors + rounding_error)
    fraction = float((is_shared & is_near.any(1)).double().mean())
    if fraction < _MIN_SUMMARY_OVERLAP:
        return 0.0
    pairs = is_near.nonzero()[:: 1 + near_count // _MAX_COMPARED_PAIRS].tolist()
    excesses = [measure_separability(summaries[row].examples, others[column].examples) for row, column in pairs]
    return fraction if np.mean(excesses) < MAX_SEPARABILITY else 0.0
