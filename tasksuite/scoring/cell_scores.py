"""The scores of every metric in one cell (a family at one size), with their sampling units."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from tasksuite.protocol import Family, Learner
from tasksuite.protocol.metrics import RETURN, get_metrics
from tasksuite.scoring import breakdown, diagnostics
from tasksuite.scoring.episode_scores import EpisodeScores
from tasksuite.scoring.rare_errors import allow_for_rare_errors
from tasksuite.scoring.sampling_units import SamplingUnits, read_sampling_units
from tasksuite.scoring.scorer import LABEL_SCORES_PREFIX, SampleScorer, compute_baseline_scores
from tasksuite.spaces import Choice
from tasksuite.wrappers.online import BY_INSTANCE


class ScoreSource(Protocol):
    """A callable, such as `Scorer`, that returns each metric's score in each episode of a family's `split`."""

    split: str

    def __call__(
        self,
        family: Family,
        episode_count: int,
        advance: Callable[[int], None],
        with_diagnostics: bool,
        with_label_scores: bool,
        score_samples: SampleScorer | None,
        /,
    ) -> dict[str, Tensor]: ...


def _needs_label_scores(cell: Family, units: SamplingUnits | None) -> bool:
    """Return whether every episode has the same classes, so that their effects need per-label scores to estimate."""
    if units is None or not isinstance(cell.spec.targets, Choice):
        return False
    has_slot_for_each_label = units.ids.shape[1] >= (cell.size[0] or 2)
    return has_slot_for_each_label and len(units.distinct_ids) > 1 and units.is_saturated


def _attach_units(values: Tensor, units: SamplingUnits | None, label_scores: Tensor | None = None) -> EpisodeScores:
    """Pair the scores of the first `len(values)` episodes with those episodes' sampling units."""
    if units is None:
        return EpisodeScores.create(values.numpy())
    influences = None if label_scores is None else units.compute_label_influences(label_scores.numpy())
    return EpisodeScores.create(values.numpy(), units.select_episodes(slice(len(values))), influences)


def _select_subset(values: Tensor, units: SamplingUnits | None, mask: Tensor) -> EpisodeScores:
    """Return the per-episode scores `values` where `mask` is True, with those episodes' sampling units."""
    return _attach_units(values, units).select_episodes(mask.numpy())


def _compute_common_score(
    values: Mapping[str, Tensor],
    label_scores: Tensor | None,
    baseline_scores: Tensor | None,
    cell: Family,
    split: str,
    units: SamplingUnits | None,
) -> EpisodeScores | None:
    """Return each episode's normalised score (0 for `random`, 1 at the ceiling), or None if either is unknown.

    The sampling `units` and the rescaled `label_scores` are attached for the confidence interval.
    """
    scores = diagnostics.compute_common_score(values, baseline_scores, cell, split)
    if scores is None:
        return None
    if label_scores is not None:
        ranges = diagnostics.compute_score_ranges(baseline_scores, cell, split)
        assert ranges is not None
        label_scores = label_scores / ranges.mean()
    return _attach_units(scores, units, label_scores)


def score_cell(
    scorer: ScoreSource,
    cell: Family,
    episode_count: int,
    all_metrics: bool,
    advance: Callable[[int], None],
    score_samples: SampleScorer | None = None,
    baseline: Learner[Any] | None = None,
) -> dict[str, EpisodeScores]:
    """Play the first `episode_count` episodes of a family at one (ways, shots) size, and score each metric.

    Args:
        scorer: Plays the episodes with one learner.
        cell: The family at one size.
        episode_count: The number of episodes.
        all_metrics: Whether to add the diagnostics and the common score.
        advance: Called with the number of episodes in each finished batch.
        score_samples: Scores the learner's samples, if the cell's task is to generate images.
        baseline: The `random` learner, which defines the zero of the common score. Without it, that score is omitted.

    Returns:
        The scores by metric name, with the main metric first.
    """
    split = scorer.split
    metrics = get_metrics(cell.spec)
    main_name = metrics[0].name
    units = read_sampling_units(cell, split, episode_count)
    values = scorer(cell, episode_count, advance, all_metrics, _needs_label_scores(cell, units), score_samples)
    label_scores = {metric.name: values.pop(LABEL_SCORES_PREFIX + metric.name, None) for metric in metrics}
    batch_returns = values.pop(breakdown.BATCH_RETURNS, None)
    if batch_returns is not None:
        values |= breakdown.compute_rollout_metrics(values[RETURN.name], batch_returns, cell, split)
    instance_scores = values.pop(BY_INSTANCE, torch.empty(episode_count, 0))

    scores = {name: _attach_units(column, units, label_scores.get(name)) for name, column in values.items()}
    for instance, column in enumerate(instance_scores.T, 1):
        if not column.isnan().all():
            scores[f"{main_name}@{instance}"] = _select_subset(column, units, ~column.isnan())
    for name, mask in breakdown.collect_strata(cell, split, episode_count).items():
        scores[f"{main_name}@{name}"] = _select_subset(values[main_name], units, mask)
    if all_metrics:
        scores["worst_tenth"] = _attach_units(diagnostics.compute_worst_tenth(values[main_name], metrics[0]), units)
        baseline_scores = compute_baseline_scores(cell, split, episode_count, baseline)
        common_score = _compute_common_score(values, label_scores[main_name], baseline_scores, cell, split, units)
        if common_score is not None:
            scores["score"] = common_score
    return allow_for_rare_errors(scores)
