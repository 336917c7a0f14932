"""Exact mean distances between drawings that are centred to a fraction of a pixel."""

import numpy as np
from numba import njit

_FAR = 1e9  # A column beyond any image.


def compute_mean_distances(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the mean distance from each source's stroke pixels to each target's nearest, with centroids aligned.

    Args:
        sources: Masks of the stroke pixels, of shape `source height width`.
        targets: Masks of the stroke pixels, of shape `target height width`.

    Returns:
        Shape `source target`, in pixels. It is 0 where either mask is empty.
    """
    distances = np.zeros((len(sources), len(targets)), np.float32)
    source_points = {index: _compute_centred_points(mask) for index, mask in enumerate(sources) if mask.any()}
    columns = np.arange(targets.shape[-1])
    for target_index, target in enumerate(targets):
        if not target.any():
            continue
        centroid = np.argwhere(target).mean(0)
        previous_ink = np.maximum.accumulate(np.where(target, columns, -_FAR), 1)
        next_ink = np.minimum.accumulate(np.where(target, columns, _FAR)[:, ::-1], 1)[:, ::-1].copy()
        for source_index, points in source_points.items():
            distances[source_index, target_index] = _compute_mean_distance(points + centroid, previous_ink, next_ink)
    return distances


def _compute_centred_points(mask: np.ndarray) -> np.ndarray:
    points = np.argwhere(mask)
    return points - points.mean(0)


@njit(cache=True, nogil=True)
def _compute_mean_distance(points: np.ndarray, previous_ink: np.ndarray, next_ink: np.ndarray) -> float:
    """Return the mean distance from each of `points` to the nearest stroke pixel of an image.

    It scans the rows outward from each point, until they are further away than the nearest stroke pixel so far.
    `previous_ink` and `next_ink` hold, for each pixel, the column of the nearest stroke pixel in its row on that side.
    """
    height, width = previous_ink.shape
    total = 0.0
    for index in range(len(points)):
        y, x = points[index]
        left_column = min(max(int(np.floor(x)), 0), width - 1)
        right_column = min(max(int(np.ceil(x)), 0), width - 1)
        start_row = min(max(int(np.floor(y)), 0), height - 1)
        min_squared = np.inf
        for first_row, stop_row, step in ((start_row, -1, -1), (start_row + 1, height, 1)):
            for row in range(first_row, stop_row, step):
                if (row - y) ** 2 >= min_squared:
                    break
                gap = min(abs(x - previous_ink[row, left_column]), abs(next_ink[row, right_column] - x))
                min_squared = min(min_squared, (row - y) ** 2 + gap**2)
        total += np.sqrt(min_squared)
    return total / len(points)
