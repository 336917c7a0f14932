"""Diagnostic metrics: calibration, the worst tenth of episodes, sensitivity to support order, and the common score.

Some of them are not means over episodes. Each is still returned as one pseudo-value per episode: the statistic plus
its influence function. Their mean is the statistic and their variance gives its standard error, so all metrics can be
paired and combined in the same way.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from tasksuite.predictions import Categorical, Mixture, Normal, Prediction
from tasksuite.protocol import Family, Key, Round, get_ceiling, map_item_fields
from tasksuite.protocol.metrics import Metric, get_metrics
from tasksuite.protocol.runner import Transcript
from tasksuite.spaces import Scaled

CONFIDENCE_BIN_COUNT = 15
COVERAGE_LEVELS = torch.linspace(0.1, 0.9, 9)
_TAIL_FRACTION = 0.1


def _compute_item_gaps(prediction: Prediction, key: Key) -> Tensor | None:
    """Return each query's observed outcome minus its predicted probability, of shape `task item bin`, or None."""
    if isinstance(prediction, Categorical):
        confidence, predicted_labels = prediction.logits.softmax(-1).max(-1)
        bin_indices = (confidence * CONFIDENCE_BIN_COUNT).nan_to_num().long().clamp(0, CONFIDENCE_BIN_COUNT - 1)
        gaps = (predicted_labels == key.y).to(confidence.dtype) - confidence
        binned_gaps = gaps.new_zeros(*gaps.shape, CONFIDENCE_BIN_COUNT)
        return binned_gaps.scatter_(-1, bin_indices[..., None], gaps[..., None])
    if isinstance(prediction, Normal | Mixture):
        levels = COVERAGE_LEVELS.to(key.y.device)
        is_covered = (prediction.cdf(key.y) - 0.5).abs()[..., None] * 2 < levels
        return (is_covered.float().mean(-2) - levels) / len(levels)
    return None


def compute_calibration_gaps(transcript: Transcript) -> Tensor | None:
    """Compute each task's observed frequency minus its predicted probability, by bin.

    Returns:
        Shape `task bin`. A bin is a range of confidence for classes, and a central interval's coverage level for
        real values. The result is None for any other type of prediction.
    """
    round_gaps = []
    for round_, prediction in zip(transcript.rounds, transcript.predictions, strict=True):
        gaps = _compute_item_gaps(prediction, round_.key)
        if gaps is None:
            return None
        round_gaps.append(gaps)
    mask = torch.cat([round_.query.mask for round_ in transcript.rounds], 1)[..., None]
    return torch.where(mask, torch.cat(round_gaps, 1), 0).sum(1) / mask.sum(1)


def compute_calibration_error(gaps: Tensor) -> Tensor:
    """Return one value for each episode, whose mean is the sum over bins of the absolute mean of `gaps`.

    For classes, that sum is the expected calibration error.

    Args:
        gaps: The result of `compute_calibration_gaps` for all episodes, of shape `episode bin`.
    """
    gaps = gaps.double()
    return gaps @ gaps.mean(0).sign()


def compute_worst_tenth(scores: Tensor, metric: Metric) -> Tensor:
    """Return one value for each episode, whose mean is the mean of the worst 10% of `scores` under `metric`.

    That statistic is the conditional value at risk (Rockafellar and Uryasev 2000). Each value is the statistic plus the
    episode's influence on it, so the values' variance gives its standard error.
    """
    sign = 1 if metric.higher_is_better else -1
    utilities = sign * scores
    quantile = utilities.kthvalue(math.ceil(_TAIL_FRACTION * len(utilities) - 1e-9)).values
    return sign * (quantile + (utilities - quantile).clamp(max=0) / _TAIL_FRACTION)


def reverse_support(episode: Round) -> Round:
    """Return `episode` with its support items in reverse order."""
    return episode._replace(support=map_item_fields(lambda field: field.flip(1), episode.support))


def compute_prediction_change(first: Transcript, second: Transcript, target_space: Space[Any]) -> Tensor:
    """Compare the point predictions of two transcripts of the same single-round episodes.

    Returns:
        For each task, the fraction of discrete predictions that differ, or the mean squared difference of real-valued
        ones in the target's original units.
    """
    first_points = first.predictions[0].point()
    second_points = second.predictions[0].point()
    if isinstance(target_space, Scaled):
        first_points = target_space.denormalize(first_points)
        second_points = target_space.denormalize(second_points)
    if first_points.is_floating_point():
        differences = (first_points - second_points).square()
    else:
        differences = first_points != second_points
    mask = first.rounds[0].query.mask
    item_differences = differences.double().reshape(*mask.shape, -1).mean(-1)
    return torch.where(mask, item_differences, 0).sum(1) / mask.sum(1)


def compute_score_ranges(baseline_scores: Tensor | None, family: Family, split: str) -> Tensor | None:
    """Return the ceiling minus the baseline score in each episode, or None if either is unknown or they are equal."""
    if baseline_scores is None:
        return None
    family_ceiling = get_ceiling(family, split, torch.arange(len(baseline_scores)))
    ceiling = get_metrics(family.spec)[0].perfect if family_ceiling is None else family_ceiling
    if ceiling is None or (ceiling - baseline_scores).mean().abs() < 1e-9:
        return None
    return ceiling - baseline_scores


def compute_common_score(
    scores: Mapping[str, Tensor], baseline_scores: Tensor | None, family: Family, split: str
) -> Tensor | None:
    """Compute the common score: the main metric, normalized so that the baseline has 0 and the ceiling has 1.

    It is a ratio of means, so it is returned as one pseudo-value for each episode, whose mean is that ratio.

    Args:
        scores: Each metric's scores in episodes 0, 1, ...
        baseline_scores: The main metric of the `random` learner in the same episodes, if it can play them.
        family: The family that was played.
        split: The split that was played.

    Returns:
        Shape `episode`, or None if the baseline or the ceiling is unknown.
    """
    ranges = compute_score_ranges(baseline_scores, family, split)
    if baseline_scores is None or ranges is None:
        return None
    improvements = scores[get_metrics(family.spec)[0].name] - baseline_scores
    ratio = improvements.mean() / ranges.mean()
    return ratio + (improvements - ratio * ranges) / ranges.mean()
