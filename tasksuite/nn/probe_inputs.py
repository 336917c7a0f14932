"""Synthetic items of a space, and comparison of the outputs that they produce."""

from contextlib import suppress
from copy import deepcopy
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from torch import Tensor

from tasksuite.spaces import Text, create_dummy_batch, encode_texts

# Relative tolerances. Equal batch shapes select the same kernels; unequal shapes may round differently.
SAME_SHAPE_TOLERANCE = 2e-5
OTHER_SHAPE_TOLERANCE = 5e-3
_EXTENT = 4.0  # The sampled range of a coordinate with no usable bound.
_OUTLIER_FACTOR = 5.0
_SENTINELS = (0.0, np.nan, -1.0, -999.0)  # Values that commonly mark missing data, the most common first.


def create_items(space: Space[Any], count: int, seed: int, extreme: bool = False) -> Tensor:
    """Create random items without using a global generator.

    Args:
        space: The space of the items. One that cannot be sampled gives items of zeros.
        count: The number of items.
        seed: The seed of the items.
        extreme: Whether to use the full range and length. Other items are mid-range, or end in padding, so that
            adding an extreme item to their batch changes its mean, extrema and maximum length.

    Returns:
        The items, of shape `item ...`, in the space's dtype.
    """
    generator = np.random.default_rng(seed)
    template = create_dummy_batch(space, count)
    if isinstance(space, Text):
        return encode_texts([_create_text(generator, extreme) for _ in range(count)], template.shape[1])
    if isinstance(space, Box | Discrete | MultiDiscrete):
        fractions = generator.random(tuple(template.shape))
        if template.is_floating_point():
            return torch.from_numpy(_scale_to_floats(space, fractions, extreme)).to(template.dtype)
        return torch.from_numpy(_scale_to_integers(space, fractions, extreme)).to(template.dtype)
    with suppress(NotImplementedError):
        sampler = deepcopy(space)
        sampler.seed(seed)
        return torch.from_numpy(np.stack([sampler.sample() for _ in range(count)]))
    return torch.from_numpy(generator.integers(2, size=tuple(template.shape))).to(template.dtype)


def create_outliers(space: Space[Any], count: int, seed: int) -> Tensor:
    """Create extreme items whose unbounded coordinates are as large as a standardised table's outliers."""
    items = create_items(space, count, seed, extreme=True)
    if not (isinstance(space, Box) and items.is_floating_point()):
        return items
    is_unbounded = torch.from_numpy((space.low <= -1e4) & (space.high >= 1e4))
    return torch.where(is_unbounded, _OUTLIER_FACTOR * items, items)


def create_sentinel_items(space: Space[Any], seed: int) -> list[Tensor]:
    """Create a pair of items, of shape `2 ...`, for each value that may mark missing data in a space of floats.

    Alternate coordinates of the first item have that value, and all those of the second. Bounds that exclude the value
    keep it out of their coordinates.
    """
    if not (isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)):
        return []
    items = create_items(space, 2, seed)
    is_selected = torch.ones_like(items, dtype=torch.bool)
    is_selected.view(2, -1)[0, 1::2] = False
    pairs = []
    for sentinel in _SENTINELS:
        is_excluded = torch.as_tensor((sentinel < space.low) | (sentinel > space.high))
        if not is_excluded.all():
            pairs.append(items.masked_fill(is_selected & ~is_excluded, sentinel))
    return pairs


def _create_text(generator: np.random.Generator, extreme: bool) -> str:
    word_count = 6 if extreme else 3
    return " ".join("".join(generator.choice(list(ascii_lowercase), 4)) for _ in range(word_count))


def _scale_to_floats(space: Any, fractions: np.ndarray, extreme: bool) -> np.ndarray:
    """Map uniform `fractions` into the bounds of a Box: to the mid-range, or with `extreme` to the full range.

    A lower bound below -1e4 or an upper bound above 1e4 is replaced by a moderate one.
    """
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    sampled_low = np.where(low > -1e4, low, np.minimum(high, _EXTENT / 2) - _EXTENT)
    sampled_high = np.where(high < 1e4, high, sampled_low + _EXTENT)
    fractions = fractions**2 if extreme else 0.3 + 0.5 * fractions
    return sampled_low + fractions * (sampled_high - sampled_low)


def _scale_to_integers(space: Any, fractions: np.ndarray, extreme: bool) -> np.ndarray:
    """Map uniform `fractions` to integers of `space`. Unless `extreme`, a sequence ends in its lowest token."""
    if isinstance(space, Box):
        high = space.high.astype(np.float64)
        low = np.where(space.low > -1e4, space.low, np.minimum(high, 0))
        value_count = np.where(high - low < 1e6, high - low + 1, 2)
    else:
        low = space.start
        value_count = space.n if isinstance(space, Discrete) else space.nvec
    if not extreme and fractions.ndim == 2 and fractions.shape[1] > 2:
        fractions[:, -1] = 0  # The lowest token is usually the padding.
    return np.asarray(low + np.floor(fractions * value_count)).astype(np.int64)


def are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Return whether two tensors have equal shapes, and differ by at most `tolerance` times their largest magnitude.

    Non-finite values must be equal, and do not count towards the magnitude.
    """
    if first.shape != second.shape:
        return False
    if not first.numel():
        return True
    first = first.detach().double()
    magnitude = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second.detach().double(), rtol=0, atol=tolerance * magnitude, equal_nan=True)
