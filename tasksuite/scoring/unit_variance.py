"""The variance of a mean that is due to sampling a finite set of test units.

With one unit in each episode, this is the cluster-robust variance with a small-sample correction. With several, it is
the same estimator for a multiple-membership design, in which regression on membership gives each unit's influence.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tasksuite.scoring.episode_scores import Term


class UnitVariance(NamedTuple):
    """The variance of a mean score that is due to the finite sample of test classes or tasks (sampling units).

    `total - noise` is an unbiased estimate of the variance that the interval over episodes omits.
    """

    total: float  # the sum of the units' squared influences on the mean
    noise: float  # the part of `total` that independent episodes would cause
    degrees_of_freedom: float
    skewness: float  # of the mean's sampling distribution, estimated from the influences


def is_identified(term: Term) -> bool:
    """Return whether the term's scores carry any information about the variance between its units."""
    return len(term.units.distinct_ids) > 1 and (term.influences is not None or not term.units.is_saturated)


def collect_unit_ids(terms: Sequence[Term]) -> np.ndarray:
    """Return the sorted IDs that occur in any of `terms`, of which there is at least one."""
    return reduce(np.union1d, [term.units.distinct_ids for term in terms])


def compute_unit_variance(terms: Sequence[Term]) -> UnitVariance:
    """Compute the variance between units of a sum of terms.

    Args:
        terms: One or more identified terms, each with one seed and the same number of episodes, at least 2.
    """
    unit_ids = collect_unit_ids(terms)
    episode_count = terms[0].values.shape[1]
    influences = np.zeros((len(terms), len(unit_ids)))
    residuals = np.zeros((len(terms), episode_count))
    mean_loadings = np.zeros_like(influences)
    contributions = csr_array((episode_count, len(unit_ids)))
    for index, (units, values, label_influences) in enumerate(terms):
        columns = unit_ids.searchsorted(units.distinct_ids)
        if label_influences is not None:
            influences[index, columns] = label_influences[0]
            continue
        membership = units.membership
        residuals[index] = (values[0] - values.mean()) / episode_count
        influences[index, columns] = units.influence_scales * (residuals[index] @ membership)
        mean_loadings[index, columns] = units.influence_scales * units.weights
        entries = membership.data * units.influence_scales[membership.indices]
        entries *= np.repeat(residuals[index], np.diff(membership.indptr))
        contributions += csr_array((entries, columns[membership.indices], membership.indptr), contributions.shape)

    # The squared norm of `contributions - residuals.T @ mean_loadings`, without forming that dense matrix.
    noise = contributions.data @ contributions.data - 2 * np.vdot(residuals.T, contributions @ mean_loadings.T)
    noise += np.vdot(residuals @ residuals.T, mean_loadings @ mean_loadings.T)
    noise *= episode_count / (episode_count - 1)

    # A harmonic mean weighted by variance: exact for terms with the same units, and conservative for independent ones.
    term_variances = np.square(influences).sum(1) + np.finfo(float).tiny
    inverse_degrees = np.average([1 / term.units.degrees_of_freedom for term in terms], weights=term_variances)
    total_influences = influences.sum(0)
    total = float(total_influences @ total_influences)
    skewness = float(((total_influences / np.sqrt(total)) ** 3).sum()) if total else 0.0
    return UnitVariance(total, float(noise), float(1 / inverse_degrees), skewness)
