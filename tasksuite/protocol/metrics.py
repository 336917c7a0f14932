"""Evaluation metrics, which are selected by the kind of feedback and the target space."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.predictions import Prediction
from tasksuite.protocol.capabilities import get_ceiling
from tasksuite.protocol.family import Family, Spec
from tasksuite.protocol.messages import Key
from tasksuite.protocol.runner import Transcript
from tasksuite.spaces import Choice, Points, Scaled, Verdict


class Metric(NamedTuple):
    """A named score of a prediction.

    Attributes:
        name: The name in results and tables.
        score: Maps a prediction and its key to scores of shape `task item`.
        higher_is_better: The direction of improvement.
        summed: Whether rounds are summed instead of averaged. The items of a round are always averaged.
        perfect: The score of a perfect prediction, if there is one.
    """

    name: str
    score: Callable[[Prediction, Key], Tensor]
    higher_is_better: bool
    summed: bool = False
    perfect: float | None = None


def _compute_auroc(prediction: Prediction, key: Key) -> Tensor:
    """Return each task's area under the ROC curve, repeated along the item axis.

    That is the probability that a positive query has higher log-odds than a negative one, where a tie counts as 1/2.
    """
    valid_mask = key.reward > 0
    positive_labels = torch.ones_like(key.y)
    log_odds = prediction.log_prob(positive_labels) - prediction.log_prob(0 * positive_labels)
    positive_mask = valid_mask & (key.y == 1)
    negative_mask = valid_mask & (key.y == 0)
    sorted_negatives = torch.where(negative_mask, log_odds, torch.inf).sort(1).values
    lower_counts = torch.searchsorted(sorted_negatives, log_odds.contiguous())
    lower_or_tied_counts = torch.searchsorted(sorted_negatives, log_odds.contiguous(), right=True)
    doubled_win_counts = ((lower_counts + lower_or_tied_counts) * positive_mask).sum(1).double()
    auroc = doubled_win_counts / (2 * positive_mask.sum(1) * negative_mask.sum(1))
    has_nan = (log_odds.isnan() & valid_mask).any(1)
    return auroc.masked_fill(has_nan, torch.nan)[:, None].expand_as(log_odds)


ACCURACY = Metric("accuracy", lambda prediction, key: prediction.point() == key.y, True, perfect=1.0)
AUROC = Metric("auroc", _compute_auroc, True, perfect=1.0)
MSE = Metric("mse", lambda prediction, key: (prediction.point() - key.y).square().mean(-1), False, perfect=0.0)
NLL = Metric("nll", lambda prediction, key: -prediction.log_prob(key.y), False)
RETURN = Metric("return", lambda prediction, key: key.reward, True, summed=True)


@singledispatch
def get_label_metrics(space: Space[Any]) -> tuple[Metric, ...]:
    """Return the metrics of a target space, the main one first. Extend it with `@get_label_metrics.register`."""
    return (NLL,)


@get_label_metrics.register
def _get_choice_metrics(space: Choice) -> tuple[Metric, ...]:
    return ACCURACY, NLL


@get_label_metrics.register
def _get_verdict_metrics(space: Verdict) -> tuple[Metric, ...]:
    """Return the metrics of a binary label whose meaning is the same in every task."""
    return AUROC, ACCURACY, NLL


@get_label_metrics.register
def _get_regression_metrics(space: Box) -> tuple[Metric, ...]:
    return MSE, NLL


@get_label_metrics.register
def _get_density_metrics(space: Points) -> tuple[Metric, ...]:
    return (NLL,)


@get_label_metrics.register
def _get_denormalized_metrics(space: Scaled) -> tuple[Metric, ...]:
    """Return `mse` and `nll` in the data's original units, for targets that were standardized."""
    log_jacobian = float(space.scale.log().sum())

    def compute_squared_error(prediction: Prediction, key: Key) -> Tensor:
        return ((prediction.point() - key.y) * space.scale.to(key.y.device)).square().mean(-1)

    def compute_nll(prediction: Prediction, key: Key) -> Tensor:
        return NLL.score(prediction, key) + log_jacobian

    return MSE._replace(score=compute_squared_error), NLL._replace(score=compute_nll)


def get_metrics(spec: Spec) -> tuple[Metric, ...]:
    """Return the metrics of a family with this spec, the main one first."""
    return (RETURN,) if spec.feedback == "rewards" else get_label_metrics(spec.targets)


def validate_ceiling_range(family: Family, split: str, episode_count: int) -> None:
    """Check that `ceiling` is not better than a perfect prediction in the first `episode_count` episodes of `split`.

    It does not call `ceiling` if the main metric has no perfect score, so it never runs an expert policy.

    Raises:
        UsageError: If the ceiling is better, or is malformed.
    """
    metric = get_metrics(family.spec)[0]
    if metric.perfect is None:
        return
    scores = get_ceiling(family, split, torch.arange(episode_count))
    if scores is None:
        return
    best_score = float(scores.max() if metric.higher_is_better else scores.min())
    excess = best_score - metric.perfect if metric.higher_is_better else metric.perfect - best_score
    if excess > 1e-6:
        raise UsageError(
            f"ceiling returned {best_score:.4g}, which is better than the {metric.name} of a perfect prediction, "
            f"{metric.perfect:g}. Return the {metric.name} that an oracle expects, with the sign and units of results."
        )


def compute_item_scores(metric: Metric, transcript: Transcript) -> Tensor:
    """Return the scores of all rounds after the adaptation rounds, concatenated to the shape `task item`."""
    rounds = transcript.rounds[transcript.adaptation_round_count :]
    predictions = transcript.predictions[transcript.adaptation_round_count :]
    scores = [metric.score(prediction, round_.key) for prediction, round_ in zip(predictions, rounds, strict=True)]
    return torch.cat(scores, 1)


def compute_task_scores(metric: Metric, transcript: Transcript) -> Tensor:
    """Return float64 scores of shape `task`, over the valid queries of all rounds after the adaptation rounds."""
    rounds = transcript.rounds[transcript.adaptation_round_count :]
    item_scores = compute_item_scores(metric, transcript)
    valid_mask = torch.cat([round_.query.mask for round_ in rounds], 1)
    score_sums = torch.where(valid_mask, item_scores.double(), 0).sum(1)
    denominator_mask = rounds[0].query.mask if metric.summed else valid_mask
    return score_sums / denominator_mask.sum(1).clamp(min=1)
