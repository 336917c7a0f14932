"""Nearest-neighbour classification of drawings by the modified Hausdorff distance."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from tasksuite.agents.metric.distances import compute_max_per_way
from tasksuite.agents.reference.evidence_recorder import EvidenceRecorder
from tasksuite.nn.ink import normalize_ink
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Query
from tasksuite.protocol.learner import Requirements
from tasksuite.spaces import Choice, is_image

MIN_EXACT_SIDE = 96  # Smaller images are centred to the pixel by default, which is many times faster.


def _find_stroke_pixels(image: np.ndarray) -> np.ndarray:
    """Return the mask of the stroke pixels: those in the lighter half of the image's range of intensities.

    For a blank image it marks the central pixel, so that the mask is never empty.
    """
    mask = image > (image.min() + image.max()) / 2
    if not mask.any():
        mask[image.shape[0] // 2, image.shape[1] // 2] = True
    return mask


def _compute_maps(mask: np.ndarray) -> np.ndarray:
    """Centre the stroke pixels `mask` on a canvas of twice the size, and return two maps, of shape `2 pixel`.

    The first is uniform over the stroke pixels and sums to 1. The second is the distance to the nearest stroke pixel.
    """
    points = np.argwhere(mask)
    centre = np.array(mask.shape)
    canvas = np.zeros(2 * centre, np.float32)
    canvas[*(points - points.mean(0).round().astype(int) + centre).T] = 1 / len(points)
    return np.stack([canvas, distance_transform_edt(canvas == 0).astype(np.float32)]).reshape(2, -1)


class Hausdorff(EvidenceRecorder):
    """Predicts the class of the nearest support drawing by the modified Hausdorff distance (Lake et al. 2015).

    That is the mean distance from one centred drawing's ink to the other's, in the direction in which it is larger. Ink
    is the half of an image's range that is not its background. Departure: by default, drawings of under 96 pixels a
    side are centred to the nearest pixel.
    """

    @dataclass(frozen=True)
    class Options:
        ink: Literal["auto", "light", "dark"] = "auto"
        """Whether the strokes are lighter or darker than the background. `auto` detects it in each image."""
        centring: Literal["auto", "exact", "pixel"] = "auto"
        """Whether centroids are aligned exactly, or to the nearest pixel, which is faster.
        `auto` is `exact` from 96 pixels a side."""

    requirements = Requirements(
        "classes of drawings", "labels", condition=lambda spec: is_image(spec.inputs) and spec.targets == Choice()
    )

    @property
    def _is_exact(self) -> bool:
        """Whether centroids are aligned exactly, rather than to the nearest pixel."""
        if self.options.centring == "auto":
            return min((self.spec.inputs.shape or ())[1:]) >= MIN_EXACT_SIDE
        return self.options.centring == "exact"

    def embed(self, x: Tensor) -> Tensor:
        """Return the stroke masks of the images `x`, of shape `item height width`, if centring is exact.

        Otherwise return each image's normalised stroke mask and distance map, of shape `item 2 pixel`.
        """
        if not len(x):
            return x[:, 0] if self._is_exact else x.new_zeros(0, 2, 4 * x.shape[-2:].numel())
        if self.options.ink != "light":
            x = normalize_ink(x) if self.options.ink == "auto" else 1 - x
        masks = [_find_stroke_pixels(image) for image in x.mean(1).cpu().numpy()]
        embeddings = masks if self._is_exact else [_compute_maps(mask) for mask in masks]
        return torch.from_numpy(np.stack(embeddings)).to(x.device, torch.float32)

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Categorical:
        (support,) = state
        compute_distances = _compute_exact_distances if self._is_exact else _compute_pixel_distances
        distances = compute_distances(query.x, support.x)
        return Categorical.among(
            compute_max_per_way(-distances, support.y, support.mask, query.ways.shape[1]), query.ways
        )


def _compute_pixel_distances(query_maps: Tensor, support_maps: Tensor) -> Tensor:
    """Return the modified Hausdorff distances, of shape `task query support`, from the maps of `_compute_maps`.

    Each drawing has two maps: its stroke mask, normalised to sum to 1, and each pixel's distance to the nearest stroke.
    """
    query_ink, query_distances = query_maps.unbind(2)
    support_ink, support_distances = support_maps.unbind(2)
    return torch.maximum(query_ink @ support_distances.mT, query_distances @ support_ink.mT)


def _compute_exact_distances(query_masks: Tensor, support_masks: Tensor) -> Tensor:
    from tasksuite.agents.baselines.ink_distances import compute_mean_distances  # numba is slow to import.

    distances = [
        np.maximum(compute_mean_distances(queries, support), compute_mean_distances(support, queries).T)
        for queries, support in zip(query_masks.bool().cpu().numpy(), support_masks.bool().cpu().numpy(), strict=True)
    ]
    return torch.from_numpy(np.stack(distances)).to(query_masks.device)
