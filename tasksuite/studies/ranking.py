"""Robustness (the mean clipped score over a grid of ways and shots), and ranks from paired tests."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

import numpy as np

from tasksuite.scoring.episode_scores import EpisodeScores, average_scores
from tasksuite.scoring.statistics import Estimate, compute_estimate, estimate_difference, select_significant
from tasksuite.studies.cell_results import CellResult

MIN_CELL_SCORE = -1  # as far below `random` as the ceiling is above it
CLIPPING_RULE = f"A cell that diverged or scored below {MIN_CELL_SCORE} counts as {MIN_CELL_SCORE}."
RANKING_RULE = "Learners share a rank unless a paired test separates them, with Holm's correction over all pairs."
_ROUNDING_ERROR = 1e-9


def clip_score(scores: EpisodeScores) -> EpisodeScores:
    """Replace normalised `scores` with the constant `MIN_CELL_SCORE` if their mean is lower or is NaN."""
    if scores.mean() >= MIN_CELL_SCORE:
        return scores
    return EpisodeScores(np.full(scores.values.shape, float(MIN_CELL_SCORE)))


def get_clipped_scores(cell: CellResult) -> EpisodeScores:
    """Return the clipped normalised score of `cell`, or its signed ranking metric if the family has no score."""
    return clip_score(cell.ranking_scores) if cell.has_common_score else cell.ranking_scores


def compute_robustness(cells: Sequence[CellResult]) -> EpisodeScores:
    """Return the mean of `get_clipped_scores` over `cells`, a model's results at each (ways, shots) size."""
    return average_scores([get_clipped_scores(cell) for cell in cells])


def count_cells_below_random(cells: Sequence[CellResult]) -> int:
    """Count the results in `cells` whose mean normalised score is below that of `random`, 0, or is NaN."""
    return sum(not cell.scores["score"].mean() >= -_ROUNDING_ERROR for cell in cells if cell.has_common_score)


def get_verdict(difference: Estimate) -> str:
    """Return the verdict on a paired `difference`: "better" if positive, "worse", "tie", or why there is none."""
    if math.isnan(difference.mean):
        return "diverged"
    if difference.ci95_episodes is None:
        return "too few episodes"
    if difference.ci95 is None:
        return "too few tasks"
    return ("tie", "better", "worse")[difference.sign]


def compute_ranks[Name: Hashable](learner_scores: Mapping[Name, EpisodeScores]) -> dict[Name, int]:
    """Return the rank of each learner, best first, from scores in which higher is better.

    A learner shares the rank of those just above it unless one of them beats it in a paired test. Holm's correction
    keeps the probability of separating any two equal learners at 5%. A learner with no interval has no rank.
    """
    names = [name for name, scores in learner_scores.items() if compute_estimate(scores).ci95 is not None]
    names.sort(key=lambda name: -learner_scores[name].mean())
    differences = {
        (name, other_name): estimate_difference(learner_scores[name], learner_scores[other_name])
        for name, other_name in combinations(names, 2)
    }
    significant_pairs = select_significant({pair: difference.p_value for pair, difference in differences.items()})
    wins = {pair for pair in significant_pairs if differences[pair].mean > 0}
    ranks: dict[Name, int] = {}
    tied_names: list[Name] = []
    for position, name in enumerate(names, 1):
        if any((better_name, name) in wins for better_name in tied_names):
            tied_names = []
        ranks[name] = position - len(tied_names)
        tied_names.append(name)
    return ranks


def select_best[Name: Hashable](learner_scores: Mapping[Name, EpisodeScores]) -> list[Name]:
    """Return the learners of rank 1: the one with the highest mean, and its statistical ties.

    The result is empty if fewer than two learners have a finite mean, or if one of them has no interval to test.
    """
    finite_scores = {name: scores for name, scores in learner_scores.items() if math.isfinite(scores.mean())}
    if len(finite_scores) < 2:
        return []
    ranks = compute_ranks(finite_scores)
    return [name for name, rank in ranks.items() if rank == 1] if len(ranks) == len(finite_scores) else []
