"""Finds the images of one pool in another, even if they are resized, inverted or in another colour mode.

A built-in family stores resized, and sometimes inverted, images, so their pixels differ from those of its files.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.core.progress import open_progress_bar
from tasksuite.sampling.pools import LazyItems, Pool

_THUMBNAIL_SIZE = 14, 14
_LUMA = torch.tensor([0.299, 0.587, 0.114])
_MIN_CORRELATION = 0.997
_MAX_RMS_DIFFERENCE = 0.02
_MIN_CONTRAST = 0.004  # standard deviation; one level of 8 bits
_MAX_PROBE_COUNT = 2048
_MAX_REFERENCE_COUNT = 2**17
_MAX_LAZY_REFERENCE_COUNT = 2**15  # These must be decoded.
_BATCH_SIZE = 256


def _create_thumbnails(pool: Pool, item_indices: Tensor) -> Tensor:
    """Return grey thumbnails, of shape `item pixel`."""
    thumbnails = []
    with open_progress_bar("Comparing images", len(item_indices)) as progress:
        for batch in item_indices.split(_BATCH_SIZE):
            images = pool.take(batch).float()
            grey = torch.einsum("ichw,c->ihw", images, _LUMA) if images.shape[1] == 3 else images.mean(1)
            thumbnails.append(functional.interpolate(grey[:, None], _THUMBNAIL_SIZE, mode="bilinear", antialias=True))
            progress.advance(len(batch))
    return torch.cat(thumbnails).flatten(1)


def _sample_items(pool: Pool, max_count: int) -> Tensor:
    """Return evenly spaced items of each class: at least 2 where it has them, and about `max_count` in all."""
    item_count = int(pool.sizes.sum())
    if item_count <= max_count:
        return torch.arange(item_count)
    counts = pool.sizes.clamp(max=max(2, max_count // len(pool.sizes)))
    class_indices = torch.repeat_interleave(counts)
    positions = torch.arange(len(class_indices)) - (counts.cumsum(0) - counts)[class_indices]
    return pool.starts[class_indices] + positions * pool.sizes[class_indices] // counts[class_indices]


def _standardize_thumbnails(thumbnails: Tensor) -> Tensor:
    """Centre and L2-normalize each thumbnail, so that dot products are correlations. A flat one becomes zero."""
    has_contrast = thumbnails.std(1, keepdim=True) > _MIN_CONTRAST
    return functional.normalize(thumbnails - thumbnails.mean(1, keepdim=True), dim=1) * has_contrast


@lru_cache(maxsize=4)
def match_images(pool: Pool, reference: Pool) -> tuple[Tensor, Tensor]:
    """Look up a sample of each class of `pool` in `reference`.

    Args:
        pool: Images of shape `channel height width`, from 0 to 1.
        reference: Images of any such shape.

    Returns:
        The class index of each sampled image, and whether `reference` contains it.
    """
    probe_indices = _sample_items(pool, _MAX_PROBE_COUNT)
    max_count = _MAX_LAZY_REFERENCE_COUNT if isinstance(reference.items, LazyItems) else _MAX_REFERENCE_COUNT
    probes = _create_thumbnails(pool, probe_indices)
    references = _create_thumbnails(reference, _sample_items(reference, max_count))
    standardized_references = _standardize_thumbnails(references)
    is_matched = []
    for batch in probes.split(_BATCH_SIZE):
        correlations, nearest_indices = (_standardize_thumbnails(batch) @ standardized_references.T).abs_().max(1)
        nearest = references[nearest_indices]
        squared_differences = torch.minimum((batch - nearest).square().mean(1), (1 - batch - nearest).square().mean(1))
        is_matched.append((correlations > _MIN_CORRELATION) & (squared_differences < _MAX_RMS_DIFFERENCE**2))
    return pool.get_class_indices(probe_indices), torch.cat(is_matched)
