"""Scores by seed and episode that keep their sampling units through sums, differences and scaling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple, Self

import numpy as np

from tasksuite.scoring.sampling_units import SamplingUnits


class Term(NamedTuple):
    """The part of a sum of scores that comes from episodes with the same `SamplingUnits`."""

    units: SamplingUnits
    values: np.ndarray  # seed episode
    influences: np.ndarray | None = None  # seed unit; from per-label scores, if all episodes have the same units

    def transform(self, function: Callable[[np.ndarray], np.ndarray]) -> Term:
        """Apply a linear function to the values and the influences."""
        influences = None if self.influences is None else function(self.influences)
        return Term(self.units, function(self.values), influences)

    def merge(self, other: Term, combine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Term:
        """Combine two terms with the same sampling units. The result has influences only if both terms do."""
        values = combine(self.values, other.values)
        if self.influences is None or other.influences is None:
            return Term(self.units, values)
        return Term(self.units, values, combine(self.influences, other.influences))


@dataclass(frozen=True, eq=False)
class EpisodeScores:
    """One metric, or a linear combination of metrics, scored on the same episodes for every training seed.

    `+` and `-` pair two sets of scores by seed and episode, as `align_scores` does.
    """

    values: np.ndarray  # seed episode
    terms: tuple[Term, ...] = ()  # The parts of `values` that have sampling units, grouped by those units.
    max_lower_limit: float = math.inf  # The interval extends at least down to this value. A difference has none.

    @classmethod
    def create(
        cls, values: np.ndarray, units: SamplingUnits | None = None, influences: np.ndarray | None = None
    ) -> Self:
        """Create the scores of one metric on a family at one (ways, shots) size.

        Args:
            values: Shape `episode` for one seed, or `seed episode`.
            units: The episodes' sampling units, or None if the episodes are independent.
            influences: Each unit's influence on the mean, of shape `unit` or `seed unit`. It is needed if every episode
                has the same units.
        """
        values = np.atleast_2d(values)
        if units is None:
            return cls(values)
        return cls(values, (Term(units, values, None if influences is None else np.atleast_2d(influences)),))

    @property
    def seed_count(self) -> int:
        return self.values.shape[0]

    @property
    def episode_count(self) -> int:
        return self.values.shape[1]

    def mean(self) -> float:
        """Return the mean over seeds and episodes."""
        with np.errstate(invalid="ignore"):
            return float(self.values.mean())

    def transform(self, function: Callable[[np.ndarray], np.ndarray]) -> EpisodeScores:
        """Apply a linear function that acts on the seed axis alone, such as a scaling or the mean over seeds."""
        with np.errstate(all="ignore"):
            terms = tuple(term.transform(function) for term in self.terms)
            return replace(self, values=function(self.values), terms=terms)

    def select_episodes(self, selection: slice | np.ndarray) -> EpisodeScores:
        """Return the episodes that a slice or a boolean mask selects. Per-label influences are not recomputed."""
        terms = tuple(
            Term(term.units.select_episodes(selection), term.values[:, selection], term.influences)
            for term in self.terms
        )
        return replace(self, values=self.values[:, selection], terms=terms)

    def shift(self, offset: float) -> EpisodeScores:
        """Add a constant to every score."""
        with np.errstate(invalid="ignore"):
            return EpisodeScores(self.values + offset, self.terms, self.max_lower_limit + offset)

    def __mul__(self, factor: float) -> EpisodeScores:
        max_lower_limit = self.max_lower_limit * factor if factor > 0 else math.inf
        return replace(self.transform(lambda values: values * factor), max_lower_limit=max_lower_limit)

    def __add__(self, other: EpisodeScores) -> EpisodeScores:
        first, second = align_scores([self, other])
        terms = list(first.terms)
        with np.errstate(invalid="ignore"):
            for term in second.terms:
                index = next((index for index, known in enumerate(terms) if known.units.equals(term.units)), None)
                if index is None:
                    terms.append(term)
                else:
                    terms[index] = terms[index].merge(term, np.add)
            max_lower_limit = first.max_lower_limit + second.max_lower_limit
            return EpisodeScores(first.values + second.values, tuple(terms), max_lower_limit)

    def __sub__(self, other: EpisodeScores) -> EpisodeScores:
        return self + other * -1


def align_scores(operands: Sequence[EpisodeScores]) -> list[EpisodeScores]:
    """Truncate scores to the episodes and seeds that all have. Scores of one seed are repeated for every seed."""
    seed_count = min((scores.seed_count for scores in operands if scores.seed_count > 1), default=1)
    episode_count = min(scores.episode_count for scores in operands)

    def resize_seeds(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values[:seed_count], (seed_count, values.shape[1]))

    return [scores.select_episodes(slice(episode_count)).transform(resize_seeds) for scores in operands]


def average_scores(cells: Sequence[EpisodeScores]) -> EpisodeScores:
    """Average the scores of several (ways, shots) cells, pairing them by seed and episode.

    The mean of the result counts every episode and seed of every cell, including those that the pairing truncates.
    """
    average = reduce(add, align_scores(cells)) * (1 / len(cells))
    with np.errstate(invalid="ignore"):
        return average.shift(float(np.mean([scores.mean() for scores in cells])) - average.mean())


def stack_seeds(seeds: Sequence[EpisodeScores]) -> EpisodeScores:
    """Concatenate the scores that several training seeds have on the same episodes, along the seed axis."""
    values = np.concatenate([scores.values for scores in seeds])
    terms = [term for scores in seeds for term in scores.terms]
    if not terms:
        return EpisodeScores(values)
    if len(terms) != len(seeds) or not all(term.units.equals(terms[0].units) for term in terms):
        return EpisodeScores.create(values, SamplingUnits.create_unknown(values.shape[1]))
    stacked = reduce(lambda first, second: first.merge(second, lambda *arrays: np.concatenate(arrays)), terms)
    return EpisodeScores(values, (stacked,), seeds[0].max_lower_limit)
