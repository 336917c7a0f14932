"""Widens the interval of a nearly perfect classifier, whose few test classes can miss every confusable pair."""

from collections.abc import Mapping
from dataclasses import replace

from tasksuite.protocol.metrics import ACCURACY
from tasksuite.scoring.episode_scores import EpisodeScores


def allow_for_rare_errors(scores: Mapping[str, EpisodeScores]) -> dict[str, EpisodeScores]:
    """Make the intervals of `accuracy` and `score` reach the result of confusing one pair of the test classes.

    If the test classes include no confusable pair, their scores have no variance, although other samples of classes
    could include one. This is the analogue, for pairs, of the rule of three for a proportion with no failures.

    Args:
        scores: One cell's scores by metric name.

    Returns:
        The same scores, with `max_lower_limit` set if an episode has several sampling units.
    """
    result = dict(scores)
    if ACCURACY.name not in scores or not scores[ACCURACY.name].terms:
        return result
    units = scores[ACCURACY.name].terms[0].units
    class_count = len(units.distinct_ids)
    ways = units.membership.nnz / len(units.ids)
    if ways <= 1:
        return result
    # An episode holds the pair with probability ways * (ways - 1) / ordered_pair_count, and then loses 1 / ways.
    ordered_pair_count = class_count * (class_count - 1)
    for name, loss in ((ACCURACY.name, ways - 1), ("score", ways)):
        if name in scores:
            result[name] = replace(scores[name], max_lower_limit=1 - loss / ordered_pair_count)
    return result
