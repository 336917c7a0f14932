"""Scores a learner on the validation split during training."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from tasksuite.core.errors import DivergedError, UsageError, create_unknown_name_error
from tasksuite.protocol import Family, preload_split
from tasksuite.protocol.metrics import get_metrics
from tasksuite.runs import factory
from tasksuite.scoring.diagnostics import compute_common_score
from tasksuite.scoring.scorer import Scorer, compute_baseline_scores
from tasksuite.training.strategies import Strategy
from tasksuite.training.trainer import Trainer
from tasksuite.wrappers.chain import get_family_options


def _iter_candidate_cells(strategy: Strategy) -> Iterator[Family]:
    """Yield the family at each episode size that validation could use, in order of preference.

    The training sizes come first, sorted by descending ways and then ascending shots. The family's own size follows.
    Then come smaller sizes: for each number of queries from the family's down to 1, each number of ways down to 2.
    """
    family = strategy.family
    yield from sorted(strategy.cells, key=lambda cell: (-(cell.size[0] or 0), cell.shots))
    yield family
    max_queries = get_family_options(family).get("queries")
    way_counts = range(family.size[0] or 0, 1, -1) or [None]
    for queries in range(max_queries, 0, -1) if max_queries else [None]:
        shortened_family = factory.build_family(family, queries=queries) if queries else family
        for ways in way_counts:
            yield shortened_family.with_size(ways)


def _validate_cell(strategy: Strategy, cell: Family) -> None:
    cell.validate_split("val")
    factory.validate_ways(strategy.learner, cell)


def _choose_validation_cell(strategy: Strategy) -> Family:
    """Return the family at the most preferred size that the validation split can fill and the learner accepts."""
    for cell in _iter_candidate_cells(strategy):
        with suppress(UsageError):
            _validate_cell(strategy, cell)
            return cell
    _validate_cell(strategy, strategy.family)  # Raises the error for the sizes that the user knows.
    return strategy.family


def _compute_mean_common_score(scores: dict[str, Tensor], cell: Family, episode_count: int) -> float:
    """Return the mean common score, or 0 if `cell` has none."""
    baseline_scores = compute_baseline_scores(cell, "val", episode_count, factory.build_baseline_learner(cell))
    common_scores = compute_common_score(scores, baseline_scores, cell, "val")
    return 0.0 if common_scores is None else float(common_scores.mean())


class ValidationResult(NamedTuple):
    """The outcome of one validation."""

    means: dict[str, float]  # Each metric's mean, for the log.
    selection_score: float  # Selects the best weights; higher is better.


class Validator:
    """Scores a trainer's current weights on the first `train.val_episodes` validation episodes.

    The selection score is the metric `train.select`, negated if lower is better. For a mixture, it is the weighted
    sum of the members' common scores.

    Attributes:
        cells: For each member of the mixture, the family at the size at which it is validated.

    Raises:
        UsageError: If the validation split cannot fill any episode, or `train.select` is not a metric.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.cells = [_choose_validation_cell(strategy) for strategy in trainer.strategies]
        for cell in self.cells:
            preload_split(cell, "val")
        metrics = {metric.name: metric for metric in get_metrics(self.cells[0].spec)}
        metric_name = trainer.recipe.select or next(iter(metrics))
        if metric_name not in metrics:
            raise create_unknown_name_error("metric", metric_name, metrics)
        self._selection_metric = metrics[metric_name]

    def score_weights(self) -> ValidationResult:
        """Score the current weights.

        Raises:
            DivergedError: If the mean of a metric is not finite.
        """
        trainer = self._trainer
        member_means = []
        selection_score = 0.0
        for strategy, cell, weight in zip(trainer.strategies, self.cells, trainer.mixture_weights, strict=True):
            episode_count = strategy.recipe.val_episodes
            scores = Scorer(strategy.learner, "val", trainer.device)(cell, episode_count)
            member_means.append({name: float(values.mean()) for name, values in scores.items() if values.ndim == 1})
            if trainer.mixture.is_mixed:
                selection_score += weight * _compute_mean_common_score(scores, cell, episode_count)
        if not trainer.mixture.is_mixed:
            sign = 1 if self._selection_metric.higher_is_better else -1
            selection_score = sign * member_means[0][self._selection_metric.name]
        means = trainer.mixture.merge_member_options(member_means)
        if not all(map(math.isfinite, means.values())):
            raise DivergedError(f"A validation metric is not finite at step {trainer.steps}: {means}.")
        return ValidationResult(means, selection_score)
