"""Sampling units: the held-out subjects, classes, goals or programs from which a family samples its episodes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array

from tasksuite.core.errors import UsageError
from tasksuite.protocol import Family, get_sampling_units

_BATCH_SIZE = 2**12  # episodes in one call of `get_sampling_units`
_PADDING = -1
_ZERO_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class SamplingUnits:
    """The IDs of the sampling units, such as test classes or subjects, that each episode contains.

    In statistical terms this is a multiple-membership design. An episode has one slot for each unit that it contains,
    and its weight is divided equally among its slots.
    """

    ids: np.ndarray  # episode slot; -1 is padding

    @classmethod
    def create_unknown(cls, episode_count: int) -> Self:
        """Create a placeholder for `episode_count` episodes whose units were not recorded. It gives no interval."""
        return cls(np.full((episode_count, 1), _PADDING))

    def select_episodes(self, selection: slice | np.ndarray) -> SamplingUnits:
        """Return the sampling units of the episodes that a slice or a boolean mask selects."""
        ids = self.ids[selection]
        return self if len(ids) == len(self.ids) else SamplingUnits(ids)

    def equals(self, other: SamplingUnits) -> bool:
        """Return whether `other` has the same sampling unit IDs as this object in every episode."""
        return self is other or np.array_equal(self.ids, other.ids)

    @cached_property
    def distinct_ids(self) -> np.ndarray:
        """The sorted IDs that occur. They define the `unit` axis."""
        return np.unique(self.ids[self.ids >= 0])

    @cached_property
    def membership(self) -> csr_array:
        """The fraction of each episode that belongs to each unit, of shape `episode unit`."""
        valid_mask = self.ids >= 0
        slot_counts = valid_mask.sum(1)
        fractions = np.repeat(1 / slot_counts.clip(min=1), slot_counts)
        unit_indices = self.distinct_ids.searchsorted(self.ids[valid_mask])
        row_offsets = np.concatenate([[0], slot_counts.cumsum()])
        membership = csr_array((fractions, unit_indices, row_offsets), (len(self.ids), len(self.distinct_ids)))
        membership.sum_duplicates()
        return membership

    @cached_property
    def weights(self) -> np.ndarray:
        """The weight of each unit in the mean over episodes."""
        return self.membership.sum(0) / len(self.ids)

    @cached_property
    def _membership_variances(self) -> np.ndarray:
        return self.membership.power(2).sum(0) / len(self.ids) - self.weights**2

    @cached_property
    def is_saturated(self) -> bool:
        """Whether every episode has the same units, so that episode scores cannot identify the units' effects."""
        return bool((self._membership_variances < _ZERO_VARIANCE).all())

    @cached_property
    def residual_scales(self) -> np.ndarray:
        """The standard deviation of a unit's effect minus the weighted mean effect, for effects of variance 1."""
        return np.sqrt(1 - 2 * self.weights + self.weights @ self.weights)

    @cached_property
    def influence_scales(self) -> np.ndarray:
        """The factors that turn the covariance of membership and score into each unit's influence on the mean.

        The slope of the score on a unit's membership estimates its effect minus the mean effect of the other units.
        """
        numerators = self.weights * (1 - self.weights) / self.residual_scales
        variances = self._membership_variances
        return np.divide(numerators, variances, out=np.zeros_like(variances), where=variances >= _ZERO_VARIANCE)

    @cached_property
    def degrees_of_freedom(self) -> float:
        """Kish's effective number of units minus 1, which for equal weights is the unit count minus 1.

        It is clamped to at least 1. If one unit has most of the weight it would approach 0, where the critical value of
        Student's t distribution diverges.
        """
        return max(1.0, float(1 / (self.weights @ self.weights)) - 1)

    def compute_label_influences(self, label_scores: np.ndarray) -> np.ndarray:
        """Compute each unit's influence on the mean from the part of each episode's score that each label caused.

        Args:
            label_scores: Shape `episode way`. Column `j` belongs to the unit in slot `j`.

        Returns:
            Shape `unit`.
        """
        unit_indices = self.distinct_ids.searchsorted(self.ids[:, : label_scores.shape[1]])
        totals = np.bincount(unit_indices.ravel(), label_scores.ravel(), len(self.distinct_ids)) / len(self.ids)
        return (totals - self.weights * totals.sum()) / self.residual_scales


def _read_ids(family: Family, split: str, indices: torch.Tensor) -> np.ndarray | None:
    result = get_sampling_units(family, split, indices)
    if result is None:
        return None
    ids = np.asarray(result)
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or len(ids) != len(indices) or not ids.size:
        raise UsageError(
            f"get_sampling_units must return integer IDs of shape [episodes] or [episodes, slots]; for {len(indices)} "
            f"episodes it returned {ids.dtype} of shape {list(ids.shape)}."
        )
    ids = ids.astype(np.int64).reshape(len(indices), -1)
    if ids.min() < _PADDING or ids.max(1).min() < 0:
        raise UsageError(
            f"get_sampling_units must give each episode an ID of 0 or more, and may pad with -1; got {ids.min()}."
        )
    return ids


def read_sampling_units(family: Family, split: str, episode_count: int) -> SamplingUnits | None:
    """Read the units of episodes 0 to `episode_count - 1`.

    Returns:
        Their sampling units, or None if the family's episodes are independent.

    Raises:
        UsageError: If `family.get_sampling_units` returns the wrong type or shape.
    """
    batches = []
    for indices in torch.arange(episode_count).split(_BATCH_SIZE):
        ids = _read_ids(family, split, indices)
        if ids is None:
            return None
        batches.append(ids)
    slot_count = max(ids.shape[1] for ids in batches)
    padded = [np.pad(ids, ((0, 0), (0, slot_count - ids.shape[1])), constant_values=_PADDING) for ids in batches]
    return SamplingUnits(np.concatenate(padded))
