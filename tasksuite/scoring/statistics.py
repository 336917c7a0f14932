"""Confidence intervals over episodes, test units and training seeds, and paired tests."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtridf, stdtrit

from tasksuite.scoring.episode_scores import EpisodeScores, align_scores
from tasksuite.scoring.unit_variance import collect_unit_ids, compute_unit_variance, is_identified

SIGNIFICANCE_LEVEL = 0.05
_QUANTILE = 1 - SIGNIFICANCE_LEVEL / 2
_ROUNDING_ERROR = 1e-12
_NOISE_MARGIN = 0.5  # in standard errors of `UnitVariance.total`
_SKEWNESS_WEIGHT = 3  # The Edgeworth expansion gives 1.08 for the true skewness, which a small sample underestimates.


def _get_critical_value(degrees_of_freedom: float) -> float:
    """Return the quantile of Student's t distribution that bounds a two-sided 95% interval."""
    return float(stdtrit(degrees_of_freedom, _QUANTILE))


def compute_ci95(scores: np.ndarray) -> float | None:
    """Return the half-width of Student's 95% interval for the mean of independent `scores`, or None for one score."""
    score_count = len(scores)
    if score_count < 2:
        return None
    return _get_critical_value(score_count - 1) * float(scores.std(ddof=1)) / math.sqrt(score_count)


class Estimate(NamedTuple):
    """A mean, with the half-width of its 95% confidence interval. A field is None if the sample is too small for it."""

    mean: float
    ci95: float | None  # over episodes, sampling units and seeds together
    ci95_episodes: float | None  # with these trained models and these sampling units fixed
    sd_seeds: float | None  # the standard deviation of the seeds' means
    seeds: int
    episodes: int
    sampling_units: int | None = None  # the number of distinct test tasks or classes; None if unbounded or unknown
    degrees_of_freedom: float | None = None  # of the t distribution whose critical value `ci95` uses

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies entirely above or below zero, and 0 if it contains zero or is unknown."""
        excludes_zero = self.ci95 is not None and abs(self.mean) > self.ci95 + _ROUNDING_ERROR
        return int(np.sign(self.mean)) if excludes_zero else 0

    @property
    def p_value(self) -> float:
        """The two-sided p-value for a mean of zero. It is below 0.05 exactly if `sign` is not 0."""
        if self.ci95 is None or self.degrees_of_freedom is None:
            return 1.0
        t_statistic = abs(self.mean) / (self.ci95 + _ROUNDING_ERROR) * _get_critical_value(self.degrees_of_freedom)
        return float(2 * stdtr(self.degrees_of_freedom, -t_statistic))


class _Uncertainty(NamedTuple):
    variance: float  # of the mean
    critical_value: float


def _compute_episode_variance(scores: EpisodeScores) -> float:
    return float(scores.values.var(ddof=1)) / scores.episode_count


def _compute_test_set_uncertainty(scores: EpisodeScores) -> _Uncertainty:
    """Compute the uncertainty over episodes and sampling units of scores with one seed."""
    episode_variance = _compute_episode_variance(scores)
    episode_critical_value = _get_critical_value(scores.episode_count - 1)
    if not scores.terms:
        return _Uncertainty(episode_variance, episode_critical_value)
    total, noise, degrees_of_freedom, skewness = compute_unit_variance(scores.terms)
    unit_critical_value = _get_critical_value(degrees_of_freedom)
    # With several units in an episode, `noise` exceeds the episode variance, and `total - noise` is imprecise. The
    # excess is subtracted with a margin, without which coverage falls to 82%.
    margin_factor = 1 - _NOISE_MARGIN * math.sqrt(2 / degrees_of_freedom)
    excess_weight = min(episode_critical_value**2, unit_critical_value**2 * margin_factor)
    squared_width = unit_critical_value**2 * total - excess_weight * max(0.0, noise - episode_variance)
    squared_width += episode_critical_value**2 * max(0.0, episode_variance - noise)
    # A few hard tasks skew the mean, and Student's interval then under-covers: 88% on 8 Parkinsons subjects.
    skewness_factor = 1 + _SKEWNESS_WEIGHT * skewness**2
    squared_width += unit_critical_value**2 * (skewness_factor**2 - 1) * max(0.0, total - noise)
    squared_width = max(squared_width, episode_critical_value**2 * episode_variance)
    variance = max(episode_variance, squared_width / unit_critical_value**2)
    return _Uncertainty(variance, math.sqrt(squared_width / variance) if variance else episode_critical_value)


def _compute_interaction_variance(scores: EpisodeScores) -> float:
    """Compute the variance of the mean that comes from interactions of seeds with episodes and with units."""
    variance_sum = 0.0
    for seed in range(scores.seed_count):
        deviations = scores.transform(lambda values, seed=seed: values[seed] - values.mean(0, keepdims=True))  # type: ignore[misc]
        variance_sum += _compute_episode_variance(deviations)
        if deviations.terms:
            unit_variance = compute_unit_variance(deviations.terms)
            variance_sum += unit_variance.total - unit_variance.noise
    return max(0.0, variance_sum) / (scores.seed_count * (scores.seed_count - 1))


def _add_seed_uncertainty(test_set: _Uncertainty, scores: EpisodeScores) -> _Uncertainty:
    """Add the uncertainty over seeds, as a random effect that is crossed with the test set.

    The critical value moves from the test set's to the seeds' as the seeds' fraction of the variance grows. Under
    normal effects its exponents keep coverage from 93.2 to 96.6% with two seeds, where Satterthwaite's rule falls to
    87%, and from 94.1 to 95.4% with more.
    """
    seed_variance = float(scores.values.mean(1).var(ddof=1)) / scores.seed_count
    # Both variances include the interactions, which must count once.
    variance = seed_variance + max(0.0, test_set.variance - _compute_interaction_variance(scores))
    seed_fraction = seed_variance / variance if variance else 0.0
    cubed_difference = _get_critical_value(scores.seed_count - 1) ** 3 - test_set.critical_value**3
    return _Uncertainty(variance, (test_set.critical_value**3 + cubed_difference * seed_fraction**2.5) ** (1 / 3))


def compute_estimate(scores: EpisodeScores) -> Estimate:
    """Estimate the mean over new episodes, new sampling units and new training seeds.

    Returns:
        The estimate. Its mean is NaN if any score is not finite. Its `ci95` is None with one episode, with one
        sampling unit, and if the units are unknown or their effects are not identifiable.
    """
    unit_count = len(collect_unit_ids(scores.terms)) if scores.terms else 0
    estimate = Estimate(math.nan, None, None, None, scores.seed_count, scores.episode_count, unit_count or None)
    if not np.isfinite(scores.values).all():
        return estimate
    seed_average = scores.transform(lambda values: values.mean(0, keepdims=True))
    sd_seeds = float(scores.values.mean(1).std(ddof=1)) if scores.seed_count > 1 else None
    estimate = estimate._replace(
        mean=scores.mean(), ci95_episodes=compute_ci95(seed_average.values[0]), sd_seeds=sd_seeds
    )
    if scores.episode_count == 1 or not all(map(is_identified, scores.terms)):
        return estimate
    uncertainty = _compute_test_set_uncertainty(seed_average)
    if scores.seed_count > 1:
        uncertainty = _add_seed_uncertainty(uncertainty, scores)
    ci95 = max(uncertainty.critical_value * math.sqrt(uncertainty.variance), estimate.mean - scores.max_lower_limit)
    if scores.seed_count == 1 and math.isclose(ci95, estimate.ci95_episodes or 0.0):
        ci95 = estimate.ci95_episodes or 0.0  # The two fields are then equal, with no rounding error.
    return estimate._replace(ci95=ci95, degrees_of_freedom=float(stdtridf(_QUANTILE, uncertainty.critical_value)))


def estimate_difference(first: EpisodeScores, second: EpisodeScores) -> Estimate:
    """Estimate the mean of `first - second`, paired by seed, episode and sampling unit."""
    return compute_estimate(first - second)


def estimate_ratio(numerator: EpisodeScores, denominator: EpisodeScores) -> Estimate:
    """Estimate the ratio of two means, by the delta method."""
    numerator, denominator = align_scores([numerator, denominator])
    with np.errstate(all="ignore"):
        scale = float(np.divide(1, denominator.mean()))
    ratio = numerator.mean() * scale
    return compute_estimate(((numerator - denominator * ratio) * scale).shift(ratio))


def select_significant[Name: Hashable](p_values: Mapping[Name, float]) -> set[Name]:
    """Return the hypotheses that Holm's step-down procedure rejects at a familywise error rate of 5%."""
    rejected: set[Name] = set()
    for name in sorted(p_values, key=p_values.__getitem__):
        if p_values[name] >= SIGNIFICANCE_LEVEL / (len(p_values) - len(rejected)):
            break
        rejected.add(name)
    return rejected
